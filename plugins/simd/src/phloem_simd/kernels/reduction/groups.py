"""Locates a work item's rows in the arrays, and transposes short rows to and from the stack."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from phloem_simd.codegen.ir import Value, ValueLike
from phloem_simd.codegen.vectors import (
    CACHE_LINE,
    Format,
    Span,
    StridedPointer,
    StrideKind,
    concat_vectors,
    has_fast_masks,
    make_prefix_mask,
    split_vector,
    transpose_vectors,
)
from phloem_simd.kernels.reduction.partition import MAX_SHORT_LENGTH, SHORT_GROUP_ROWS, Variant
from phloem_simd.runtime.task_abi import Task


class Grid(NamedTuple):
    """A group's elements in one array."""

    base: Value
    format: Format
    stride_kind: StrideKind
    row_stride: ValueLike
    element_stride: ValueLike
    array: int | None = None
    """Its index in `Task.arrays`, unless it is on the stack."""

    def get_row(self, row: ValueLike) -> StridedPointer:
        """A pointer to the elements of `row`."""
        return StridedPointer(
            self.base, self.format, self.stride_kind, self.element_stride
        ).offset_by(self.row_stride * row)

    def get_column(self, element: Value) -> StridedPointer:
        """A pointer to element number `element` of every row."""
        return StridedPointer(self.base, self.format, self.stride_kind, self.row_stride).offset_by(
            element * self.element_stride
        )


class Group(NamedTuple):
    """The rows that one work item covers, and the range of their runs or elements.

    A run is the part of a row that the innermost reduced loop visits.
    """

    task: Task
    format: Format
    rows: Value
    runs: tuple[ValueLike, Value] | None
    start: ValueLike
    stop: Value

    def iterate_spans(self, unroll: int = 1) -> Iterator[Span]:
        """Loop over the rows in unmasked spans, of which the last may extend past the end."""
        lanes = self.format.lanes * unroll
        with self.task.code.for_range(0, self.rows, lanes) as index:
            yield Span(index, lanes)

    def mask_span(self, span: Span) -> Span:
        """`span`, masked to the rows that exist."""
        return span._replace(mask=make_prefix_mask(self.rows - span.start, span.lanes))

    @contextmanager
    def loop_over_runs(self) -> Iterator[tuple[ValueLike, Callable[[Grid], Grid]]]:
        """Loop over the runs. Yields a run's index, and a function that offsets a grid to it."""
        if self.runs is None:
            yield 0, lambda grid: grid
            return
        with self.task.code.for_range(*self.runs) as run:
            offsets = self.task.compute_offsets("runs", run)
            yield (
                run,
                lambda grid: grid._replace(base=grid.base.offset_by(offsets[grid.array or 0])),
            )

    def allocate_tile(self) -> Grid:
        """A stack array for a transposed group of short rows."""
        array_start = self.task.code.allocate_stack(
            self.format.computed, MAX_SHORT_LENGTH * SHORT_GROUP_ROWS
        )
        return Grid(array_start, self.format.working, StrideKind.ONE, 1, SHORT_GROUP_ROWS)


def locate_group(
    task: Task, formats: Sequence[Format], variant: Variant, item: Value
) -> tuple[Group, list[Grid]]:
    """The group that `item` covers, and its grid in each of the task's arrays."""
    (rows, per_row), (run, per_element) = task.load_loop("rows"), task.load_loop("run")
    width, segments = task.load_field("width"), task.load_field("segments")
    index = item // segments if variant.split else item
    group_count = (rows + width - 1) // width
    top = index % group_count * width
    offsets = task.compute_offsets("outer", index // group_count)
    grids = []
    for i, (array, format, kind) in enumerate(
        zip(task.arrays, formats, variant.stride_kinds, strict=True)
    ):
        base = array.as_pointer(format.stored).offset_by(offsets[i] + top * per_row[i])
        grids.append(Grid(base, format, kind, per_row[i], per_element[i], i))

    extent = task.load_field("run_count") if variant.nested else run
    start, stop = extent.constant_like(0), extent
    if variant.split:
        start = item % segments * task.load_field("segment")
        stop = (start + task.load_field("segment")).min(extent)
    covered = ((start, stop), 0, run) if variant.nested else (None, start, stop)
    format = next(format for format in formats if format.name != "bool")
    return Group(task, format, (rows - top).min(width), *covered), grids


def transpose_short_rows(group: Group, grid: Grid, tile: Grid, to_tile: bool, side: int) -> None:
    """Copy short rows into the columns of `tile`, or back, `side` columns at a time."""
    code, lanes = group.task.code, group.format.lanes
    full_rows = group.rows & -lanes
    with code.for_range(0, group.stop, side) as start, code.for_range(0, full_rows, lanes) as top:
        left = (
            start if has_fast_masks() else start.min(group.stop - side)
        )  # the last block overlaps
        mask = make_prefix_mask(group.stop - left, side) if has_fast_masks() else None
        row_span, span = Span(top.constant_like(0), side, mask), Span(top, lanes)
        columns = [tile.get_column(left + index) for index in range(side)]
        rows = [grid.get_row(top).offset_by(left)]
        while len(rows) < lanes:
            rows.append(rows[-1].offset_by(grid.row_stride))
        if to_tile:
            vectors = [
                concat_vectors([row.load(row_span) for row in rows[i::side]]) for i in range(side)
            ]
            for column, vector in zip(columns, transpose_vectors(vectors), strict=True):
                column.store(span, vector)
        else:
            pieces = [
                split_vector(v, side)
                for v in transpose_vectors(
                    [column_pointer.load(span) for column_pointer in columns]
                )
            ]
            for index, row in enumerate(rows):
                row.store(row_span, pieces[index % side][index // side])
    with code.if_then(full_rows < group.rows), code.for_range(0, group.stop) as element:
        remainder = Span(full_rows, lanes, make_prefix_mask(group.rows - full_rows, lanes))
        pointers = (
            grid._replace(stride_kind=StrideKind.ANY).get_column(element),
            tile.get_column(element),
        )
        source, target = pointers if to_tile else pointers[::-1]
        target.store(remainder, source.load(remainder))


def prefetch_next_group(group: Group, grid: Grid) -> None:
    """Prefetch the next group of short rows, if they are nearly contiguous."""
    code, extent = group.task.code, group.rows * grid.row_stride
    is_dense, increment = extent <= 2 * group.rows * group.stop, CACHE_LINE // grid.format.size
    with code.if_then(is_dense), code.for_range(extent, 2 * extent, increment) as index:
        grid.base.offset_by(index).prefetch()
