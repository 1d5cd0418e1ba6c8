"""Compiles a variant to machine code with NVRTC, which needs no GPU.

CuPy's compile step is not used, because it always flushes subnormal numbers to zero.
"""

import threading
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cupy.cuda import nvrtc

from phloem import BackendError
from phloem_cuda.codegen.plan import Variant
from phloem_cuda.installation import INSTALL_HINT

SOURCE_DIRECTORY = Path(__file__).parents[1] / "csrc"
ENTRY_POINT = "kernel_main"
# Formulas state their multiply-adds. Implicit contraction would make results depend on the layout.
# Generic lambdas are host functions unless the default is the device.
_OPTIONS = ("--std=c++17", "--fmad=false", "-default-device", "--ptxas-options=-v")
_load_lock = threading.Lock()


class CompiledKernel(NamedTuple):
    """NVRTC's output."""

    image: bytes
    """Machine code, or null-terminated PTX."""
    log: str
    """Includes ptxas's counts of registers and spills."""


@cache
def load_nvrtc() -> tuple[int, ...]:
    """Load NVRTC, and return the architectures that it supports. Raises `BackendError`.

    Its first use is not thread-safe, hence the lock.
    """
    try:
        with _load_lock:
            architectures: tuple[int, ...] = tuple(nvrtc.getSupportedArchs())
            _compile_source("", f"sm_{max(architectures)}")
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"NVRTC cannot be loaded ({error}): {INSTALL_HINT}") from None
    return architectures


def select_target(architecture: int) -> str:
    """What to compile for a GPU whose compute capability is `architecture`, such as 90.

    That is its machine code, or PTX for the driver to translate if NVRTC is older than the GPU.
    Raises `BackendError` if NVRTC has dropped support for the GPU.
    """
    supported = load_nvrtc()
    if architecture < min(supported):
        raise BackendError(
            f"NVRTC {'.'.join(map(str, nvrtc.getVersion()))} compiles for sm_{min(supported)} and "
            f'later, but the GPU is sm_{architecture}: pip install "phloem-cuda[cuda12]"'
        )
    nearest = max(candidate for candidate in supported if candidate <= architecture)
    return f"sm_{nearest}" if nearest == architecture else f"compute_{nearest}"


def generate_source(variant: Variant) -> str:
    """The translation unit of `variant`, which needs `SOURCE_DIRECTORY` on the include path."""
    lines = [
        f"#define {name} {value if isinstance(value, str) else int(value)}"
        for name, value in variant.macros
    ]
    if variant.formula:
        lines += ["#include <primitives.cuh>", variant.formula]
    return "\n".join([*lines, f"#include <{variant.template}>", ""])


def compile_variant(variant: Variant, architecture: int) -> CompiledKernel:
    """Compile for a compute capability such as 90. Raises `BackendError` if NVRTC fails."""
    target = select_target(architecture)
    try:
        return _compile_source(generate_source(variant), target, f"-I{SOURCE_DIRECTORY}", *_OPTIONS)
    except RuntimeError as error:
        raise BackendError(
            f"NVRTC cannot compile {variant.template} for {target}: {error}"
        ) from None


def _compile_source(source: str, target: str, *options: str) -> CompiledKernel:
    program = nvrtc.createProgram(source, "phloem.cu", [], [])
    try:
        nvrtc.compileProgram(program, (f"-arch={target}", *options))
        image = nvrtc.getCUBIN(program) if target.startswith("sm") else nvrtc.getPTX(program)
        # CuPy strips the last byte, a zero, as if it were a string terminator.
        return CompiledKernel(image + b"\0", nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
