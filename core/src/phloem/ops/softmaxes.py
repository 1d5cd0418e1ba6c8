"""Softmax, its logarithm and its normaliser, and their gradients.

A row is the elements that differ only in `axis`, which is an int, a tuple, or None for all axes.
"""

import math
from math import inf, nan
from typing import Any

from phloem._dispatch.op_definition import declare, gradient
from phloem._schema.op import Accuracy
from phloem._schema.shape_rules import Axis
from phloem.formula import (
    PerRow,
    Value,
    by_precision,
    exp,
    log1p,
    polynomial,
    row_max,
    row_sum,
    where,
)
from phloem.ops._special import multiply_by_exp, split_exp

__all__ = [
    "softmax", "softmax_grad", "stable_softmax", "stable_softmax_grad",
    "log_softmax", "log_softmax_grad", "logsumexp", "logsumexp_grad",
]  # fmt: skip

_LOG_2 = math.log(2)


def _exact_logsumexp(m: Any, x: Any) -> Any:
    return m.log(m.exp(x).sum())


def _exact_softmax(m: Any, x: Any) -> Any:
    return m.exp(x) / m.exp(x).sum()


def _compute_log_sum(shifted: Value, is_max: Value) -> Value:
    """log(sum(exp(shifted))) for a row that is 0 where `is_max` and negative elsewhere.

    The maximum's term, 1, is excluded from the sum, where it would absorb the others. The terms
    are scaled up so that none is subnormal.
    """
    power, power_scale = split_exp(shifted, 2.0**40)
    other_sum = row_sum(where(is_max, 0, power * power_scale)) * 2.0**-40
    return log1p(other_sum + (row_sum(where(is_max, 1, 0)) - 1))


@declare(
    _exact_softmax,
    Accuracy.RELATIVE,
    known=[
        (([-inf] * 64 + [0.0],), [0.0] * 64 + [1.0]),
        (([[-inf, -inf], [0.0, 0.0], [inf, 0.0]],), [[nan, nan], [0.5, 0.5], [nan, nan]]),
        (([[-inf] * 70, [0.0] * 69 + [inf]],), [[nan] * 70] * 2),
        ((2.0,), 1.0),
    ],
)
def softmax(x: Value, axis: Axis = -1) -> Value:
    """exp(x), scaled so that each row sums to 1. It never overflows.

    >>> ph.softmax([1000.0, 1000.0])
    array([0.5, 0.5])
    """
    power = exp(x - row_max(x))
    return power * (1 / row_sum(power))


@gradient(softmax, lambda m, y, dy: y * (dy - (y * dy).sum()))
def softmax_grad(y: Value, dy: Value, axis: Axis = -1) -> Value:
    """Gradient of `softmax`, from its result `y`."""
    return y * (dy - row_sum(y * dy))


stable_softmax, stable_softmax_grad = softmax, softmax_grad


@declare(
    lambda m, x: x - _exact_logsumexp(m, x),
    Accuracy.RELATIVE,
    known=[
        (([20.0, 0.0],), [-2.061153620314381e-9, -20.000000002061153]),
        (([1e8, 1e8],), [-_LOG_2, -_LOG_2]),
        (([[-inf, -inf], [-inf, 0.0], [inf, 0.0]],), [[nan, nan], [-inf, 0.0], [nan, nan]]),
    ],
)
def log_softmax(x: Value, axis: Axis = -1) -> Value:
    """log(softmax(x)), accurate also where the probability is close to 1.

    >>> ph.log_softmax([20.0, 0.0])
    array([-2.06115362e-09, -2.00000000e+01])
    """
    shifted = x - row_max(x)
    return shifted - _compute_log_sum(shifted, shifted == 0)


@gradient(
    log_softmax,
    lambda m, y, dy: dy - m.exp(y) * dy.sum(),
    known=[(([-(2.0**-29), -20.0], [1.0, 0.0]), [1.8626451474962336e-9, -2.061153622438558e-9])],
)
def log_softmax_grad(y: Value, dy: Value, axis: Axis = -1) -> Value:
    """Gradient of `log_softmax`, from its result `y`."""
    # The dy of a class with probability near 1 cancels, so it is excluded from the sum. Its small
    # gradient would otherwise round to 0.
    is_dominant = abs(y) < 1 / 32
    dominant_sum, other_sum = row_sum(where(is_dominant, dy, 0)), row_sum(where(is_dominant, 0, dy))
    expm1 = y * polynomial(y, [1 / math.factorial(n + 1) for n in range(by_precision(y, 4, 8))])
    total = other_sum + where(is_dominant, dominant_sum - dy, dominant_sum)
    return where(is_dominant, -expm1, 1) * dy - multiply_by_exp(total, y)


@declare(
    _exact_logsumexp,
    Accuracy.RELATIVE,
    known=[
        (([-inf, -inf],), -inf),
        (([inf, 0.0],), inf),
        (([inf, nan],), nan),
        (([[-inf] * 70, [0.0] * 69 + [inf], [-inf] * 69 + [nan]], -1), [-inf, inf, nan]),
        (([],), -inf),
        (([0.0, -40.0],), 4.248354255291589e-18),
    ],
    samples=[{"keepdims": True}],
)
def logsumexp(x: Value, axis: Axis = None, keepdims: bool = False) -> Value:
    """log(sum(exp(x))) of each row, with no overflow.

    >>> ph.logsumexp([[0.0, 0.0], [1000.0, 0.0]], axis=1).round(4)
    array([6.931e-01, 1.000e+03])
    """
    row_maximum = row_max(x)
    return row_maximum + _compute_log_sum(x - row_maximum, x == row_maximum)


@gradient(
    logsumexp,
    lambda m, x, dy: _exact_softmax(m, x) * dy,
    known=[(([-inf, -inf], 1.0), [0.0, 0.0]), (([inf, 0.0], 1.0), [1.0, 0.0])],
)
def logsumexp_grad(x: Value, dy: PerRow, axis: Axis = None, keepdims: bool = False) -> Value:
    """Gradient of `logsumexp`. It is 0 in a row that is all -inf."""
    row_maximum = row_max(x)
    power, power_scale = split_exp(where(x == row_maximum, 0, x - row_maximum))
    return where(row_maximum == -inf, 0, dy) / row_sum(power * power_scale) * power * power_scale
