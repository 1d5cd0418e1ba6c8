"""What a traced function computes, as hashable data. Nodes refer to earlier nodes by index."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from phloem._dispatch.operands import Number
from phloem._schema.op import Op


class Input(NamedTuple):
    """An array or a number that is only known when the graph runs."""

    position: int


class Constant(NamedTuple):
    """A number that is compiled into kernels."""

    number: Number
    signature: Hashable
    """Distinguishes numbers that compare equal, such as 1 and 1.0, or 0.0 and -0.0."""


class Apply(NamedTuple):
    """One result of one call of an op."""

    op: Op
    inputs: tuple[int, ...]
    """The nodes of its operands and scalars."""
    options: tuple[Any, ...] = ()
    signature: Hashable = ()
    """Distinguishes options that compare equal: 1 is an axis, but 1.0 and True are not."""
    output: int = 0
    """Which of the op's outputs this node is."""
    operator: Callable[..., Any] | None = None
    """The Python operator that stood for `op`. It follows the rules of its operands' library."""


Node: TypeAlias = Input | Constant | Apply


class Graph(NamedTuple):
    """A traced function. It holds no dtypes or shapes, which `infer_types` adds for a call."""

    name: str
    input_names: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    returns_tuple: bool


def find_ancestors(
    nodes: Sequence[Node], roots: Iterable[int], expand: Callable[[int], bool] = lambda _: True
) -> set[int]:
    """`roots` and the nodes that they depend on, through the nodes for which `expand` is true."""
    ancestors = set(roots)
    pending = list(ancestors)
    while pending:
        index = pending.pop()
        node = nodes[index]
        if type(node) is Apply and expand(index):
            pending += set(node.inputs) - ancestors
            ancestors.update(node.inputs)
    return ancestors


def eliminate_dead_code(graph: Graph) -> tuple[Graph, tuple[int, ...]]:
    """`graph` without the nodes that no output needs, and the former position of each input."""
    live = sorted(find_ancestors(graph.nodes, graph.outputs))
    renumbered = {old: new for new, old in enumerate(live)}
    positions: list[int] = []
    nodes = []
    for index in live:
        node = graph.nodes[index]
        if type(node) is Input:
            positions.append(node.position)
            node = Input(len(positions) - 1)
        elif type(node) is Apply:
            node = Apply(node.op, tuple([renumbered[i] for i in node.inputs]), *node[2:])
        nodes.append(node)
    names = tuple([graph.input_names[position] for position in positions])
    outputs = tuple([renumbered[index] for index in graph.outputs])
    return Graph(graph.name, names, tuple(nodes), outputs, graph.returns_tuple), tuple(positions)
