"""The fewest loops that visit a call's elements, for backends that compile their kernels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from phloem._backends.call import Call
from phloem._base.layout import Layout
from phloem._base.shapes import Shape
from phloem.formula import Role

_PER_CHANNEL, _PER_ROW = Role.PER_CHANNEL, Role.PER_ROW  # an enum's attributes are slow to read


class Loop(NamedTuple):
    """One loop. `strides` has each array's step in elements: the operands', then the outputs'."""

    length: int
    strides: tuple[int, ...]


class Loops(NamedTuple):
    """Loops from the outermost to the innermost. None has length 1, so either list may be empty."""

    kept: tuple[Loop, ...]
    """Over the rows, or over the elements of an elementwise op."""
    reduced: tuple[Loop, ...]
    """Over the elements of one row. In C order if the formula uses `row_index`."""

    @property
    def across(self) -> bool:
        """Whether the stride between rows is smaller than that along a row, where neither is 0."""
        if not (self.kept and self.reduced):
            return not self.reduced
        steps = zip(self.kept[-1].strides, self.reduced[-1].strides, strict=True)
        return next((abs(down) < abs(along) for down, along in steps if down and along), False)


def loops(call: Call, strides: Sequence[Sequence[int]]) -> Loops:
    """Broadcast, reorder and merge the axes of a call to a formula.

    Parameters
    ----------
    call
        A call of an op that is not structured.
    strides
        The byte strides of each array operand (numbers left out), and then of each output.
    """
    op, space = call.op, call.space
    axes = call.options.get("axis", ())
    all_axes = range(len(space))
    row_axes: Sequence[int] = all_axes
    if not (op.elementwise or call.options.get("keepdims")):
        row_axes = [axis for axis in all_axes if axis not in axes]
    shapes = (*call.shapes, *call.result_shapes)
    dtypes = call.dtypes + call.result_dtypes

    steps = [[0] * len(strides) for _ in space]
    index, leader = 0, None
    for shape, role, dtype in zip(shapes, op.array_roles, dtypes, strict=True):
        if shape is None:
            continue
        spanned = (1,) if role is _PER_CHANNEL else row_axes if role is _PER_ROW else all_axes
        byte_strides, itemsize = strides[index], dtype.itemsize
        for back in range(-min(len(spanned), len(shape)), 0):
            if shape[back] > 1:
                steps[spanned[back]][index] = byte_strides[back] // itemsize
        if leader is None and shape == space:
            leader = index
        index += 1
    if index != len(strides):
        raise ValueError(f"`strides` has {len(strides)} items, but the call has {index} arrays")
    if op.elementwise:
        return _order_loops(space, steps, axes, -1)
    return _order_loops(space, steps, axes, leader or 0, reorder_rows=not op.uses_row_index)


def loops_over(shape: Shape, arrays: Sequence[Layout], axes: Sequence[int] = ()) -> Loops:
    """Like `loops`, for a copy or any other kernel.

    Parameters
    ----------
    shape
        The indices to visit.
    arrays
        Layouts that broadcast to `shape`. Strides keep the unit that they come in.
    axes
        The axes along which rows lie. The loops follow the first array through memory if there are
        any, and otherwise the last.

    >>> loops_over((2, 3, 4), [Layout((4,), (1,)), Layout.contiguous((2, 3, 4))]).kept
    (Loop(length=6, strides=(0, 4)), Loop(length=4, strides=(1, 1)))
    """
    steps = [[0] * len(arrays) for _ in shape]
    for index, array in enumerate(arrays):
        for back in range(-min(len(shape), len(array.shape)), 0):
            if array.shape[back] > 1:
                steps[back][index] = array.strides[back]
    return _order_loops(shape, steps, axes, 0 if axes else -1)


def _order_loops(
    space: Shape,
    steps: list[list[int]],
    axes: Sequence[int],
    leader: int,
    reorder_rows: bool = True,
) -> Loops:
    """Order the loops by the strides of the array at index `leader`, the largest first."""
    kept: list[Loop] = []
    reduced: list[Loop] = []
    for axis, length in enumerate(space):
        if length != 1:
            (reduced if axis in axes else kept).append(Loop(length, tuple(steps[axis])))
    for nest in (kept, reduced) if reorder_rows else (kept,):
        if len(nest) > 1:
            nest.sort(key=lambda loop: -abs(loop.strides[leader]))
    return Loops(merged(kept), merged(reduced) if reduced else ())


def merged(nest: Iterable[Loop]) -> tuple[Loop, ...]:
    """The fewest loops that take the same steps as `nest`, in the same order."""
    result: list[Loop] = []
    for loop in nest:
        if result and result[-1].strides == tuple([step * loop.length for step in loop.strides]):
            result[-1] = Loop(result[-1].length * loop.length, loop.strides)
        elif loop.length != 1:
            result.append(loop)
    return tuple(result)
