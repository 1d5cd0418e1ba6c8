"""The `native` backend: every op and dtype, in NumPy alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from phloem.plugin import (
    COPY_OPS,
    DATA_MOVEMENT_OPS,
    HOST,
    Backend,
    Call,
    DType,
    Kernel,
    Launch,
    Op,
    copying_kernel,
    hookimpl,
    is_float,
    use_ieee_mode,
)

__version__ = "0.1.0"
PHLOEM_API_VERSION = 1
_MAX_BACKUP_BYTES = 1 << 16
"""For kernels whose temporaries are small. A larger backup costs more than deferring signals."""


@dataclass(frozen=True, slots=True)
class _StructuredKernel:
    run: Kernel
    atomic: bool

    def __call__(self, *arguments: Any) -> object:
        return self.run(*arguments)


class Native(Backend):
    """The reference backend. Kernels are imported on first use, which keeps discovery fast."""

    multiple_outputs = True
    has_row_index = True

    def supports(self, op: Op, dtype: DType) -> bool:
        from phloem_native.structured import KERNELS

        return not op.structured or op in KERNELS or op in COPY_OPS

    def supports_storage(self, op: Op, name: str, dtype: DType, stored: DType) -> bool:
        if op.structured:
            return op in COPY_OPS and op in DATA_MOVEMENT_OPS
        return name in op.operands or is_float(stored)  # an integer output would need saturation

    def prepare(self, call: Call) -> Kernel:
        from phloem_native import elementwise, rowwise, structured

        if call.op in COPY_OPS:
            return use_ieee_mode(copying_kernel(call, self, HOST.assign))
        if not call.op.structured:
            module = elementwise if call.op.elementwise else rowwise
            return use_ieee_mode(module.prepare_kernel(call))
        kernel = use_ieee_mode(structured.prepare_kernel(call))
        return _StructuredKernel(kernel, call.op in structured.SINGLE_WRITE_OPS)

    def bind(self, kernel: Kernel, arguments: Sequence[Any]) -> Launch:
        """NumPy allocates as it computes, so a kernel can run out of memory between two writes."""
        if type(kernel) is _StructuredKernel:
            return Launch(partial(kernel.run, *arguments), kernel.atomic, needs_backup=True)
        is_small = arguments[-1].nbytes <= _MAX_BACKUP_BYTES
        return Launch(partial(kernel, *arguments), needs_backup=is_small)


@hookimpl
def phloem_backends() -> list[Backend]:
    return [Native("native", version=f"{__version__} (NumPy {np.__version__})", strided=True)]
