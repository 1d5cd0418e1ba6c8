"""The formula language's primitives, on vectors.

Each polynomial has float32 and float64 coefficients, from scripts/fit_polynomials.py.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence

from phloem.formula import COMPARISONS, Node, evaluate, walk
from phloem_simd.codegen.ir import Function, Type, Value
from phloem_simd.codegen.math import exponential, trigonometric
from phloem_simd.codegen.math.floats import muladd
from phloem_simd.codegen.math.signs import is_never_positive

_PRIMITIVES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "muladd": muladd,
    "neg": operator.neg,
    "abs": operator.abs,
    "copysign": lambda a, b: a.call_intrinsic("copysign", b),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "where": Value.select,
    "sqrt": lambda a: a.call_intrinsic("sqrt"),
    "exp": exponential.exp,
    "scaled_exp": exponential.scaled_exp,  # for this backend's own formulas
    "exp_nonpositive": exponential.exp_nonpositive,
    "expm1": exponential.expm1,
    "log": exponential.log,
    "log1p": exponential.log1p,
    "tanh": exponential.tanh,
    "pow": exponential.pow,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
}
_COSTS = {"div": 4, "sqrt": 6, "exp": 12, "expm1": 16, "log": 14, "log1p": 20, "tanh": 22}
_COSTS |= {"pow": 16, "sin": 20, "cos": 20, "tan": 22, "scaled_exp": 12, "constant": 0, "input": 0}


def emit_nodes(
    code: Function, vector: Type, targets: Sequence[Node], known: Mapping[Node, Value]
) -> list[Value]:
    """Emit the values of `targets` with the type `vector`. Those in `known` may be scalars."""
    primitives = {**_PRIMITIVES, "constant": lambda number: code.make_constant(vector, number)}
    splatted = {node: value.splat(vector.lanes) for node, value in known.items()}
    return evaluate(targets, primitives, splatted, _select_primitive)


def _select_primitive(node: Node) -> str:
    is_bounded = node.primitive == "exp" and is_never_positive(node.arguments[0])
    return "exp_nonpositive" if is_bounded else node.primitive


def estimate_cost(*values: Node) -> int:
    """An estimate of the instructions that `values` together take for each element."""
    return sum(_COSTS.get(node.primitive, 1) for node in walk(values) if node.varies)


def find_hoistable(results: Sequence[Node], invariant: Collection[Node]) -> list[Node]:
    """The last values on the way to `results` that depend on no inputs but `invariant` ones."""
    variant: set[Node] = set()
    for node in walk(results):
        is_variant_input = node.primitive == "input" and node not in invariant
        if is_variant_input or variant.intersection(node.arguments):
            variant.add(node)

    def is_hoistable(node: Node) -> bool:
        return node.primitive not in COMPARISONS and node not in variant

    return [node for node in walk(results, is_hoistable) if is_hoistable(node)]
