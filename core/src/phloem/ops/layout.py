"""Ops that move elements and compute nothing."""

import itertools
from collections.abc import Mapping, Sequence
from math import inf, nan
from typing import Any

import numpy as np

from phloem._base.dtypes import DType, as_dtype
from phloem._base.errors import ShapeError
from phloem._base.shapes import Shape, broadcast_shapes
from phloem._dispatch.backward_rules import derive_unguarded, identity_rule, vjp
from phloem._dispatch.op_definition import Indices, Values, define
from phloem._schema.op import Accuracy, Bounds, Checked, Op
from phloem._schema.shape_rules import (
    Shapes,
    check_shape,
    gradient_rule,
    normalise_axis,
    same_shape_rule,
)
from phloem.ops import _samples
from phloem.ops.views import Ints, check_lengths, check_strides, make_strided_index, nd_strided

__all__ = [
    "contiguous", "contiguous_grad", "cast", "cast_grad", "concat",
    "take_along_axis", "take_along_axis_grad", "nd_strided_grad", "sum_nd_strided", "unpad_grad",
]  # fmt: skip


@define(
    same_shape_rule,
    Accuracy.ROUNDED,
    keeps="biu",
    overwrites="x",
    in_place=True,
    samples=_samples.CONTIGUOUS,
)
def contiguous(x: Values) -> Any:
    """A copy in C order.

    >>> ph.contiguous(np.ones((2, 3)).T).flags.c_contiguous
    True
    """
    return x


@define(same_shape_rule, Accuracy.ROUNDED, forward=contiguous.op, overwrites="dy", in_place=True)
def contiguous_grad(x: Values, dy: Values) -> Any:
    """Gradient of `contiguous`."""
    return dy


def _cast_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    return same_shape_rule(op, shapes, {"dtype": as_dtype(options["dtype"])})


def _get_target_dtype(dtype: DType, options: Mapping[str, Any]) -> DType:
    return as_dtype(options["dtype"])


@define(
    _cast_rule,
    Accuracy.ROUNDED,
    keeps="biu",
    result_dtype=_get_target_dtype,
    overwrites="x",
    in_place=True,
    follows="x",
    samples=_samples.CAST,
    known=[
        (([nan, -inf, inf, -1.5, 99.5, 256.0], "uint8"), [0, 0, 255, 0, 99, 255]),
        (([nan, -inf, inf, -1.5, -160.0, 128.0], "int8"), [0, -128, 127, -1, -128, 127]),
        (([nan, -(2.0**32), 2.0**31] * 13, "int32"), [0, -(2**31), 2**31 - 1] * 13),
        (([5e9] * 37, "uint32"), [2**32 - 1] * 37),
        (([nan, -inf, 2.0**63] * 13, "int64"), [0, -(2**63), 2**63 - 1] * 13),
    ],
)
def cast(x: Values, dtype: Any) -> Any:
    """A copy in another dtype. Float to integer truncates and saturates, and NaN gives 0.

    Conversion to a float type rounds to nearest. Integer to integer wraps around.

    Parameters
    ----------
    dtype : dtype or str
        The dtype of the result of `cast`.

    >>> ph.cast([1.7, -1.7], "int32")
    array([ 1, -1], dtype=int32)
    """
    target = as_dtype(dtype)
    if x.dtype.kind != "f" or target.kind not in "iu":
        return x
    limits = np.iinfo(target)
    overflows = x >= limits.max + 1  # a power of two, which float64 holds; `max` itself may round
    in_range = np.where(overflows | np.isnan(x), 0, np.maximum(x, limits.min))
    return np.where(overflows, target.type(limits.max), in_range.astype(target))


@define(_cast_rule, Accuracy.ROUNDED, forward=cast.op, overwrites="dy", in_place=True, follows="dy")
def cast_grad(x: Values, dy: Values, dtype: Any) -> Any:
    """Gradient of `cast`: `dy`, in the wider of the two dtypes."""
    return dy


derive_unguarded(contiguous, x=identity_rule)
derive_unguarded(cast, x=identity_rule)


def _concat_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    first = shapes[0] or ()
    if not first:
        raise ShapeError("`xs[0]` is 0-d, but needs an axis to join along: reshape it to (1,)")
    axis = normalise_axis(options["axis"], first)
    before, after, total = first[:axis], first[axis + 1 :], 0
    for index, shape in enumerate(shapes):
        if not shape or shape != (*before, *shape[axis : axis + 1], *after) or len(shape) <= axis:
            raise ShapeError(
                f"`xs[0]` of shape {first} and `xs[{index}]` of shape {shape or ()} may differ "
                f"only along axis {axis}"
            )
        total += shape[axis]
    return (*before, total, *after), {"axis": axis}


@define(_concat_rule, Accuracy.ROUNDED, keeps="biu", samples=_samples.CONCAT)
def concat(xs: Sequence[Values], axis: int = 0) -> Any:
    """The arrays `xs`, joined along `axis`.

    Parameters
    ----------
    xs : list of array
        One or more arrays whose shapes differ only along `axis`.
    axis : int
        The axis to join along.

    Returns
    -------
    array
        Its length along `axis` is the sum of the operands' lengths.

    >>> ph.concat([[1.0, 2.0], [3.0]], 0)
    array([1., 2., 3.])
    """
    return np.concatenate(xs, axis)


@vjp(concat)
def _split_gradient(dy: Any, shapes: Sequence[Shape], axis: int) -> dict[str, Any]:
    axis %= dy.ndim
    offsets = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    leading = (slice(None),) * axis
    return {"xs": [dy[(*leading, slice(*bounds))] for bounds in itertools.pairwise(offsets)]}


def _take_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    x, indices = shapes[0] or (), shapes[1] or ()
    axis = normalise_axis(options["axis"], x)
    shape = broadcast_shapes([(*x[:axis], 1, *x[axis + 1 :]), indices])
    if shape is None or len(indices) != len(x):
        raise ShapeError(
            f"x has shape {x} and indices {indices}, but they need one rank, and must broadcast "
            f"along every axis but {axis}"
        )
    return shape, {"axis": axis, "bounds": Bounds(range(-x[axis], x[axis]))}


@define(_take_rule, Accuracy.ROUNDED, keeps="biu", samples=_samples.TAKE_ALONG_AXIS)
def take_along_axis(x: Values, indices: Indices, axis: int = -1) -> Any:
    """The elements at `indices` along `axis`. A negative index counts from the end.

    Parameters
    ----------
    indices : integer array
        Of the rank of `x`. It broadcasts against `x` along all axes but `axis`.
    axis : int
        The axis of `x` to index.

    Returns
    -------
    array
        The selected elements, in the broadcast shape of `indices`.

    >>> ph.take_along_axis([[1.0, 2.0], [3.0, 4.0]], [[1], [0]], 1)
    array([[2.],
           [3.]])
    """
    return np.take_along_axis(x, indices, axis)


@define(gradient_rule(_take_rule), Accuracy.CONDITIONED, forward=take_along_axis.op)
def take_along_axis_grad(x: Values, dy: Values, indices: Indices, axis: int = -1) -> Any:
    """Gradient of `take_along_axis`."""
    sources = np.take_along_axis(np.arange(x.size).reshape(x.shape), indices, axis)
    return np.bincount(sources.ravel(), dy.ravel(), x.size).reshape(x.shape)


def _strided_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = shapes[0] or ()
    strides = check_strides(options["strides"], shape)
    return tuple(-(-n // step) for n, step in zip(shape, strides, strict=True)), {
        "strides": strides
    }


@define(gradient_rule(_strided_rule), Accuracy.ROUNDED, samples=_samples.ND_STRIDED_GRAD)
def nd_strided_grad(x: Values, dy: Values, strides: Ints) -> Any:
    """Gradient of `nd_strided`.

    Returns
    -------
    array
        Zeros in the shape of `x`, with `dy` at the strided positions.
    """
    dx = np.zeros_like(x)
    dx[make_strided_index(check_strides(strides, x.shape))] = dy
    return dx


def _sum_strided_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    view, options = _strided_rule(op, shapes[1:], options)
    check_shape("src", shapes[0], view, f"dst of shape {shapes[1]} at strides {options['strides']}")
    return shapes[1] or (), options


@define(
    _sum_strided_rule,
    Accuracy.ROUNDED,
    keeps="biu",
    overwrites="dst",
    accumulates=True,
    in_place=True,
    follows="dst",
    samples=_samples.SUM_ND_STRIDED,
)
def sum_nd_strided(src: Values, dst: Values, strides: Ints) -> Any:
    """Add `src` into `nd_strided(dst, strides)`, and return `dst`: the adjoint of that view.

    With `out`, the sum goes there and `dst` stays as it is.

    Parameters
    ----------
    src : array
        The addend, in the shape of `nd_strided(dst, strides)`.
    dst : array
        The accumulator. It is the default for `out`.

    Returns
    -------
    array
        The sum, in the shape of `dst`.

    >>> dst = np.ones(4)
    >>> ph.sum_nd_strided([10.0, 20.0], dst, 2) is dst, dst
    (True, array([11.,  1., 21.,  1.]))
    """
    total = dst.copy()
    total[make_strided_index(check_strides(strides, dst.shape))] += src
    return total


derive_unguarded(sum_nd_strided, src=lambda dy, strides: nd_strided(dy, strides), dst=identity_rule)


def _unpad_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = shapes[0] or ()
    lengths = check_lengths(options["lengths"], shape)
    return tuple(n - 2 * padding for n, padding in zip(shape, lengths, strict=True)), {
        "lengths": lengths
    }


@define(gradient_rule(_unpad_rule), Accuracy.ROUNDED, samples=_samples.UNPAD_GRAD)
def unpad_grad(x: Values, dy: Values, lengths: Ints) -> Any:
    """Gradient of `unpad`: `dy`, padded with zeros."""
    return np.pad(dy, [(n, n) for n in check_lengths(lengths, x.shape)]) if x.ndim else dy
