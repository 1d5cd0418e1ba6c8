"""The `simd` backend: vectorised, threaded kernels, compiled on first use through llvmlite."""

from phloem.plugin import Backend, hookimpl
from phloem_simd.backend import Simd

__version__ = "0.1.0"
PHLOEM_API_VERSION = 1


@hookimpl
def phloem_backends() -> list[Backend]:
    return [Simd(__version__)]
