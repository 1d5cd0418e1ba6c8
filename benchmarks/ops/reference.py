"""Each op in NumPy and SciPy: a peer's implementation, and in float64 the reference."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special

from benchmarks.ops.catalog import CEILING, EXPONENT, SCALE, SLOPE
from phloem.bench.workload import TANH_CUBIC, TANH_SCALE, compute_gelu_tanh

NORMAL_PEAK, ERF_SLOPE = 1 / math.sqrt(2 * math.pi), 2 / math.sqrt(math.pi)


def _gelu_tanh_grad(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    t = np.tanh(TANH_SCALE * x * (1 + TANH_CUBIC * x * x))
    return 0.5 * dy * (1 + t + x * (1 - t * t) * TANH_SCALE * (1 + 3 * TANH_CUBIC * x * x))


def _silu_grad(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    s = 1 / (1 + np.exp(-x))
    return dy * s * (1 + x * (1 - s))


# NumPy's exp is vectorised and SciPy's expit is not, so the sigmoids use exp.
FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "clipped_relu": lambda x: np.clip(x, 0, CEILING),
    "leaky_relu": lambda x: np.maximum(x, SLOPE * x),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "log_sigmoid": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x))),
    "tanh": np.tanh,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": compute_gelu_tanh,
    "abs": np.abs,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "erf": special.erf,
    "pow": lambda x: x**EXPONENT,
    "pow_3": lambda x: x * x * x,
    "scale": lambda x: x * SCALE,
    "logical_not": lambda x: (x == 0).astype(x.dtype),
    "softmax": special.softmax,
    "log_softmax": special.log_softmax,
    "logsumexp": partial(special.logsumexp, keepdims=True),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "relu_grad": lambda y, dy: dy * (y > 0),
    "clipped_relu_grad": lambda x, dy: dy * ((x > 0) & (x < CEILING)),
    "leaky_relu_grad": lambda x, dy: dy * np.maximum(x > 0, SLOPE, dtype=x.dtype),
    "elu_grad": lambda x, dy: dy * np.exp(np.minimum(x, 0)),
    "sigmoid_grad": lambda y, dy: (1 - y) * y * dy,
    "log_sigmoid_grad": lambda x, dy: dy / (1 + np.exp(x)),
    "tanh_grad": lambda y, dy: (1 - y * y) * dy,
    "softplus_grad": lambda x, dy: dy / (1 + np.exp(-x)),
    "silu_grad": _silu_grad,
    "gelu_grad": lambda x, dy: (special.ndtr(x) + np.exp(-0.5 * x * x) * x * NORMAL_PEAK) * dy,
    "gelu_tanh_grad": _gelu_tanh_grad,
    "abs_grad": lambda x, dy: np.sign(x) * dy,
    "neg_grad": lambda x, dy: -dy,
    "exp_grad": lambda x, dy: np.exp(x) * dy,
    "log_grad": lambda x, dy: dy / x,
    "sin_grad": lambda x, dy: np.cos(x) * dy,
    "cos_grad": lambda x, dy: -np.sin(x) * dy,
    "tan_grad": lambda x, dy: dy / np.cos(x) ** 2,
    "sqrt_grad": lambda x, dy: 0.5 * dy / np.sqrt(x),
    "reciprocal_grad": lambda x, dy: -dy / (x * x),
    "erf_grad": lambda x, dy: np.exp(-x * x) * ERF_SLOPE * dy,
    "pow_grad": lambda x, dy: x ** (EXPONENT - 1) * EXPONENT * dy,
    "pow_3_grad": lambda x, dy: x * x * 3 * dy,
    "scale_grad": lambda x, dy: dy * SCALE,
    "logical_not_grad": lambda x, dy: np.zeros_like(dy),
    "softmax_grad": lambda y, dy, axis: (dy - (y * dy).sum(axis, keepdims=True)) * y,
    "log_softmax_grad": lambda y, dy, axis: dy - np.exp(y) * dy.sum(axis, keepdims=True),
    "logsumexp_grad": lambda x, dy, axis: special.softmax(x, axis) * dy,
}
