"""Vectorisation across planes, for the ops that slide a window.

Each lane processes a different plane, so a window's geometry is scalar arithmetic that does not
depend on the layout. Where planes are interleaved, as in a channels-last array, such a vector is
contiguous in the array. Otherwise a box of positions is copied to or from scratch space.
"""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from phloem.plugin import Loop
from phloem_simd.codegen.block_transpose import (
    RowBlock,
    iterate_overlapping_blocks,
    transpose_block,
)
from phloem_simd.codegen.ir import Value, ValueLike, Variable
from phloem_simd.codegen.vectors import (
    CACHE_LINE,
    Format,
    Span,
    StridedPointer,
    StrideKind,
    make_prefix_mask,
)
from phloem_simd.runtime.task_abi import Fields, Task, get_trip_count

Box: TypeAlias = list[tuple[Value, Value]]
"""The start and stop along each axis."""


class Access(enum.Enum):
    """How a vector across planes is loaded from or stored to an array."""

    DIRECT = "planes are interleaved"
    MASKED = "planes are interleaved, but fewer than the lanes"
    TRANSPOSED = "the last axis is contiguous, so square blocks are transposed"
    GATHERED = "element by element"


class PlaneLayout(NamedTuple):
    """The class of layouts that one kernel serves. `accesses` has an entry for each array."""

    format: Format
    lanes: int
    accesses: tuple[Access, ...]
    array_formats: tuple[Format, ...] = ()
    """Each array's format, unless all have `format`."""

    def get_array_format(self, array: int) -> Format:
        """Return the format of the task's array number `array`."""
        return self.array_formats[array] if self.array_formats else self.format


class PlanePlan(NamedTuple):
    """The loops over planes: the one that is vectorised, and the others."""

    layout: PlaneLayout
    lane_loop: Loop
    outer_loops: list[Loop]

    def partition_items(self, groups_per_item: int) -> tuple[Fields, int]:
        """Return the fields that `iterate_plane_groups` reads, and the number of items."""
        chunk_length = groups_per_item * self.layout.lanes
        chunk_count = max(self.lane_loop.length // chunk_length, 1)  # the last has the remainder
        fields: Fields = {"outer": self.outer_loops, "lane_loop": self.lane_loop}
        fields |= {"lane_chunk_length": chunk_length, "lane_chunk_count": chunk_count}
        return fields, chunk_count * get_trip_count(self.outer_loops)


def choose_plane_plan(
    plane_loops: Sequence[Loop], last_axis: Loop, format: Format, max_unroll: int
) -> PlanePlan:
    """Choose which of `plane_loops` to vectorise, with at most `max_unroll` registers a vector."""

    def score_plan(plan: PlanePlan) -> tuple[int, int]:
        active_lanes, accesses = min(plan.lane_loop.length, format.lanes), plan.layout.accesses
        return active_lanes // (1 + accesses.count(Access.GATHERED)), accesses.count(Access.DIRECT)

    nest, plans = list(plane_loops) or [Loop(1, (0,) * len(last_axis.strides))], []
    for index, lane_loop in enumerate(nest):
        lanes, accesses = format.lanes, classify_accesses(lane_loop, last_axis, format.lanes)
        if set(accesses) == {Access.DIRECT} and lane_loop.length >= max_unroll * lanes:
            lanes *= max_unroll
        outer_loops = nest[:index] + nest[index + 1 :]
        plans.append(PlanePlan(PlaneLayout(format, lanes, accesses), lane_loop, outer_loops))
    return max(reversed(plans), key=score_plan)


def classify_accesses(lane_loop: Loop, last_axis: Loop, lanes: int) -> tuple[Access, ...]:
    """Return each array's `Access` when `lane_loop` is vectorised."""

    def classify_array(lane_stride: int, last_stride: int) -> Access:
        if lane_stride == 1 and lane_loop.length >= lanes:
            return Access.DIRECT
        if last_stride == 1:
            return Access.TRANSPOSED
        return Access.MASKED if lane_stride == 1 or lane_loop.length == 1 else Access.GATHERED

    return tuple(map(classify_array, lane_loop.strides, last_axis.strides))


@dataclass(frozen=True)
class Tile:
    """A vector at each position of a box. `origin` is the address of position zero."""

    origin: Value
    format: Format
    strides: Sequence[Value]
    lanes: int

    def get_address(self, position: Sequence[Value]) -> Value:
        """Return the address of the vector at `position`."""
        address = self.origin
        for index, stride in zip(position, self.strides, strict=True):
            address = address.offset_by(index * stride)
        return address

    def load_vector(self, address: Value) -> Value:
        """Return the vector at `address`, in the computed type."""
        return self.format.widen_stored(address.load(self.lanes))

    def store_vector(self, address: Value, value: Value) -> None:
        """Round `value`, and store it at `address`."""
        address.store(self.format.narrow_computed(value))

    def __getitem__(self, position: Sequence[Value]) -> Value:
        return self.load_vector(self.get_address(position))

    def __setitem__(self, position: Sequence[Value], value: Value) -> None:
        self.store_vector(self.get_address(position), value)


def iterate_positions(box: Box) -> Iterator[list[Value]]:
    """Loop over the positions of `box` in C order."""
    if not box:
        yield []
        return
    with box[0][0].code.for_range(*box[0]) as index:
        for inner_position in iterate_positions(box[1:]):
            yield [index, *inner_position]


def fill_elements(start: Value, count: Value, format: Format, number: float) -> None:
    """Set `count` elements from `start` on to `number`, rounded up to a whole cache line."""
    lanes = CACHE_LINE // format.size
    with start.code.for_range(0, count, lanes) as index:
        start.offset_by(index).store(start.code.make_constant(format.computed(lanes), number))


def fill_tile(tile: Tile, box: Box, number: float) -> None:
    """Set every element of `tile`, which `allocate_tile` returned for `box`, to `number`."""
    count = tile.strides[0] * (box[0][1] - box[0][0])
    fill_elements(tile.get_address([start for start, _ in box]), count, tile.format, number)


def copy_plane(source: Tile, target: Tile, box: Box) -> None:
    """Copy `box` between tiles of one lane. Contiguous rows are copied in vectors."""
    code, (start, stop), format = source.origin.code, box[-1], target.format
    is_contiguous, is_copied = (source.strides[-1] == 1) & (target.strides[-1] == 1), start != start
    for lanes in format.lanes, format.lanes // 2:
        fits = ~is_copied & is_contiguous & (stop - start >= lanes)
        with code.if_then(fits):
            for row in iterate_positions(box[:-1]):
                first = [*row, start.constant_like(0)]
                source_row, target_row = source.get_address(first), target.get_address(first)
                for column in iterate_overlapping_blocks(start, stop, lanes):
                    value = replace(source, lanes=lanes).load_vector(source_row.offset_by(column))
                    target.store_vector(
                        target_row.offset_by(column), value.convert_to(format.computed)
                    )
        is_copied |= fits
    with code.if_then(~is_copied):
        for position in iterate_positions(box):
            target[position] = source[position].convert_to(format.computed)


class PlaneGroup:
    """The planes that occupy the lanes, and a bump allocator over their scratch space."""

    def __init__(
        self,
        task: Task,
        layout: PlaneLayout,
        scratch: Value,
        origins: Sequence[Value],
        plane_count: Value,
    ) -> None:
        self._task, self._origins, self._plane_count = task, origins, plane_count
        self._layout, self.lanes, self._accesses = layout, layout.lanes, layout.accesses
        self.code, self._next_free = task.code, Variable(scratch)

    def allocate_elements(self, format: Format, count: Value) -> Value:
        """Return scratch space for `count` elements of `format`."""
        start = self._next_free.value
        self._next_free.value = start.offset_by(
            (count * format.size + (CACHE_LINE - 1)) & -CACHE_LINE
        )
        return start.as_pointer(format.stored)

    def allocate_tile(self, box: Box, format: Format | None = None) -> Tile:
        """Return a tile for `box` in scratch space, by default of the working format."""
        format = format or self._layout.format.working
        strides = self.code.to_values(self.lanes)
        for start, stop in reversed(box):
            strides.insert(0, strides[0] * (stop - start))
        tile = Tile(self.allocate_elements(format, strides[0]), format, strides[1:], self.lanes)
        return replace(tile, origin=tile.get_address([-start for start, _ in box]))

    def read_tile(self, array: int, box: Box) -> Tile:
        """Return `box` of the task's array number `array`, copied unless the access is direct."""
        if self._accesses[array] is Access.DIRECT:
            return self._view_array(array, box)
        tile = self.allocate_tile(box)
        self._copy_tile(array, box, tile, is_load=True)
        return tile

    @contextmanager
    def write_tile(self, box: Box, array: int = -1) -> Iterator[Tile]:
        """Yield a tile whose contents become `box` of the task's array number `array`."""
        if self._accesses[array] is Access.DIRECT:
            yield self._view_array(array, box)
        else:
            yield (tile := self.allocate_tile(box))
            self._copy_tile(array, box, tile, is_load=False)

    def iterate_bands(self, array: int, box: Box, height: Value) -> Iterator[Box]:
        """Loop over `box` by `height` rows if `array` is copied. Bands reuse scratch space."""
        if len(box) == 1 or self._accesses[array] is Access.DIRECT:
            yield box
            return
        (*outer, (top, bottom), columns), next_free = box, self._next_free.value
        for position in iterate_positions(outer):
            with self.code.for_range(top, bottom, height) as row:
                yield [*((i, i + 1) for i in position), (row, (row + height).min(bottom)), columns]
                self._next_free.value = next_free

    def _view_array(self, array: int, box: Box) -> Tile:
        strides = [self._task.load_loop(f"axis{axis}")[1][array] for axis in range(len(box))]
        return Tile(self._origins[array], self._layout.get_array_format(array), strides, self.lanes)

    def _copy_tile(self, array: int, box: Box, tile: Tile, is_load: bool) -> None:
        view = self._view_array(array, box)
        lane_stride = self._task.load_loop("lane_loop")[1][array]
        if self._accesses[array] is Access.TRANSPOSED:
            self._copy_transposed(view, lane_stride, box, tile, is_load)
            return
        stride_kind = StrideKind.ONE if self._accesses[array] is Access.MASKED else StrideKind.ANY
        mask = make_prefix_mask(self._plane_count, self.lanes)
        span = Span(lane_stride.constant_like(0), self.lanes, mask)
        for position in iterate_positions(box):
            vector = StridedPointer(
                view.get_address(position), view.format, stride_kind, lane_stride
            )
            if is_load:
                tile[position] = vector.load(span)
            else:
                vector.store(span, tile[position])

    def _copy_transposed(
        self, view: Tile, lane_stride: Value, box: Box, tile: Tile, is_load: bool
    ) -> None:
        run_starts, run_length = _find_contiguous_runs(box, view.strides)
        for position in iterate_positions(run_starts):
            zero = run_length.constant_like(0)
            for index in iterate_overlapping_blocks(zero, run_length, self.lanes):
                in_array = StridedPointer(view.get_address(position).offset_by(index), view.format)
                in_tile = StridedPointer(
                    tile.get_address(position).offset_by(index * self.lanes), tile.format
                )
                planes = RowBlock(in_array, lane_stride, self._plane_count, run_length)
                vectors = RowBlock(in_tile, self.lanes)
                transpose_block(*((planes, vectors) if is_load else (vectors, planes)), self.lanes)


def _find_contiguous_runs(box: Box, strides: Sequence[Value]) -> tuple[Box, Value]:
    """Return the box of positions at which contiguous runs start, and the runs' length."""
    starts: Box = []
    length: ValueLike = 1
    is_contiguous = strides[-1] == strides[-1]
    for (start, stop), stride in zip(reversed(box), reversed(strides), strict=True):
        is_contiguous &= (stride == length) | (stop - start == 1)
        length = is_contiguous.select(length * (stop - start), length)
        starts.insert(0, (start, is_contiguous.select(start + 1, stop)))
    assert isinstance(length, Value)
    return starts, length


def split_item(task: Task, item: Value) -> tuple[Value, Value]:
    """Return the chunk of the lane loop that `item` covers, and the index of its other loops."""
    return item % task.load_field("lane_chunk_count"), item // task.load_field("lane_chunk_count")


def iterate_plane_groups(
    task: Task,
    layout: PlaneLayout,
    scratch: Value,
    chunk: Value,
    outer_index: Value,
    plane_count: Value,
) -> Iterator[PlaneGroup]:
    """Loop over the groups in `chunk` of the lane loop's `plane_count` planes, at `outer_index`."""
    start = chunk * task.load_field("lane_chunk_length")
    is_last = chunk + 1 == task.load_field("lane_chunk_count")
    stop = is_last.select(plane_count, start + task.load_field("lane_chunk_length"))
    bases = list(map(Value.offset_by, task.arrays, task.compute_offsets("outer", outer_index)))
    for plane in iterate_overlapping_blocks(start, stop, layout.lanes):
        lane_strides = task.load_loop("lane_loop")[1]
        origins = [base.offset_by(plane * s) for base, s in zip(bases, lane_strides, strict=True)]
        yield PlaneGroup(task, layout, scratch, origins, plane_count.min(layout.lanes))
