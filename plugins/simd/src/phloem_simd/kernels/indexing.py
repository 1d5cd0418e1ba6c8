"""`embedding` and `take_along_axis` as one gather, and their gradients as one scatter-add.

A scatter item has exclusive access to a patch of the result: a range of the indexed axis by a range
of columns. It scans all indices in order and accumulates in float64 those that fall in its patch,
so the result is deterministic and needs no atomics.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import phloem
from phloem.plugin import Call, DType, Loop, ceil_div
from phloem_simd.codegen.casting import convert_bits, get_raw_format
from phloem_simd.codegen.ir import F64, I64, Value
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import (
    INDICES,
    Span,
    StridedPointer,
    StrideKind,
    choose_unroll,
    get_format,
    iterate_spans,
)
from phloem_simd.kernels import loop_nest
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.loop_nest import Patch
from phloem_simd.runtime.scratch import acquire_scratch, pack_launch
from phloem_simd.runtime.task_abi import CompiledTask, Task, get_trip_count, split_innermost

_GATHER_PATCH_SIZE = 4096
_ROW_SCATTER_PATCH_SIZE, _ELEMENT_SCATTER_PATCH_SIZE = 1 << 14, 1 << 20
"""Accumulators in a patch, where an index selects a whole row and where it selects one element."""
_MAX_COLUMNS, _MIN_COLUMNS, _MAX_SCANS = 1024, 16, 8
_FLOAT64 = np.dtype(np.float64)


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """Return the launch of `call` for arrays with these byte `strides`."""
    element_strides = loop_nest.get_element_strides(call, strides)
    if call.op.forward:
        _, gathered, indices, table = element_strides
        gathered_shape = call.shapes[1] or ()
    else:
        table, indices, gathered = element_strides
        gathered_shape = call.result_shape
    axis = call.options.get("axis", 0)
    # Align all strides with the gathered axes. The indexed axis does not advance the table.
    if (call.op.forward or call.op) is phloem.embedding.op:
        aligned_table = (0,) * len(indices) + table[1:]
        indices += (0,) * len(table[1:])
    else:
        aligned_table = (*table[:axis], 0, *table[axis + 1 :])
    length = (call.shapes[0] or ())[axis]
    if call.op.forward:
        nest = loop_nest.make_axis_loops(
            gathered_shape, aligned_table, gathered, indices, aligned_table
        )
        return _plan_scatter(call.dtype, nest, Loop(length, (0, 0, 0, table[axis])))
    nest = loop_nest.make_axis_loops(gathered_shape, aligned_table, indices, gathered)
    return _plan_gather(call.dtype.itemsize, loop_nest.merge_loops(nest), length, table[axis])


def _plan_gather(itemsize: int, nest: list[Loop], length: int, stride: int) -> bytes:
    """`nest` has the strides of the table, indices and result; the indexed axis has `stride`."""
    outer, columns = split_innermost(nest, 3)
    outer, rows = split_innermost(outer, 3)
    width = min(columns.length, _GATHER_PATCH_SIZE)
    fields, item_count = loop_nest.partition_into_patches(
        outer, rows, columns, _GATHER_PATCH_SIZE // width, width
    )
    table_kind, index_kind, out_kind = map(StrideKind.from_stride, columns.strides)
    table_kind = table_kind if index_kind is StrideKind.NONE else StrideKind.ANY
    return _compile_gather(np.dtype(f"u{itemsize}"), table_kind, index_kind, out_kind).pack_launch(
        fields | {"length": length, "stride": stride},
        item_count,
        work=get_trip_count(nest) * (32 if table_kind is StrideKind.ANY else 2 * itemsize),
    )


def _normalise_index(index: Value, length: Value) -> Value:
    """Wrap a negative `index`, and clamp it: another thread may change it after core's check."""
    return (index < 0).select(index + length, index).max(0).min(length - 1)


@cache_kernel
def _compile_gather(
    dtype: DType, table_kind: StrideKind, index_kind: StrideKind, out_kind: StrideKind
) -> CompiledTask:
    format = get_raw_format(dtype)
    task = Task(format, (False, False))
    task.arrays[1] = task.arrays[1].as_pointer(I64)
    code = task.code
    row_strides, column_strides = task.load_loop("rows")[1], task.load_loop("columns")[1]
    length, stride = task.load_field("length"), task.load_field("stride")
    for patch in loop_nest.iterate_patches(task):
        with code.for_range(0, patch.height) as row:
            offsets = (row * row_stride for row_stride in row_strides)
            table, indices, out = map(Value.offset_by, patch.corners, offsets)
            result = StridedPointer(out, format, out_kind, column_strides[2])
            if index_kind is StrideKind.NONE:  # one index selects the whole row
                start = table.offset_by(_normalise_index(indices.load(), length) * stride)
                source = StridedPointer(start, format, table_kind, column_strides[0])
                lanes = get_isa().vector_bytes // max(dtype.itemsize, 4)
                unroll = choose_unroll((table_kind, out_kind))
                for span in iterate_spans(code, 0, patch.width, lanes, unroll):
                    result.store(span, source.load(span))
                continue
            index_row = StridedPointer(indices, INDICES, index_kind, column_strides[1])
            for span in iterate_spans(code, 0, patch.width, get_isa().vector_bytes // 8, 1):
                index = _normalise_index(index_row.load(span), length)
                columns = code.make_vector(I64, range(span.lanes)) + span.start
                addresses = table.offset_by(index * stride + columns * column_strides[0])
                result.store(span, addresses.load(span.lanes, span.mask))
    return task.compile()


class _ScatterVariant(NamedTuple):
    """The stride kinds of dy, the indices and the result along the columns."""

    dy_kind: StrideKind
    index_kind: StrideKind
    out_kind: StrideKind
    scan_kind: StrideKind
    """Of the indices along the innermost scan loop."""


class _Accumulators:
    """A patch of float64 sums. If `compensated`, it also accumulates their TwoSum errors."""

    def __init__(self, scratch: Value, patch: Patch, compensated: bool) -> None:
        self._width, size = patch.width, patch.height * patch.width
        self._sums = StridedPointer(scratch.as_pointer(F64), get_format(_FLOAT64))
        self._errors = self._sums.offset_by(size) if compensated else None
        code, lanes = size.code, self._sums.format.lanes
        for span in iterate_spans(code, 0, size * (1 + compensated), lanes, 4):
            self._sums.store(span, code.make_constant(F64, 0))

    def add_values(self, row: Value, span: Span, value: Value) -> None:
        """Add `value` to the columns `span` of `row`."""
        span, value = span._replace(start=span.start + row * self._width), value.convert_to(F64)
        previous = self._sums.load(span)
        self._sums.store(span, total := previous + value)
        if self._errors:
            rounded_value = total - previous
            error = (previous - (total - rounded_value)) + (value - rounded_value)
            self._errors.store(span, self._errors.load(span) + error)

    def load_sums(self, row: Value, span: Span) -> Value:
        """Return the columns `span` of `row`. The error of an infinite sum is NaN, and ignored."""
        total = self._sums.offset_by(row * self._width).load(span)
        if not self._errors:
            return total
        error = self._errors.offset_by(row * self._width).load(span)
        return (error == error).select(total + error, total)


def _plan_scatter(dtype: DType, nest: list[Loop], indexed_axis: Loop) -> bytes:
    """`nest` covers dy, and has the strides of x, dy, the indices and the result."""
    outer = loop_nest.merge_loops(loop for loop in nest if loop.strides[-1])
    outer_scans, inner_scan = split_innermost(
        loop_nest.merge_loops((loop for loop in nest if not loop.strides[-1]), 1), 4
    )
    # If the indexed axis has the result's smallest stride, a patch is a single column.
    single_column = not outer or 0 < abs(indexed_axis.strides[-1]) < abs(outer[-1].strides[-1])
    columns = Loop(1, (0, 1, 1, 0)) if single_column else outer.pop()
    dy_kind, index_kind, _ = map(StrideKind.from_stride, columns.strides[1:])
    selects_rows, length = index_kind is StrideKind.NONE, indexed_axis.length
    # Each patch along the indexed axis rescans the indices, so there must be few of them.
    if selects_rows:
        width = min(columns.length, _MAX_COLUMNS)
        height = max(_ROW_SCATTER_PATCH_SIZE // width, ceil_div(length, width))
    else:
        width = min(columns.length, max(_ROW_SCATTER_PATCH_SIZE // length, _MIN_COLUMNS))
        height = max(_ELEMENT_SCATTER_PATCH_SIZE // width, ceil_div(length, _MAX_SCANS))
        dy_kind = index_kind = StrideKind.ANY
    height = min(height, length)
    fields, item_count = loop_nest.partition_into_patches(
        outer, indexed_axis, columns, height, width
    )
    out_stride = (indexed_axis if single_column else columns).strides[-1]
    fields |= {
        "outer_scans": outer_scans,
        "inner_scan": inner_scan,
        "scan_count": get_trip_count(outer_scans),
        "single_column": single_column,
        "out_stride": out_stride,
    }
    scan_kind = StrideKind.ONE if inner_scan.strides[2] == 1 and selects_rows else StrideKind.ANY
    variant = _ScatterVariant(
        dy_kind, index_kind, StrideKind.from_stride(out_stride or 1), scan_kind
    )
    return pack_launch(
        _compile_scatter(dtype, variant),
        fields,
        item_count,
        work=item_count * height * width * 8 + get_trip_count(nest) * (12 if selects_rows else 64),
        size=height * width * (16 if dtype == _FLOAT64 else 8),
    )


@cache_kernel
def _compile_scatter(dtype: DType, variant: _ScatterVariant) -> CompiledTask:
    task = Task(get_format(dtype), (False, False, False))
    task.arrays[2] = task.arrays[2].as_pointer(I64)
    with acquire_scratch(task) as scratch:
        for patch in loop_nest.iterate_patches(task):
            scatter = _PatchScatter(task, dtype, variant, patch, scratch)
            with task.code.for_range(0, task.load_field("scan_count")) as scan:
                offsets = task.compute_offsets("outer_scans", scan)
                _, dy, indices, _ = map(Value.offset_by, patch.corners, offsets)
                if variant.index_kind is StrideKind.NONE:
                    scatter.add_rows(dy, indices)
                else:
                    scatter.add_elements(dy, indices)
            scatter.store_result()
    return task.compile()


class _PatchScatter:
    """Emits the scatter-add into one patch."""

    def __init__(
        self, task: Task, dtype: DType, variant: _ScatterVariant, patch: Patch, scratch: Value
    ) -> None:
        self._task, self._dtype, self._variant, self._patch = task, dtype, variant, patch
        self._accumulators = _Accumulators(scratch, patch, compensated=dtype == _FLOAT64)

    def _locate_row(self, index: Value, length: Value) -> tuple[Value, Value]:
        """Return `index` relative to the patch's first row, and whether it is in the patch."""
        row = _normalise_index(index, length) - self._patch.top
        return row, (row >= 0) & (row < self._patch.height)

    def add_rows(self, dy: Value, indices: Value) -> None:
        """Add whole rows of `dy`. Vectors of `indices` that miss the patch are skipped."""
        task, code, format = self._task, self._task.code, get_format(self._dtype)
        (count, scan_strides), length = task.load_loop("inner_scan"), task.load_loop("rows")[0]
        index_line = StridedPointer(indices, INDICES, self._variant.scan_kind, scan_strides[2])
        for index_span in iterate_spans(code, 0, count, 16, 1):
            index_vector = index_line.load(index_span)
            stop = (index_span.start + index_span.lanes).min(count)
            with (
                code.if_then(self._locate_row(index_vector, length)[1].reduce_any()),
                code.for_range(index_span.start, stop) as position,
            ):
                row, in_patch = self._locate_row(indices[position * scan_strides[2]], length)
                with code.if_then(in_patch):
                    start = dy.offset_by(position * scan_strides[1])
                    stride = task.load_loop("columns")[1][1]
                    dy_row = StridedPointer(start, format, self._variant.dy_kind, stride)
                    for span in iterate_spans(code, 0, self._patch.width, format.lanes, 1):
                        self._accumulators.add_values(row, span, dy_row.load(span))

    def add_elements(self, dy: Value, indices: Value) -> None:
        """Add the elements of `dy` one at a time, because adjacent `indices` may be equal."""
        task, code, width = self._task, self._task.code, self._patch.width
        count, scan_strides = task.load_loop("inner_scan")
        column_strides, length = task.load_loop("columns")[1], task.load_loop("rows")[0]

        def add_element(position: Value, column: Value) -> None:
            index = indices[position * scan_strides[2] + column * column_strides[2]]
            row, in_patch = self._locate_row(index, length)
            with code.if_then(in_patch):
                offset = position * scan_strides[1] + column * column_strides[1]
                value = StridedPointer(dy, get_format(self._dtype)).load(Span(offset, 1))
                self._accumulators.add_values(row, Span(column, 1), value)

        with code.if_then(width == 1), code.for_range(0, count) as position:
            add_element(position, position.constant_like(0))
        with (
            code.if_then(width > 1),
            code.for_range(0, count) as position,
            code.for_range(0, width) as column,
        ):
            add_element(position, column)

    def store_result(self) -> None:
        """Round the accumulators into the result. A single column is stored as one row."""
        task, patch, format = self._task, self._patch, get_raw_format(self._dtype)
        single_column = task.load_field("single_column") != 0
        length = single_column.select(patch.height, patch.width)
        with task.code.for_range(0, single_column.select(1, patch.height)) as row:
            start = patch.corners[-1].offset_by(row * task.load_loop("rows")[1][-1])
            stride = task.load_field("out_stride")
            out = StridedPointer(
                start.as_pointer(format.stored), format, self._variant.out_kind, stride
            )
            for span in iterate_spans(task.code, 0, length, get_format(self._dtype).lanes, 1):
                total = self._accumulators.load_sums(row, span)
                out.store(span, convert_bits(total.to_bits(), _FLOAT64, self._dtype))
