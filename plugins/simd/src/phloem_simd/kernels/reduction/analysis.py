"""Properties of a row formula that do not depend on a call's layout."""

from phloem.formula import COMPARISONS, Formula, Node, walk
from phloem_simd.codegen.math import estimate_cost
from phloem_simd.kernels.formula_kernels import cache_on_formula

_REUSE_MIN_COST = _SKIP_MIN_COST = 10


def is_uniform(node: Node) -> bool:
    """Whether `node` is a number that all elements of a row share."""
    return not node.varies and node.primitive not in COMPARISONS


def remove_broadcast(node: Node) -> Node:
    """`value` if `node` is `where(condition, value, value)`, a formula's way to broadcast it."""
    is_broadcast = node.primitive == "where" and node.arguments[1] is node.arguments[2]
    return node.arguments[1] if is_broadcast else node


def get_last_varying_output(formula: Formula) -> int:
    """The index of the last result that has a value for each element, or 0 if there is none."""
    return max([index for index, node in enumerate(formula.results) if node.varies], default=0)


@cache_on_formula
def find_reusable_value(formula: Formula) -> Node | None:
    """An expensive value of the last reduction pass that determines every per-element result."""
    results = [node for node in formula.results if node.varies]
    if not results or not formula.passes:
        return None
    for node in reversed(walk([total.arguments[0] for total in formula.passes[-1]], is_uniform)):
        required = walk(results, lambda other: other is node or is_uniform(other))  # noqa: B023
        reads_operands = any(other.varies and other.primitive == "input" for other in required)
        is_number = node.varies and node.primitive not in COMPARISONS
        if is_number and not reads_operands and estimate_cost(node) >= _REUSE_MIN_COST:
            return node
    return None


@cache_on_formula
def get_passes(formula: Formula) -> tuple[tuple[Node, ...], ...]:
    """The reductions of each pass.

    If the only result is `where(needs_slow_path, slow, fast)` for each row, the reductions that
    only `slow` needs get a further pass, which is skipped unless a row of the group needs it.
    """
    result = formula.result
    if formula.other_results or result.varies or result.primitive != "where":
        return formula.passes
    if len(formula.passes) != 1:
        return formula.passes
    fast = walk(result.arguments[::2])
    slow = tuple(node for node in formula.passes[0] if node not in fast)
    if sum(estimate_cost(node.arguments[0]) for node in slow) < _SKIP_MIN_COST:
        return formula.passes
    return tuple(node for node in formula.passes[0] if node in fast), slow


def get_stage_count(formula: Formula) -> int:
    """The stages of a split launch: one for each pass, and one for each kind of output.

    Per-row outputs are stored last, since one may be an operand that other segments still read.
    """
    return len(get_passes(formula)) + len({node.varies for node in formula.results})
