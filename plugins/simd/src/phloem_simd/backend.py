"""The backend object that the dispatcher calls."""

from collections.abc import Sequence
from typing import Any

import phloem as ph
from phloem.plugin import (
    COPY_OPS,
    DATA_MOVEMENT_OPS,
    Backend,
    Call,
    DType,
    Kernel,
    Launch,
    Location,
    Op,
    Shortcut,
    is_float,
)
from phloem_simd.codegen.target import get_isa
from phloem_simd.kernels.registry import STRUCTURED_MODULES, get_kernel_module
from phloem_simd.runtime.cpu_limits import get_thread_count

_CONVERTING_COPY_OPS = COPY_OPS & DATA_MOVEMENT_OPS


class Simd(Backend):
    """The `simd` backend. Its methods import the compiler, so that discovery does not."""

    checks_indices = True
    multiple_outputs = True
    has_row_index = True

    def __init__(self, version: str) -> None:
        super().__init__("simd", priority=10, version=version, strided=True)
        self._release = version

    def probe(self) -> None:
        try:
            self.version = f"{self._release} ({get_isa().name}, threads: {get_thread_count()})"
        except ph.ParameterError as error:  # calls raise it, where being unavailable would hide it
            self.version = f"{self._release} ({error})"

    def supports(self, op: Op, dtype: DType) -> bool:
        if op.structured and op not in STRUCTURED_MODULES:
            return False
        return is_float(dtype) or op in DATA_MOVEMENT_OPS

    def supports_storage(self, op: Op, name: str, dtype: DType, stored: DType) -> bool:
        if op is ph.max_pool_grad_from_indices.op:
            return name == "indices" and stored.kind == "u"
        return not op.structured or op in _CONVERTING_COPY_OPS

    def prepare(self, call: Call) -> Kernel:
        from phloem_simd.kernels import launcher

        get_thread_count()  # raises if the setting is invalid
        kernel: Kernel | None = launcher.call_compiler(self._prepare_in_family, call)
        return kernel or launcher.SingleTaskKernel(call)

    def _prepare_in_family(self, call: Call) -> Any:
        prepare_kernel = getattr(get_kernel_module(call.op), "prepare_kernel", None)
        return prepare_kernel and prepare_kernel(call, self)

    def bind(self, kernel: Kernel, arguments: Sequence[Any]) -> Launch:
        bind_arguments = getattr(kernel, "bind_arguments", None)
        return bind_arguments(arguments) if bind_arguments else super().bind(kernel, arguments)

    def shortcut(self, op: Op, location: Location) -> Shortcut:
        from phloem_simd.shortcut import CompiledShortcut

        return CompiledShortcut(op)
