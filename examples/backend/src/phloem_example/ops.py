"""The op `softsign`, and its gradient."""

from phloem.formula import Value, at_least, at_most
from phloem.plugin import Accuracy, declare, gradient, hookimpl

PHLOEM_API_VERSION = 1


@declare(lambda m, x: x / (1 + abs(x)), Accuracy.ULP)
def softsign(x: Value) -> Value:
    """x / (1 + |x|)."""
    x = at_most(at_least(x, -1e30), 1e30)  # inf / inf would be NaN
    return x / (1 + abs(x))


@gradient(softsign, lambda m, x, dy: dy / (1 + abs(x)) ** 2)
def softsign_grad(x: Value, dy: Value) -> Value:
    """Gradient of `softsign`."""
    return dy / (1 + abs(x)) / (1 + abs(x))  # the square would overflow


@hookimpl
def phloem_ops() -> list[object]:
    return [softsign]
