"""The copies that a call makes within its location, because a kernel cannot take an array as is."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from phloem._backends.call import Call
from phloem._backends.interface import Decline
from phloem._base.dtypes import DType, is_float, to_native_order
from phloem._base.errors import LocationError
from phloem._base.layout import Layout
from phloem._device.host import HOST
from phloem._device.location import Aliasing, Array, LazyLocation
from phloem._dispatch.decomposition import list_converted_operands
from phloem._dispatch.operands import ArrayOperand, NumberOperand, Operand, TensorOperand
from phloem._dispatch.placement import prepare_kernel
from phloem._dispatch.plan import Plan
from phloem._schema.function_table import FUNCTIONS
from phloem._tensor.transfer import copy_array

_MIN_CAST_KERNEL_SIZE = 1 << 14


class Conversion(NamedTuple):
    """One copy within a location: the argument's name, why the kernel needs it, and its size."""

    name: str
    reason: str
    nbytes: int


def find_incompatibility(plan: Plan, array: Array, dtype: DType) -> str:
    """Why the kernel cannot take `array` as an array of `dtype`, and the fix, or "" if it can."""
    placement = plan.placement
    if array.dtype != dtype:
        return _describe_dtypes(array.dtype, dtype)
    if not placement.call.location.is_regular(array):
        return "is not aligned: copy it"
    if not (placement.backend.strided or array.flags.c_contiguous):
        return _describe_strides(plan)
    return ""


def find_output_incompatibility(plan: Plan, index: int, out: Array, arrays: Sequence[Array]) -> str:
    """Like `find_incompatibility`, for output `index` of a call that reads `arrays`."""
    call = plan.placement.call
    for array in arrays:
        aliasing = call.location.aliasing(array, out)
        if aliasing is Aliasing.PARTIAL:
            return "overlaps part of an operand: use separate arrays"
        if aliasing is Aliasing.SAME and not call.op.in_place:
            return f"is an operand, and {call.op.name} cannot work in place: use separate arrays"
    return find_incompatibility(plan, out, call.result_dtypes[index])


def _describe_dtypes(actual: DType, expected: DType) -> str:
    return f"has dtype {actual} where the kernel takes {expected}: convert it"


def _describe_strides(plan: Plan) -> str:
    return f"is not contiguous, as {plan.placement.backend.name} needs: copy it"


def convert_array(plan: Plan, array: Array, dtype: DType) -> Array:
    """A C-contiguous copy. NumPy converts 16-bit floats one by one, so a backend may do better."""
    backend, location = plan.placement.backend, plan.placement.call.location
    source = to_native_order(array.dtype)
    if (
        location is HOST
        and array.size >= _MIN_CAST_KERNEL_SIZE
        and source != dtype
        and is_float(source)
        and is_float(dtype)
        and not find_incompatibility(plan, array, source)
    ):
        key = (array.shape, source, dtype)
        if key not in plan.cast_kernels:
            kernel, op = None, FUNCTIONS["cast"].op
            with suppress(Decline):
                call = Call(op, source, (array.shape,), {"dtype": dtype}, array.shape, HOST)
                kernel = prepare_kernel(backend, call) if backend.supports(op, dtype) else None
            plan.cast_kernels[key] = kernel
        if kernel := plan.cast_kernels[key]:
            converted = HOST.empty(array.shape, dtype)
            backend.bind(kernel, [array, dtype, converted]).run()
            return converted
    return copy_array(location, array, dtype)


def list_conversions(
    plan: Plan, operands: Sequence[Operand], targets: Sequence[ArrayOperand]
) -> Iterator[Conversion]:
    """The copies that the executor would make for a kernel, apart from transfers."""
    call = plan.placement.call
    if plan.placement.kernel is None:
        return
    op, location = call.op, call.location
    has_buffers = not isinstance(location, LazyLocation)
    arrays = []
    slots = op.slots(len(call.shapes))
    for (name, _), operand, dtype in zip(slots, operands, call.dtypes, strict=False):
        if not isinstance(operand, ArrayOperand) or type(operand) is NumberOperand:
            continue
        if has_buffers and location in operand.locations:
            arrays.append(operand.read_array(location, {}))
            reason = find_incompatibility(plan, arrays[-1], dtype)
        else:
            reason = _predict_incompatibility(plan, operand, operand.dtype, dtype)
        if reason:
            yield Conversion(name, reason, math.prod(operand.shape) * dtype.itemsize)
    for index, (shape, dtype) in enumerate(
        zip(call.result_shapes, call.result_dtypes, strict=True)
    ):
        target = targets[index] if targets else None
        if target and target.can_open_in_place(location):
            reason = find_output_incompatibility(
                plan, index, target.open_array(location, {})[1], arrays
            )
        else:
            reason = _predict_incompatibility(plan, target, plan.result_dtypes[index], dtype)
        if reason:
            yield Conversion(op.get_out_name(index), reason, math.prod(shape) * dtype.itemsize)


def list_step_conversions(plan: Plan, operands: Sequence[Any]) -> Iterator[Conversion]:
    """The operands that the steps of a decomposition would convert to another dtype."""
    call = plan.placement.call
    slots = call.op.slots(len(call.shapes))
    for index, shape, dtype in list_converted_operands(operands, plan.options, call):
        reason = _describe_dtypes(operands[index].dtype, dtype)
        yield Conversion(slots[index][0], reason, math.prod(shape) * dtype.itemsize)


def _predict_incompatibility(
    plan: Plan, operand: ArrayOperand | None, actual: DType, expected: DType
) -> str:
    """`find_incompatibility` for an array that is still to be transferred or allocated."""
    if to_native_order(actual) != expected:
        return _describe_dtypes(actual, expected)
    if isinstance(operand, TensorOperand) and not plan.placement.backend.strided:
        layout = operand.tensor._get_layout()
        if not Layout.contiguous(layout.shape).matches(layout._replace(offset=0)):
            return _describe_strides(plan)
    return ""


def check_plain(plan: Plan, operands: Sequence[Operand], targets: Sequence[ArrayOperand]) -> None:
    """Raise if the executor would have to transfer or copy an operand or an output."""
    call = plan.placement.call
    op, location = call.op, call.location
    absent = [
        name
        for (name, _), operand in zip(op.slots(len(call.shapes)), operands, strict=False)
        if isinstance(operand, ArrayOperand) and type(operand) is not NumberOperand
        if location not in operand.locations
    ]
    absent += [
        op.get_out_name(i) for i, t in enumerate(targets) if not t.can_open_in_place(location)
    ]
    if absent:
        name = absent[0]
        reason = f"is not ready on {location}: use a Tensor and sync({location.name!r}) it"
    elif conversion := next(list_conversions(plan, operands, targets), None):
        name, reason, _ = conversion
    else:
        return
    raise LocationError(
        f"plain would have to copy `{name}`, which {reason}, or call the managed form"
    )
