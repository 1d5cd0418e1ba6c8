"""OpenCL devices: the locations `opencl:N`, and the backend `opencl`.

Every program that uses phloem imports this module, so PyOpenCL is imported only on first use.
"""

import sys
from collections.abc import Sequence
from typing import Any

from phloem.plugin import (
    DATA_MOVEMENT_OPS,
    Backend,
    Call,
    DType,
    Kernel,
    Launch,
    Location,
    Memory,
    Op,
    hookimpl,
)

__version__ = "0.1.0"
PHLOEM_API_VERSION = 1


class Devices(Memory):
    """Every device of every OpenCL platform, the GPUs first."""

    name = "opencl"

    def locations(self) -> Sequence[Location]:
        from phloem_opencl.discovery import list_devices

        return list_devices()

    def locate(self, value: object) -> Location | None:
        if isinstance(value, getattr(sys.modules.get("phloem_opencl.array"), "DeviceArray", ())):
            return value.device  # type: ignore[attr-defined, no-any-return]
        return None


class OpenCL(Backend):
    """Kernels generated from the ops' formulas, and dedicated ones for pooling and argmax."""

    multiple_outputs = True
    has_row_index = True

    def supports(self, op: Op, dtype: DType) -> bool:
        from phloem_opencl.kernel_table import supports_op

        return supports_op(op, dtype)

    def supports_storage(self, op: Op, name: str, dtype: DType, stored: DType) -> bool:
        return not op.structured or op in DATA_MOVEMENT_OPS  # loads and stores convert any dtype

    def prepare(self, call: Call) -> Kernel:
        from phloem_opencl.kernel_table import prepare_kernel

        return prepare_kernel(call, self)

    def bind(self, kernel: Kernel, arguments: Sequence[Any]) -> Launch:
        bind_arguments = getattr(kernel, "bind", None)  # a `BindableKernel` has it
        if bind_arguments is None:
            return super().bind(kernel, arguments)
        return Launch(bind_arguments(*arguments), atomic=True)


@hookimpl
def phloem_memories() -> list[Memory]:
    return [Devices()]


@hookimpl
def phloem_backends() -> list[Backend]:
    return [OpenCL("opencl", memory="opencl", priority=5, version=__version__, strided=True)]
