"""Records the calls that a function makes on proxies, as a `Graph`."""

import sys
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NoReturn

from phloem._base.errors import FusionError, format_short_repr
from phloem._dispatch.arguments import as_number, as_operand, as_scalar
from phloem._dispatch.interceptor import CallRunner
from phloem._dispatch.plan import check_choices
from phloem._graph.graph import Apply, Constant, Graph, Input, Node, eliminate_dead_code
from phloem._graph.guards import get_value_signature, is_constant
from phloem._graph.inference import (
    Library,
    UntraceableError,
    ValueType,
    get_value_type,
    infer_types,
)
from phloem._graph.proxies import ArrayProxy, NumberProxy, ValueNeeded
from phloem._schema.op import Op
from phloem._schema.shape_rules import freeze_option
from phloem._tensor.tensor import Tensor

MAX_CALLS = 256
INNER_OUT_MESSAGE = "`ph.fuse` does not support `out=` inside the function: pass it to the call"


def convert_argument(value: Any) -> Any:
    """A list, or an array that has no operators, as the array that ops would make of it."""
    if isinstance(value, list | tuple) or not hasattr(type(value), "__add__"):
        operand: Any = as_operand(value)
        return operand.origin
    return value


class Tracer:
    """Records one run of a function.

    Parameters
    ----------
    names
        Those of the function's arguments.
    arguments
        Their values, as the caller gave them.
    inputs
        The same, after `convert_argument`.
    literals
        The `id` of each number that becomes part of the graph. None stands for all numbers, and
        lifts the limit on calls: a gradient is traced so.
    """

    def __init__(
        self,
        names: Sequence[str],
        arguments: Sequence[Any],
        inputs: Sequence[Any],
        literals: Container[int] | None,
    ) -> None:
        self.arguments, self.inputs = arguments, list(inputs)
        """The arguments, and then the arrays and numbers that reach ops in any other way."""
        self.guarded_positions: set[int] = set()
        """The arguments whose shapes the function has read."""
        self.is_faithful = True
        """False once the function may have caught an error that only a proxy would raise."""
        self._names, self._literals = list(names), literals
        self._nodes: list[Node] = []
        self._captured_nodes: dict[int, int] = {}
        self._call_count = 0
        self._is_open = True

    def add_array(self, position: int) -> ArrayProxy:
        """The proxy for the array at `position` among the arguments."""
        return ArrayProxy(self, self._add_node(Input(position)))

    def add_number(self, position: int) -> NumberProxy:
        """The proxy for the number at `position` among the arguments."""
        return NumberProxy(self, self._add_node(Input(position)), position)

    def intercept_call(
        self, route: CallRunner, arguments: tuple[Any, ...], out: Any, plain: bool
    ) -> Any:
        """The proxies for the results of an op."""
        if out is not None:
            self.reject_call(INNER_OUT_MESSAGE)
        return self.record_call(route.op, arguments)

    def intercept_copy(self, source: Any, target: Tensor | None, copy: Any) -> NoReturn:
        """Refuse to copy a proxy into a Tensor."""
        self.reject_call("`ph.fuse` does not support copies into a Tensor: make them outside it")

    def record_call(
        self, op: Op, arguments: Sequence[Any], operator: Callable[..., Any] | None = None
    ) -> Any:
        """Add a call of `op`, or of the `operator` that stands for it, and give its results."""
        if op.structured:
            self.reject_call(
                f"`ph.fuse` supports elementwise and row ops; call `{op.name}` outside it"
            )
        self._call_count += 1
        if self._literals is not None and self._call_count > MAX_CALLS:
            self.reject_call(f"a fused function takes at most {MAX_CALLS} ops: split it")
        names = op.operands + op.scalars
        inputs = tuple([self._get_node(op, *pair) for pair in zip(names, arguments, strict=False)])
        options: tuple[Any, ...] = ()
        signature: Hashable = ()
        if op.options:
            options = tuple(map(freeze_option, arguments[len(names) :]))
            self._check_options(op, options)
            signature = get_value_signature(options)
        results = []
        for output in range(len(op.outputs)):
            index = self._add_node(Apply(op, inputs, options, signature, output, operator))
            results.append(ArrayProxy(self, index))
        return op.pack_results(results)

    def reject_call(self, message: str) -> NoReturn:
        """Raise `FusionError`. If the function catches it, the trace is not used."""
        self.is_faithful = False
        raise FusionError(message)

    def abandon_trace(self) -> NoReturn:
        """Stop, so that the plain function runs in place of a graph."""
        self.is_faithful = False
        raise UntraceableError("the function depends on what a proxy cannot imitate")

    def _get_type(self, index: int) -> ValueType:
        """The type that a node has in this call."""
        graph, positions = eliminate_dead_code(self._make_graph("", [index], False))
        types = [get_value_type(self.inputs[position]) for position in positions]
        return infer_types(graph.nodes, types).types[-1]

    def get_example(self, index: int) -> Any:
        """The argument that a node stands for, or else the class of its value."""
        node = self._nodes[index]
        if type(node) is Input:
            return self.arguments[node.position]
        return self._get_type(index).python_type

    def read_attribute(self, index: int, name: str) -> Any:
        """The `shape`, `ndim` or `dtype` of a node's value."""
        node = self._nodes[index]
        if name == "shape":
            positions = eliminate_dead_code(self._make_graph("", [index], False))[1]
            self.guarded_positions.update(p for p in positions if p < len(self.arguments))
        if type(node) is Input:
            return getattr(self.inputs[node.position], name)
        value = self._get_type(index)
        if name == "dtype" and value.library is Library.TORCH:
            return getattr(sys.modules["torch"], value.dtype.name)
        return len(value.shape) if name == "ndim" else getattr(value, name)

    def finish_trace(self, name: str, result: Any) -> Graph:
        """The graph that computes `result`, which is a proxy or a tuple of them."""
        returns_tuple = type(result) is tuple
        results = result if returns_tuple else (result,)
        if not results or any(
            type(item) is not ArrayProxy or item._interceptor is not self for item in results
        ):
            raise FusionError(
                f"the function returned {format_short_repr(result)}: it must return an array, or a "
                "tuple of arrays, computed from the arrays among its arguments"
            )
        return self._make_graph(name, [item._index for item in results], returns_tuple)

    def release_inputs(self) -> None:
        """Drop the inputs, which a proxy that outlives the trace would otherwise keep alive."""
        self.inputs, self.arguments, self._is_open = [], (), False

    def _make_graph(self, name: str, outputs: Sequence[int], returns_tuple: bool) -> Graph:
        return Graph(name, tuple(self._names), tuple(self._nodes), tuple(outputs), returns_tuple)

    def _add_node(self, node: Node) -> int:
        if not self._is_open:
            raise FusionError("this array was left behind by a fused function: return it instead")
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _get_node(self, op: Op, name: str, value: Any) -> int:
        """The node for the operand or scalar `name`."""
        kind = type(value)
        if kind is ArrayProxy or kind is NumberProxy:
            if (value._interceptor if kind is ArrayProxy else value._tracer) is not self:
                self.reject_call(f"`{name}` belongs to another fused function: pass it to this one")
            if kind is ArrayProxy and name in op.scalars and self._literals is not None:
                self.reject_call(f"`{name}` of `{op.name}` must be a number inside `ph.fuse`")
            if kind is NumberProxy and name in op.checks:
                raise ValueNeeded(self, value._position)
            return int(value._index)
        if name in op.scalars:
            checked = op.checks[name](value) if name in op.checks else as_scalar(name, value)
            value = value if name not in op.checks and as_number(value) is not None else checked
        if self._is_literal(op, value):
            return self._add_node(Constant(value, get_value_signature(value)))
        if type(value) is list:  # which the function could change before it uses it again
            value = convert_argument(value)
        if id(value) not in self._captured_nodes:
            self.inputs.append(convert_argument(value))
            self._names.append("captured")
            index = self._add_node(Input(len(self.inputs) - 1))
            if self.inputs[-1] is not value:
                return index
            self._captured_nodes[id(value)] = index
        return self._captured_nodes[id(value)]

    def _is_literal(self, op: Op, value: Any) -> bool:
        if type(value) not in (int, float):
            return type(value) is bool
        if self._literals is None or id(value) in self._literals:
            return True
        return any(value is default for default in (*op.defaults.values(), *op.absent.values()))

    def _check_options(self, op: Op, options: tuple[Any, ...]) -> None:
        named = dict(zip(op.options, options, strict=True))
        check_choices(op, named)
        for name, option in named.items():
            if not is_constant(option):
                self.reject_call(
                    f"`{name}` of `{op.name}` must be a constant inside `ph.fuse`, "
                    f"got {format_short_repr(option)}"
                )
