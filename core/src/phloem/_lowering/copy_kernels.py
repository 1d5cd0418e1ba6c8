"""The ops that only move elements, for any backend that can copy between strided arrays."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from phloem import ops
from phloem._backends.call import Call
from phloem._backends.interface import Backend, Decline, Kernel
from phloem._device.host import HOST
from phloem._device.location import Aliasing, Array
from phloem._lowering.kernel_table import KernelTable
from phloem.ops.views import make_strided_index, make_unpad_index

Assign: TypeAlias = Callable[[Array, Array], object]


def copying_kernel(call: Call, backend: Backend, assign: Assign) -> Kernel:
    """The kernel of one of `COPY_OPS`, for a `strided` backend whose arrays take basic indices.

    Parameters
    ----------
    call
        The call to make a kernel for.
    backend
        Its `add` is used for `sum_nd_strided`.
    assign
        `assign(source, target)` works like `Location.assign`, which will do.

    Raises
    ------
    Decline
        If `call.op` is not one of `COPY_OPS`, even though it may have the name of one.
    """
    if call.op not in _FACTORIES:
        raise Decline(f"has no kernel for this {call.op.name}, which is not phloem's")
    return _FACTORIES[call.op](call, backend, assign)


def _make_copy_kernel(call: Call, backend: Backend, assign: Assign) -> Kernel:
    source_index = len(call.shapes) - 1
    return lambda *arguments: assign(arguments[source_index], arguments[-1])


def _make_concat_kernel(call: Call, backend: Backend, assign: Assign) -> Kernel:
    axis = call.options["axis"]
    ends = itertools.accumulate((shape or ())[axis] for shape in call.shapes)
    indices = [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise((0, *ends))]

    def copy_operands(*arguments: Any) -> None:
        for array, index in zip(arguments, indices, strict=False):
            if array.size:
                assign(array, arguments[-1][index])

    return copy_operands


def _make_strided_sum_kernel(call: Call, backend: Backend, assign: Assign) -> Kernel:
    shape, location = call.shapes[0] or (), call.location
    add = backend.prepare(Call(ops.add.op, call.dtype, (shape, shape), {}, shape, location))

    def add_strided(src: Array, dst: Array, strides: Any, out: Array) -> None:
        if location.aliasing(src, out) is Aliasing.SAME:  # so that every stride is 1
            add(src, dst, out)
            return
        if location.aliasing(dst, out) is not Aliasing.SAME:
            assign(dst, out)
        view = out[make_strided_index(strides)]
        add(view, src, view)

    return add_strided


def _make_scatter_kernel(call: Call, backend: Backend, assign: Assign) -> Kernel:
    make_index = make_strided_index if call.op is ops.nd_strided_grad.op else make_unpad_index
    zero = np.zeros((), call.dtype)
    if call.location is not HOST:
        call.location.upload(zero, zero := call.location.empty((), call.dtype))

    def scatter_gradient(x: Array, dy: Array, amounts: Any, out: Array) -> None:
        assign(zero, out)
        if dy.size:
            assign(dy, out[make_index(amounts)])

    return scatter_gradient


_FACTORIES: KernelTable[Callable[[Call, Backend, Assign], Kernel]] = KernelTable(
    {
        (ops.contiguous, ops.contiguous_grad, ops.cast, ops.cast_grad): _make_copy_kernel,
        ops.concat: _make_concat_kernel,
        ops.sum_nd_strided: _make_strided_sum_kernel,
        (ops.nd_strided_grad, ops.unpad_grad): _make_scatter_kernel,
    }
)
COPY_OPS = frozenset(_FACTORIES)
"""The ops that `copying_kernel` makes."""
COPIES = frozenset(op.name for op in COPY_OPS)
"""The names of `COPY_OPS`."""
DATA_MOVEMENT_OPS = COPY_OPS - {ops.sum_nd_strided.op} | {ops.embedding.op, ops.take_along_axis.op}
"""The ops that do no arithmetic, so that one kernel can serve integers and booleans too."""
