"""Chooses how to vectorize a call's rows, and partitions them into work items.

An item is a group of adjacent rows, which if possible stays in the cache between a formula's
passes. If there are too few groups for the threads, each is also split into segments, and the
passes become stages. The partition does not depend on the thread count, so results do not either.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from phloem.plugin import Loop, Loops, ceil_div, round_up
from phloem_simd.codegen.vectors import MAX_UNROLL, Format, IdentityEnum, StrideKind, has_fast_masks
from phloem_simd.runtime.task_abi import (
    NONTEMPORAL_MIN_BYTES,
    Fields,
    get_trip_count,
    split_innermost,
)

MAX_GROUP_ROWS = 1024
ALIGN_MIN_LENGTH = 256
MAX_SHORT_LENGTH = 96
SHORT_GROUP_ROWS = 32
REUSE_BUFFER_BYTES = 64 << 10
_PREFETCH_MIN_BYTES = 2 << 20
_MIN_ITEMS = 8
_MAX_SEGMENTS = 32
_MIN_SEGMENT_ELEMENTS = 16 << 10
_EXPENSIVE_MIN_COST = 8


class Strategy(IdentityEnum):
    """Which elements a vector holds."""

    ALONG = enum.auto()
    """A vector holds consecutive elements of one row."""
    ACROSS = enum.auto()
    """A vector holds one element of each of several rows: for an axis that is not the last."""
    SHORT = enum.auto()
    """Rows too short to fill vectors are transposed on the stack, and processed `ACROSS`."""


class ReuseBuffer(IdentityEnum):
    """Where an expensive value is stored for the output pass. With `NONE` it is recomputed."""

    NONE = enum.auto()
    STACK = enum.auto()
    OUTPUT = enum.auto()


class Variant(NamedTuple):
    """The class of layouts that one kernel serves."""

    strategy: Strategy
    stride_kinds: tuple[StrideKind, ...]
    reuse: ReuseBuffer
    nested: bool
    """Whether a row is several runs, since its axes do not merge."""
    split: bool
    side: int
    """How many columns of short rows are transposed at a time."""
    prefetched: tuple[bool, ...]
    """Which arrays exceed the L2 cache, and are prefetched."""


class RowWorkload(NamedTuple):
    """What a kernel does with its rows."""

    varying: Sequence[bool]
    """For each array operand and output, whether it has a value for each element of a row."""
    passes: int
    """The number of reduction passes."""
    cost: int
    """An estimate of the instructions for each element."""
    reuses: bool = False
    """Whether the last reduction pass computes a value that is worth keeping for the outputs."""
    output_count: int = 1
    output_is_exact: bool = True
    """Whether the last per-element output has the dtype that the call works in."""


class Partition(NamedTuple):
    """A kernel variant, its launch fields, and the numbers of groups and of segments in each."""

    variant: Variant
    fields: Fields
    groups: int
    segments: int
    capacity: int
    """The scratch elements for one reduction's totals of one item: a multiple of any lane count."""
    work: int

    def get_scratch_bytes(self, reductions: int) -> int:
        """The scratch space through which segments combine the totals of `reductions`."""
        return self.groups * self.segments * reductions * self.capacity * 8 * self.variant.split


def plan_partition(format: Format, nest: Loops, workload: RowWorkload) -> Partition:
    """Partition the loops `nest` for a kernel that works in `format`."""
    varying, arrays = workload.varying, len(workload.varying)
    length, size = get_trip_count(nest.reduced), format.computed.bits // 8
    outer, rows = split_innermost(nest.kept, arrays)
    runs, run = split_innermost(nest.reduced if length else [Loop(0, (1,) * arrays)], arrays)
    writes = any(varying[-workload.output_count :])
    elements = length * get_trip_count(nest.kept)
    is_full_size = [
        varies and stride != 0 for varies, stride in zip(varying, rows.strides, strict=True)
    ]
    touched_bytes = elements * format.size * sum(is_full_size)

    strategy = _choose_strategy(
        format, rows, run, bool(runs), touched_bytes >= _PREFETCH_MIN_BYTES, workload
    )
    row_bytes = (run.length if workload.passes + writes == 1 else length) * size
    width = _choose_group_rows(
        strategy, max(rows.length, 1), get_trip_count(outer), row_bytes, writes
    )
    groups = get_trip_count(outer) * ceil_div(rows.length, width)
    extent = get_trip_count(runs) if runs else run.length
    segment = _choose_segment_length(
        extent, length, min(width, rows.length), groups, whole_vectors=not runs
    )
    segments = max(1, ceil_div(extent, segment))

    fits_on_stack = segments == 1 and not runs and width * length * size <= REUSE_BUFFER_BYTES
    fits_in_output = format.stored == format.computed and workload.output_is_exact
    fallback_buffer = ReuseBuffer.OUTPUT if fits_in_output else ReuseBuffer.NONE
    is_along = is_full_size if strategy is Strategy.SHORT else varying
    vectorized = [run if flag and strategy is not Strategy.ACROSS else rows for flag in is_along]
    side = 4 if length <= 4 else 8 if length <= 8 else 16
    side = min(side if has_fast_masks() else 1 << max(length.bit_length() - 1, 0), format.lanes)
    variant = Variant(
        strategy,
        tuple([StrideKind.from_stride(loop.strides[i]) for i, loop in enumerate(vectorized)]),
        (ReuseBuffer.STACK if fits_on_stack else fallback_buffer)
        if workload.reuses
        else ReuseBuffer.NONE,
        nested=bool(runs),
        split=segments > 1,
        side=side if strategy is Strategy.SHORT else 0,
        prefetched=tuple(flag and touched_bytes >= _PREFETCH_MIN_BYTES for flag in is_full_size),
    )
    capacity = round_up(width, 16)
    is_aligned = strategy is Strategy.ALONG and run.length >= ALIGN_MIN_LENGTH
    fields: Fields = {
        "outer": outer,
        "rows": rows,
        "runs": runs,
        "run": run,
        "run_count": get_trip_count(runs),
        "length": length,
        "width": width,
        "capacity": capacity,
        "block": _choose_block_length(strategy, width, length, double=size == 8),
        "segment": segment,
        "segments": segments,
        "streaming": is_aligned and touched_bytes >= NONTEMPORAL_MIN_BYTES,
    }
    work = (
        max(length, 1) * get_trip_count(nest.kept) * (workload.cost + 3 * sum(varying)) * size // 4
    )
    return Partition(variant, fields, groups, segments, capacity, work)


def _choose_strategy(
    format: Format, rows: Loop, run: Loop, nested: bool, exceeds_cache: bool, workload: RowWorkload
) -> Strategy:
    if rows.length <= 1:
        return Strategy.ALONG
    if rows.length < 4 and run.length >= 4 * format.lanes and workload.cost >= _EXPENSIVE_MIN_COST:
        return Strategy.ALONG
    if Loops((rows,), (run,)).across or run.length == 1:
        return Strategy.ACROSS
    steps = zip(run.strides, rows.strides, workload.varying, strict=True)
    is_dense = all(along == 1 or down == 0 for along, down, varies in steps if varies)
    # A row's tail is not unrolled, so there an expensive formula is bound by its latency.
    has_tail = run.length % (format.lanes * MAX_UNROLL) and not has_fast_masks()
    is_expensive = workload.passes > 2 or (
        workload.passes == 2 and workload.cost >= 2 * _EXPENSIVE_MIN_COST
    )
    max_length = (
        MAX_SHORT_LENGTH
        if has_tail and is_expensive and not exceeds_cache
        else MAX_SHORT_LENGTH // 2
    )
    is_short = 0 < run.length <= max_length and rows.length >= format.lanes
    return Strategy.SHORT if is_dense and is_short and not nested else Strategy.ALONG


def _choose_group_rows(
    strategy: Strategy, rows: int, outer_count: int, row_bytes: int, writes: bool
) -> int:
    """The number of rows in a group."""
    if strategy is Strategy.SHORT:
        return SHORT_GROUP_ROWS
    if strategy is Strategy.ALONG:
        return min(max((8 << 10) // max(row_bytes, 1), 1), 64)
    # Wide groups give long sequential reads. Narrow ones let threads share a reduction, but
    # would cause false sharing in a per-element output.
    max_rows = MAX_GROUP_ROWS
    if not writes and outer_count * ceil_div(rows, max_rows) < _MIN_ITEMS:
        max_rows = max(128, rows // _MIN_ITEMS)
    return round_up(ceil_div(rows, ceil_div(rows, max_rows)), 32)


def _choose_segment_length(
    extent: int, length: int, width: int, groups: int, whole_vectors: bool
) -> int:
    """How many of `extent` iterations form a segment. Combining totals must stay cheap."""
    if not 0 < groups < _MIN_ITEMS:
        return max(extent, 1)
    count = max(
        1, min(_MAX_SEGMENTS // groups, length * width // _MIN_SEGMENT_ELEMENTS, length // 128)
    )
    return round_up(ceil_div(max(extent, 1), count), 64 if whole_vectors and width < 16 else 1)


def _choose_block_length(strategy: Strategy, width: int, length: int, double: bool) -> int:
    """How many elements are summed in registers before they are added to the float64 total.

    For float64 data that total has no extra precision, so both levels grow as sqrt(`length`).
    """
    root = math.isqrt(length) if double else 0
    if strategy is Strategy.ALONG:
        return 4096 * max(1, root // 1024)
    return max(8, 4096 // width, root // 16)
