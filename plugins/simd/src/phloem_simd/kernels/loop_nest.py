"""Loop nests for structured ops, and work items that are patches of the two innermost loops."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from phloem.plugin import Call, Loop, Shape, ceil_div, merged
from phloem_simd.codegen.ir import Value
from phloem_simd.runtime.task_abi import Fields, Task, get_trip_count


def to_element_strides(shape: Shape, strides: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Byte `strides` in elements. An axis of length 1 gets 0, so that it broadcasts."""
    return tuple(s // itemsize if n > 1 else 0 for n, s in zip(shape, strides, strict=True))


def get_element_strides(call: Call, strides: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """`to_element_strides` of each array operand and output of `call`."""
    arrays = zip(call.shapes + call.result_shapes, call.dtypes + call.result_dtypes, strict=True)
    sized = [(shape, dtype.itemsize) for shape, dtype in arrays if shape is not None]
    return [
        to_element_strides(shape, byte_strides, size)
        for (shape, size), byte_strides in zip(sized, strides, strict=True)
    ]


def make_axis_loops(shape: Shape, *arrays: Sequence[int]) -> list[Loop]:
    """A loop for each axis of `shape`, from the element strides of each of `arrays`."""
    return [Loop(length, tuple(strides)) for length, *strides in zip(shape, *arrays, strict=True)]


def merge_loops(nest: Iterable[Loop], leader: int = -1) -> list[Loop]:
    """The fewest loops that visit the elements of `nest`, in the memory order of array `leader`."""
    return list(merged(sorted(nest, key=lambda loop: -abs(loop.strides[leader]))))


def partition_into_patches(
    outer: list[Loop], rows: Loop, columns: Loop, height: int, width: int
) -> tuple[Fields, int]:
    """The fields that `iterate_patches` loads, and the number of work items."""
    down, across = ceil_div(rows.length, height), ceil_div(columns.length, width)
    fields: Fields = {"outer": outer, "rows": rows, "columns": columns}
    fields |= {"height": height, "width": width, "patches_down": down, "patches_across": across}
    return fields, get_trip_count(outer) * down * across


class Patch(NamedTuple):
    """The rows and columns of one work item."""

    top: Value
    left: Value
    height: Value
    width: Value
    corners: list[Value]
    """Each array's element at the top left."""


def iterate_patches(task: Task) -> Iterator[Patch]:
    """Loop over the patches of a task's work items."""
    (rows, down), (columns, across) = task.load_loop("rows"), task.load_loop("columns")
    height, width = task.load_field("height"), task.load_field("width")
    with task.code.for_range(task.first, task.last) as item:
        patch_row = item // task.load_field("patches_across")
        top = patch_row % task.load_field("patches_down") * height
        left = item % task.load_field("patches_across") * width
        offsets = task.compute_offsets("outer", patch_row // task.load_field("patches_down"))
        layouts = zip(task.arrays, offsets, down, across, strict=True)
        corners = [array.offset_by(offset + top * a + left * b) for array, offset, a, b in layouts]
        yield Patch(top, left, (rows - top).min(height), (columns - left).min(width), corners)
