"""Functions of one array, and their gradients."""

import math
from typing import Any

from phloem import formula as f
from phloem._dispatch.backward_rules import derive_unguarded
from phloem._dispatch.op_definition import declare, gradient
from phloem._schema.op import Accuracy
from phloem.formula import Value, keep_nan, muladd, where
from phloem.ops import _special as special

__all__ = [
    "abs", "abs_grad", "neg", "neg_grad", "exp", "exp_grad", "log", "log_grad",
    "sin", "sin_grad", "cos", "cos_grad", "tan", "tan_grad", "sqrt", "sqrt_grad",
    "reciprocal", "reciprocal_grad", "erf", "erf_grad", "pow", "pow_grad",
    "scale", "scale_grad", "logical_not", "logical_not_grad",
]  # fmt: skip


@declare(lambda m, x: max(x, -x), Accuracy.ROUNDED, keeps="biu")
def abs(x: Value) -> Value:
    """The absolute value.

    >>> ph.abs([-2, 3])
    array([2, 3])
    """
    return x.__abs__()


@gradient(abs, lambda m, x, dy: dy * m.sign(x), known=[((0.0, 1.0), 0.0)])
def abs_grad(x: Value, dy: Value) -> Value:
    """Gradient of `abs`. It is 0 at 0."""
    return where(x > 0, dy, where(x < 0, -dy, keep_nan(x, 0)))


@declare(lambda m, x: -x, Accuracy.ROUNDED, keeps="iu")
def neg(x: Value) -> Value:
    """-x.

    >>> ph.neg([1.5])
    array([-1.5])
    """
    return -x


@gradient(neg, lambda m, x, dy: -dy)
def neg_grad(x: Value, dy: Value) -> Value:
    """Gradient of `neg`. Only the shape and dtype of `x` matter."""
    return -dy


@declare(lambda m, x: m.exp(x), Accuracy.ULP)
def exp(x: Value) -> Value:
    """e to the power x.

    >>> ph.exp([0.0, 1.0]).round(4)
    array([1.    , 2.7183])
    """
    return f.exp(x)


@gradient(exp, lambda m, x, dy: dy * m.exp(x), known=[((2000.0, 0.0), 0.0)])
def exp_grad(x: Value, dy: Value) -> Value:
    """Gradient of `exp`."""
    root = f.exp(x * 0.5)  # exp(x) could overflow or underflow where the result does not
    return dy * root * root


@declare(lambda m, x: m.log(x), Accuracy.ULP, known=[(([0.0, -0.0],), [-math.inf, -math.inf])])
def log(x: Value) -> Value:
    """The natural logarithm.

    >>> ph.log([1.0, 0.0])
    array([  0., -inf])
    """
    return f.log(x)


@gradient(log, lambda m, x, dy: dy / x)
def log_grad(x: Value, dy: Value) -> Value:
    """Gradient of `log`."""
    return dy / x


@declare(lambda m, x: m.sin(x), Accuracy.ULP, known=[(([math.inf, -0.0],), [math.nan, -0.0])])
def sin(x: Value) -> Value:
    """The sine, of an angle in radians of any size.

    >>> ph.sin([1e22]).round(4)
    array([-0.8522])
    """
    return f.sin(x)


@gradient(sin, lambda m, x, dy: dy * m.cos(x))
def sin_grad(x: Value, dy: Value) -> Value:
    """Gradient of `sin`."""
    return dy * f.cos(x)


@declare(lambda m, x: m.cos(x), Accuracy.ULP, known=[(([math.inf, 0.0],), [math.nan, 1.0])])
def cos(x: Value) -> Value:
    """The cosine, of an angle in radians of any size.

    >>> ph.cos([0.0])
    array([1.])
    """
    return f.cos(x)


@gradient(cos, lambda m, x, dy: -dy * m.sin(x))
def cos_grad(x: Value, dy: Value) -> Value:
    """Gradient of `cos`."""
    return -dy * f.sin(x)


@declare(lambda m, x: m.tan(x), Accuracy.ULP, known=[(([math.inf, -0.0],), [math.nan, -0.0])])
def tan(x: Value) -> Value:
    """The tangent, of an angle in radians of any size.

    >>> ph.tan([1.0]).round(4)
    array([1.5574])
    """
    return f.tan(x)


@gradient(tan, lambda m, x, dy: dy / m.cos(x) ** 2)
def tan_grad(x: Value, dy: Value) -> Value:
    """Gradient of `tan`."""
    return dy * muladd(f.tan(x), f.tan(x), 1)


@declare(lambda m, x: m.sqrt(x), Accuracy.ROUNDED, known=[((-0.0,), -0.0)])
def sqrt(x: Value) -> Value:
    """The square root.

    >>> ph.sqrt([4, 9])
    array([2., 3.])
    """
    return f.sqrt(x)


@gradient(
    sqrt,
    lambda m, x, dy: dy / (2 * m.sqrt(x)),
    known=[((0.0, 1.0), math.inf), (([-4.0, 0.0], 0.0), [0.0, 0.0])],
)
def sqrt_grad(x: Value, dy: Value) -> Value:
    """Gradient of `sqrt`."""
    return dy / (2 * f.sqrt(x))


@declare(lambda m, x: 1 / x, Accuracy.ROUNDED, known=[(([0.0, -0.0],), [math.inf, -math.inf])])
def reciprocal(x: Value) -> Value:
    """1 / x.

    >>> ph.reciprocal([2, 4])
    array([0.5 , 0.25])
    """
    return 1 / x


@gradient(reciprocal, lambda m, x, dy: -dy / x**2)
def reciprocal_grad(x: Value, dy: Value) -> Value:
    """Gradient of `reciprocal`."""
    return -dy / x / x  # x * x could overflow or underflow where the result does not


@declare(lambda m, x: m.erf(x), Accuracy.ULP)
def erf(x: Value) -> Value:
    """The error function.

    >>> ph.erf([0.0, 1.0]).round(4)
    array([0.    , 0.8427])
    """
    return special.compute_erf(x)


@gradient(erf, lambda m, x, dy: dy * 2 / m.sqrt(m.pi) * m.exp(-(x**2)))
def erf_grad(x: Value, dy: Value) -> Value:
    """Gradient of `erf`."""
    power, power_scale = special.split_exp(-x * x)
    return dy * power * (power_scale * (2 / math.sqrt(math.pi)))


def _exact_pow(m: Any, x: Any, exponent: Any) -> Any:
    """As in C, where -inf has every power although the finite negative numbers do not."""
    return (-x if x == -m.inf and not m.isint(exponent) else x) ** exponent


@declare(
    _exact_pow,
    Accuracy.RELATIVE,
    known=[(([0.0, 3.0], 0), [1.0, 1.0]), (([-math.inf, -0.0], 0.5), [math.inf, 0.0])],
    samples=[
        {"exponent": exponent}
        for exponent in (2, 3, 0.5, -1, -2, -0.5, 1, 0, 7, -5, 101, 1.7, -0.3)
    ],
)
def pow(x: Value, exponent: float) -> Value:
    """x to the power of a number, with C's special cases.

    Parameters
    ----------
    exponent : float
        The exponent for every element.

    >>> ph.pow([2.0, -3.0], 3)
    array([  8., -27.])
    """
    return f.pow(x, exponent)


@gradient(
    pow,
    lambda m, x, dy, exponent: dy * exponent * _exact_pow(m, x, exponent - 1) if exponent else 0,
    known=[((0.0, 1.0, 0), 0.0), ((0.0, 1.0, 1), 1.0), ((0.0, 1.0, 2), 0.0)],
)
def pow_grad(x: Value, dy: Value, exponent: float) -> Value:
    """Gradient of `pow`."""
    power, root = f.pow(x, exponent - 1), f.pow(x.__abs__(), (exponent - 1) / 2)
    slope = exponent * power
    magnitude, underflow_limit = slope.__abs__(), f.by_precision(x, 2.0**-100, 2.0**-960)
    split_product = (
        dy * root * exponent * f.copysign(root, power)
    )  # dy may undo an over- or underflow
    product = where(
        magnitude < underflow_limit,
        split_product,
        where(magnitude == math.inf, split_product, dy * slope),
    )
    return where(exponent == 0, 0, product)


@declare(lambda m, x, alpha: alpha * x, Accuracy.ROUNDED, samples=[{"alpha": -0.3}, {"alpha": 2}])
def scale(x: Value, alpha: float) -> Value:
    """alpha * x, for a number alpha.

    Parameters
    ----------
    alpha : float
        The factor for every element.

    >>> ph.scale([1.0, 2.0], 0.5)
    array([0.5, 1. ])
    """
    return x * alpha


@gradient(scale, lambda m, x, dy, alpha: alpha * dy)
def scale_grad(x: Value, dy: Value, alpha: float) -> Value:
    """Gradient of `scale`. Only the shape and dtype of `x` matter."""
    return dy * alpha


@declare(lambda m, x: int(x == 0), Accuracy.ROUNDED, keeps="biu", known=[((math.nan,), 0.0)])
def logical_not(x: Value) -> Value:
    """1 where x is 0, and 0 elsewhere.

    >>> ph.logical_not([0.0, 2.0])
    array([1., 0.])
    """
    return where(x == 0, 1, 0)


@gradient(logical_not, lambda m, x, dy: 0)
def logical_not_grad(x: Value, dy: Value) -> Value:
    """Gradient of `logical_not`, which is 0."""
    return keep_nan(x, 0)


# Their gradients do not depend on `x`, so it is not saved and may be overwritten.
derive_unguarded(neg, x=lambda dy: neg(dy))
derive_unguarded(scale, x=lambda dy, alpha: scale_grad(dy, dy, alpha))
