"""Finds what runs a call of a fused function: a cached entry, a new trace, or the function."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple, TypeAlias

from numpy import ndarray

from phloem import ops
from phloem._base.bounded_cache import BoundedCache
from phloem._base.errors import FusionError, LocationError, PhloemError, format_short_repr
from phloem._dispatch.dynamo import hide_from_dynamo
from phloem._graph.bytecode import call_traced_function
from phloem._graph.function_tracing import trace_function
from phloem._graph.fused_op import get_fused_op
from phloem._graph.graph import Apply, Graph, Input, eliminate_dead_code
from phloem._graph.guards import (
    Captures,
    get_type_signature,
    get_value_signature,
    is_array,
    is_constant,
    is_number,
)
from phloem._graph.inference import UntraceableError
from phloem._graph.program import (
    GRAPH_BUDGET,
    NODE_BYTES,
    Program,
    deliver_result,
    make_plain_error,
)
from phloem._graph.proxies import PROXY_TYPES, ValueNeeded
from phloem._graph.tracer import INNER_OUT_MESSAGE, Tracer, convert_argument
from phloem._tensor.tensor import Tensor

MAX_ARRAYS, MAX_SCALARS, MAX_RESULTS = 16, 32, 16
_IDENTITIES = -1
"""Among the guarded positions, it stands for which arguments are the same object."""
_PROGRAMS: BoundedCache[Hashable, tuple[Program, tuple[int, ...]]] = BoundedCache(GRAPH_BUDGET)
"""By graph and argument types: the program, and the positions of its inputs."""
Selector: TypeAlias = Callable[[tuple[Any, ...]], tuple[Any, ...]]
Resolution: TypeAlias = tuple[Any, Sequence[Any]]
"""A callable that takes `out` and has a `plain` form, and its positional arguments."""


class _Entry(NamedTuple):
    """How to make the calls that have one key."""

    function: Any
    """An op's function if that is all of `program`, and otherwise `program`."""
    select_arguments: Selector
    """Picks the arguments of `function` from the call's own and then `captured`."""
    captured: tuple[Any, ...]
    is_current: Callable[[], bool]
    program: Program
    select_inputs: Selector
    """The same for `program`."""


class _ComputedResult(NamedTuple):
    """Takes the place of a program once the plain function has run."""

    result: Any

    def __call__(self, out: Any) -> Any:
        return deliver_result(self.result, out)

    def plain(self, out: Any) -> Any:
        raise make_plain_error("the function runs unfused for these arguments")


class _InlinedResult(NamedTuple):
    """The same, for a call inside the trace of another fused function."""

    result: Any

    def __call__(self, out: Any) -> Any:
        if out is not None:
            raise FusionError(INNER_OUT_MESSAGE)
        return self.result

    def plain(self, out: Any) -> Any:
        return self(out)


class CallCache:
    """The traces of one function, by the types of the arguments and by what else it has read."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = str(getattr(function, "__name__", type(function).__name__))
        self.parameters = tuple(inspect.signature(function).parameters)
        self.entries: BoundedCache[Hashable, _Entry] = BoundedCache(GRAPH_BUDGET)
        self._untraceable: BoundedCache[Hashable, None] = BoundedCache(GRAPH_BUDGET)
        self._guarded: tuple[int, ...] = ()
        """The positions of the arguments whose values or shapes the function has read."""
        self._captures: Captures | None = None

    @hide_from_dynamo
    def resolve_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], plain: bool = False
    ) -> Resolution:
        """How to make a call. An op in the result may raise `ShapeConflictError`."""
        values = (*args, *kwargs.values()) if kwargs else args
        entry = self.entries.get(self._make_key(values, kwargs, self._guarded))
        if entry is not None:
            function, select_arguments, captured, is_current, _, _ = entry
            if is_current():
                return function, select_arguments(values + captured)
        if plain and list in map(type, values):
            raise LocationError(
                "plain would have to copy a list: pass an array, or call the managed form"
            )
        return self._resolve_uncached(args, kwargs, is_direct=True)

    def resolve_program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resolution:
        """Like `resolve_call`, but gives a `Program`, which takes any shapes, in place of an op."""
        return self._resolve_uncached(args, kwargs, is_direct=False)

    def resolve_conflict(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resolution:
        """`resolve_program`, for this call and for later calls of the same program."""
        program, inputs = self.resolve_program(args, kwargs)
        for key, entry in list(self.entries.items()):
            if entry.program is program:
                indirect = entry._replace(function=program, select_arguments=entry.select_inputs)
                self.entries.put(key, indirect)
        return program, inputs

    def _make_key(
        self, values: Sequence[Any], kwargs: dict[str, Any], guarded: tuple[int, ...]
    ) -> tuple[Hashable, ...]:
        key: list[Hashable] = [tuple(kwargs)] if kwargs else []
        for value in values:
            kind: Any = type(value)
            if kind is ndarray:
                key.append(value.dtype)
                key.append(value.ndim)
            elif kind is float:
                key.append(None)
            else:
                key.append(kind if kind in PROXY_TYPES else get_type_signature(value))
        if guarded:
            key.append(guarded)
            for position in guarded:
                if position < len(values):
                    key.append(self._get_guard(values, position))
        return tuple(key)

    def _get_guard(self, values: Sequence[Any], position: int) -> Hashable:
        """The shape of an array, the value of a number, or the identities of all `values`."""
        if position == _IDENTITIES:
            assert self._captures is not None
            ids, is_captured = list(map(id, values)), self._captures.has_object
            return tuple([(ids.index(id(v)), is_captured(v) and id(v)) for v in values])
        value = values[position]
        kind = type(value)
        if kind is ndarray or kind is Tensor:
            return value.shape  # type: ignore[no-any-return]
        if kind in PROXY_TYPES or kind is list:
            return None
        if is_number(value):
            return get_value_signature(value)
        return tuple(getattr(value, "shape", ())) if is_array(value) else None

    def _resolve_uncached(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_direct: bool
    ) -> Resolution:
        values = (*args, *kwargs.values())
        if not PROXY_TYPES.isdisjoint(map(type, values)):
            return _InlinedResult(call_traced_function(self._function, args, kwargs)), ()
        try:
            entry, inputs = self._get_entry(values, kwargs)
        except UntraceableError:
            entry = None
        except Exception as error:
            if isinstance(error, PhloemError):
                error.add_context(f"fuse({self.name})")
            if isinstance(error, FusionError):
                raise
            try:  # the error may be one that only a proxy, or an op in an operator's place, raises
                return self._run_unfused(args, kwargs), ()
            except Exception:
                if isinstance(error, PhloemError):
                    raise error from None
                raise
        if entry is None:
            return self._run_unfused(args, kwargs), ()
        if is_direct:
            return entry.function, entry.select_arguments(inputs + entry.captured)
        return entry.program, entry.select_inputs(inputs + entry.captured)

    def _run_unfused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ComputedResult:
        result = self._function(*args, **kwargs)
        if list in map(type, result if isinstance(result, tuple) else [result]):
            raise FusionError(
                f"fuse({self.name}): the function runs unfused for these arguments, and returned "
                f"{format_short_repr(result)}: pass arrays in place of lists"
            )
        return _ComputedResult(result)

    def _get_entry(
        self, values: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Entry, tuple[Any, ...]]:
        """The entry for a call, traced if need be, and the arguments with lists as arrays."""
        captures = self._get_captures()
        inputs = tuple([convert_argument(v) if is_array(v) else v for v in values])
        is_converted = not all(map(is_, values, inputs))

        def make_key(guarded: tuple[int, ...]) -> Hashable:
            key = self._make_key(inputs, kwargs, guarded)
            return (key, self._make_key(values, kwargs, guarded)) if is_converted else key

        while True:
            guarded = self._guarded
            key = make_key(guarded)
            entry = self.entries.get(key)
            if entry is not None and entry.is_current():
                return entry, inputs
            if key in self._untraceable:
                raise UntraceableError("an earlier trace of such a call was abandoned")
            is_pure = captures.is_complete and all(is_array(v) or is_constant(v) for v in values)
            count = len(values) - len(kwargs)
            names = [*[*self.parameters, *["argument"] * count][:count], *kwargs]
            tracer = Tracer(names, values, inputs, captures.literals)
            try:
                result = trace_function(self._function, tracer, kwargs, captures, guarded, is_pure)
                graph = tracer.finish_trace(self.name, result)
                entry = _make_entry(graph, tracer.inputs, len(values), captures)
            except ValueNeeded as request:
                if request.args[0] is not tracer:
                    raise
                self._add_guards(request.args[1:])
                continue
            except UntraceableError:
                self._untraceable.put(key, None)
                raise
            finally:
                tracer.release_inputs()
            if is_pure:
                self._add_guards(tracer.guarded_positions)
                nbytes = NODE_BYTES * len(graph.nodes)
                self.entries.put(make_key(self._guarded), entry, nbytes)
            return entry, inputs

    def _get_captures(self) -> Captures:
        captures = self._captures
        if captures is None or not captures.is_current():
            captures = self._captures = Captures(self._function)
            self._untraceable.clear()
            if captures.compares_identity:  # the keys depend on which objects are captured
                self.entries.clear()
        if captures.compares_identity and captures.is_complete:
            self._add_guards([_IDENTITIES])
        return captures

    def _add_guards(self, positions: Iterable[int]) -> None:
        self._guarded = tuple(sorted({*self._guarded, *positions}))


def _make_entry(graph: Graph, values: Sequence[Any], count: int, captures: Captures) -> _Entry:
    """The entry that runs `graph`. `values` has the `count` arguments, and then captured ones."""
    key = (graph, *map(get_type_signature, values))
    compiled = _PROGRAMS.get(key)
    if compiled is None:
        compiled = _compile_graph(graph, values)
        _PROGRAMS.put(key, compiled, compiled[0].estimate_bytes())
    program, positions = compiled
    function: Any = program
    select = select_inputs = _make_selector(positions)
    if call := program.get_direct_call():
        function, select = call.function, _make_selector([positions[i] for i in call.inputs])
    captured = tuple(values[count:])
    return _Entry(function, select, captured, captures.is_current, program, select_inputs)


def _compile_graph(graph: Graph, values: Sequence[Any]) -> tuple[Program, tuple[int, ...]]:
    graph, positions = eliminate_dead_code(graph)
    inputs = [values[position] for position in positions]
    _check_limits(graph, inputs)
    return Program(_copy_returned_inputs(graph), inputs, get_fused_op), positions


def _make_selector(positions: Sequence[int]) -> Selector:
    """`itemgetter` gives a tuple only for several positions, or for a slice."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1))


def _check_limits(graph: Graph, inputs: Sequence[Any]) -> None:
    array_count = sum(map(is_array, inputs))
    counts = array_count, len(inputs) - array_count, len(graph.outputs)
    if counts[0] > MAX_ARRAYS or counts[1] > MAX_SCALARS or counts[2] > MAX_RESULTS:
        raise FusionError(
            f"a fused function takes at most {MAX_ARRAYS} arrays and {MAX_SCALARS} variable "
            f"numbers, and returns at most {MAX_RESULTS} arrays; got {counts[0]}, {counts[1]} "
            f"and {counts[2]}: split it"
        )


def _copy_returned_inputs(graph: Graph) -> Graph:
    """As an op's result is, each output is a new array."""
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for position, index in enumerate(graph.outputs):
        if isinstance(nodes[index], Input):
            outputs[position] = len(nodes)
            nodes.append(Apply(ops.contiguous.op, (index,)))
    return graph._replace(nodes=tuple(nodes), outputs=tuple(outputs))
