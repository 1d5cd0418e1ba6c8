"""Cross-entropy as row formulas, and the ops into which it and its gradient decompose.

A target is a float that is only compared with `row_index`, so no target can cause a stray access.
"""

from collections.abc import Callable
from math import inf
from typing import Any, Literal, TypeAlias

from phloem._base.dtypes import compute_dtype
from phloem._dispatch.op_definition import ONE, declare
from phloem._schema.op import Accuracy
from phloem._schema.shape_rules import Axis
from phloem.formula import (
    PerRow,
    Term,
    Value,
    at_least,
    by_precision,
    expm1,
    log1p,
    row_index,
    row_max,
    row_sum,
    where,
)
from phloem.ops._special import split_exp

ScaledExp: TypeAlias = Callable[[Value], tuple[Value, float]]
_LARGE_LOSS = 2.0**100
"""From here on a loss equals `row_max - logit` in float64, and is close to overflow in float32."""
_DOWNSCALE = 2.0**-60
"""Keeps the sum of any number of losses finite."""


def _compute_scaled_exp(x: Value) -> tuple[Value, float]:
    """Return `scale * exp(x)` for x <= 0, and the `scale`, which keeps small terms normal."""
    scale = 2.0 ** by_precision(x, 90, 900)
    power, power_scale = split_exp(x, scale)
    return power * power_scale, scale


def compute_row_loss(
    x: Value,
    target: Value,
    ignore_index: Term,
    encoded: bool,
    scaled_exp: ScaledExp = _compute_scaled_exp,
) -> Value:
    """The formula of one row of `cross_entropy`, for a backend that runs it in its own kernel.

    Parameters
    ----------
    x
        The logits.
    target, ignore_index
        The row's class, and the class that gives no loss.
    encoded
        Whether the result is a term of a total. An ignored row then gives -1, and a loss of
        2**100 or more gives `-loss / 2`, which is finite even where the loss is not.
    scaled_exp
        Given a value `v <= 0`, returns `scale * exp(v)` and `scale`, a large power of two.

    Returns
    -------
    Value
        One value for the row.
    """
    is_target, maximum = row_index(x) == target, row_max(x)
    logit = row_sum(where(is_target, x, 0))
    margin = maximum - logit
    power, scale = scaled_exp(x - maximum)
    # The target's term is excluded from the sum, where it would absorb a small loss.
    other_sum = row_sum(where(is_target, 0, power)) * (1 / scale)
    loss = margin + log1p(other_sum + expm1(-margin))
    if encoded:
        loss = where(loss >= _LARGE_LOSS, logit * 0.5 - maximum * 0.5, loss)
    return where(target == ignore_index, -1 if encoded else 0, loss)


def compute_row_loss_gradient(
    x: Value,
    target: Value,
    ignore_index: Term,
    dy: Value,
    scaled_exp: ScaledExp = _compute_scaled_exp,
) -> Value:
    """The formula of one row of `cross_entropy_grad`.

    Parameters
    ----------
    x, target, ignore_index, scaled_exp
        As for `compute_row_loss`.
    dy
        The gradient with respect to this row's loss.

    Returns
    -------
    Value
        The gradient with respect to `x`.
    """
    is_target, (power, scale) = row_index(x) == target, scaled_exp(x - row_max(x))
    other_sum = row_sum(where(is_target, 0, power))
    last_factor = where(abs(dy) > 1, 1, 1 / scale)  # or a small dy would underflow too early
    scaled = where(is_target, -other_sum, power) * (dy / (row_sum(power) * last_factor))
    return where(target == ignore_index, 0, scaled * last_factor)


def _exact_row_loss(m: Any, x: Any, target: Any, ignore_index: Any, encoded: bool) -> Any:
    if target == ignore_index:
        return -1 if encoded else 0
    loss = m.log(m.exp(x).sum()) - x[int(target)]
    return -loss / 2 if encoded and loss >= _LARGE_LOSS else loss


@declare(
    _exact_row_loss,
    Accuracy.CONDITIONED,
    unpromoted=("targets",),
    result_dtype=lambda dtype, options: compute_dtype(dtype) if options.get("encoded") else dtype,
)
def cross_entropy_rows(
    x: Value,
    targets: PerRow,
    ignore_index: float,
    encoded: Literal[False, True] = False,
    axis: Axis = -1,
) -> Value:
    """Each row's loss: see `compute_row_loss`."""
    return compute_row_loss(x, targets, ignore_index, encoded)


def _exact_total(m: Any, losses: Any, reduction: str) -> Any:
    counted = [-2 * loss if loss < -1 else loss for loss in losses if loss != -1]
    return sum(counted) / (len(counted) if reduction == "mean" else 1)


@declare(_exact_total, Accuracy.CONDITIONED)
def cross_entropy_total(
    losses: Value, reduction: Literal["mean", "sum"] = "mean", axis: Axis = None
) -> Value:
    """The sum or mean of encoded `losses`. If their sum overflows, it is taken downscaled."""
    is_large, ordinary = losses < -1, at_least(losses, 0)
    count = row_sum(where(losses == -1, 0, 1)) if reduction == "mean" else 1
    direct = row_sum(where(is_large, inf, ordinary))
    downscaled = row_sum(where(is_large, losses * (-2 * _DOWNSCALE), ordinary * _DOWNSCALE))
    return where(direct < inf, direct / count, downscaled / count * (1 / _DOWNSCALE))


@declare(lambda m, targets, ignore_index: (targets != ignore_index).sum(), Accuracy.CONDITIONED)
def cross_entropy_count(targets: Value, ignore_index: float, axis: Axis = None) -> Value:
    """The number of `targets` that are not `ignore_index`."""
    return row_sum(where(targets == ignore_index, 0, 1))


def _exact_row_gradient(m: Any, x: Any, target: Any, dy: Any, count: Any, ignore_index: Any) -> Any:
    if target == ignore_index:
        return 0 * x
    return (m.exp(x) / m.exp(x).sum() - [i == target for i in range(len(x))]) * dy / count


@declare(_exact_row_gradient, Accuracy.CONDITIONED, unpromoted=("targets", "count"))
def cross_entropy_grad_rows(
    x: Value,
    targets: PerRow,
    dy: PerRow = ONE,
    count: PerRow = ONE,
    ignore_index: float = -100,
    axis: Axis = -1,
) -> Value:
    """Each row's gradient for `dy / count`: see `compute_row_loss_gradient`."""
    return compute_row_loss_gradient(x, targets, ignore_index, dy / count)
