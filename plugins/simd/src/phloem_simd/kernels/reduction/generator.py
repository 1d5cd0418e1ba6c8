"""Generates the task of a row formula: one pass for each depth of reduction, then the outputs."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from phloem.formula import Formula, Node, walk
from phloem_simd.codegen.ir import F64, I1, Type, Value, Variable
from phloem_simd.codegen.math import emit_nodes
from phloem_simd.codegen.vectors import Span, StrideKind, make_prefix_mask
from phloem_simd.kernels.formula_kernels import Signature, cache_on_formula
from phloem_simd.kernels.reduction.analysis import (
    find_reusable_value,
    get_passes,
    get_stage_count,
    is_uniform,
    remove_broadcast,
)
from phloem_simd.kernels.reduction.groups import (
    Grid,
    Group,
    locate_group,
    prefetch_next_group,
    transpose_short_rows,
)
from phloem_simd.kernels.reduction.partition import (
    MAX_GROUP_ROWS,
    REUSE_BUFFER_BYTES,
    ReuseBuffer,
    Strategy,
    Variant,
)
from phloem_simd.kernels.reduction.passes import Pass, emit_pass_across, emit_pass_along
from phloem_simd.kernels.reduction.reducers import REDUCERS
from phloem_simd.runtime.task_abi import CompiledTask


@cache_on_formula
def compile_kernel(formula: Formula, signature: Signature, variant: Variant) -> CompiledTask:
    """The task of `formula` for these argument types and this class of layouts."""
    task = signature.create_task()
    streaming = task.load_field("streaming").convert_to(I1)
    numbers = {formula.inputs[index]: number for index, number in task.numbers.items()}
    with task.code.for_range(task.first, task.last) as item:
        group, grids = locate_group(task, signature.formats, variant, item)
        ItemGenerator(formula, variant, group, grids, numbers, item, task.stage).emit_item(
            streaming
        )
    task.emit_store_fence(streaming)
    return task.compile()


class ItemGenerator:
    """Generates the code for one work item. `grids` has the array operands, then the outputs."""

    def __init__(
        self,
        formula: Formula,
        variant: Variant,
        group: Group,
        grids: Sequence[Grid],
        numbers: Mapping[Node, Value],
        item: Value,
        stage: Value,
    ) -> None:
        self.task, self.code, self.format = group.task, group.task.code, group.format
        self.formula, self.variant, self.group = formula, variant, group
        self.item, self.stage, self.segments = item, stage, self.task.load_field("segments")
        self.operands = grids[: -len(formula.results)]
        outputs = list(zip(formula.results, grids[len(self.operands) :], strict=True))
        self.element_outputs = [(remove_broadcast(n), grid) for n, grid in outputs if n.varies]
        self.row_outputs = [(node, grid) for node, grid in outputs if not node.varies]

        required = walk([node for node, _ in self.element_outputs + self.row_outputs])
        length = self.task.load_field("length").convert_to(self.format.computed)
        self.numbers = {node: length for node in required if node.primitive == "row_length"}
        self.numbers |= numbers
        self.element_sources: dict[Node, Grid] = {}
        """Where the values that vary along a row can be loaded from."""
        self.row_operands: dict[Node, Grid] = {}
        """The operands with one value for each row."""
        self.accumulators: dict[Node, Value] = {}
        """For each finished reduction, a stack array with each row's total."""
        self._row_arrays: dict[Node, Value] = {}
        """All passes share a uniform value's stack array, or the frame would grow quadratically."""
        arrays = [node for node in formula.inputs if node not in numbers]
        for node, grid in zip(arrays, self.operands, strict=True):
            if node in required:
                (self.element_sources if node.varies else self.row_operands)[node] = grid

    def emit_item(self, streaming: Value) -> None:
        """Emit the item's code. `streaming` says whether to use non-temporal stores."""
        variant, is_short = self.variant, self.variant.strategy is Strategy.SHORT
        writes = self.element_outputs
        streamed = [*self.element_sources.values(), *(grid for _, grid in writes if is_short)]
        prefetched = [g for g in streamed if variant.prefetched[g.array or 0]]
        prefetched = [grid for grid in prefetched if grid.stride_kind is StrideKind.ONE]
        if is_short:
            self._transpose_operands()
            for grid in prefetched:
                prefetch_next_group(self.group, grid)
            writes = [(node, self.group.allocate_tile()) for node, _ in writes]
        self._emit_reductions([] if is_short else prefetched, writes)

        # Per-row results are computed first and stored last: any output may be an operand.
        pending = {}
        if self.row_outputs and writes:
            pending = {
                n: self._allocate_row_array(self.format.computed) for n, _ in self.row_outputs
            }
            with self._if_stage(get_stage_count(self.formula) - 1):
                self._store_uniform_values(pending)
        if writes:
            with self._if_stage(len(get_passes(self.formula))):
                self._write_elements(writes, streaming)
        if self.row_outputs:
            with self._if_stage(get_stage_count(self.formula) - 1):
                self._write_rows(pending)

    def load_row_operand(self, node: Node, span: Span) -> Value:
        """Load an operand that has one value for each row."""
        return self.row_operands[node].get_column(span.start.constant_like(0)).load(span)

    def store_row_output(self, span: Span, value: Value, output: Grid) -> None:
        """Store `value` to an `output` that has one value for each row."""
        output.get_column(span.start.constant_like(0)).store(span, value)

    def _if_stage(self, stage: int) -> AbstractContextManager[None]:
        return self.code.if_then(self.stage == stage if self.variant.split else True)

    def _allocate_row_array(self, element_type: Type) -> Value:
        return self.code.allocate_stack(element_type, MAX_GROUP_ROWS)

    def _transpose_operands(self) -> None:
        for node, grid in self.element_sources.items():
            if grid.stride_kind is not StrideKind.NONE:
                tile = self.element_sources[node] = self.group.allocate_tile()
                transpose_short_rows(self.group, grid, tile, True, self.variant.side)

    def _emit_reductions(
        self, prefetched: Sequence[Grid], writes: Sequence[tuple[Node, Grid]]
    ) -> None:
        variant, passes = self.variant, get_passes(self.formula)
        reused = None if variant.reuse is ReuseBuffer.NONE else find_reusable_value(self.formula)
        for stage, reductions in enumerate(passes):
            is_last = stage == len(passes) - 1
            saved = {reused: self._get_reuse_buffer(writes[-1][1])} if reused and is_last else {}
            accumulators = {node: self._allocate_row_array(F64) for node in reductions}
            for node, array in accumulators.items():
                for span in self.group.iterate_spans(2):
                    identity = REDUCERS[node.primitive].identity
                    array.offset_by(span.start).store(
                        self.code.make_constant(F64(span.lanes), identity)
                    )
            with (
                self._if_stage(stage),
                self.code.if_then(stage < len(self.formula.passes) or self._needs_slow_path()),
            ):
                prefetches = variant.strategy is Strategy.ACROSS or is_last
                self._emit_pass(
                    accumulators, [*saved.items()], None, prefetched if prefetches else []
                )
            self.accumulators |= accumulators
            self.element_sources |= saved
            if variant.split:
                self._combine_segments(stage, accumulators)

    def _needs_slow_path(self) -> Value:
        any_row = Variable(self.code.make_constant(I1, 0))
        for span in self.group.iterate_spans():
            (condition,) = self._compute_uniform(self.formula.result.arguments[:1], span)
            mask = make_prefix_mask(self.group.rows - span.start, span.lanes)
            any_row.value |= (condition & mask).reduce_any()
        return any_row.value

    def _get_reuse_buffer(self, output: Grid) -> Grid:
        if self.variant.strategy is Strategy.SHORT or self.variant.reuse is ReuseBuffer.OUTPUT:
            return output
        computed = self.format.computed
        array = self.code.allocate_stack(computed, REUSE_BUFFER_BYTES * 8 // computed.bits)
        if self.variant.strategy is Strategy.ALONG:
            return Grid(array, self.format.working, StrideKind.ONE, self.group.stop, 1)
        return Grid(array, self.format.working, StrideKind.ONE, 1, self.task.load_field("width"))

    def _emit_pass(
        self,
        accumulators: Mapping[Node, Value],
        writes: Sequence[tuple[Node, Grid]],
        streaming: Value | None,
        prefetched: Sequence[Grid],
    ) -> None:
        targets = [*(node.arguments[0] for node in accumulators), *(node for node, _ in writes)]
        required = walk(targets, lambda node: node in self.element_sources or is_uniform(node))
        per_row = {}
        for node in required:
            if is_uniform(node) and node.primitive != "constant" and node not in self.numbers:
                if node not in self._row_arrays:
                    self._row_arrays[node] = self._allocate_row_array(self.format.computed)
                per_row[node] = self._row_arrays[node]
        if per_row:
            self._store_uniform_values(per_row)
        reads = {n: self.element_sources[n] for n in required if n in self.element_sources}
        row_index = self.formula.row_index if self.formula.row_index in required else None
        row_pass = Pass(
            reads, per_row, self.numbers, row_index, accumulators, writes, streaming, prefetched
        )
        if self.variant.strategy is Strategy.ALONG:
            emit_pass_along(self.group, row_pass)
        else:
            emit_pass_across(self.group, row_pass, padded=self.variant.strategy is Strategy.SHORT)

    def _store_uniform_values(self, arrays: Mapping[Node, Value]) -> None:
        for span in self.group.iterate_spans():
            values = self._compute_uniform(list(arrays), span)
            for array, value in zip(arrays.values(), values, strict=True):
                array.offset_by(span.start).store(value)

    def _compute_uniform(self, targets: Sequence[Node], span: Span) -> list[Value]:
        """The values of `targets`, which are uniform along a row, for a span of rows."""
        known = dict(self.numbers)
        for node in walk(targets, self.accumulators.__contains__):
            if node in self.accumulators:
                totals = self.accumulators[node].offset_by(span.start).load(span.lanes)
                known[node] = totals.convert_to(self.format.computed)
            elif node in self.row_operands:
                known[node] = self.load_row_operand(node, self.group.mask_span(span))
        return emit_nodes(self.code, self.format.computed(span.lanes), targets, known)

    def _write_elements(self, writes: Sequence[tuple[Node, Grid]], streaming: Value) -> None:
        last = self.element_outputs[-1][1]
        can_stream = (
            last.stride_kind is StrideKind.ONE and self.variant.reuse is not ReuseBuffer.OUTPUT
        )
        for grid in self.operands:
            streaming &= grid.base != last.base
        self._emit_pass({}, writes, streaming if can_stream else None, [])
        if self.variant.strategy is Strategy.SHORT:
            for (_, output), (_, tile) in zip(self.element_outputs, writes, strict=True):
                transpose_short_rows(self.group, output, tile, False, self.variant.side)

    def _write_rows(self, pending: Mapping[Node, Value]) -> None:
        """Store the per-row outputs, from the stack arrays `pending` unless that is empty."""
        nodes = [node for node, _ in self.row_outputs]
        with self.code.if_then(self.item % self.segments == 0 if self.variant.split else True):
            for span in self.group.iterate_spans():
                if pending:
                    values = [pending[n].offset_by(span.start).load(span.lanes) for n in nodes]
                else:
                    values = self._compute_uniform(nodes, span)
                for (_, output), value in zip(self.row_outputs, values, strict=True):
                    self.store_row_output(self.group.mask_span(span), value, output)

    def _combine_segments(self, stage: int, accumulators: Mapping[Node, Value]) -> None:
        """In `stage` a segment publishes its totals. In later stages it combines all segments'."""
        code, reductions = self.code, [node for nodes in get_passes(self.formula) for node in nodes]
        first, capacity = self.item - self.item % self.segments, self.task.load_field("capacity")
        for node, array in accumulators.items():
            identity, combine, _ = REDUCERS[node.primitive]
            for index, lanes, _ in self.group.iterate_spans():
                shared = self.task.scratch.offset_by(reductions.index(node) * capacity + index)
                local = array.offset_by(index)
                with code.if_then(self.stage == stage):
                    shared.offset_by(self.item * len(reductions) * capacity).store(
                        local.load(lanes)
                    )
                with code.if_then(self.stage > stage):
                    total = Variable(code.make_constant(F64(lanes), identity))
                    with code.for_range(first, first + self.segments) as segment:
                        partial = shared.offset_by(segment * len(reductions) * capacity).load(lanes)
                        total.value = combine(total.value, partial)
                    local.store(total.value)
