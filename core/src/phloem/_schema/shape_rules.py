"""Shape rules: what operands and options must satisfy, and the shape of the result."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from phloem._base.errors import (
    DTypeError,
    ParameterError,
    ShapeError,
    format_short_repr,
)
from phloem._base.shapes import Shape, broadcast_shapes, normalise_axes, reduced_shape
from phloem._schema.op import Checked, Op, Rule

Axis: TypeAlias = int | Sequence[int] | None
Shapes: TypeAlias = Sequence[Shape | None]


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_):
        raise DTypeError(f"{name} must be True or False, not {format_short_repr(value)}")
    return bool(value)


def as_int(name: str, value: Any, minimum: int, limit: int = 2**31) -> int:
    """`value` as an int from `minimum` up to, but not including, `limit`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise DTypeError(f"{name} must be an int, not {format_short_repr(value)}")
    if not minimum <= value < limit:
        raise ParameterError(
            f"{name} must be from {minimum} to {limit - 1}, not {format_short_repr(value)}"
        )
    return int(value)


def as_ints(name: str, value: Any, count: int, minimum: int, limit: int = 2**31) -> tuple[int, ...]:
    """An int for each of `count` axes, from one for all of them or one each."""
    values = value if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count:
        raise ShapeError(
            f"{name} is {format_short_repr(value)}, but needs one value, or {count}: one per axis"
        )
    return tuple(as_int(name, item, minimum, limit) for item in values)


def as_real(name: str, value: Any) -> float:
    """`value` as a finite float."""
    if not isinstance(value, int | float | np.integer | np.floating):
        raise DTypeError(f"{name} must be a real number, not {format_short_repr(value)}")
    if not -1e308 < (value.item() if isinstance(value, np.generic) else value) < 1e308:
        raise ParameterError(f"{name} must be finite, not {format_short_repr(value)}")
    return float(value)


def freeze_option(option: Any) -> Any:
    """An option or a scalar as it is now, whatever its owner does to it later."""
    if isinstance(option, list | tuple):
        return tuple(map(freeze_option, option))
    return option.copy() if isinstance(option, np.ndarray) else option


def normalise_axis(axis: Any, shape: Shape) -> int:
    """A single axis of `shape`, as a non-negative int."""
    if not shape:
        raise ShapeError("a 0-d array has no axis: reshape it to (1,)")
    if axis is None or isinstance(axis, tuple | list):
        raise DTypeError(f"axis must be one int, not {format_short_repr(axis)}")
    return normalise_axes(axis, shape)[0]


def check_shape(name: str, shape: Shape | None, expected: Shape, what: str) -> None:
    """Raise unless the operand `name` is a number or has the shape of `what`."""
    if shape is not None and shape != expected:
        raise ShapeError(f"{name} has shape {shape}, but must match {what}: {expected}")


def same_shape_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    """The rule of an op whose operands and result all have one shape."""
    for name, other in zip(op.operands[1:], shapes[1:], strict=True):
        check_shape(name, other, shapes[0] or (), op.operands[0])
    return shapes[0] or (), options


def gradient_rule(forward: Rule) -> Rule:
    """The rule of `NAME_grad(x, dy, ...)`, from that of `NAME(x, ...)`."""

    def check_gradient_call(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
        shape, options = forward(op.forward or op, [shapes[0], *shapes[2:]], options)
        check_shape("dy", shapes[1] or (), shape, "the forward result")
        return shapes[0] or (), options

    return check_gradient_call


def elementwise_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    operand_shapes = [shape or () for shape in shapes]
    shape = broadcast_shapes(operand_shapes)
    if shape is None:
        names = [f"`{name}`" for name, _ in op.slots(len(shapes))]
        raise ShapeError(
            f"shapes {' and '.join(map(str, operand_shapes))} do not broadcast together, "
            f"for {' and '.join(names)}: "
            "counting from the last axis, lengths must be equal or 1"
        )
    return op.pack_results([shape] * len(op.outputs)), options


def rowwise_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = shapes[0] or ()
    axes = tuple(sorted(normalise_axes(options["axis"], shape)))
    keepdims = as_flag("keepdims", options.get("keepdims", False))
    rows = reduced_shape(shape, axes, keepdims)
    for name, other in zip(op.operands[1:], shapes[1:], strict=True):
        if name not in op.per_row:
            check_shape(name, other, shape, op.operands[0])
        elif broadcast_shapes([other or (), rows]) != rows:
            raise ShapeError(f"{name} has shape {other}, but needs one value per row: {rows}")
    checked = {"axis": axes, "keepdims": keepdims}
    normalised = {name: checked.get(name, value) for name, value in options.items()}
    return op.pack_results(
        [rows if reduced else shape for reduced in op.reduced_outputs]
    ), normalised
