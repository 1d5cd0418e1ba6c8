"""NVIDIA GPUs: the locations `cuda:N`, and the backends `cuda` and `cudnn`."""

from phloem.plugin import Backend, Memory, hookimpl
from phloem_cuda.backend import CudaBackend, CudaMemory, CudnnBackend

__version__ = "0.1.0"
PHLOEM_API_VERSION = 1


@hookimpl
def phloem_memories() -> list[Memory]:
    return [CudaMemory()]


@hookimpl
def phloem_backends() -> list[Backend]:
    return [
        CudaBackend("cuda", memory="cuda", priority=20, version=__version__, strided=True),
        CudnnBackend("cudnn", memory="cuda", priority=10, version=__version__, strided=True),
    ]
