"""From a call's operands to a checked plan. Nothing here reads an array's values."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from phloem._backends.call import Call
from phloem._backends.interface import Backend, Kernel
from phloem._backends.selection import Selection
from phloem._base.dtypes import FLOAT64, DType, compute_dtype, to_native_order
from phloem._base.errors import DTypeError, ParameterError, ShapeError, format_short_repr
from phloem._base.shapes import Shape
from phloem._device.location import Location
from phloem._dispatch.arguments import infer_dtype
from phloem._dispatch.decomposition import plan_decomposition
from phloem._dispatch.operands import ArrayOperand, Operand
from phloem._dispatch.placement import Placement, choose_backend
from phloem._schema.op import FIXED_DTYPES, Op
from phloem._schema.options import get_option_signature
from phloem.formula import Role

_MAX_FLOAT32_INDEX = 2**24


class Plan(NamedTuple):
    """How to run every call that has the same shapes, dtypes, locations and options."""

    placement: Placement
    result_dtypes: tuple[DType, ...]
    """What the caller gets. The kernel's are wider where narrowing an operand first would round."""
    options: tuple[Any, ...]
    prototype: int
    """The index of the operand whose kind of array the results take."""
    cast_kernels: dict[Hashable, Kernel | None]
    """The backend's kernels for the dtype conversions that the executor has needed."""


def make_plan_key(
    operands: Sequence[Operand], options: Sequence[Any], targets: Sequence[ArrayOperand]
) -> list[Hashable] | None:
    """What two calls must have in common to share a plan. None if an option is not a constant."""
    key: list[Any] = [get_option_signature(option) for option in options]
    if None in key:
        return None
    key.append(len(targets))
    for operand in (*operands, *targets):
        key.append(type(operand))
        if isinstance(operand, ArrayOperand):
            key += operand.shape, operand.dtype, operand.locations
    return key


def check_choices(op: Op, options: dict[str, Any]) -> None:
    """Raise if an option that has only a few allowed values has another."""
    for name, allowed in op.choices.items():
        value = options[name]
        if not any(isinstance(value, type(choice)) and value == choice for choice in allowed):
            raise ParameterError(f"{name} must be one of {allowed}, not {format_short_repr(value)}")


def make_plan(
    selection: Selection,
    op: Op,
    operands: Sequence[Operand],
    option_values: Sequence[Any],
    targets: Sequence[ArrayOperand],
    plain: bool,
) -> Plan:
    """Check a call, and choose its backend."""
    arrays = {i: item for i, item in enumerate(operands) if isinstance(item, ArrayOperand)}
    slots = op.slots(len(operands) - len(op.scalars))
    shapes = tuple([arrays[i].shape if i in arrays else None for i in range(len(slots))])
    options = dict(zip(op.options, option_values, strict=True))
    check_choices(op, options)
    result_shapes, options = op.infer_shapes(shapes, options)
    promoted, dtype = op.fixed_dtypes or (infer_dtype(op, operands),) * 2
    result_dtypes = op.infer_dtypes(promoted, options)
    if targets:
        _check_targets(op, targets, result_shapes, result_dtypes)
    stored = {
        index: to_native_order(array.dtype)
        for index, array in arrays.items()
        if slots[index][1] not in FIXED_DTYPES
    }
    if {*stored.values()} - {dtype}:
        dtype = compute_dtype(dtype)
    if op.uses_row_index and _get_row_length(shapes, options) > _MAX_FLOAT32_INDEX:
        dtype = FLOAT64
    mismatches = [(i, slots[i][0], actual) for i, actual in stored.items() if actual != dtype]
    if op.structured and Role.INDICES in op.roles:
        index = op.roles.index(Role.INDICES)
        if arrays[index].dtype != FIXED_DTYPES[Role.INDICES]:
            mismatches.append((index, slots[index][0], to_native_order(arrays[index].dtype)))
    if dtype is not promoted:
        pairs = zip(op.outputs, result_dtypes, op.infer_dtypes(dtype, options), strict=True)
        mismatches += [(i, name, a) for i, (name, a, b) in enumerate(pairs, len(slots)) if a != b]

    def make_call(backend: Backend, location: Location) -> Call:
        return Call(
            op,
            dtype,
            shapes,
            options,
            result_shapes[0],
            location,
            other_result_shapes=result_shapes[1:],
            stored_dtypes={
                index: actual
                for index, name, actual in mismatches
                if backend.supports_storage(op, name, dtype, actual)
            },
        )

    normalised = tuple([options[name] for name in op.options])
    placement = choose_backend(
        selection,
        op,
        make_call,
        partial(plan_decomposition, operands, normalised),
        [array.locations for array in arrays.values()],
        [target.locations for target in targets],
        plain,
    )

    def rank_prototype(index: int) -> tuple[bool, bool, int]:
        array = arrays[index]
        return array.rank > 1, placement.data_location in array.locations, array.rank

    return Plan(placement, result_dtypes, normalised, max(arrays, key=rank_prototype), {})


def _get_row_length(shapes: Sequence[Shape | None], options: dict[str, Any]) -> int:
    # A fused op's first operand may be broadcast along the rows.
    rank = max(len(shape or ()) for shape in shapes)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes if shape]
    return math.prod(max(shape[axis] for shape in padded) for axis in options["axis"])


def _check_targets(
    op: Op, targets: Sequence[ArrayOperand], shapes: Sequence[Shape], dtypes: Sequence[DType]
) -> None:
    for index, (target, shape, dtype) in enumerate(zip(targets, shapes, dtypes, strict=True)):
        if target.shape != shape:
            raise ShapeError(
                f"cannot write a result of shape {shape} to shape {target.shape}: "
                f"pass `{op.get_out_name(index)}` in the result's shape"
            )
        if to_native_order(target.dtype) != dtype:
            raise DTypeError(
                f"cannot write a result of dtype {dtype} to {target.dtype}: "
                f"pass `{op.get_out_name(index)}` in the result's dtype"
            )
