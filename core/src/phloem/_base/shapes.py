"""Shapes and axes."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from phloem._base.errors import DTypeError, IndexingError, format_short_repr

Shape: TypeAlias = tuple[int, ...]
_SEQUENCES = (tuple, list)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that `shapes` broadcast to, or None if they do not."""
    if len(shapes) == 1:
        return shapes[0]
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length not in (1, result[axis]):
                return None
    return tuple(result)


def normalise_axes(axis: Any, shape: Shape) -> tuple[int, ...]:
    """The axes as non-negative ints, in the order given. None means all of them."""
    if axis is None:
        return tuple(range(len(shape)))
    if type(axis) is int and -len(shape) <= axis < len(shape):
        return (axis % len(shape),)
    requested = axis if isinstance(axis, _SEQUENCES) else (axis,)
    if {*map(type, requested)} == {int} and len({*requested} & {*range(len(shape))}) == len(
        requested
    ):
        return tuple(requested)
    try:
        axes = [operator.index(index) for index in requested if not isinstance(index, bool)]
    except TypeError:
        axes = []
    if len(axes) != len(requested):
        raise DTypeError(f"axis must be an int or a tuple of ints, not {format_short_repr(axis)}")
    rank = max(len(shape), 1)  # a 0-d array is a row of one element
    for index in axes:
        if not -rank <= index < rank:
            raise IndexingError(
                f"axis {format_short_repr(index)} is out of range for shape {shape}: "
                f"use {-rank} to {rank - 1}"
            )
    if len({index % rank for index in axes}) != len(axes):
        raise IndexingError(f"axis {axis} names an axis of shape {shape} twice: name it once")
    return tuple(index % rank for index in axes if shape)


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    """`shape` without `axes`, or with them as 1."""
    if keepdims:
        return tuple([1 if axis in axes else length for axis, length in enumerate(shape)])
    return tuple([length for axis, length in enumerate(shape) if axis not in axes])
