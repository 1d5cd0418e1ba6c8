"""Sign analysis of a formula's nodes. NaN counts as having either sign."""

from phloem.formula import Node

_MAX_DEPTH = 6


def is_never_positive(node: Node, depth: int = _MAX_DEPTH) -> bool:
    """Whether `node` is provably <= 0, looking at most `depth` nodes deep."""
    match node:
        case _ if not depth:
            return False
        case Node("constant"):
            return node.value <= 0
        case Node("neg", (a,)):
            return _is_never_negative(a, depth - 1)
        case Node("mul", (a, b)):
            return _is_never_negative(a, depth - 1) and is_never_positive(b, depth - 1)
        case Node("sub", (a, Node("row_max", (b,)))):
            return a is b
        case Node("where", (condition, a, b)):
            first = _is_negative_branch(condition, a) or is_never_positive(a, depth - 1)
            return first and is_never_positive(b, depth - 1)
    return False


def _is_negative_branch(condition: Node, value: Node) -> bool:
    """Whether `condition` is `x < -c` and `value` is at most `x + c`."""
    if (condition.primitive, value.primitive) != ("less", "add"):
        return False
    (x, limit), (same, shift) = condition.arguments, value.arguments
    constant = limit.primitive == shift.primitive == "constant"
    return x is same and constant and limit.value + shift.value <= 0


def _is_never_negative(node: Node, depth: int) -> bool:
    if node.primitive in ("abs", "constant"):
        return node.value >= 0
    if node.primitive == "mul" and node.arguments[0] is node.arguments[1]:
        return True
    terms = node.arguments[node.primitive == "where" :]
    known = node.primitive in ("add", "mul", "muladd", "where") and depth > 0
    return known and all(_is_never_negative(term, depth - 1) for term in terms)
