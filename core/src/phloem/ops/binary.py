"""Functions of two arrays, which broadcast."""

from math import inf, nan
from typing import Any

from phloem._dispatch.backward_rules import derive_unguarded, identity_rule
from phloem._dispatch.op_definition import declare
from phloem._schema.op import Accuracy
from phloem.formula import Value, keep_nan, where
from phloem.ops import selection

__all__ = ["add", "sub", "mul", "div", "minimum", "maximum"]

_NAN_EITHER_SIDE = [(([nan, 1.0], [1.0, nan]), [nan, nan])]


@declare(lambda m, a, b: a + b, Accuracy.ROUNDED, keeps="biu", known=[((inf, -inf), nan)])
def add(a: Value, b: Value) -> Value:
    """a + b.

    >>> ph.add([[1.0], [2.0]], [10.0, 20.0])
    array([[11., 21.],
           [12., 22.]])
    """
    return a + b


@declare(lambda m, a, b: a - b, Accuracy.ROUNDED, keeps="iu", known=[((inf, inf), nan)])
def sub(a: Value, b: Value) -> Value:
    """a - b.

    >>> ph.sub(1, [0.25, 0.5])
    array([0.75, 0.5 ])
    """
    return a - b


@declare(lambda m, a, b: a * b, Accuracy.ROUNDED, keeps="biu", known=[((inf, 0.0), nan)])
def mul(a: Value, b: Value) -> Value:
    """a * b.

    >>> ph.mul([2, 3], 4)
    array([ 8, 12])
    """
    return a * b


@declare(
    lambda m, a, b: a / b,
    Accuracy.ROUNDED,
    known=[(([1.0, 1.0, 0.0], [0.0, -0.0, 0.0]), [inf, -inf, nan])],
)
def div(a: Value, b: Value) -> Value:
    """a / b. Integers give floats.

    >>> ph.div([1, 3], 2)
    array([0.5, 1.5])
    """
    return a / b


@declare(lambda m, a, b: min(a, b), Accuracy.ROUNDED, keeps="biu", known=_NAN_EITHER_SIDE)
def minimum(a: Value, b: Value) -> Value:
    """The smaller of a and b, or NaN if either is.

    >>> ph.minimum([1.0, 5.0], 2)
    array([1., 2.])
    """
    return keep_nan(a, where(a < b, a, b))


@declare(lambda m, a, b: max(a, b), Accuracy.ROUNDED, keeps="biu", known=_NAN_EITHER_SIDE)
def maximum(a: Value, b: Value) -> Value:
    """The larger of a and b, or NaN if either is.

    >>> ph.maximum([1.0, 5.0], 2)
    array([2., 5.])
    """
    return keep_nan(a, where(a > b, a, b))


@declare(lambda m, gradient, dy: gradient if dy != 0 else 0, Accuracy.ROUNDED)
def mask_gradient(gradient: Value, dy: Value) -> Value:
    """`gradient`, or 0 where the incoming gradient `dy` is 0."""
    return where(dy == 0, 0, gradient)


@declare(lambda m, dy, factor: dy * factor if dy != 0 else 0, Accuracy.ROUNDED)
def mul_grad(dy: Value, factor: Value) -> Value:
    """Gradient of `mul` for one operand, given the other."""
    return where(dy == 0, 0, dy * factor)


@declare(lambda m, dy, b: dy / b if dy != 0 else 0, Accuracy.ROUNDED)
def div_grad_a(dy: Value, b: Value) -> Value:
    """Gradient of `div` for `a`."""
    return where(dy == 0, 0, dy / b)


@declare(lambda m, dy, y, b: -dy / b * y if dy != 0 else 0, Accuracy.CONDITIONED)
def div_grad_b(dy: Value, y: Value, b: Value) -> Value:
    """Gradient of `div` for `b`, from its result `y`."""
    return where(dy == 0, 0, -(dy / b) * y)


def _route_gradient(dy: Any, tied: Any, unselected: Any) -> Any:
    """Return `dy` where an operand was selected, and half of it in a tie."""
    return selection.where(tied, dy * 0.5, selection.where(unselected, 0, dy))


derive_unguarded(add, a=identity_rule, b=identity_rule)
derive_unguarded(sub, a=identity_rule, b=lambda dy: -dy)
derive_unguarded(mul, a=lambda dy, b: mul_grad(dy, b), b=lambda dy, a: mul_grad(dy, a))
derive_unguarded(div, a=div_grad_a, b=div_grad_b)
derive_unguarded(
    minimum,
    a=lambda dy, a, b: _route_gradient(dy, a == b, unselected=a > b),
    b=lambda dy, a, b: _route_gradient(dy, a == b, unselected=b > a),
)
derive_unguarded(
    maximum,
    a=lambda dy, a, b: _route_gradient(dy, a == b, unselected=a < b),
    b=lambda dy, a, b: _route_gradient(dy, a == b, unselected=b < a),
)
