"""Activation functions and their gradients."""

import math
from math import inf, nan
from typing import Any, Literal

from phloem import formula as f
from phloem._dispatch.op_definition import declare, gradient
from phloem._schema.op import Accuracy
from phloem.formula import Value, at_least, at_most, keep_nan, muladd, where
from phloem.ops import _special as special

__all__ = [
    "relu", "relu_grad", "clipped_relu", "clipped_relu_grad", "leaky_relu", "leaky_relu_grad",
    "elu", "elu_grad", "sigmoid", "sigmoid_grad", "log_sigmoid", "log_sigmoid_grad",
    "tanh", "tanh_grad", "softplus", "softplus_grad", "silu", "silu_grad", "gelu", "gelu_grad",
]  # fmt: skip

# Beyond this every sigmoid is 0 or 1. Clamping to it avoids inf * 0 in products.
_SATURATION_LIMIT = 1e4
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _exact_sigmoid(m: Any, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))


@declare(lambda m, x: max(x, 0), Accuracy.ROUNDED, keeps="biu", known=[((nan,), nan)])
def relu(x: Value) -> Value:
    """max(x, 0).

    >>> ph.relu([-1.0, 2.0])
    array([0., 2.])
    """
    return where(x <= 0, 0, x)


@gradient(relu, lambda m, y, dy: dy if y > 0 else 0, known=[((0.0, 1.0), 0.0)])
def relu_grad(y: Value, dy: Value) -> Value:
    """Gradient of `relu`, from its result `y`. It is 0 at 0."""
    return where(y > 0, dy, keep_nan(y, 0))


@declare(
    lambda m, x, ceiling: min(max(x, 0), ceiling),
    Accuracy.ROUNDED,
    keeps="iu",
    samples=[{"ceiling": 0.7}],
)
def clipped_relu(x: Value, ceiling: float = 6) -> Value:
    """min(max(x, 0), ceiling).

    Parameters
    ----------
    ceiling : float
        The upper limit of the result.

    >>> ph.clipped_relu([-1.0, 2.0, 9.0])
    array([0., 2., 6.])
    """
    rectified = where(x <= 0, 0, x)
    return where(rectified <= ceiling, rectified, keep_nan(x, ceiling))


@gradient(clipped_relu, lambda m, x, dy, ceiling: dy if 0 < x < ceiling else 0)
def clipped_relu_grad(x: Value, dy: Value, ceiling: float = 6) -> Value:
    """Gradient of `clipped_relu`. It is 0 at both corners."""
    return where(x > 0, where(x < ceiling, dy, 0), keep_nan(x, 0))


@declare(lambda m, x, slope: x if x > 0 else slope * x, Accuracy.ROUNDED, samples=[{"slope": 1.5}])
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    """x where it is positive, and slope * x elsewhere.

    Parameters
    ----------
    slope : float
        The factor for negative inputs.

    >>> ph.leaky_relu([-1.0, 2.0], 0.5)
    array([-0.5,  2. ])
    """
    return where(x > 0, x, x * slope)


@gradient(leaky_relu, lambda m, x, dy, slope: dy if x > 0 else slope * dy)
def leaky_relu_grad(x: Value, dy: Value, slope: float = 0.01) -> Value:
    """Gradient of `leaky_relu`."""
    return where(x > 0, dy, keep_nan(x, dy * slope))


@declare(
    lambda m, x, alpha: x if x > 0 else alpha * m.expm1(x), Accuracy.ULP, samples=[{"alpha": 1.67}]
)
def elu(x: Value, alpha: float = 1) -> Value:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere.

    Parameters
    ----------
    alpha : float
        The negated limit of the result as `x` tends to -inf.

    >>> ph.elu([-1.0, 2.0]).round(4)
    array([-0.6321,  2.    ])
    """
    return where(x > 0, x, alpha * f.expm1(x))


@gradient(
    elu, lambda m, x, dy, alpha: dy if x > 0 else dy * alpha * m.exp(x), known=[((300.0, 1.0), 1.0)]
)
def elu_grad(x: Value, dy: Value, alpha: float = 1) -> Value:
    """Gradient of `elu`."""
    power, power_scale = special.split_exp(x)
    return where(x > 0, dy, alpha * power * dy * power_scale)


@declare(_exact_sigmoid, Accuracy.ULP, known=[((710.0,), 1.0), ((-18.0,), 1.522997951276035e-8)])
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)).

    >>> ph.sigmoid([0.0, 710.0])
    array([0.5, 1. ])
    """
    decay = f.exp(-abs(x))
    return where(x < 0, decay, 1) / (1 + decay)


@gradient(sigmoid, lambda m, y, dy: dy * y * (1 - y))
def sigmoid_grad(y: Value, dy: Value) -> Value:
    """Gradient of `sigmoid`, from its result `y`."""
    return dy * (y * (1 - y))


@declare(lambda m, x: -m.log1p(m.exp(-x)), Accuracy.ULP)
def log_sigmoid(x: Value) -> Value:
    """log(sigmoid(x)).

    >>> ph.log_sigmoid([-1000.0])
    array([-1000.])
    """
    return at_most(x, -0.0) - special.compute_softplus_excess(x)


@gradient(log_sigmoid, lambda m, x, dy: dy * _exact_sigmoid(m, -x))
def log_sigmoid_grad(x: Value, dy: Value) -> Value:
    """Gradient of `log_sigmoid`."""
    return special.multiply_by_sigmoid(dy, -x)


@declare(lambda m, x: m.tanh(x), Accuracy.ULP)
def tanh(x: Value) -> Value:
    """The hyperbolic tangent.

    >>> ph.tanh([0.0, 1.0]).round(4)
    array([0.    , 0.7616])
    """
    return f.tanh(x)


@gradient(
    tanh, lambda m, y, dy: dy * (1 - y) * (1 + y), known=[((1 - 2**-13, 1.0), 2**-12 - 2**-26)]
)
def tanh_grad(y: Value, dy: Value) -> Value:
    """Gradient of `tanh`, from its result `y`."""
    return dy * ((1 - y) * (1 + y))


@declare(lambda m, x: m.log1p(m.exp(x)), Accuracy.ULP)
def softplus(x: Value) -> Value:
    """log(1 + exp(x)).

    >>> ph.softplus([0.0, 30.0]).round(4)
    array([ 0.6931, 30.    ])
    """
    return at_least(x, 0) + special.compute_softplus_excess(x)


@gradient(softplus, lambda m, x, dy: dy * _exact_sigmoid(m, x), known=[((0.0, 1.0), 0.5)])
def softplus_grad(x: Value, dy: Value) -> Value:
    """Gradient of `softplus`."""
    return special.multiply_by_sigmoid(dy, x)


@declare(lambda m, x: x * _exact_sigmoid(m, x), Accuracy.ULP, known=[((-inf,), -0.0)])
def silu(x: Value) -> Value:
    """x * sigmoid(x), also called swish.

    >>> ph.silu([0.0, 1.0]).round(4)
    array([0.    , 0.7311])
    """
    return special.multiply_by_sigmoid(at_least(x, -_SATURATION_LIMIT), x)


@gradient(silu, lambda m, x, dy: dy * _exact_sigmoid(m, x) * (1 + x * _exact_sigmoid(m, -x)))
def silu_grad(x: Value, dy: Value) -> Value:
    """Gradient of `silu`."""
    a = at_most(abs(x), _SATURATION_LIMIT)
    return special.compute_logistic_gate_grad(x, dy, a, a)


def _exact_gate(m: Any, x: Any, approximate: str) -> tuple[Any, Any]:
    """Return the gate, gelu(x) / x, and its derivative."""
    if approximate == "none":
        return m.erfc(-x / m.sqrt(2)) / 2, m.exp(-(x**2) / 2) / m.sqrt(2 * m.pi)
    z = m.sqrt(8 / m.pi) * (x + 44715 * x**3 / 10**6)
    scaled_derivative = m.sqrt(8 / m.pi) * (1 + 3 * 44715 * x**2 / 10**6)
    return _exact_sigmoid(m, z), _exact_sigmoid(m, z) * _exact_sigmoid(m, -z) * scaled_derivative


def _exact_gelu_grad(m: Any, x: Any, dy: Any, approximate: str) -> Any:
    gate, density = _exact_gate(m, x, approximate)
    return dy * (gate + x * density)


@declare(
    lambda m, x, approximate: x * _exact_gate(m, x, approximate)[0],
    Accuracy.RELATIVE,
    known=[(([inf, -inf],), [inf, -0.0]), ((3e38,), 3e38), ((-6.0,), -5.919525870226189e-9)],
    samples=[{"approximate": "tanh"}],
)
def gelu(x: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    """x times the standard normal distribution function of x, or its usual tanh approximation.

    Parameters
    ----------
    approximate : {"none", "tanh"}
        Whether to use the tanh approximation.

    >>> ph.gelu([-1.0, 1.0]).round(4)
    array([-0.1587,  0.8413])
    """
    if approximate == "tanh":  # 1 + tanh(u) = 2 sigmoid(2u), which does not cancel
        return special.multiply_by_sigmoid(
            at_least(x, -_SATURATION_LIMIT), x * muladd(x * x, _GELU_CUBIC, _GELU_LINEAR)
        )
    a = special.clamp_gaussian_argument(x)
    tail = a * special.compute_mills_ratio(a) * f.exp(a * a * -0.5)
    return where(x < 0, -0.0, x) - tail


@gradient(gelu, _exact_gelu_grad)
def gelu_grad(x: Value, dy: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    """Gradient of `gelu`."""
    if approximate == "tanh":
        a = at_most(abs(x), _SATURATION_LIMIT)
        z, scaled_derivative = (
            a * muladd(a * a, cubic, _GELU_LINEAR) for cubic in (_GELU_CUBIC, 3 * _GELU_CUBIC)
        )
        return special.compute_logistic_gate_grad(x, dy, z, scaled_derivative)
    a = special.clamp_gaussian_argument(x)
    weight = muladd(a, -1 / math.sqrt(2 * math.pi), special.compute_mills_ratio(a))
    return special.compute_gated_grad(x, dy, weight, a * a * -0.5)
