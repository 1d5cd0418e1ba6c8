"""The instruction set that code is generated for."""

import os
from functools import cache
from typing import NamedTuple

from phloem import BackendError, ParameterError
from phloem_simd.codegen.llvm_thread import run_on_llvm_thread


class Isa(NamedTuple):
    """An instruction set, with LLVM's names for its `cpu` and `features`."""

    name: str
    cpu: str
    features: str
    vector_bytes: int
    fma: bool
    half: bool
    """Whether it has float16 conversion instructions."""

    @property
    def x86(self) -> bool:
        return self.name != "neon"

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.name in ("avx512", "neon") else 16


NEON = Isa("neon", "generic", "", 16, True, True)
_X86_REQUIRED_FEATURES = {  # the widest first
    Isa("avx512", "x86-64-v4", "", 64, True, True): "avx512f avx512dq avx512bw avx512vl avx512cd",
    Isa("avx2", "x86-64-v3", "", 32, True, True): "avx2 fma f16c bmi bmi2 lzcnt movbe",
    Isa("sse", "x86-64", "", 16, False, False): "sse2",
}


@cache
def get_isa() -> Isa:
    """The widest instruction set that the CPU supports, unless `PHLOEM_SIMD_ISA` names another.

    Raises
    ------
    BackendError
        If the CPU is neither x86-64 nor aarch64.
    ParameterError
        If the CPU does not support the instruction set that `PHLOEM_SIMD_ISA` names.
    """
    return run_on_llvm_thread(_detect_isa)


def _detect_isa() -> Isa:
    import llvmlite.binding as llvm  # slow to import, so discovery does not

    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return NEON
    flags = llvm.get_host_cpu_features()
    supported = {
        isa.name: isa
        for isa, required in _X86_REQUIRED_FEATURES.items()
        if all(map(flags.get, required.split()))
    }
    if not supported:
        raise BackendError("simd needs an x86-64 or a 64-bit Arm processor")
    requested = os.environ.get("PHLOEM_SIMD_ISA", "").strip().lower()
    if not requested:  # the exact CPU model gives the best instruction scheduling
        widest = next(iter(supported.values()))
        return widest._replace(cpu=llvm.get_host_cpu_name(), features=flags.flatten())
    if requested not in supported:
        names = ", ".join(supported)
        raise ParameterError(
            f"PHLOEM_SIMD_ISA is {requested!r}, but this processor has only {names}"
        )
    return supported[requested]
