"""The memory `cuda` and the backends `cuda` and `cudnn`.

Every program that uses phloem imports this module, so CuPy is imported only when a GPU is used.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from phloem import BackendError
from phloem.plugin import (
    COPY_OPS,
    DATA_MOVEMENT_OPS,
    Backend,
    Call,
    Decline,
    DType,
    Kernel,
    Launch,
    Location,
    Memory,
    Op,
    Shortcut,
    copying_kernel,
    is_float,
)
from phloem_cuda.installation import require_cupy

if TYPE_CHECKING:
    from phloem_cuda.runtime.gpu import Gpu


class CudaMemory(Memory):
    """Every GPU that is visible to CUDA."""

    name = "cuda"
    _gpus: Sequence["Gpu"] = ()

    def locations(self) -> Sequence["Gpu"]:
        if not self._gpus:
            require_cupy()
            from phloem_cuda.runtime.gpu import get_gpus

            self._gpus = get_gpus()
        return self._gpus

    def locate(self, value: object) -> Location | None:
        if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
            return self.locations()[value.data.device_id]  # type: ignore[attr-defined]
        return None

    def current(self) -> Location:
        gpus = self.locations()
        from phloem_cuda.runtime.gpu import get_current_index

        return gpus[get_current_index()]


@cache
def _import_bind_kernel() -> Callable[[Kernel, Sequence[Any]], Launch]:
    """An import statement in `bind` itself would cost a microsecond per call."""
    from phloem_cuda.runtime.bound_launch import bind_kernel

    return bind_kernel


class _GpuBackend(Backend):
    def bind(self, kernel: Kernel, arguments: Sequence[Any]) -> Launch:
        return _import_bind_kernel()(kernel, arguments)


class CudaBackend(_GpuBackend):
    """Kernels compiled from the ops' formulas, and dedicated kernels for structured ops."""

    library_products = True
    multiple_outputs = True
    has_row_index = True

    def probe(self) -> None:
        from phloem_cuda.codegen.compiler import select_target

        select_target(max(gpu.architecture for gpu in CudaMemory().locations()))

    def supports(self, op: Op, dtype: DType) -> bool:
        if not op.structured:
            return is_float(dtype)
        from phloem_cuda.ops.table import KERNELS

        return (op in KERNELS or op in COPY_OPS) and (is_float(dtype) or op in DATA_MOVEMENT_OPS)

    def supports_storage(self, op: Op, name: str, dtype: DType, stored: DType) -> bool:
        return not op.structured

    def prepare(self, call: Call) -> Kernel:
        from phloem_cuda.codegen.compiler import select_target
        from phloem_cuda.runtime.kernel import FormulaKernel

        try:
            select_target(cast("Gpu", call.location).architecture)
        except BackendError as error:  # an older GPU beside one that passed the probe
            raise Decline(f"cannot run on {call.location}: {error}") from None
        if not call.op.structured:
            return FormulaKernel(call)
        if call.op in COPY_OPS:
            return copying_kernel(call, self, call.location.assign)
        from phloem_cuda.ops.table import KERNELS

        return KERNELS[call.op](call)

    def shortcut(self, op: Op, location: Location) -> Shortcut | None:
        from phloem_cuda.runtime.shortcut import LaunchShortcut

        if len(op.outputs) > 1:
            return None
        return cast(Shortcut, LaunchShortcut(op, cast("Gpu", location)))


class CudnnBackend(_GpuBackend):
    """The ops that cuDNN has, with cuDNN's accuracy."""

    approximate = True

    def probe(self) -> None:
        from phloem_cuda.libraries.cudnn.library import CUDNN

        CUDNN.load_library()

    def supports(self, op: Op, dtype: DType) -> bool:
        from phloem_cuda.libraries.cudnn.table import KERNELS

        return op in KERNELS and dtype.name in ("float16", "float32", "float64")

    def prepare(self, call: Call) -> Kernel:
        from phloem_cuda.libraries.cudnn.table import KERNELS

        return KERNELS[call.op](call)
