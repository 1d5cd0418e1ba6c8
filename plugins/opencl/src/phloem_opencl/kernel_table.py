"""The ops that the backend supports, and the function that prepares the kernel of each."""

from collections.abc import Callable
from functools import partial
from typing import cast

import phloem as ph
from phloem.plugin import (
    COPY_OPS,
    DATA_MOVEMENT_OPS,
    Backend,
    Call,
    Decline,
    DType,
    Kernel,
    KernelTable,
    Op,
    copying_kernel,
    is_float,
)
from phloem_opencl import elementwise, pooling, rows
from phloem_opencl.device import Device
from phloem_opencl.discovery import list_devices

_STRUCTURED: KernelTable[Callable[[Call, Device], Kernel]] = KernelTable(
    {
        (ph.contiguous, ph.contiguous_grad, ph.cast, ph.cast_grad): elementwise.prepare_copy,
        ph.argmax: rows.prepare_argmax,
        ph.max_pool: partial(pooling.prepare_forward, is_max=True),
        ph.avg_pool: partial(pooling.prepare_forward, is_max=False),
        ph.max_pool_grad: partial(pooling.prepare_gradient, is_max=True),
        ph.avg_pool_grad: partial(pooling.prepare_gradient, is_max=False),
    }
)


def supports_op(op: Op, dtype: DType) -> bool:
    """Return whether some device has a kernel for `op` in `dtype`."""
    has_kernel = not op.structured or op in _STRUCTURED or op in COPY_OPS
    if not has_kernel or not (is_float(dtype) or op in DATA_MOVEMENT_OPS):
        return False
    return any(device.can_compute_in(dtype) for device in list_devices())


def prepare_kernel(call: Call, backend: Backend) -> Kernel:
    """Return the kernel of a supported call, or raise `Decline` if its device cannot run it."""
    device, op = cast(Device, call.location), call.op
    if not device.can_compute_in(call.dtype, *call.dtypes, *call.result_dtypes):
        raise Decline(f"{device} has no float64")
    if not op.structured:
        prepare_formula = elementwise.prepare_kernel if op.elementwise else rows.prepare_kernel
        return prepare_formula(call, device)
    if op in _STRUCTURED:
        return _STRUCTURED[op](call, device)
    return copying_kernel(call, backend, device.assign)
