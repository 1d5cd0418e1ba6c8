"""The gradient of a fused op: the backward driver is traced over its steps, and fused in turn."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from phloem import ops
from phloem._autograd.backward import Accumulator, BackwardNode, get_formula_rule, run_backward
from phloem._graph.graph import Graph, eliminate_dead_code
from phloem._graph.guards import get_type_signature
from phloem._graph.kernel import Kernel, Step
from phloem._graph.program import Program
from phloem._graph.schedule import OpFactory
from phloem._graph.tracer import Tracer
from phloem._schema.backward_rule import BackwardRule
from phloem.formula import Role


def make_backward_rule(kernel: Kernel, scalars: Sequence[str], get_op: OpFactory) -> BackwardRule:
    """The rule that computes all operands' gradients together. It redoes the forward steps."""
    gradient = _FusedGradient(kernel, scalars, get_op)
    differentiable = frozenset(
        name for index, (name, _) in enumerate(kernel.operands) if _has_gradient(kernel, index)
    )
    return BackwardRule(gradient.compute_gradients, differentiable, gradient.list_saved_names)


def _find_dependents(kernel: Kernel, operands: Sequence[int]) -> set[int]:
    """The references whose values are differentiable functions of any of `operands`."""
    dependents = set(operands)
    for reference, step in enumerate(kernel.steps, kernel.input_count):
        if step.is_float and not dependents.isdisjoint(step.inputs):
            dependents.add(reference)
    return dependents


def _has_gradient(kernel: Kernel, operand: int) -> bool:
    """Whether every step between an operand and the outputs has a gradient."""
    dependents = _find_dependents(kernel, [operand])
    for step in kernel.steps:
        for name, role, reference in zip(
            step.op.operands, step.op.roles, step.inputs, strict=False
        ):
            if step.is_float and reference in dependents:
                rule = get_formula_rule(step.op)
                is_computed_row = role is Role.PER_ROW and reference != operand
                if rule is None or name not in rule.operands or is_computed_row:
                    return False
    return True


class _RowAccumulator(Accumulator):
    """For a reduction whose result the kernel broadcasts: sums each row of its gradient."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        options = step.get_options()
        self._sum_options = options.get("axis", -1), options.get("keepdims", False)

    def take(self) -> Any:
        gradient = super().take()
        return None if gradient is None else ops.sum(gradient, *self._sum_options)


class _GradientTrace(NamedTuple):
    graph: Graph | None
    """None if every gradient is 0."""
    positions: tuple[int, ...]
    """Of its inputs, among the operands, the scalars, the outputs and the outputs' gradients."""
    operands: tuple[str, ...]
    """Those whose gradients are its outputs."""


class _FusedGradient:
    def __init__(self, kernel: Kernel, scalars: Sequence[str], get_op: OpFactory) -> None:
        self._kernel, self._get_op = kernel, get_op
        self._argument_names = [*(name for name, _ in kernel.operands), *scalars]
        self._traces: dict[frozenset[str], _GradientTrace] = {}
        self._programs: dict[Hashable, Program] = {}

    def list_saved_names(self, wrt: frozenset[str]) -> list[str]:
        names = [*self._argument_names, *["y"] * len(self._kernel.outputs)]
        positions = self._get_trace(wrt).positions
        return list(dict.fromkeys(names[p] for p in positions if p < len(names)))

    def compute_gradients(
        self, wrt: frozenset[str], dy: Any, saved: Mapping[str, Any]
    ) -> dict[str, Any]:
        trace, output_count = self._get_trace(wrt), len(self._kernel.outputs)
        values = [saved.get(name) for name in self._argument_names]
        values += [saved.get("y"), dy] if output_count == 1 else [*saved.get("y", dy), *dy]
        if trace.graph is None:
            return dict.fromkeys(wrt)
        inputs = [values[position] for position in trace.positions]
        key = (wrt, *map(get_type_signature, inputs))
        program = self._programs.get(key) or self._programs.setdefault(
            key, Program(trace.graph, inputs, self._get_op, self._kernel)
        )
        return dict.fromkeys(wrt) | dict(zip(trace.operands, program(*inputs), strict=True))

    def _get_trace(self, wrt: frozenset[str]) -> _GradientTrace:
        return self._traces.get(wrt) or self._traces.setdefault(wrt, self._trace_gradients(wrt))

    def _trace_gradients(self, wrt: frozenset[str]) -> _GradientTrace:
        kernel, count = self._kernel, len(self._kernel.outputs)
        names = [*self._argument_names, *["result"] * count, *["gradient"] * count]
        tracer = Tracer(names, (), (), literals=None)
        proxies = [tracer.add_array(position) for position in range(len(names))]
        inputs, results, seeds = (
            proxies[: -2 * count],
            proxies[-2 * count : -count],
            proxies[-count:],
        )
        consumed = {reference for step in kernel.steps for reference in step.inputs}
        saved = {r: y for r, y in zip(kernel.outputs, results, strict=True) if r not in consumed}
        operands = [names.index(name) for name in sorted(wrt)]
        dependents = _find_dependents(kernel, operands)
        accumulators: dict[Any, Accumulator] = {index: Accumulator() for index in operands}
        values: list[Any] = list(inputs)
        nodes = []
        for reference, step in enumerate(kernel.steps, kernel.input_count):
            op, arguments = step.op, [*step.get_arguments(values, float), *step.options]
            outputs = list(op.unpack_results(tracer.record_call(op, arguments)))
            outputs[step.output] = saved.get(reference, outputs[step.output])
            values.append(outputs[step.output])
            if reference in dependents:
                is_broadcast = op.reduced_outputs[step.output] and not step.is_per_row
                accumulators[reference] = _RowAccumulator(step) if is_broadcast else Accumulator()
                sources = [accumulators.get(item) for item in step.inputs[: len(op.operands)]]
                node = BackwardNode(op, get_formula_rule(op), arguments, sources)
                slots = list(map(Accumulator, outputs))
                slots[step.output] = accumulators[reference]
                node.set_results(outputs, slots)
                nodes.append(node)
        for reference, seed in zip(kernel.outputs, seeds, strict=True):
            if reference in accumulators:
                accumulators[reference].add(seed)
        run_backward(nodes)
        gradients = {names[index]: accumulators[index].take() for index in operands}
        nonzero = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        if not nonzero:
            return _GradientTrace(None, (), ())
        graph = tracer.finish_trace(f"{kernel.name}_grad", tuple(nonzero.values()))
        return _GradientTrace(*eliminate_dead_code(graph), tuple(nonzero))
