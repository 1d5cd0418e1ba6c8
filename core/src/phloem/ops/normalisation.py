"""Normalisation over channels, over the last axis, and by stored statistics."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from phloem._base.errors import ShapeError
from phloem._dispatch.backward_rules import derive, derive_unguarded, identity_rule
from phloem._dispatch.op_definition import ONE, ZERO, Values, declare, define
from phloem._dispatch.typing import Definer
from phloem._schema.op import Accuracy, Checked, Op
from phloem._schema.shape_rules import Shapes, as_int, as_real, check_shape, gradient_rule
from phloem.formula import (
    PerChannel,
    Value,
    by_precision,
    muladd,
    row_mean,
    sqrt,
    where,
)
from phloem.ops import _samples
from phloem.ops._row_statistics import (
    compute_centered_statistics,
    compute_input_gradient,
    compute_inverse_rms,
    compute_rms_statistics,
)

__all__ = [
    "lrn", "lrn_grad", "layer_norm", "layer_norm_grad", "rms_norm", "rms_norm_grad",
    "batch_norm", "batch_norm_grad",
]  # fmt: skip

_declare = cast(Callable[..., Definer], declare)  # operands may be left out


def _check_channel_axis(shapes: Shapes) -> tuple[int, ...]:
    shape = shapes[0] or ()
    if len(shape) < 2:
        raise ShapeError(f"x has shape {shape}, but needs (N, C, ...)")
    return shape


def _lrn_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    reals = {name: as_real(name, options[name]) for name in ("alpha", "beta", "k")}
    return _check_channel_axis(shapes), {"size": as_int("size", options["size"], 1), **reals}


def _make_window_mask(channels: int, size: int) -> Any:
    """Whether channel `j` is in the window of channel `i`."""
    distance = np.arange(channels) - np.arange(channels)[:, None]
    return (distance >= -((size - 1) // 2)) & (distance <= size // 2)


def _sum_windows(window_mask: Any, x: Any) -> Any:
    sums = [x[:, window].sum(axis=1) for window in window_mask]
    return np.stack(sums, axis=1) if sums else x


@define(_lrn_rule, Accuracy.CONDITIONED, overwrites="x", follows="x", samples=_samples.LRN)
def lrn(x: Values, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1) -> Any:
    """x / (k + alpha / size * s) ** beta, where s sums the squares of `size` nearby channels.

    The window looks back `(size - 1) // 2` channels.

    Parameters
    ----------
    x : array
        The input, of shape (N, C, ...).
    size : int
        The number of channels in a window.
    alpha : float
        The factor for the mean of the squares.
    beta : float
        The exponent of the denominator.
    k : float
        The constant term of the denominator.

    >>> ph.lrn([[3.0, 4.0]], size=3, alpha=3, beta=0.5, k=0)
    array([[0.6, 0.8]])
    """
    return x / (k + alpha / size * _sum_windows(_make_window_mask(x.shape[1], size), x * x)) ** beta


def _lrn_paths(x: Any, dy: Any, size: int, alpha: float, beta: float, k: float) -> tuple[Any, Any]:
    """The gradient through each numerator, and what the denominators take from that."""
    window_mask = _make_window_mask(x.shape[1], size)
    base = k + alpha / size * _sum_windows(window_mask, x * x)
    others = _sum_windows(window_mask.T, dy * x * base ** (-beta - 1))
    return dy * base**-beta, 2 * alpha / size * beta * x * others


def _lrn_terms(x: Any, dy: Any, *options: Any) -> Any:
    return np.abs(_lrn_paths(abs(x), abs(dy), *options)).sum(axis=0)


@define(
    gradient_rule(_lrn_rule),
    Accuracy.CONDITIONED,
    forward=lrn.op,
    overwrites="dy",
    follows="x",
    terms=_lrn_terms,
)
def lrn_grad(
    x: Values, dy: Values, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
) -> Any:
    """Gradient of `lrn`."""
    return np.subtract(*_lrn_paths(x, dy, size, alpha, beta, k))


def _last_axis_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = shapes[0] or ()
    if not shape:
        raise ShapeError("x is 0-d, but needs an axis to normalise over")
    for name, other in zip(op.operands[1:], shapes[1:], strict=True):
        check_shape(name, other, shape[-1:], "the last axis of x")
    return shape, {"axis": (len(shape) - 1,)}


def _exact_rms(m: Any, x: Any, eps: Any) -> Any:
    return m.sqrt((x * x).sum() / len(x) + eps)


def _center_row(x: Any) -> Any:
    """Return the row minus its mean, so that a common offset does not widen the error bound."""
    shifted = x - x[:1]
    return shifted - shifted.sum() / len(x)


def _exact_layer_norm(m: Any, x: Any, weight: Any, bias: Any, eps: Any) -> Any:
    centered = _center_row(x)
    return centered / _exact_rms(m, centered, eps) * weight + bias


def _exact_rms_norm_grad(m: Any, x: Any, dy: Any, weight: Any, eps: Any) -> Any:
    rms, g = _exact_rms(m, x, eps), dy * weight
    return g / rms - x * ((g * x).sum() / len(x) / rms**3)


def _exact_layer_norm_grad(m: Any, x: Any, dy: Any, weight: Any, bias: Any, eps: Any) -> Any:
    uncentered = _exact_rms_norm_grad(m, _center_row(x), dy, weight, eps)
    return uncentered - uncentered.sum() / len(x)


@_declare(
    _exact_layer_norm,
    Accuracy.CONDITIONED,
    rule=_last_axis_rule,
    known=[
        (
            ([40000.0, 40001.0, 40002.0, 40003.0],),
            [-1.3416354199689269, -0.447211806656309, 0.447211806656309, 1.3416354199689269],
        ),
        (([[2.0**100, -(2.0**100)], [2.0**127, 2.0**127]],), [[1.0, -1.0], [0.0, 0.0]]),
        (([935072.0625] + [935072.0] * 1024, None, None, 0), [32.0] + [-1 / 32] * 1024),
    ],
)
def layer_norm(x: Value, weight: Value = ONE, bias: Value = ZERO, eps: float = 1e-5) -> Value:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis.

    Parameters
    ----------
    weight : array or None
        One factor for each index of the last axis. None means 1.
    bias : array or None
        One offset for each index of the last axis. None means 0.

    >>> ph.layer_norm([40000.0, 40002.0], eps=0)
    array([-1.,  1.])
    """
    return muladd(compute_centered_statistics(x, eps).normalize_row(x), weight, bias)


@_declare(
    _exact_layer_norm_grad,
    Accuracy.CONDITIONED,
    rule=gradient_rule(_last_axis_rule),
    forward=layer_norm.op,
)
def layer_norm_grad(
    x: Value, dy: Value, weight: Value = ONE, bias: Value = ZERO, eps: float = 1e-5
) -> Value:
    """Gradient of `layer_norm` for `x`."""
    scale, factor, inverse_std, offset, correction = compute_centered_statistics(x, eps)
    g, shifted = dy * weight, muladd(x, scale, offset)
    centered = shifted - correction
    # g * centered could overflow or underflow. This is near `factor`, and known a pass sooner.
    approximate_factor = compute_inverse_rms(shifted, eps, scale)[0]
    slope = row_mean(g * (centered * approximate_factor)) * (factor / approximate_factor)
    return muladd(centered * factor, -slope, g - row_mean(g)) * inverse_std


@_declare(
    lambda m, x, weight, eps: x / _exact_rms(m, x, eps) * weight,
    Accuracy.CONDITIONED,
    rule=_last_axis_rule,
    known=[(([2.0**100, -(2.0**100)],), [1.0, -1.0]), (([2.0**-100] * 2, None, 0), [1.0, 1.0])],
)
def rms_norm(x: Value, weight: Value = ONE, eps: float = 1e-6) -> Value:
    """x / sqrt(mean(x * x) + eps) * weight, over the last axis.

    Parameters
    ----------
    weight : array or None
        One factor for each index of the last axis. None means 1.

    >>> ph.rms_norm([1.0, 7.0], eps=0)
    array([0.2, 1.4])
    """
    return compute_rms_statistics(x, eps).normalize_row(x) * weight


@_declare(
    _exact_rms_norm_grad,
    Accuracy.CONDITIONED,
    rule=gradient_rule(_last_axis_rule),
    forward=rms_norm.op,
)
def rms_norm_grad(x: Value, dy: Value, weight: Value = ONE, eps: float = 1e-6) -> Value:
    """Gradient of `rms_norm` for `x`."""
    return compute_input_gradient(x, dy * weight, compute_rms_statistics(x, eps))


# These rules recompute the statistics. Those of `_norm_residuals` save them.
derive(layer_norm, weight=lambda dy, x, eps: dy * layer_norm(x, eps=eps), bias=identity_rule)
derive(rms_norm, weight=lambda dy, x, eps: dy * rms_norm(x, eps=eps))


def _batch_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = _check_channel_axis(shapes)
    for name, other in zip(op.operands[1:], shapes[1:], strict=True):
        check_shape(name, other, shape[1:2], "the channels of x")
    return shape, options


def _split_gain(weight: Value, root: Value) -> tuple[Value, Value]:
    """weight / root, which may be out of range, as a power of two (usually 1) and the rest."""
    limit, shift = by_precision(root, (2.0**120, 2.0**90), (2.0**1000, 2.0**600))
    size = abs(weight)
    power = where(size > root * limit, shift, where(size < root * (1 / limit), 1 / shift, 1))
    return power, weight / (root * power)


@_declare(
    lambda m, x, mean, var, weight, bias, eps: (x - mean) / m.sqrt(var + eps) * weight + bias,
    Accuracy.CONDITIONED,
    rule=_batch_rule,
    known=[
        (([[2.0**127]], [-(2.0**127)], [16.0], None, None, 0), [[2.0**126]]),
        (([[2.0**-60], [0.0]], [0.0], [2.0**-100], [2.0**100], None, 0), [[2.0**90], [0.0]]),
        (([[2.0**100]], [0.0], [2.0**120], [2.0**-120], None, 0), [[2.0**-80]]),
    ],
)
def batch_norm(
    x: Value,
    mean: PerChannel,
    var: PerChannel,
    weight: PerChannel = ONE,
    bias: PerChannel = ZERO,
    eps: float = 1e-5,
) -> Value:
    """(x - mean) / sqrt(var + eps) * weight + bias, with one value of each for every channel.

    Parameters
    ----------
    x : array
        The input, of shape (N, C, ...).
    mean : array
        The mean of each channel.
    var : array
        The variance of each channel.

    Returns
    -------
    array
        The result, in the shape of `x`.

    >>> ph.batch_norm([[3.0, 3.0]], [1.0, 2.0], [4.0, 1.0], eps=0)
    array([[1., 1.]])
    """
    prescale = where(
        abs(mean) > by_precision(x, 2.0**100, 2.0**960), 0.5, 1
    )  # x - mean may overflow
    power, remainder = _split_gain(weight, sqrt(var + eps) * prescale)
    return muladd(muladd(x, prescale, -mean * prescale) * power, remainder, bias)


def _apply_gain(x: Value, var: Value, weight: Any, eps: Any) -> Value:
    """x * weight / sqrt(var + eps), with no overflow or underflow in the intermediate quotient."""
    power, remainder = _split_gain(weight, sqrt(var + eps))
    return x * power * remainder


@_declare(
    lambda m, x, dy, mean, var, weight, bias, eps: dy * weight / m.sqrt(var + eps),
    Accuracy.CONDITIONED,
    rule=gradient_rule(_batch_rule),
    forward=batch_norm.op,
)
def batch_norm_grad(
    x: Value,
    dy: Value,
    mean: PerChannel,
    var: PerChannel,
    weight: PerChannel = ONE,
    bias: PerChannel = ZERO,
    eps: float = 1e-5,
) -> Value:
    """Gradient of `batch_norm` for `x`, with `mean` and `var` held fixed."""
    return _apply_gain(dy, var, weight, eps)


def _channel_terms_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    """The shape rule of a gradient for one of `batch_norm`'s validated per-channel operands."""
    return shapes[0] or (), options


@_declare(
    lambda m, x, dy, mean, var, eps: dy * (x - mean) / m.sqrt(var + eps) if dy != 0 else 0,
    Accuracy.CONDITIONED,
    rule=_channel_terms_rule,
)
def batch_norm_grad_weight(
    x: Value, dy: Value, mean: PerChannel, var: PerChannel, eps: float
) -> Value:
    """Each element's term of the gradient of `batch_norm` for `weight`."""
    return where(dy == 0, 0, dy * batch_norm.op.body(x, mean, var, 1, 0, eps))


@_declare(
    lambda m, x, dy, mean, var, weight, eps: (
        dy * weight * (mean - x) / (2 * m.sqrt(var + eps) ** 3) if dy != 0 else 0
    ),
    Accuracy.CONDITIONED,
    rule=_channel_terms_rule,
)
def batch_norm_grad_var(
    x: Value, dy: Value, mean: PerChannel, var: PerChannel, weight: PerChannel = ONE, eps: float = 0
) -> Value:
    """Each element's term of the gradient of `batch_norm` for `var`."""
    normalized = batch_norm.op.body(x, mean, var, 1, 0, eps)
    product = _apply_gain(dy * -0.5, var, weight, eps) * _apply_gain(normalized, var, 1, eps)
    return where(dy == 0, 0, product)


derive_unguarded(
    batch_norm,
    x=lambda dy, var, weight, eps: batch_norm_grad(dy, dy, 0, var, weight, eps=eps),
    mean=lambda dy, var, weight, eps: batch_norm_grad(dy, -dy, 0, var, weight, eps=eps),
    var=batch_norm_grad_var,
    weight=batch_norm_grad_weight,
    bias=identity_rule,
)
