"""Elementwise formulas. A work item is a tile of the two innermost loops: rows by columns."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from phloem.formula import Formula, Node, walk
from phloem.plugin import Call, Loop, Loops, ceil_div
from phloem_simd.codegen.ir import I1, I64, Value, Variable
from phloem_simd.codegen.math import emit_nodes, estimate_cost, find_hoistable
from phloem_simd.codegen.vectors import (
    CACHE_LINE,
    MAX_UNROLL,
    Format,
    Span,
    StridedPointer,
    StrideKind,
    choose_unroll,
    iterate_spans,
    make_prefix_mask,
)
from phloem_simd.kernels.formula_kernels import Signature, cache_on_formula, estimate_formula_cost
from phloem_simd.runtime.dense_calls import ALIGN_MIN_WIDTH, TILE_ELEMENTS
from phloem_simd.runtime.task_abi import (
    NONTEMPORAL_MIN_BYTES,
    CompiledTask,
    Fields,
    PackedLaunch,
    Task,
    get_trip_count,
    split_innermost,
)

_TRANSPOSED_TILE_WIDTH = 128
_TABLE_TILE_WIDTH = 1024
_MAX_PERIOD = 63
_TABLE_MIN_COST = 4
_MAX_TABLE_NODES = 256
"""Each takes up to 9 KiB of the kernel stack."""
_PREFETCH_DISTANCE = 2048


class Variant(NamedTuple):
    """The class of layouts that one kernel serves."""

    stride_kinds: tuple[StrideKind, ...]
    in_table: tuple[bool, ...]
    """For each array operand, whether it is the same in every row and read via a `ColumnTable`."""
    periodic: bool
    """Whether short rows are merged, so that those operands repeat along the innermost loop."""


def build_launch(call: Call, nest: Loops) -> PackedLaunch:
    """The packed launch of `call` for the loops `nest`."""
    formula, signature = call.formula, Signature.from_call(call)
    format, _, formats = signature
    outer, columns = split_innermost(nest.kept, len(formats))
    outer, rows = split_innermost(outer, len(formats))
    in_table, periodic = (False,) * signature.operand_count, False
    period = columns.length
    if rows.length > 1:
        in_table, periodic = _plan_table(formula, signature, rows, columns)
    if periodic:
        columns = Loop(rows.length * period, columns.strides)
        outer, rows = split_innermost(outer, len(formats))
    stride_kinds = tuple(map(StrideKind.from_stride, columns.strides))

    # A transposed operand is read in narrow tiles, whose cache lines are reused by the next rows.
    transposed = rows.length > 1 and _has_transposed_array(rows, columns)
    width = min(columns.length, _TRANSPOSED_TILE_WIDTH if transposed else TILE_ELEMENTS)
    height = TILE_ELEMENTS // width
    if any(in_table) and not periodic and width > _TABLE_TILE_WIDTH:
        width, height = _TABLE_TILE_WIDTH, 32
    elements = get_trip_count(nest.kept)
    aligned = width >= ALIGN_MIN_WIDTH and stride_kinds[-1] is StrideKind.ONE
    aligned &= _can_stream(formats[-1])
    fields: Fields = {
        "outer": outer,
        "rows": rows,
        "columns": columns,
        "period": period,
        "width": width,
        "height": height,
        "aligned": aligned,
        "streaming": aligned and _exceeds_cache(formats, nest.kept, elements),
    }
    access_cost = 3 * len(formats) + 29 * stride_kinds.count(StrideKind.ANY)
    variant = Variant(stride_kinds, in_table, periodic)
    tile_count = ceil_div(rows.length, height) * ceil_div(columns.length, width)
    return _compile_kernel(formula, signature, variant).pack_launch(
        fields,
        items=get_trip_count(outer) * tile_count,
        work=elements * (estimate_formula_cost(formula) + access_cost) * format.computed.bits // 32,
    )


def build_dense_launch(call: Call, length: int) -> tuple[bytes, int]:
    """The launch of a dense call of `length` elements, and the index of the word with that length.

    With that word replaced, it serves every shorter length of the same class.
    """
    strides = (1,) * len(Signature.from_call(call).formats)
    launch = build_launch(call, Loops((Loop(length, strides),), ()))
    return launch, launch.find_length_index("columns")


def _plan_table(
    formula: Formula, signature: Signature, rows: Loop, columns: Loop
) -> tuple[tuple[bool, ...], bool]:
    """`Variant.in_table` and `Variant.periodic`."""
    strides = list(zip(rows.strides, columns.strides, strict=True))
    repeats = tuple([down == 0 != across for down, across in strides[: signature.operand_count]])
    if any(repeats):
        nodes, cost = _find_invariants(formula, signature.numbers, repeats)
        periodic = columns.length <= _MAX_PERIOD and rows.length >= 64
        periodic = periodic and all(
            down in (0, across * columns.length) for down, across in strides
        )
        if (periodic or cost >= _TABLE_MIN_COST) and len(nodes) <= _MAX_TABLE_NODES:
            return repeats, periodic
    return (False,) * len(repeats), False


def _has_transposed_array(rows: Loop, columns: Loop) -> bool:
    strides = zip(rows.strides, columns.strides, strict=True)
    return any(0 < abs(down) < abs(across) for down, across in strides)


def _exceeds_cache(formats: Sequence[Format], nest: Sequence[Loop], elements: int) -> bool:
    """Whether the arrays that are not broadcast are large enough for non-temporal stores."""
    if elements * 8 * len(formats) < NONTEMPORAL_MIN_BYTES:
        return False
    sizes = (f.size for i, f in enumerate(formats) if all(loop.strides[i] for loop in nest))
    return elements * sum(sizes) >= NONTEMPORAL_MIN_BYTES


def _can_stream(format: Format) -> bool:
    """Whether an output's unrolled spans are wide enough for non-temporal stores."""
    return format.size > 1


class _Invariants(NamedTuple):
    nodes: list[Node]
    cost: int


@cache_on_formula
def _find_invariants(
    formula: Formula, numbers: tuple[bool, ...], is_invariant: tuple[bool, ...]
) -> _Invariants:
    """The last values that depend on array operands marked in `is_invariant`, and on no others."""
    operands = [node for node, number in zip(formula.inputs, numbers, strict=True) if not number]
    invariant = set(compress(operands, is_invariant))
    hoistable = find_hoistable(formula.results, {*invariant, *compress(formula.inputs, numbers)})
    nodes = [node for node in hoistable if invariant.intersection(walk([node]))]
    return _Invariants(nodes, sum(map(estimate_cost, nodes)))


class ColumnTable:
    """Values that are the same in every row of a tile, computed once into stack arrays."""

    def __init__(self, task: Task, format: Format, nodes: Sequence[Node], periodic: bool) -> None:
        self._code, self._format = task.code, format.working
        self._period = task.load_field("period") if periodic else None
        self._padding = format.lanes * MAX_UNROLL  # for a span that starts at the last column
        size = (_MAX_PERIOD if periodic else _TABLE_TILE_WIDTH + CACHE_LINE) + self._padding
        self._arrays = {node: task.code.allocate_stack(format.computed, size) for node in nodes}
        self._key = [Variable(task.first.constant_like(0)) for _ in task.arrays]
        """The operands' addresses when it was last filled, and finally the column count."""

    def fill_columns(
        self,
        operands: Mapping[Node, StridedPointer],
        numbers: Mapping[Node, Value],
        start: Value,
        stop: Value,
    ) -> None:
        """Compute the columns `start..stop`, unless the previous tile had the same ones."""
        code, lanes = self._code, self._format.lanes
        self._start = start = start if self._period is None else start.constant_like(0)
        count = stop - start if self._period is None else self._period
        operands = {node: row.offset_by(start * row.stride) for node, row in operands.items()}
        is_stale = code.make_constant(I1, 0)
        for address, row in zip(self._key, operands.values(), strict=False):
            is_stale |= address.value != row.base.convert_to(I64)
            address.value = row.base.convert_to(I64)
        is_stale |= self._key[-1].value != count
        self._key[-1].value = count
        with code.if_then(is_stale):
            with code.for_range(0, count, lanes) as index:
                span = Span(index, lanes, make_prefix_mask(count - index, lanes))
                known = {**numbers, **{node: row.load(span) for node, row in operands.items()}}
                values = emit_nodes(code, self._format.computed(lanes), [*self._arrays], known)
                for array, value in zip(self._arrays.values(), values, strict=True):
                    array.offset_by(index).store(value)
            if self._period is not None:
                with code.for_range(0, self._padding) as index:
                    for array in self._arrays.values():
                        array[count + index] = array[index]

    def load_span(self, span: Span) -> dict[Node, Value]:
        """The value of each node for the columns of `span`."""
        index = span.start - self._start if self._period is None else span.start % self._period
        return {n: array.offset_by(index).load(span.lanes) for n, array in self._arrays.items()}


@cache_on_formula
def _compile_kernel(formula: Formula, signature: Signature, variant: Variant) -> CompiledTask:
    task, format, operand_count = signature.create_task(), signature.format, signature.operand_count
    code, register = task.code, format.computed(format.lanes)
    (rows, row_strides), (columns, column_strides) = map(task.load_loop, ("rows", "columns"))
    width, height = task.load_field("width"), task.load_field("height")
    tiles_across, tiles_down = (columns + width - 1) // width, (rows + height - 1) // height
    aligned, streaming = (task.load_field(name).convert_to(I1) for name in ("aligned", "streaming"))
    for operand in task.arrays[:operand_count]:
        streaming &= operand != task.arrays[-1]  # in place, the cache lines are loaded already
    numbers = {formula.inputs[index]: number for index, number in task.numbers.items()}
    operand_nodes = [node for node in formula.inputs if node not in numbers]
    is_broadcast = tuple(kind is StrideKind.NONE for kind in variant.stride_kinds[:operand_count])
    per_row = _find_invariants(formula, signature.numbers, is_broadcast).nodes
    per_column = _find_invariants(formula, signature.numbers, variant.in_table).nodes
    table = ColumnTable(task, format, per_column, variant.periodic) if per_column else None

    with code.for_range(task.first, task.last) as item:
        left, tile_row = item % tiles_across * width, item // tiles_across
        top = tile_row % tiles_down * height
        offsets = task.compute_offsets("outer", tile_row // tiles_down)
        layouts = signature.formats, variant.stride_kinds, column_strides
        first_rows = [
            StridedPointer(array.as_pointer(stored.stored).offset_by(offset), stored, kind, stride)
            for array, offset, stored, kind, stride in zip(
                task.arrays, offsets, *layouts, strict=True
            )
        ]
        with code.for_range(top, (top + height).min(rows)) as row:
            pointers = [p.offset_by(row * s) for p, s in zip(first_rows, row_strides, strict=True)]
            operands = dict(zip(operand_nodes, pointers, strict=False))
            outputs = pointers[operand_count:]
            # With the tiles' edges on the last output's cache lines, a row has one unaligned head.
            shift = aligned.select(outputs[-1].count_until_aligned(), 0)
            head = (left == 0).select(shift, 0)
            start, stop = (left + shift - head).min(columns), (left + shift + width).min(columns)
            if table:
                end = (left + width + CACHE_LINE // outputs[-1].format.size).min(columns)
                repeated = dict(compress(operands.items(), variant.in_table))
                table.fill_columns(repeated, numbers, left, end)
            first = Span(start, format.lanes)
            known = {node: p.load(first) for node, p in compress(operands.items(), is_broadcast)}
            values = emit_nodes(code, register, per_row, numbers | known)
            known = numbers | {n: v.get_lane(0) for n, v in zip(per_row, values, strict=True)}
            unroll = choose_unroll(variant.stride_kinds)
            for span in iterate_spans(code, start, stop, format.lanes, unroll, head):
                if span.mask is not None:  # masked accesses do not train the hardware prefetcher
                    _prefetch_ahead(pointers, span)
                span_values = known | (table.load_span(span) if table else {})
                _emit_span(formula, span, span_values, operands, outputs, streaming)
    task.emit_store_fence(streaming)
    return task.compile()


def _prefetch_ahead(pointers: Sequence[StridedPointer], span: Span) -> None:
    for pointer in pointers:
        if pointer.stride_kind is StrideKind.ONE:
            distance = _PREFETCH_DISTANCE // pointer.format.size
            pointer.base.offset_by(span.start + distance).prefetch()


def _emit_span(
    formula: Formula,
    span: Span,
    known: Mapping[Node, Value],
    operands: Mapping[Node, StridedPointer],
    outputs: Sequence[StridedPointer],
    streaming: Value,
) -> None:
    """All loads precede all stores, since any output may be an operand."""
    required = walk(formula.results, known.__contains__)
    loaded = {n: operands[n].load(span) for n in required if n in operands and n not in known}
    vector = outputs[0].format.computed(span.lanes)
    results = emit_nodes(streaming.code, vector, formula.results, {**known, **loaded})
    for output, result in zip(outputs, results, strict=True):
        is_aligned = output is outputs[-1] and _can_stream(output.format)
        output.store(span, result, streaming if is_aligned else None)
