"""The language that ops are written in.

A formula is a Python function of `Value`s. It is run once, to record a graph of primitives, and a
backend that supplies those primitives (the keys of `PRIMITIVES`) can then run every op.
"""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NoReturn, TypeAlias, TypeVar

from phloem._base.errors import DTypeError
from phloem._base.fork_safety import cached_property

T = TypeVar("T")

PRIMITIVES = {
    "constant": "the Python number given, in the working precision",
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "muladd": "a * b + c, rounded once or twice",
    "neg": "-a",
    "abs": "|a|",
    "copysign": "|a| with the sign of b",
    "less": "a < b",
    "less_equal": "a <= b",
    "equal": "a == b",
    "where": "b if a, else c",
    "sqrt": "as in C",
    "exp": "as in C",
    "expm1": "as in C",
    "log": "as in C",
    "log1p": "as in C",
    "sin": "as in C",
    "cos": "as in C",
    "tan": "as in C",
    "tanh": "as in C",
    "pow": "as in C; the exponent is the same for all elements",
    "row_max": "the row's largest element, -inf if it has none; NaN may be skipped",
    "row_maximum": "the row's largest element, or NaN if it has one",
    "row_minimum": "the row's smallest element, or NaN if it has one",
    "row_sum": "the row's sum, accurate at any length",
    "row_product": "the row's product",
    "row_length": "how many elements the row has; like a constant, it has no arguments",
    "row_index": "the element's index in its row, in C order; it has no arguments",
}
COMPARISONS = ("less", "less_equal", "equal")
REDUCTIONS = ("row_max", "row_maximum", "row_minimum", "row_sum", "row_product")


class Role(enum.Enum):
    """What an operand holds."""

    VALUES = "values, which broadcast"
    PER_ROW = "one value for each row"
    PER_CHANNEL = "a vector that lies along axis 1 of the first operand"
    CONDITION = "booleans, which a formula reads as 0 and 1"
    INDICES = "integers within the option `bounds`"

    __hash__ = object.__hash__  # in C, where `Enum`'s is in Python


@dataclass(frozen=True, eq=False)
class Node:
    """One step of a formula. Equal steps of one formula are the same object."""

    primitive: str
    """A key of `PRIMITIVES`, or "input"."""
    arguments: tuple["Node", ...] = ()
    value: float = 0
    """A constant's number."""
    varies: bool = False
    """Whether it differs between the elements of a row."""
    depth: int = 0
    """How many passes over the row must finish before it is known."""


@dataclass(frozen=True, eq=False)
class Formula:
    """A recorded formula. `inputs` are the op's operands, then its scalars."""

    inputs: tuple[Node, ...]
    result: Node
    """The value of the first output."""
    other_results: tuple[Node, ...] = field(default=(), kw_only=True)
    cache: dict[Any, Any] = field(default_factory=dict, repr=False, kw_only=True)
    """Where a backend keeps what it compiled from this formula, so that both are freed together."""

    @property
    def results(self) -> tuple[Node, ...]:
        """The value of each output."""
        return (self.result, *self.other_results)

    @cached_property
    def row_index(self) -> Node | None:
        """The node of the primitive "row_index", if a result needs it."""
        return next((node for node in walk(self.results) if node.primitive == "row_index"), None)

    @cached_property
    def passes(self) -> tuple[tuple[Node, ...], ...]:
        """The reductions, grouped so that each group needs only the groups before it."""
        reductions = [node for node in walk(self.results) if node.primitive in REDUCTIONS]
        return tuple(
            tuple(node for node in reductions if node.depth == depth + 1)
            for depth in range(max(result.depth for result in self.results))
        )

    def evaluate(self, primitives: Mapping[str, Callable[..., T]], inputs: Sequence[T]) -> T:
        """`result`, given a function for each primitive and a value for each input."""
        return evaluate([self.result], primitives, dict(zip(self.inputs, inputs, strict=True)))[0]


def walk(targets: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """List the nodes that `targets` need.

    Parameters
    ----------
    targets
        The nodes to start from.
    stop
        Says of a node that its arguments are not needed.

    Returns
    -------
    list of Node
        Each once, after its arguments.
    """
    order: dict[Node, None] = {}
    pending = [(node, False) for node in targets][::-1]  # a fused chain is too deep to recurse
    while pending:
        node, ready = pending.pop()
        if ready:
            order[node] = None
        elif node not in order:
            pending.append((node, True))
            if not stop(node):
                pending += [(argument, False) for argument in reversed(node.arguments)]
    return list(order)


def evaluate(
    targets: Sequence[Node],
    primitives: Mapping[str, Callable[..., T]],
    known: Mapping[Node, T],
    select_primitive: Callable[[Node], str] = lambda node: node.primitive,
) -> list[T]:
    """Compute the values of `targets`.

    Parameters
    ----------
    targets
        The nodes to compute.
    primitives
        A function for each primitive. One with no arguments gets its node's `value`.
    known
        The values of the inputs, and of any other nodes that are not to be computed.
    select_primitive
        Gives a node's key in `primitives`, for a backend that has special cases.

    Returns
    -------
    list
        The value of each target.
    """
    values = dict(known)
    for node in walk(targets, known.__contains__):
        if node not in values:
            arguments: list[Any] = [values[argument] for argument in node.arguments]
            values[node] = primitives[select_primitive(node)](*(arguments or [node.value]))
    return [values[target] for target in targets]


class Recorder:
    """Builds one formula, for float64 if `double` and otherwise for float32."""

    def __init__(self, double: bool) -> None:
        self.double = double
        self._nodes: dict[object, Node] = {}

    def input(self, varies: bool) -> "Value":
        return Value(Node("input", varies=varies), self)

    def node(self, term: "Term") -> Node:
        if isinstance(term, Value):
            return term.node
        return self._nodes.setdefault(repr(term), Node("constant", value=term))

    def apply(self, primitive: str, terms: Sequence["Term"]) -> "Value":
        arguments = tuple(map(self.node, terms))
        reduces = primitive in REDUCTIONS
        varies = primitive == "row_index" or any(argument.varies for argument in arguments)
        node = Node(
            primitive,
            arguments,
            varies=varies and not reduces,
            depth=max((argument.depth for argument in arguments), default=0) + reduces,
        )
        return Value(self._nodes.setdefault((primitive, arguments), node), self)


def _make_primitive(name: str) -> Callable[..., "Value"]:
    def record_primitive(*terms: "Term") -> "Value":
        recorder = next(term.recorder for term in terms if isinstance(term, Value))
        return recorder.apply(name, terms)

    record_primitive.__name__ = record_primitive.__qualname__ = name
    record_primitive.__doc__ = f"""The primitive `{name}`: {PRIMITIVES[name]}.

    Parameters
    ----------
    *terms
        Its arguments, as `Value`s or numbers. At least one is a `Value`.

    Returns
    -------
    Value
    """
    return record_primitive


def _make_operator(name: str) -> Callable[["Value", "Term"], "Value"]:
    return _make_primitive(name)


def _make_reflected(name: str) -> Callable[["Value", "Term"], "Value"]:
    return lambda self, other: _make_primitive(name)(other, self)


class Value:
    """One element of an array, while a formula is recorded."""

    def __init__(self, node: Node, recorder: Recorder) -> None:
        self.node = node
        self.recorder = recorder

    __add__, __radd__ = _make_operator("add"), _make_reflected("add")
    __sub__, __rsub__ = _make_operator("sub"), _make_reflected("sub")
    __mul__, __rmul__ = _make_operator("mul"), _make_reflected("mul")
    __truediv__, __rtruediv__ = _make_operator("div"), _make_reflected("div")
    __lt__, __gt__ = _make_operator("less"), _make_reflected("less")
    __le__, __ge__ = _make_operator("less_equal"), _make_reflected("less_equal")

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return self.recorder.apply("equal", (self, other))

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        raise DTypeError("a formula has no !=: use == and swap the branches of where()")

    def __neg__(self) -> "Value":
        return self.recorder.apply("neg", (self,))

    def __abs__(self) -> "Value":
        return self.recorder.apply("abs", (self,))

    def __bool__(self) -> bool:
        raise DTypeError("a formula cannot branch on an array's value: use where()")

    def __pow__(self, other: Any) -> NoReturn:
        raise DTypeError("a formula has no **: multiply, or use phloem.formula.pow")

    def __and__(self, other: Any) -> NoReturn:
        raise DTypeError("a formula has no & or |: nest where()")

    __rpow__, __or__ = __pow__, __and__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DTypeError(
            "a formula's values are not arrays: use the functions of phloem.formula, not NumPy's "
            "or phloem's ops"
        )

    __float__ = __array__
    __array_priority__ = 0  # a NumPy scalar on the left then leaves its operator to this class


Term: TypeAlias = Value | float
PerRow: TypeAlias = Annotated[Value, Role.PER_ROW]
PerChannel: TypeAlias = Annotated[Value, Role.PER_CHANNEL]
Condition: TypeAlias = Annotated[Value, Role.CONDITION]

muladd = _make_primitive("muladd")
copysign = _make_primitive("copysign")
where = _make_primitive("where")
sqrt = _make_primitive("sqrt")
exp = _make_primitive("exp")
expm1 = _make_primitive("expm1")
log = _make_primitive("log")
log1p = _make_primitive("log1p")
sin = _make_primitive("sin")
cos = _make_primitive("cos")
tan = _make_primitive("tan")
tanh = _make_primitive("tanh")
pow = _make_primitive("pow")
row_max = _make_primitive("row_max")
row_maximum = _make_primitive("row_maximum")
row_minimum = _make_primitive("row_minimum")
row_sum = _make_primitive("row_sum")
row_product = _make_primitive("row_product")


def row_length(x: Value) -> Value:
    """How many elements the row of `x` has."""
    return x.recorder.apply("row_length", ())


def row_index(x: Value) -> Value:
    """The index of the element in the row of `x`. A row over several axes is in C order."""
    return x.recorder.apply("row_index", ())


def row_mean(x: Value) -> Value:
    """The mean of the row of `x`."""
    return row_sum(x) / row_length(x)


def at_least(x: Value, floor: Term) -> Value:
    """`x`, raised to `floor`. A NaN in `x` stays."""
    return where(x < floor, floor, x)


def at_most(x: Value, ceiling: Term) -> Value:
    """`x`, lowered to `ceiling`. A NaN in `x` stays."""
    return where(x > ceiling, ceiling, x)


def keep_nan(x: Value, otherwise: Term) -> Value:
    """NaN where `x` is NaN, and `otherwise` elsewhere."""
    return where(x == x, otherwise, x)


def by_precision(x: Value, single: T, double: T) -> T:
    """Whichever suits the precision that `x` is computed in."""
    return double if x.recorder.double else single


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the lowest power first."""
    total = muladd(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = muladd(total, x, coefficient)
    return total
