"""Reductions, and their gradients. A row is the elements that differ only in `axis`."""

import math
from collections.abc import Callable, Mapping
from math import inf, nan
from typing import Any

import numpy as np

from phloem._base.dtypes import DType, is_float
from phloem._base.errors import DTypeError, ShapeError, format_short_repr
from phloem._base.layout import Layout
from phloem._base.shapes import Shape, normalise_axes, reduced_shape
from phloem._dispatch.backward_rules import derive_unguarded
from phloem._dispatch.op_definition import Values, declare, define, gradient
from phloem._schema.op import Accuracy, Checked, Op
from phloem._schema.shape_rules import Axis, Shapes, rowwise_rule
from phloem._tensor.tensor import Tensor
from phloem.formula import (
    PerRow,
    Value,
    copysign,
    exp,
    keep_nan,
    log,
    row_length,
    row_maximum,
    row_minimum,
    row_product,
    row_sum,
    where,
)
from phloem.ops import _samples

__all__ = [
    "sum", "sum_grad", "mean", "mean_grad", "prod", "prod_grad", "max", "max_grad",
    "min", "min_grad", "absmax", "absmax_grad", "argmax",
]  # fmt: skip

_DOWNSCALE = 2.0**-40
_KEEPDIMS = [{"keepdims": True}]
_NAN_ANYWHERE = [(([[nan, 1.0, 2.0], [1.0, nan, 2.0], [1.0, 2.0, nan]], -1), [nan] * 3)]


def _get_accumulator_dtype(dtype: DType, options: Mapping[str, Any]) -> DType:
    return dtype if is_float(dtype) else np.dtype("uint64" if dtype.kind == "u" else "int64")


def _sum_without_overflow(
    x: Value, finish: Callable[[Value], Value] = lambda total: total
) -> Value:
    """Apply the linear `finish` to the row's sum, or to a downscaled sum if that overflows."""
    direct, downscaled = row_sum(x), row_sum(x * _DOWNSCALE)
    return where(abs(direct) < inf, finish(direct), finish(downscaled) * (1 / _DOWNSCALE))


def _select_product(product: Value, sign: Value, logarithm: Value) -> Value:
    """Return `product`, or `sign * exp(logarithm)` if a partial product over- or underflowed."""
    return where(where(abs(product) < inf, product, 0) == 0, sign * exp(logarithm), product)


def _broadcast_along_row(value: Value, x: Value) -> Value:
    """Return the per-row `value` at each element of `x`."""
    return where(x == 0, value, value)


def _broadcast_gradient(dy: Tensor, x_shape: Shape, axis: Axis) -> Tensor:
    """Broadcast `dy` along `axis` as a view, which needs no kernel and no saved `x`."""
    axes = normalise_axes(axis, x_shape)
    column = dy.reshape(reduced_shape(x_shape, axes, keepdims=True))
    _, strides, offset = column._get_layout()
    broadcast_strides = tuple(
        0 if index in axes else stride for index, stride in enumerate(strides)
    )
    return column._make_view(Layout(x_shape, broadcast_strides, offset))


def _broadcast_mean_gradient(dy: Tensor, x_shape: Shape, axis: Axis) -> Tensor:
    count = math.prod(x_shape[index] for index in normalise_axes(axis, x_shape))
    return _broadcast_gradient(dy / count, x_shape, axis)


@declare(
    lambda m, x: x.sum(),
    Accuracy.CONDITIONED,
    keeps="biu",
    result_dtype=_get_accumulator_dtype,
    known=[(([],), 0.0), (([inf, 1.0],), inf), (([inf, -inf],), nan), *_NAN_ANYWHERE],
    samples=_KEEPDIMS,
)
def sum(x: Value, axis: Axis = None, keepdims: bool = False) -> Value:
    """The sum of each row, accurate at any length. Integers are summed in 64 bits.

    >>> ph.sum([[1.0, 2.0], [3.0, 4.0]], axis=0)
    array([4., 6.])
    """
    return _sum_without_overflow(x)


@gradient(sum, lambda m, x, dy: np.full(len(x), dy))
def sum_grad(x: Value, dy: PerRow, axis: Axis = None, keepdims: bool = False) -> Value:
    """Gradient of `sum`."""
    return _broadcast_along_row(dy, x)


@declare(
    lambda m, x: x.sum() / len(x),
    Accuracy.CONDITIONED,
    known=[(([],), nan), (([2.0**127] * 3,), 2.0**127), *_NAN_ANYWHERE],
    samples=_KEEPDIMS,
)
def mean(x: Value, axis: Axis = None, keepdims: bool = False) -> Value:
    """The mean of each row, or NaN if it is empty.

    >>> ph.mean([[1, 2], [3, 4]], axis=1)
    array([1.5, 3.5])
    """
    return _sum_without_overflow(x, lambda total: total / row_length(x))


@gradient(mean, lambda m, x, dy: np.full(len(x), dy) / len(x))
def mean_grad(x: Value, dy: PerRow, axis: Axis = None, keepdims: bool = False) -> Value:
    """Gradient of `mean`."""
    return _broadcast_along_row(dy / row_length(x), x)


derive_unguarded(sum, x=_broadcast_gradient)
derive_unguarded(mean, x=_broadcast_mean_gradient)


@declare(
    lambda m, x: x.prod(),
    Accuracy.CONDITIONED,
    keeps="biu",
    result_dtype=_get_accumulator_dtype,
    known=[
        (([],), 1.0),
        (([inf, 0.0],), nan),
        (([2.0] * 1100 + [0.0],), 0.0),
        (([2.0**100, 2.0**-100] * 200,), 1.0),
        *_NAN_ANYWHERE,
    ],
    samples=_KEEPDIMS,
)
def prod(x: Value, axis: Axis = None, keepdims: bool = False) -> Value:
    """The product of each row. Integers are multiplied in 64 bits.

    >>> ph.prod([[1.0, 2.0], [3.0, 4.0]], axis=0)
    array([3., 8.])
    """
    return _select_product(row_product(x), row_product(copysign(1, x)), row_sum(log(abs(x))))


def _compute_prefix_products(x: Any) -> Any:
    return np.cumprod(np.concatenate([[1], x]))[:-1]


@gradient(
    prod,
    lambda m, x, dy: _compute_prefix_products(x) * _compute_prefix_products(x[::-1])[::-1] * dy,
    known=[(([[2.0, 0.0, 3.0], [0.0, 0.0, 3.0]], 1.0, -1), [[0.0, 6.0, 0.0], [0.0, 0.0, 0.0]])],
)
def prod_grad(x: Value, dy: PerRow, axis: Axis = None, keepdims: bool = False) -> Value:
    """Gradient of `prod`, also where a row has zeros or infinities."""
    zero, infinite = where(abs(x) > 0, 0, 1), where(abs(x) < inf, 0, 1)  # a NaN counts as both
    factor = where(zero + infinite == 0, x, copysign(1, x))
    sign, size = copysign(1, x), log(abs(factor))
    others = _select_product(
        row_product(factor) / factor, row_product(sign) * sign, row_sum(size) - size
    )
    others = where(row_sum(zero) == zero, others, 0)
    return others * where(row_sum(infinite) == infinite, dy, dy * inf)


def _nonempty_rows_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    """The shape rule of a reduction that has no identity element."""
    shape, options = rowwise_rule(op, shapes, options)
    if any((shapes[0] or ())[axis] == 0 for axis in options["axis"]):
        raise ShapeError(
            f"`x` of shape {shapes[0]} has no element along axes {options['axis']}: `axis` must "
            "not have length 0"
        )
    return shape, options


def _split_among_ties(x: Value, extreme: Value, dy: Value) -> Value:
    """`dy`, split evenly among the elements that equal `extreme`."""
    return where(x == extreme, dy / row_sum(where(x == extreme, 1, 0)), keep_nan(extreme, 0))


def _exact_max(x: Any) -> Any:
    return nan if (x != x).any() else x.max()


def _exact_split_among_ties(x: Any, dy: Any) -> Any:
    if (x != x).any():
        return np.full(len(x), nan)
    ties = (x == x.max()).astype(bool) if len(x) else x
    return np.where(ties, dy / int(ties.sum() or 1), 0)


@declare(
    lambda m, x: _exact_max(x),
    Accuracy.ROUNDED,
    rule=_nonempty_rows_rule,
    keeps="biu",
    known=[(([-inf, -inf],), -inf), *_NAN_ANYWHERE],
    samples=_KEEPDIMS,
)
def max(x: Value, axis: Axis = None, keepdims: bool = False) -> Value:
    """The largest element of each row, or NaN if it has one.

    Raises
    ------
    ShapeError
        `axis` is out of range or has length 0, or `out` has the wrong shape.

    >>> ph.max([[1.0, 4.0], [3.0, 2.0]], axis=1)
    array([4., 3.])
    """
    return row_maximum(x)


@gradient(
    max,
    lambda m, x, dy: _exact_split_among_ties(x, dy),
    known=[(([1.0, 2.0, 2.0], 1.0), [0.0, 0.5, 0.5])],
)
def max_grad(x: Value, dy: PerRow, axis: Axis = None, keepdims: bool = False) -> Value:
    """Gradient of `max`. It is split evenly among ties."""
    return _split_among_ties(x, row_maximum(x), dy)


@declare(
    lambda m, x: nan if (x != x).any() else x.min(),
    Accuracy.ROUNDED,
    rule=_nonempty_rows_rule,
    keeps="biu",
    known=[(([inf, inf],), inf), *_NAN_ANYWHERE],
    samples=_KEEPDIMS,
)
def min(x: Value, axis: Axis = None, keepdims: bool = False) -> Value:
    """The smallest element of each row, or NaN if it has one.

    Raises
    ------
    ShapeError
        `axis` is out of range or has length 0, or `out` has the wrong shape.

    >>> ph.min([[1.0, 4.0], [3.0, 2.0]], axis=1)
    array([1., 2.])
    """
    return row_minimum(x)


@gradient(
    min,
    lambda m, x, dy: _exact_split_among_ties(-x, dy),
    known=[(([1.0, 1.0, 2.0], 1.0), [0.5, 0.5, 0.0])],
)
def min_grad(x: Value, dy: PerRow, axis: Axis = None, keepdims: bool = False) -> Value:
    """Gradient of `min`. It is split evenly among ties."""
    return _split_among_ties(x, row_minimum(x), dy)


def _get_magnitude_dtype(dtype: DType, options: Mapping[str, Any]) -> DType:
    """Return a dtype that holds the absolute value of every value of `dtype`."""
    return np.dtype(f"uint{8 * dtype.itemsize}") if dtype.kind == "i" else dtype


@declare(
    lambda m, x: _exact_max(abs(x.astype(object) if x.dtype.kind == "i" else x)),
    Accuracy.ROUNDED,
    rule=_nonempty_rows_rule,
    keeps="biu",
    result_dtype=_get_magnitude_dtype,
    known=_NAN_ANYWHERE,
    samples=_KEEPDIMS,
)
def absmax(x: Value, axis: Axis = None, keepdims: bool = False) -> Value:
    """The largest absolute value of each row, or NaN if it has one.

    A signed integer type gives the unsigned type of the same width.

    Raises
    ------
    ShapeError
        `axis` is out of range or has length 0, or `out` has the wrong shape.

    >>> ph.absmax([[1.0, -4.0], [3.0, 2.0]], axis=1)
    array([4., 3.])
    >>> ph.absmax(np.array([-32768, 5], "int16"))
    array(32768, dtype=uint16)
    """
    return row_maximum(abs(x))


@gradient(
    absmax,
    lambda m, x, dy: _exact_split_among_ties(abs(x), dy) * ((x > 0) * 1 - (x < 0)),
    known=[(([[-2.0, 1.0, 2.0], [0.0, 0.0, 0.0]], 1.0, -1), [[-0.5, 0.0, 0.5], [0.0, 0.0, 0.0]])],
)
def absmax_grad(x: Value, dy: PerRow, axis: Axis = None, keepdims: bool = False) -> Value:
    """Gradient of `absmax`. It is split evenly among ties, and is 0 at 0."""
    return _split_among_ties(abs(x), row_maximum(abs(x)), dy) * where(x == 0, 0, copysign(1, x))


def _argmax_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape, axis = shapes[0] or (), options["axis"]
    options = _nonempty_rows_rule(op, shapes, options)[1]
    if len(options["axis"]) not in (1, len(shape)):
        raise DTypeError(
            f"axis must be one int, or None for all axes, not {format_short_repr(axis)}"
        )
    return reduced_shape(shape, options["axis"], options["keepdims"]), options


@define(
    _argmax_rule,
    Accuracy.ROUNDED,
    keeps="biu",
    result_dtype=lambda dtype, options: np.dtype("int64"),
    samples=_samples.ARGMAX,
    known=[(([[1.0, 2.0, 2.0], [-inf, -inf, -inf], [inf, nan, nan]], -1), [1, 0, 1])],
)
def argmax(x: Values, axis: Axis = None, keepdims: bool = False) -> Any:
    """The index of each row's first largest element, or of its first NaN.

    With no `axis` it counts through all of `x` in C order.

    Parameters
    ----------
    axis : int or None
        The axis that forms a row. None means all axes.

    Returns
    -------
    array
        One int64 index for each row.

    Raises
    ------
    ShapeError
        `axis` is out of range or has length 0, or `out` has the wrong shape.

    >>> ph.argmax([[1.0, 4.0], [3.0, 3.0]], axis=1)
    array([1, 0])
    """
    axes = np.atleast_1d(range(x.ndim) if axis is None or not x.ndim else axis)
    return np.argmax(x, axes[0] if len(axes) == 1 else None, keepdims=keepdims)
