"""The index of each row's first maximum or first NaN, in one pass over groups of rows."""

import math
from collections.abc import Sequence

from phloem.plugin import Call, Loop, Loops, merged
from phloem_simd.codegen.ir import F64, I64, Function, Type, Value, Variable
from phloem_simd.codegen.vectors import (
    CACHE_LINE,
    INDICES,
    Format,
    StrideKind,
    choose_unroll,
    fold_vector,
    get_format,
    iterate_spans,
)
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.loop_nest import get_element_strides, merge_loops
from phloem_simd.kernels.reduction.groups import (
    Grid,
    Group,
    locate_group,
    prefetch_next_group,
    transpose_short_rows,
)
from phloem_simd.kernels.reduction.partition import (
    MAX_GROUP_ROWS,
    RowWorkload,
    Strategy,
    Variant,
    plan_partition,
)
from phloem_simd.kernels.reduction.reducers import propagating_max, replaces_maximum
from phloem_simd.runtime.task_abi import CompiledTask, Task

_MAX_BLOCK_LENGTH = 1 << 30
"""The number of a row's elements whose indices fit in integers as wide as the computed type."""


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """Return the launch of `call` for arrays with these byte `strides`."""
    format, shape, axes = get_format(call.dtype), call.shapes[0] or (), call.options["axis"]
    x_strides, out_strides = map(list, get_element_strides(call, strides))
    if not call.options["keepdims"]:
        for axis in axes:
            out_strides.insert(axis, 0)
    kept = [Loop(n, (x_strides[i], out_strides[i])) for i, n in enumerate(shape) if i not in axes]
    reduced = [Loop(shape[axis], (x_strides[axis], 0)) for axis in axes]  # indices are in C order
    plan = plan_partition(
        format,
        Loops(tuple(merge_loops(kept, 0)), merged(reduced)),
        RowWorkload([True, False], 1, 3),
    )
    return _compile_kernel(format, plan.variant).pack_launch(
        plan.fields,
        items=plan.groups * plan.segments,
        work=plan.work,
        stages=2 if plan.variant.split else 1,
        scratch_bytes=plan.get_scratch_bytes(2),
    )


class _LaneMaxima:
    """Each lane's running maximum, and the offset that was passed with it."""

    def __init__(self, code: Function, vector_type: Type) -> None:
        self._index_type = Type(f"i{vector_type.bits}", vector_type.lanes)
        self.maximum = Variable(code.make_constant(vector_type, -math.inf))
        self.offset = Variable(code.make_constant(self._index_type, 0))

    def update_lanes(self, value: Value, offset: Value, mask: Value | None) -> None:
        """NaNs are canonicalised and ties keep the old value, so a new maximum changes the bits."""
        previous = self.maximum.value
        updated = (value == value).select(previous.max(value), math.nan)
        self.maximum.value = updated = updated if mask is None else mask.select(updated, previous)
        changed = updated.to_bits() != previous.to_bits()
        self.offset.value = changed.select(
            offset.convert_to(self._index_type(0)), self.offset.value
        )

    def get_indices(self, row_max: Value) -> Value:
        """Return `offset + lane` for lanes that attain `row_max`, and a sentinel for the others."""
        maximum, code = self.maximum.value, row_max.code
        index = self.offset.value + code.make_vector(
            self._index_type(0), range(self._index_type.lanes)
        )
        attains_max = (maximum == row_max) | (maximum != maximum)
        return attains_max.select(index, 2 * _MAX_BLOCK_LENGTH - 1)


class _RowMaxima:
    """Arrays with the running maximum, in float64, and its index for each row of a group."""

    def __init__(self, values: Value, indices: Value) -> None:
        self.values, self.indices = values, indices.as_pointer(I64)

    def update_rows(self, row: Value, value: Value, index: Value) -> None:
        """Account for a later element of `row`, or for one of each row from `row` on."""
        lanes, value = value.type.lanes, value.convert_to(F64)
        maximum, argmax = self.values.offset_by(row), self.indices.offset_by(row)
        is_greater = replaces_maximum(value, maximum.load(lanes))
        maximum.store(is_greater.select(value, maximum.load(lanes)))
        argmax.store(is_greater.select(index, argmax.load(lanes)))

    def merge_from(self, group: Group, later: "_RowMaxima") -> None:
        """Account for the maxima of a `later` segment of the rows."""
        for row, lanes, _ in group.iterate_spans():
            value = later.values.offset_by(row).load(lanes)
            self.update_rows(row, value, later.indices.offset_by(row).load(lanes))

    def reset_rows(self, group: Group, unroll: int) -> None:
        """Start from index 0, which remains the result if a whole row is -inf."""
        for row, lanes, _ in group.iterate_spans(unroll):
            self.values.offset_by(row).store(row.code.make_constant(F64(lanes), -math.inf))
            self.indices.offset_by(row).store(row.code.make_constant(I64(lanes), 0))


@cache_kernel
def _compile_kernel(format: Format, variant: Variant) -> CompiledTask:
    task = Task(format, [False])
    code, segments, capacity = task.code, task.load_field("segments"), task.load_field("capacity")
    maxima = _RowMaxima(
        code.allocate_stack(F64, MAX_GROUP_ROWS), code.allocate_stack(I64, MAX_GROUP_ROWS)
    )

    def get_partial_maxima(item: Value) -> _RowMaxima:
        values = task.scratch.offset_by(2 * item * capacity)
        return _RowMaxima(values, task.scratch.offset_by((2 * item + 1) * capacity))

    with code.for_range(task.first, task.last) as item:
        group, (x, out) = locate_group(task, [format, INDICES], variant, item)
        maxima.reset_rows(group, 2)
        with code.if_then(task.stage == 0):
            _emit_search(group, x, variant, maxima)
            if variant.split:
                get_partial_maxima(item).reset_rows(group, 1)
                get_partial_maxima(item).merge_from(group, maxima)
        with code.if_then((task.stage == 1) & (item % segments == 0) if variant.split else True):
            if variant.split:
                with code.for_range(item, item + segments) as segment:
                    maxima.merge_from(group, get_partial_maxima(segment))
            for span in map(group.mask_span, group.iterate_spans()):
                indices = maxima.indices.offset_by(span.start).load(span.lanes)
                out.get_column(item.constant_like(0)).store(span, indices)
    return task.compile()


def _emit_search(group: Group, x: Grid, variant: Variant, maxima: _RowMaxima) -> None:
    prefetches = variant.prefetched[0] and x.stride_kind is StrideKind.ONE
    if variant.strategy is Strategy.ALONG:
        _search_along_rows(group, x, maxima)
    elif variant.strategy is Strategy.ACROSS or x.stride_kind is StrideKind.NONE:
        _search_across_rows(group, x, maxima, prefetches, is_padded=False)
    else:
        tile = group.allocate_tile()
        transpose_short_rows(group, x, tile, True, variant.side)
        if prefetches:
            prefetch_next_group(group, x)
        _search_across_rows(group, tile, maxima, prefetches=False, is_padded=True)


def _search_along_rows(group: Group, x: Grid, maxima: _RowMaxima) -> None:
    code, lanes, unroll = group.task.code, group.format.lanes, choose_unroll([x.stride_kind])
    with (
        group.loop_over_runs() as (run, offset_grid),
        code.for_range(0, group.rows) as row,
        code.for_range(group.start, group.stop, _MAX_BLOCK_LENGTH) as start,
    ):
        block = offset_grid(x).get_row(row).offset_by(start * x.element_stride)
        body, tail = (_LaneMaxima(code, group.format.computed(n)) for n in (lanes * unroll, lanes))
        length = (group.stop - start).min(_MAX_BLOCK_LENGTH)
        for span in iterate_spans(code, 0, length, lanes, unroll):
            lane_maxima = body if span.mask is None else tail
            lane_maxima.update_lanes(block.load(span), span.start, span.mask)
        body_max = fold_vector(body.maximum.value, propagating_max, lanes)
        row_max = fold_vector(propagating_max(body_max, tail.maximum.value), propagating_max)
        row_max = row_max.get_lane(0)
        body_indices = fold_vector(body.get_indices(row_max), Value.min, lanes)
        index = fold_vector(body_indices.min(tail.get_indices(row_max)), Value.min).get_lane(0)
        maxima.update_rows(
            row, row_max, index.convert_to(I64) + start + run * group.task.load_length("run")
        )


def _search_across_rows(
    group: Group, x: Grid, maxima: _RowMaxima, prefetches: bool, is_padded: bool
) -> None:
    """If `x` `is_padded` to whole vectors of rows, loads need no mask."""
    code, lanes, block_length = group.task.code, group.format.lanes, group.task.load_field("block")
    with code.for_range(group.start, group.stop, block_length) as start:
        spans = (
            group.iterate_spans(2) if is_padded else iterate_spans(code, 0, group.rows, lanes, 2)
        )
        for span in spans:
            lane_maxima = _LaneMaxima(code, group.format.computed(span.lanes))
            with code.for_range(start, (start + block_length).min(group.stop)) as element:
                if prefetches:
                    for offset in range(0, span.lanes, CACHE_LINE // x.format.size):
                        upcoming = x.get_column(element + block_length).base
                        upcoming.offset_by(span.start + offset).prefetch()
                lane_maxima.update_lanes(x.get_column(element).load(span), element - start, None)
            maximum = lane_maxima.maximum.value
            maxima.update_rows(
                span.start, maximum, lane_maxima.offset.value.convert_to(I64) + start
            )
