"""The two loop orders of one pass over a group of rows: vectors along a row, or across rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from phloem.formula import Node
from phloem_simd.codegen.ir import F64, I32, Value, ValueLike, Variable
from phloem_simd.codegen.math import emit_nodes
from phloem_simd.codegen.vectors import (
    CACHE_LINE,
    Span,
    StridedPointer,
    choose_unroll,
    fold_vector,
    iterate_spans,
)
from phloem_simd.kernels.reduction.groups import Grid, Group
from phloem_simd.kernels.reduction.partition import ALIGN_MIN_LENGTH
from phloem_simd.kernels.reduction.reducers import REDUCERS


class Pass(NamedTuple):
    """What one pass does with each element."""

    reads: Mapping[Node, Grid]
    per_row: Mapping[Node, Value]
    """Stack arrays with a value for each row."""
    numbers: Mapping[Node, Value]
    row_index: Node | None
    accumulators: Mapping[Node, Value]
    """For each reduction, a stack array of float64 to fold each row into."""
    writes: Sequence[tuple[Node, Grid]]
    streaming: Value | None
    """Whether the last of `writes` uses non-temporal stores."""
    prefetched: Sequence[Grid]
    """Arrays whose next group is prefetched meanwhile."""


def emit_pass_along(group: Group, row_pass: Pass) -> None:
    """Emit a pass whose vectors hold consecutive elements of one row."""
    code, lanes, block = group.task.code, group.format.lanes, group.task.load_field("block")
    grids = [*row_pass.reads.values(), *(grid for _, grid in row_pass.writes)]
    unroll = choose_unroll(grid.stride_kind for grid in grids)
    with group.loop_over_runs() as (run, move_to_run), code.for_range(0, group.rows) as row:
        known = {node: array[row] for node, array in row_pass.per_row.items()}
        reads = {node: move_to_run(grid).get_row(row) for node, grid in row_pass.reads.items()}
        writes = [move_to_run(grid).get_row(row) for _, grid in row_pass.writes]

        def emit_body(span: Span, partials: Mapping[Node, Variable]) -> None:
            indices = _get_indices(group, row_pass, run, span.start, span.lanes)
            _emit_span(group, row_pass, span, known | indices, reads, writes, partials)

        if not row_pass.accumulators:
            head = None
            if row_pass.streaming is not None:
                unaligned = writes[-1].offset_by(group.start).count_until_aligned()
                head = (group.stop >= ALIGN_MIN_LENGTH).select(unaligned, 0)
            for span in iterate_spans(code, group.start, group.stop, lanes, unroll, head):
                emit_body(span, {})
            return
        next_rows = [move_to_run(grid).get_row(row + group.rows) for grid in row_pass.prefetched]
        with code.for_range(group.start, group.stop, block) as start:
            partials = {n: _create_partials(group, row_pass, n) for n in {lanes, lanes * unroll}}
            for span in iterate_spans(code, start, (start + block).min(group.stop), lanes, unroll):
                for pointer in next_rows:
                    _prefetch_span(pointer, span)
                emit_body(span, partials[span.lanes])
            for node, totals in row_pass.accumulators.items():
                combine = REDUCERS[node.primitive].combine
                total = fold_vector(partials[lanes * unroll][node].value, combine, lanes)
                if unroll > 1:
                    total = combine(total, partials[lanes][node].value)
                totals[row] = combine(
                    totals[row], fold_vector(total, combine).get_lane(0).convert_to(F64)
                )


def emit_pass_across(group: Group, row_pass: Pass, padded: bool = False) -> None:
    """Emit a pass whose vectors hold one element of each of several rows.

    With `padded`, the arrays extend to a whole span past the last row, so no mask is needed.
    """
    code, lanes, block = group.task.code, group.format.lanes, group.task.load_field("block")
    row_pass = row_pass._replace(streaming=None)
    with (
        group.loop_over_runs() as (run, move_to_run),
        code.for_range(group.start, group.stop, block) as start,
    ):
        read_grids = {node: move_to_run(grid) for node, grid in row_pass.reads.items()}
        write_grids = [move_to_run(grid) for _, grid in row_pass.writes]
        for span in (
            group.iterate_spans(2) if padded else iterate_spans(code, 0, group.rows, lanes, 2)
        ):
            known = {
                n: a.offset_by(span.start).load(span.lanes) for n, a in row_pass.per_row.items()
            }
            partials = _create_partials(group, row_pass, span.lanes)
            with code.for_range(start, (start + block).min(group.stop)) as element:
                reads = {node: grid.get_column(element) for node, grid in read_grids.items()}
                writes = [grid.get_column(element) for grid in write_grids]
                for grid in row_pass.prefetched:
                    _prefetch_span(move_to_run(grid).get_column(element + block), span)
                known |= _get_indices(group, row_pass, run, element, 0)
                _emit_span(group, row_pass, span, known, reads, writes, partials)
            for node, totals in row_pass.accumulators.items():
                slot, combine = totals.offset_by(span.start), REDUCERS[node.primitive].combine
                slot.store(combine(slot.load(span.lanes), partials[node].value.convert_to(F64)))


def _prefetch_span(pointer: StridedPointer, span: Span) -> None:
    for offset in range(0, span.lanes, CACHE_LINE // pointer.format.size):
        pointer.base.offset_by(span.start + offset).prefetch()


def _get_indices(
    group: Group, row_pass: Pass, run: ValueLike, element: Value, lanes: int
) -> dict[Node, Value]:
    """The index in its row of `element` of `run`, and with `lanes` of the elements after it."""
    if row_pass.row_index is None:
        return {}
    computed = group.format.computed
    index = (element + run * group.task.load_length("run")).convert_to(computed)
    if lanes:
        index += element.code.make_vector(I32, range(lanes)).convert_to(computed)
    return {row_pass.row_index: index}


def _create_partials(group: Group, row_pass: Pass, lanes: int) -> dict[Node, Variable]:
    """A vector of partial totals for each reduction, set to its identity."""
    partials = {}
    for node in row_pass.accumulators:
        reducer = REDUCERS[node.primitive]
        vector = reducer.get_accumulator_type(group.format.computed)(lanes)
        partials[node] = Variable(group.task.code.make_constant(vector, reducer.identity))
    return partials


def _emit_span(
    group: Group,
    row_pass: Pass,
    span: Span,
    known: Mapping[Node, Value],
    reads: Mapping[Node, StridedPointer],
    writes: Sequence[StridedPointer],
    partials: Mapping[Node, Variable],
) -> None:
    """Emit the pass's loads, arithmetic and stores for one span."""
    known = {**row_pass.numbers, **known, **{n: pointer.load(span) for n, pointer in reads.items()}}
    targets = [*(node.arguments[0] for node in partials), *(node for node, _ in row_pass.writes)]
    values = emit_nodes(group.task.code, group.format.computed(span.lanes), targets, known)
    for (node, total), value in zip(partials.items(), values, strict=False):
        term = value.convert_to(total.value.type(0))
        combined = REDUCERS[node.primitive].combine(total.value, term)
        total.value = combined if span.mask is None else span.mask.select(combined, total.value)
    for pointer, value in zip(writes, values[len(partials) :], strict=True):
        pointer.store(span, value, row_pass.streaming if pointer is writes[-1] else None)
