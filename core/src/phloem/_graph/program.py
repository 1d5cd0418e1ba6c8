"""A graph, compiled for the types of its inputs."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from phloem import ops
from phloem._base.bounded_cache import BoundedCache, MemoryBudget
from phloem._base.errors import DTypeError, LocationError, format_short_repr
from phloem._base.shapes import Shape
from phloem._dispatch.dispatcher import get_route
from phloem._graph.graph import Graph
from phloem._graph.inference import get_value_type
from phloem._graph.kernel import Kernel, ShapeConflictError
from phloem._graph.lowering import round_number
from phloem._graph.schedule import Instruction, OpFactory, Schedule, build_schedule, get_arguments

GRAPH_BUDGET = MemoryBudget(16 << 20)
"""Shared by the traces, programs and schedules of all fused functions."""
NODE_BYTES, _KERNEL_BYTES = 768, 32 << 10
"""Estimates. A program keeps its kernel's op alive, though not its machine code."""
BoundCall: TypeAlias = tuple[Any, list[Any], Any]
"""An op's function, its arguments, and its `out`."""


class Program:
    """Runs a graph on inputs of fixed libraries, dtypes and ranks, and of any shapes.

    Parameters
    ----------
    graph
        With no dead code.
    inputs
        Those of the first call.
    get_op
        Gives the op of a kernel.
    forward
        For a gradient, the kernel whose steps it redoes. It then rounds as that kernel does, and
        not as the plain function would.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        get_op: OpFactory,
        forward: Kernel | None = None,
    ) -> None:
        self.graph, self._get_op, self._forward = graph, get_op, forward
        self._schedules: BoundedCache[tuple[Shape, ...], Schedule] = BoundedCache(GRAPH_BUDGET)
        schedule = self.get_schedule(inputs)
        self._generic = schedule if schedule.kernel_count <= 1 else None
        """One kernel is the best for all the shapes that its rule accepts."""

    def estimate_bytes(self) -> int:
        """The memory that this program keeps alive, apart from schedules for further shapes."""
        return _KERNEL_BYTES + 2 * NODE_BYTES * len(self.graph.nodes)

    def get_direct_call(self) -> Instruction | None:
        """The one call of an op that is all of this program, if there is one."""
        schedule = self._generic
        if schedule is None or schedule.scalar_outputs or schedule.constants:
            return None
        first, *others = schedule.instructions
        if others or first.options or not schedule.writes_outputs():
            return None
        return first if self.graph.returns_tuple == (len(first.outputs) > 1) else None

    def get_schedule(self, inputs: Sequence[Any]) -> Schedule:
        """The schedule for the shapes of `inputs`."""
        shapes = tuple([tuple(getattr(value, "shape", ())) for value in inputs])
        schedule = self._schedules.get(shapes)
        if schedule is None:
            types = list(map(get_value_type, inputs))
            schedule = build_schedule(self.graph, types, self._get_op, self._forward)
            self._schedules.put(shapes, schedule, NODE_BYTES * len(self.graph.nodes))
        return schedule

    def __call__(self, *inputs: Any, out: Any = None, plain: bool = False) -> Any:
        if generic := self._generic:
            try:
                return self._run_schedule(generic, inputs, out, plain)
            except ShapeConflictError:
                self._generic = None
        return self._run_schedule(self.get_schedule(inputs), inputs, out, plain)

    def plain(self, *inputs: Any, out: Any) -> Any:
        """The call, raising rather than allocate an array."""
        return self(*inputs, out=out, plain=True)

    def bind_last_op(self, inputs: Sequence[Any], out: Any, plain: bool) -> BoundCall | None:
        """Run all but the last call, and give that one. None if it is not a call of an op."""
        schedule = self.get_schedule(inputs)
        if not hasattr(schedule.instructions[-1].function, "op"):
            return None
        return self._bind_last_call(schedule, inputs, out, plain)

    def _run_schedule(
        self, schedule: Schedule, inputs: Sequence[Any], out: Any, plain: bool
    ) -> Any:
        if plain or (out is not None and schedule.writes_outputs()):
            function, arguments, target = self._bind_last_call(schedule, inputs, out, plain)
            (function.plain if plain else function)(*arguments, out=target)
            return out
        slots = schedule.run_instructions(inputs, len(schedule.instructions))
        results = [slots[slot] for slot in schedule.outputs]
        for position in schedule.scalar_outputs:
            results[position] = results[position][()]
        return deliver_result(tuple(results) if self.graph.returns_tuple else results[0], out)

    def _bind_last_call(
        self, schedule: Schedule, inputs: Sequence[Any], out: Any, plain: bool
    ) -> BoundCall:
        *earlier, last = schedule.instructions
        function: Any = last.function
        allocates = any(instruction.function is not round_number for instruction in earlier)
        if plain and (allocates or not schedule.writes_outputs()):
            raise make_plain_error("its steps are not one kernel for these arguments")
        if not schedule.writes_outputs():
            out = None
        elif out is not None and self.graph.returns_tuple:
            out = function.op.pack_results(_list_targets(out, len(schedule.outputs)))
        return function, get_arguments(last, schedule.run_instructions(inputs, len(earlier))), out


def make_plain_error(reason: str) -> LocationError:
    """The error of a `.plain` call that is not one kernel."""
    return LocationError(f"plain would have to allocate, as {reason}: call the managed form")


def deliver_result(result: Any, out: Any) -> Any:
    """`result` if `out` is None, and otherwise `out`, after copying `result` into it."""
    if out is None:
        return result
    results = result if isinstance(result, tuple) else (result,)
    targets = _list_targets(out, len(results)) if isinstance(result, tuple) else (out,)
    sources = [np.asarray(item) if isinstance(item, np.generic) else item for item in results]
    if len(sources) > 1:  # nothing is written unless all can be, and a target may be a result
        for source, target in zip(sources, targets, strict=True):
            get_route(ops.contiguous.op).check_call((source,), target, False)
        sources = list(map(ops.contiguous, sources))
    for source, target in zip(sources, targets, strict=True):
        ops.contiguous(source, out=target)
    return out


def _list_targets(out: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(out, tuple) or len(out) != count or any(item is None for item in out):
        raise DTypeError(f"`out` must be a tuple of {count} arrays, got {format_short_repr(out)}")
    return out
