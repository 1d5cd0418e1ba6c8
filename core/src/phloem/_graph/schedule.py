"""The calls that compute a graph for inputs of known types: fused kernels, and unfused calls."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

from phloem._base.dtypes import compute_dtype
from phloem._graph.graph import Constant, Graph, Input
from phloem._graph.inference import Library, TypedGraph, ValueType, infer_types
from phloem._graph.kernel import Kernel
from phloem._graph.lowering import KernelInput, lower_region, round_number
from phloem._graph.partition import partition_graph
from phloem._graph.precision import Precision, analyze_precision, can_fuse
from phloem._schema.op import Op

OpFactory: TypeAlias = Callable[[Kernel], Op]


class Instruction(NamedTuple):
    """One call. Its operands and results are in numbered slots."""

    function: Callable[..., Any]
    inputs: tuple[int, ...]
    options: tuple[Any, ...]
    outputs: tuple[int, ...]
    """If there are several, `function` returns a tuple."""


class Schedule(NamedTuple):
    """The calls that compute a graph's outputs. The first slots hold its inputs."""

    constants: dict[int, Any]
    instructions: tuple[Instruction, ...]
    dead_slots: tuple[tuple[int, ...], ...]
    """For each instruction, the slots that nothing needs after it."""
    outputs: tuple[int, ...]
    scalar_outputs: tuple[int, ...]
    """The positions of the outputs that the plain function gives as NumPy scalars."""
    kernel_count: int

    def writes_outputs(self) -> bool:
        """Whether the last instruction is an op whose results are exactly the outputs."""
        last = self.instructions[-1]
        return hasattr(last.function, "op") and last.outputs == self.outputs

    def run_instructions(self, inputs: Sequence[Any], count: int) -> dict[int, Any]:
        """The slots, after the first `count` instructions."""
        slots = dict(enumerate(inputs)) | self.constants
        for instruction, dead in zip(self.instructions[:count], self.dead_slots, strict=False):
            result = instruction.function(*get_arguments(instruction, slots))
            results = result if len(instruction.outputs) > 1 else (result,)
            slots.update(zip(instruction.outputs, results, strict=True))
            del result, results
            for slot in dead:
                del slots[slot]
        return slots


def get_arguments(instruction: Instruction, slots: dict[int, Any]) -> list[Any]:
    """What `instruction.function` is called with."""
    return [*[slots[slot] for slot in instruction.inputs], *instruction.options]


def build_schedule(
    graph: Graph, input_types: Sequence[ValueType], get_op: OpFactory, forward: Kernel | None
) -> Schedule:
    """Apply the passes to `graph`. The parameters are as for `Program`."""
    typed = infer_types(graph.nodes, input_types, forward.working_dtype if forward else None)
    if forward is None:
        precisions = analyze_precision(typed)
    else:
        precision = Precision(compute_dtype(forward.working_dtype), forward.needs_exact_dtype)
        precisions = {index: precision for index in typed.calls if can_fuse(typed, index)}
    builder = _ScheduleBuilder(graph, typed, len(input_types))
    steps = partition_graph(typed, precisions, graph.outputs)
    for step in steps:
        if isinstance(step, int):
            builder.add_call(step)
        else:
            kernel, inputs = lower_region(graph.name, graph.input_names, typed, precisions, step)
            builder.add_kernel(get_op(kernel), inputs, [use.node for use in step.outputs])
    return builder.finish_schedule(sum(not isinstance(step, int) for step in steps))


class _ScheduleBuilder:
    def __init__(self, graph: Graph, typed: TypedGraph, input_count: int) -> None:
        self._graph, self._typed, self._slot_count = graph, typed, input_count
        self._slots = {i: n.position for i, n in enumerate(graph.nodes) if isinstance(n, Input)}
        self._constants: dict[int, Any] = {}
        self._instructions: list[Instruction] = []
        self._zero_dim_nodes: set[int] = set()
        """Those whose slot has a kernel's 0-d array where the plain function has a NumPy scalar."""

    def add_call(self, index: int) -> None:
        """Make a call as the plain function does."""
        node = self._typed.get_call(index)
        outputs = [index if i == node.output else None for i in range(len(node.op.outputs))]
        inputs = list(map(self._get_slot, node.inputs))
        self._add_instruction(self._typed.calls[index].function, inputs, node.options, outputs)
        self._zero_dim_nodes.discard(index)

    def add_kernel(self, op: Op, inputs: Sequence[KernelInput], outputs: Sequence[int]) -> None:
        """Call a fused op."""
        slots = []
        for source in inputs:
            slots.append(self._get_slot(source.node))
            if source.rounding is not None:
                [slots[-1]] = self._add_instruction(round_number, slots[-1:], (source.rounding,))
        self._add_instruction(op.function, slots, (), outputs)
        types = self._typed.types
        self._zero_dim_nodes.update(i for i in outputs if types[i].library is Library.NUMPY_SCALAR)

    def finish_schedule(self, kernel_count: int) -> Schedule:
        """The schedule, in which each intermediate array is freed after its last use."""
        nodes = self._graph.outputs
        outputs = tuple([self._slots[index] for index in nodes])
        live, dead_slots = set(outputs), []
        for instruction in reversed(self._instructions):
            used = {*instruction.inputs, *instruction.outputs}
            dead_slots.append(tuple(used - live))
            live |= used
        return Schedule(
            self._constants,
            tuple(self._instructions),
            tuple(dead_slots[::-1]),
            outputs,
            tuple([i for i, index in enumerate(nodes) if index in self._zero_dim_nodes]),
            kernel_count,
        )

    def _get_slot(self, index: int) -> int:
        """The slot that holds a node's value as the plain function has it."""
        node = self._graph.nodes[index]
        if isinstance(node, Constant):
            self._slot_count += 1
            self._constants[self._slot_count - 1] = node.number
            return self._slot_count - 1
        if index in self._zero_dim_nodes:
            return self._add_instruction(getitem, [self._slots[index]], ((),))[0]
        return self._slots[index]

    def _add_instruction(
        self,
        function: Callable[..., Any],
        inputs: Sequence[int],
        options: tuple[Any, ...],
        output_nodes: Sequence[int | None] = (None,),
    ) -> tuple[int, ...]:
        """Append a call, and give the new slots of its results."""
        outputs = tuple(range(self._slot_count, self._slot_count + len(output_nodes)))
        self._slot_count += len(outputs)
        pairs = zip(output_nodes, outputs, strict=True)
        self._slots.update({node: slot for node, slot in pairs if node is not None})
        self._instructions.append(Instruction(function, tuple(inputs), options, outputs))
        return outputs
