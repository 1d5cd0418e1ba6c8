"""Dropout and the cross-entropy loss."""

import math
from math import inf, nan
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from phloem import philox
from phloem._base.dtypes import FLOAT64, compute_dtype, result_dtype
from phloem._base.errors import ParameterError, ShapeError
from phloem._dispatch.backward_rules import vjp
from phloem._dispatch.op_definition import Indices, Values, declare, decompose, define
from phloem._schema.op import Accuracy, Bounds, Checked, Op
from phloem._schema.shape_rules import Shapes, as_int, as_real, check_shape, same_shape_rule
from phloem.formula import Condition, Value, where
from phloem.ops import _cross_entropy, _samples
from phloem.ops.layout import cast

__all__ = [
    "dropout", "dropout_grad", "dropout_with_mask",
    "cross_entropy", "cross_entropy_grad",
]  # fmt: skip


def _check_probability(value: Any) -> float:
    if not 0 <= (p := as_real("p", value)) <= 1:
        raise ParameterError(f"p must be from 0 to 1, not {p}")
    return p


Probability: TypeAlias = Annotated[float, _check_probability]
Seed: TypeAlias = Annotated[int, lambda value: as_int("seed", value, 0, 2**64)]
Reduction: TypeAlias = Literal["mean", "sum", "none"]
_ONE: Any = 1.0
_MAX_FLOAT32_CLASSES = 2**24


def _draw_mask(x: Any, p: float, seed: int) -> Any:
    return philox.words(seed, 0, x.size).reshape(x.shape) >= philox.threshold(p)


@define(
    same_shape_rule,
    Accuracy.CONDITIONED,
    overwrites="x",
    in_place=True,
    follows="x",
    samples=_samples.DROPOUT,
    known=[(([1.0, inf, nan], 1.0, 0), [0.0] * 3), (([1.0, inf, nan], 0.0, 0), [1.0, inf, nan])],
)
def dropout(x: Values, p: Probability, seed: Seed) -> Any:
    """Each element is 0 with probability `p`, and otherwise x / (1 - p).

    One seed gives one mask for a shape, on every backend and in every layout.

    >>> ph.dropout([1.0, 1.0, 1.0, 1.0], 0.5, seed=0)
    array([0., 2., 2., 2.])
    """
    return np.where(_draw_mask(x, p, seed), x, 0) / (1 - p or 1)


@define(
    same_shape_rule,
    Accuracy.CONDITIONED,
    forward=dropout.op,
    overwrites="dy",
    in_place=True,
    follows="dy",
)
def dropout_grad(dy: Values, p: Probability, seed: Seed) -> Any:
    """Gradient of `dropout`: the same mask and scale."""
    return dropout.op.exact(dy, p, seed)


@define(
    lambda op, shapes, options: ((shapes[0] or (),) * 2, options),
    Accuracy.CONDITIONED,
    outputs=("y", "mask"),
    result_dtype=lambda dtype, options: (dtype, np.dtype(bool)),
    follows="x",
    samples=_samples.DROPOUT,
    known=[(([1.0, inf, nan], 1.0, 0), ([0.0] * 3, [False] * 3))],
)
def dropout_with_mask(x: Values, p: Probability, seed: Seed) -> Any:
    """`dropout`, and the mask of the elements that it keeps.

    Returns
    -------
    tuple of two arrays
        The result and the boolean mask, both in the shape of `x`.

    >>> ph.dropout_with_mask([1.0, 1.0, 1.0], 0.5, seed=0)
    (array([0., 2., 2.]), array([False,  True,  True]))
    """
    return dropout.op.exact(x, p, seed), _draw_mask(x, p, seed)


@declare(lambda m, dy, mask, scale: dy * scale if mask else 0, Accuracy.ULP)
def dropout_grad_from_mask(dy: Value, mask: Condition, scale: float) -> Value:
    """Gradient of `dropout`, from the `mask` of `dropout_with_mask` and `scale` = 1 / (1 - p)."""
    return where(mask == 0, 0, dy * scale)


@vjp(dropout, forward=dropout_with_mask)
def _compute_gradient_from_mask(dy: Any, mask: Any, p: Any) -> dict[str, Any]:
    return {"x": dropout_grad_from_mask(dy, mask, 1 / (1 - _check_probability(p) or 1))}


@vjp(dropout_with_mask)
def _compute_gradient_of_kept(dy: Any, mask: Any, p: Any) -> dict[str, Any]:
    return _compute_gradient_from_mask(dy[0], mask, p)


def _get_class_axis(rank: int) -> int:
    return min(1, rank - 1)


def _loss_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    """Adds the options `axis`, of the classes, and `bounds`."""
    logits, targets = shapes[0] or (), shapes[1] or ()
    if not logits:
        raise ShapeError("logits is 0-d, but needs (classes,), or (N, classes, ...)")
    axis = _get_class_axis(len(logits))
    rows = logits[:axis] + logits[axis + 1 :]
    check_shape("targets", targets, rows, f"logits of shape {logits} without its axis {axis}")
    ignored = as_int("ignore_index", options["ignore_index"], -(2**63), 2**63)
    loss = rows if options["reduction"] == "none" else ()
    if op.forward and shapes[2]:
        check_shape("dy", shapes[2], loss, "the loss")
    derived = {"axis": axis, "bounds": Bounds(range(logits[axis]), ignored)}
    return logits if op.forward else loss, options | {"ignore_index": ignored} | derived


def _exact_loss_terms(logits: Any, targets: Any, ignore_index: int) -> tuple[Any, Any, Any]:
    """Return -log(softmax) and the one-hot targets, classes last, and the mask of counted rows."""
    rows = np.moveaxis(logits, _get_class_axis(logits.ndim), -1)
    shifted = rows - rows.max(axis=-1, keepdims=True, initial=-inf)
    powers = np.sort(np.exp(shifted), axis=-1)  # the last is 1, which would absorb the others
    surprisal = np.log1p(powers[..., :-1].sum(axis=-1, keepdims=True)) - shifted
    return surprisal, targets[..., None] == np.arange(rows.shape[-1]), targets != ignore_index


@define(
    _loss_rule,
    Accuracy.CONDITIONED,
    samples=_samples.CROSS_ENTROPY,
    known=[
        (([[-inf, -inf], [0.0, 0.0]], [-100, 0]), math.log(2)),
        (([[0.0, 0.0]], [-100]), nan),
        (([[20.0, 0.0]], [0]), 2.061153620314381e-9),
        (([[-inf, 0.0], [-inf, 0.0]], [0, 1], -100, "none"), [inf, 0.0]),
    ],
)
def cross_entropy(
    logits: Values, targets: Indices, ignore_index: int = -100, reduction: Reduction = "mean"
) -> Any:
    """-log(softmax(logits)) at each target. The classes lie along axis 1, or the only axis.

    A target of `ignore_index` has a loss of 0, and does not count toward the mean.

    >>> ph.cross_entropy([[0.0, 0.0], [9.0, 1.0]], [1, -100]).round(4)
    np.float64(0.6931)
    """
    surprisal, is_target, is_counted = _exact_loss_terms(logits, targets, ignore_index)
    losses = np.where(is_target & is_counted[..., None], surprisal, 0).sum(axis=-1)
    if reduction == "none":
        return losses
    return losses.sum() / (is_counted.sum() if reduction == "mean" else 1)


@define(
    _loss_rule,
    Accuracy.CONDITIONED,
    forward=cross_entropy.op,
    overwrites="logits",
    follows="logits",
    known=[
        (([[-inf, -inf], [0.0, 0.0]], [-100, 0]), [[0.0, 0.0], [-0.5, 0.5]]),
        (([[0.0, 0.0]], [-100]), [[0.0, 0.0]]),
        (([[20.0, 0.0]], [0]), [[-2.0611536181902037e-9, 2.0611536181902037e-9]]),
    ],
)
def cross_entropy_grad(
    logits: Values,
    targets: Indices,
    dy: Values = _ONE,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Any:
    """Gradient of `cross_entropy`. `dy` is one number, or has the shape of the loss."""
    surprisal, is_target, is_counted = _exact_loss_terms(logits, targets, ignore_index)
    gradient = (
        np.where(is_target, np.expm1(-surprisal), np.exp(-surprisal)) * np.asarray(dy)[..., None]
    )
    gradient = np.where(
        is_counted[..., None], gradient / (is_counted.sum() if reduction == "mean" else 1), 0
    )
    return np.moveaxis(gradient, -1, _get_class_axis(logits.ndim))


def _convert_targets(
    targets: Any, ignore_index: int, logits: Any, dy: Any = 1
) -> tuple[Any, float]:
    """Return `targets` and `ignore_index` in a float type that holds every class exactly."""
    dtype = compute_dtype(result_dtype("", logits.dtype, getattr(dy, "dtype", int)))
    if logits.shape[_get_class_axis(logits.ndim)] > _MAX_FLOAT32_CLASSES:
        dtype = FLOAT64
    return cast(targets, dtype), float(np.int64(ignore_index).astype(dtype))


@decompose(cross_entropy)
def _decompose_loss(logits: Any, targets: Any, ignore_index: int, reduction: Reduction) -> Any:
    targets, ignored = _convert_targets(targets, ignore_index, logits)
    losses = _cross_entropy.cross_entropy_rows(
        logits, targets, ignored, reduction != "none", _get_class_axis(logits.ndim)
    )
    return losses if reduction == "none" else _cross_entropy.cross_entropy_total(losses, reduction)


@decompose(cross_entropy_grad)
def _decompose_loss_gradient(
    logits: Any, targets: Any, dy: Any, ignore_index: int, reduction: Reduction
) -> Any:
    targets, ignored = _convert_targets(targets, ignore_index, logits, dy)
    count: Any = (
        _cross_entropy.cross_entropy_count(targets, ignored) if reduction == "mean" else None
    )
    return _cross_entropy.cross_entropy_grad_rows(
        logits, targets, dy, count, ignored, _get_class_axis(logits.ndim)
    )
