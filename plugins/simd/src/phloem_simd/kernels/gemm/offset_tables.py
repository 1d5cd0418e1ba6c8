"""Offset tables for a range of a loop nest, and their division into vectorisable runs.

The tables present any operand as a matrix: strided, transposed, or an image under implicit im2col.
A task fills them in its workspace, so their size does not depend on the shapes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from phloem_simd.codegen.ir import I1, I32, I64, PTR, Type, Value, ValueLike, Variable
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import Format, StrideKind, branch_on_mask, make_prefix_mask
from phloem_simd.kernels.gemm.contraction import COORDINATES, STRIDE_COUNT
from phloem_simd.runtime.task_abi import Task
from phloem_simd.runtime.workspace import Workspace

TABLE_CAPACITY = 2048
"""The maximum number of iterations in a table."""
_TABLE_PADDING = 32


class Offsets(dict[int, Value]):
    """An offset or address in each array, and the coordinates (vectors, for a run)."""

    def __add__(self, other: "Offsets") -> "Offsets":
        total = Offsets(other | self)
        for key in self.keys() & other.keys():
            base = self[key]
            total[key] = base.offset_by(other[key]) if base.type == PTR else base + other[key]
        return total


class OffsetTable:
    """The offsets of consecutive iterations of the nest `name`, for each key of `entry_types`."""

    def __init__(
        self, task: Task, workspace: Workspace, name: str, entry_types: Mapping[int, Type]
    ) -> None:
        self._task, self.name, self.trip_count = task, name, task.load_field(f"{name}.length")
        self.entries = {
            key: workspace.allocate_array(entry_type, TABLE_CAPACITY + _TABLE_PADDING)
            for key, entry_type in entry_types.items()
        }
        self._start = Variable(self.trip_count.constant_like(-1))
        self._count = Variable(self.trip_count.constant_like(0))
        self._run_lists: list[RunList] = []
        self._workspace = workspace

    @property
    def count(self) -> Value:
        """The number of iterations in the current range."""
        return self._count.value

    def get_inner_stride(self, key: int) -> Value:
        """Return the stride of the nest's innermost loop for `key`."""
        return self._task.load_stride(f"{self.name}.inner", key)

    def __getitem__(self, index: ValueLike) -> Offsets:
        return Offsets({key: entries[index] for key, entries in self.entries.items()})

    def get_clamped(self, index: Value) -> Offsets:
        """Return the entry at `index`, or the last one if `index` is past the end."""
        return self[index.min(self.count - 1)]

    def track_runs(self, arrays: list[int], lanes: int, panel_width: int = 0) -> "RunList":
        """Return runs that `set_range` updates. None crosses a multiple of `panel_width`."""
        self._run_lists.append(RunList(self, self._workspace, arrays, lanes, panel_width))
        return self._run_lists[-1]

    def set_range(self, start: Value, count: Value) -> None:
        """Tabulate `count` iterations from `start` on, unless the table already starts there."""
        with start.code.if_then(start != self._start.value):
            self._start.value, self._count.value = start, count
            self._fill_entries(start, count)
            for run_list in self._run_lists:
                run_list.find_runs()

    def _fill_entries(self, start: Value, count: Value) -> None:
        code, lanes = start.code, get_isa().vector_bytes // 8
        inner_length = self._task.load_length(f"{self.name}.inner")
        filled = Variable(count.constant_like(0))
        lane_offsets = {
            key: code.make_vector(I64, range(lanes)) * self.get_inner_stride(key)
            for key in self.entries
        }
        with code.loop_forever() as break_if:
            break_if(filled.value >= count)
            bases = self._task.compute_offsets(self.name, start + filled.value, STRIDE_COUNT)
            length = (inner_length - (start + filled.value) % inner_length).min(
                count - filled.value
            )
            with code.for_range(0, length, lanes) as index:
                for key, entries in self.entries.items():
                    values = lane_offsets[key] + (bases[key] + index * self.get_inner_stride(key))
                    entries.offset_by(filled.value + index).store(
                        values.convert_to(entries.pointee)
                    )
            filled.value += length


class Run(NamedTuple):
    """At most one vector of consecutive iterations, whose elements have a constant stride."""

    start: Value
    """The index of its first iteration in the table."""
    mask: Value
    offsets: Offsets


class RunList:
    """The division of `table` into runs that have a constant stride in each of `arrays`."""

    def __init__(
        self,
        table: OffsetTable,
        workspace: Workspace,
        arrays: list[int],
        lanes: int,
        panel_width: int,
    ) -> None:
        self._table, self._lanes, self._panel_width = table, lanes, panel_width
        self._starts = workspace.allocate_array(I64, TABLE_CAPACITY)
        self._lengths = workspace.allocate_array(I32, TABLE_CAPACITY)
        self._offsets = {array: workspace.allocate_array(I64, TABLE_CAPACITY) for array in arrays}
        self._count = Variable(table.trip_count.constant_like(0))

    def find_runs(self) -> None:
        """Divide the table's current range into runs."""
        table, lanes, code = self._table, self._lanes, self._starts.code
        lane_offsets = {
            array: code.make_vector(I64, range(lanes)) * table.get_inner_stride(array)
            for array in self._offsets
        }
        start, self._count.value = Variable(table.count.constant_like(0)), 0
        with code.loop_forever() as break_if:
            first, index = start.value, self._count.value
            break_if(first >= table.count)
            mismatches = code.make_constant(I1(lanes), 0)
            for array, offsets in self._offsets.items():
                offsets[index] = offset = table.entries[array][first]
                actual = table.entries[array].offset_by(first).load(lanes)
                mismatches |= actual != lane_offsets[array] + offset
            bits = mismatches.bitcast_to(Type(f"i{lanes}")).convert_to(I64, signed=False)
            length = code.emit_call(
                "llvm.cttz.i64", I64, bits | 1 << lanes, code.make_constant(I1, 1)
            )
            length = length.min(table.count - first)
            if self._panel_width:
                length = length.min(self._panel_width - first % self._panel_width)
            self._starts[index], self._lengths[index] = first, length.convert_to(I32)
            start.value, self._count.value = first + length, index + 1

    @contextmanager
    def loop_over_runs(self) -> Iterator[Run]:
        """Loop over the runs, one at a time."""
        with self.loop_unrolled(1) as (run,):
            yield run

    @contextmanager
    def loop_unrolled(self, unroll: int) -> Iterator[list[Run]]:
        """Loop over the runs, `unroll` at a time. The last run is repeated to fill a group."""
        with self._starts.code.for_range(0, self._count.value, unroll) as first:
            following = [(first + step).min(self._count.value - 1) for step in range(1, unroll)]
            yield [self._load_run(index) for index in (first, *following)]

    def _load_run(self, index: Value) -> Run:
        start = self._starts[index]
        offsets = Offsets({array: entries[index] for array, entries in self._offsets.items()})
        for key, entries in self._table.entries.items():
            if key >= COORDINATES:
                offsets[key] = entries.offset_by(start).load(self._lanes)
        return Run(start, make_prefix_mask(self._lengths[index], self._lanes), offsets)


class MaskedAccess(NamedTuple):
    """Loads and stores the elements of a run that a mask selects, and accesses no others."""

    format: Format
    stride_kind: StrideKind
    stride: Value

    def load_run(self, address: Value, mask: Value) -> Value:
        """Return the run at `address` in the computed type, with zeros outside `mask`."""
        code, lanes = mask.code, mask.type.lanes
        if self.stride_kind is StrideKind.NONE:
            element = address.load(1, mask.reduce_any().splat(1)).get_lane(0)
            return mask.select(self.format.widen_stored(element.splat(lanes)), 0)
        if self.stride_kind is StrideKind.ONE:
            stored = Variable(code.make_constant(self.format.stored(lanes), 0))
            has_masked_load = get_isa().name == "avx2" and self.format.size > 2
            for branch_mask in [mask] if has_masked_load else branch_on_mask(mask):
                stored.value = address.load(lanes, branch_mask)
            return self.format.widen_stored(stored.value)
        if self.stride_kind is StrideKind.TWO:
            pairs = address.load(2 * lanes, _interleave_zeros(mask))
            return self.format.widen_stored(pairs.shuffle(range(0, 2 * lanes, 2)))
        return self.format.widen_stored(self._get_addresses(address, lanes).load(lanes, mask))

    def store_run(self, address: Value, mask: Value, value: Value) -> None:
        """Round `value`, and store the lanes in `mask` to the run at `address`."""
        stored, lanes = self.format.narrow_computed(value), mask.type.lanes
        if self.stride_kind is StrideKind.ONE:
            for branch_mask in branch_on_mask(mask):
                address.store(stored, branch_mask)
        elif self.stride_kind is StrideKind.TWO:
            address.store(_interleave_zeros(stored), _interleave_zeros(mask))
        else:
            self._get_addresses(address, lanes).store(stored, mask)

    def _get_addresses(self, address: Value, lanes: int) -> Value:
        return address.offset_by(address.code.make_vector(I64, range(lanes)) * self.stride)


def _interleave_zeros(vector: Value) -> Value:
    lanes = vector.type.lanes
    indices = [index for lane in range(lanes) for index in (lane, lanes)]
    return vector.shuffle(indices, vector.constant_like(0))
