"""Matrix products, convolution and table look-ups."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phloem._base.errors import DTypeError, ShapeError, format_short_repr
from phloem._base.layout import MAX_AXES
from phloem._base.shapes import Shape, broadcast_shapes
from phloem._dispatch.backward_rules import derive_unguarded
from phloem._dispatch.op_definition import ZERO, Indices, Values, define
from phloem._schema.op import Accuracy, Bounds, Checked, Op
from phloem._schema.shape_rules import Shapes, as_int, as_ints, check_shape, gradient_rule
from phloem._schema.windows import Window, spatial_axes, windows
from phloem._tensor.tensor import Tensor
from phloem.ops import _samples
from phloem.ops._sliding import (
    accumulate_patches,
    extract_patches,
    flatten_spatial,
    unflatten_spatial,
)
from phloem.ops.pooling import Padding
from phloem.ops.reductions import sum
from phloem.ops.views import Ints

__all__ = ["matmul", "conv", "conv_grad_data", "conv_grad_filter", "embedding", "embedding_grad"]


def _matmul_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    a, b = shapes
    if not a or not b:
        raise ShapeError(f"`{'b' if a else 'a'}` must have at least one axis: use mul for a number")
    if a[-1] != b[-2:][0]:
        raise ShapeError(
            f"`a` of shape {a} has {a[-1]} columns, but `b` of shape {b} has {b[-2:][0]} rows"
        )
    batch = broadcast_shapes([a[:-2], b[:-2]])
    if batch is None:
        raise ShapeError(
            f"`a` of shape {a} and `b` of shape {b} must broadcast along all but the last two axes"
        )
    return (*batch, *a[-2:-1], *b[1:][-1:]), options


@define(_matmul_rule, Accuracy.CONDITIONED, keeps="biu", samples=_samples.MATMUL)
def matmul(a: Values, b: Values) -> Any:
    """The matrix product, with NumPy's rules for vectors and stacks of matrices.

    Parameters
    ----------
    a : array
        Of shape (k,) or (..., m, k).
    b : array
        Of shape (k,) or (..., k, n). The leading axes broadcast against those of `a`.

    Returns
    -------
    array
        Of shape (..., m, n), without `m` or `n` for an operand that is a vector.

    >>> ph.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    array([3., 7.])
    """
    rows, columns = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    product = np.einsum("...ik,...kj->...ij", rows, columns)
    return product.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


def _transpose_matrices(stack: Tensor) -> Tensor:
    return stack.T if stack.ndim == 2 else stack.transpose(*range(stack.ndim - 2), -1, -2)


def _multiply_and_reduce(left: Tensor, right: Tensor, shape: Shape) -> Tensor:
    """Return `left @ right`, summed over the batch axes along which `shape` was broadcast.

    Those axes are merged into the contracted axis, so that no stack of products is stored, unless
    merging would copy more elements than the stack has.
    """
    rank = max(left.ndim, right.ndim)
    left, right = left[(None,) * (rank - left.ndim)], right[(None,) * (rank - right.ndim)]
    batch_shape = ((1,) * rank + shape)[-rank:-2]
    kept = [axis for axis, length in enumerate(batch_shape) if length != 1]
    summed = [axis for axis, length in enumerate(batch_shape) if length == 1]
    stack_depth = math.prod(left.shape[axis] for axis in summed)
    term_count = stack_depth * left.shape[-1]
    left_view = left.transpose(*kept, -2, *summed, -1)
    right_view = right.transpose(*kept, *summed, -2, -1)
    left_shape = (*left_view.shape[: len(kept) + 1], term_count)
    right_shape = (*right_view.shape[: len(kept)], term_count, right.shape[-1])
    copied_size = builtins.sum(
        view.size
        for view, merged_shape in [(left_view, left_shape), (right_view, right_shape)]
        if view._get_layout().reshaped(merged_shape) is None
    )
    if copied_size > stack_depth * math.prod(shape):
        return sum(matmul(left, right), tuple(summed)).reshape(shape)
    left, right = left_view.reshape(left_shape), right_view.reshape(right_shape)
    return (left * right if term_count == 1 else matmul(left, right)).reshape(shape)


def _restore_vector_axes(dy: Tensor, a_rank: int, b_rank: int) -> Tensor:
    """Return `dy` with the axes that `matmul` drops for an operand that is a vector."""
    dy = dy[..., None] if b_rank == 1 else dy
    return dy[..., None, :] if a_rank == 1 else dy


def _matmul_grad_a(dy: Tensor, b: Tensor, a_shape: Shape) -> Tensor:
    if len(a_shape) > 1 and b.ndim > 1 and a_shape[:-1] == dy.shape[:-1]:
        return matmul(dy, _transpose_matrices(b))
    dy = _restore_vector_axes(dy, len(a_shape), b.ndim)
    return _multiply_and_reduce(dy, b[None] if b.ndim == 1 else _transpose_matrices(b), a_shape)


def _matmul_grad_b(dy: Tensor, a: Tensor, b_shape: Shape) -> Tensor:
    if len(b_shape) > 1 and a.ndim > 1 and b_shape[:-2] == dy.shape[:-2]:
        return matmul(_transpose_matrices(a), dy)
    if len(b_shape) == 2 and a.ndim > 2:  # a linear layer, whose batch axes need no permutation
        row_count = math.prod(a.shape[:-1])
        return matmul(a.reshape(row_count, b_shape[0]).T, dy.reshape(row_count, b_shape[1]))
    dy = _restore_vector_axes(dy, a.ndim, len(b_shape))
    columns = a[:, None] if a.ndim == 1 else _transpose_matrices(a)
    return _multiply_and_reduce(columns, dy, b_shape)


derive_unguarded(matmul, a=_matmul_grad_a, b=_matmul_grad_b)


def _check_conv_geometry(x: Shape, w: Shape, options: dict[str, Any]) -> Checked:
    lengths = spatial_axes("x", x)
    if len(w) != len(x):
        raise ShapeError(f"w has shape {w}, but needs as many axes as x has: {x}")
    groups = as_int("groups", options["groups"], 1)
    if w[0] % groups or x[1] != w[1] * groups:
        raise ShapeError(
            f"x of shape {x} and w of shape {w} do not fit in {groups} groups: w must be "
            f"(a multiple of {groups}, {x[1]} channels / {groups}, ...)"
        )
    options = windows(lengths, w[2:], options) | {"groups": groups}
    return (x[0], w[0], *(window.outputs for window in options["windows"])), options


def _conv_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape, options = _check_conv_geometry(shapes[0] or (), shapes[1] or (), options)
    check_shape("bias", shapes[2], shape[1:2], "the output channels")
    return shape, options


def _conv_grad_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    name = op.options[0]
    shape_option = options[name]
    if not isinstance(shape_option, tuple | list):
        raise DTypeError(f"{name} must be a shape, not {format_short_repr(shape_option)}")
    operand_shape = shapes[0] or ()
    if len(shape_option) != len(operand_shape):
        raise ShapeError(
            f"`{name}` is {format_short_repr(shape_option)}, but needs as many axes as "
            f"`{op.operands[0]}` has: {operand_shape}"
        )
    gradient_shape = as_ints(name, shape_option, len(shape_option), 0, 2**63)
    x, w = (gradient_shape, operand_shape) if name == "x_shape" else (operand_shape, gradient_shape)
    shape, options = _check_conv_geometry(x, w, options | {name: gradient_shape})
    check_shape("dy", shapes[1], shape, "the forward result")
    return gradient_shape, options


def _make_windows(x: Shape, w: Shape, stride: Any, padding: Any, dilation: Any) -> Sequence[Window]:
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return tuple(windows(x[2:], w[2:], options)["windows"])


def _contract_operands(subscripts: str, a: Any, b: Any) -> Any:
    return np.einsum(subscripts, a, b, optimize=a.size > 10_000)


def _split_groups(array: Any, axis: int, groups: int) -> Any:
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


@define(_conv_rule, Accuracy.CONDITIONED, keeps="iu", follows="x", samples=_samples.CONV)
def conv(
    x: Values,
    w: Values,
    bias: Values = ZERO,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Any:
    """The cross-correlation of `x`, (N, C, *spatial), with `w`, (outputs, C / groups, *window).

    Parameters
    ----------
    x : array
        The input, of shape (N, C, *spatial).
    w : array
        The filters, of shape (outputs, C / groups, *window).
    bias : array or None
        One offset for each output channel. None means 0.

    Returns
    -------
    array
        Of shape (N, outputs, *window_counts).

    >>> ph.conv([[[1.0, 2.0, 4.0]]], [[[-1.0, 1.0]]])
    array([[[1., 2.]]])
    """
    axis_windows = _make_windows(x.shape, w.shape, stride, padding, dilation)
    patches, filters = (
        _split_groups(extract_patches(x, axis_windows, 0), 1, groups),
        _split_groups(flatten_spatial(w), 0, groups),
    )
    y = _contract_operands("ngcpt,goct->ngop", patches, filters).reshape(
        len(x), len(w), patches.shape[-2]
    )
    return unflatten_spatial(y + np.reshape(0 if bias is None else bias, (-1, 1)), axis_windows)


@define(
    _conv_grad_rule,
    Accuracy.CONDITIONED,
    follows="dy",
    known=[(([[[1.0, 2.0]]], [[[1.0, 3.0]]], (1, 1, 5), 2), [[[1.0, 2.0, 3.0, 6.0, 0.0]]])],
)
def conv_grad_data(
    w: Values,
    dy: Values,
    x_shape: Sequence[int],
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Any:
    """Gradient of `conv` for `x`. Inputs that no window reads get 0.

    Parameters
    ----------
    w : array
        The filters, of shape (outputs, C / groups, *window).
    x_shape : sequence of int
        The shape of the forward op's `x`.

    Returns
    -------
    array
        Of shape `x_shape`.
    """
    axis_windows = _make_windows(tuple(x_shape), w.shape, stride, padding, dilation)
    filters, grouped = (
        _split_groups(flatten_spatial(w), 0, groups),
        _split_groups(flatten_spatial(dy), 1, groups),
    )
    patch_gradients = _contract_operands("ngop,goct->ngcpt", grouped, filters)
    return accumulate_patches(
        patch_gradients.reshape(*x_shape[:2], *patch_gradients.shape[-2:]), axis_windows
    )


@define(_conv_grad_rule, Accuracy.CONDITIONED)
def conv_grad_filter(
    x: Values,
    dy: Values,
    w_shape: Sequence[int],
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Any:
    """Gradient of `conv` for `w`.

    Parameters
    ----------
    x : array
        The input, of shape (N, C, *spatial).
    w_shape : sequence of int
        The shape of the forward op's `w`.

    Returns
    -------
    array
        Of shape `w_shape`.
    """
    axis_windows = _make_windows(x.shape, tuple(w_shape), stride, padding, dilation)
    patches, grouped = (
        _split_groups(extract_patches(x, axis_windows, 0), 1, groups),
        _split_groups(flatten_spatial(dy), 1, groups),
    )
    return _contract_operands("ngop,ngcpt->goct", grouped, patches).reshape(w_shape)


derive_unguarded(
    conv, x=conv_grad_data, w=conv_grad_filter, bias=lambda dy: sum(dy, (0, *range(2, dy.ndim)))
)


def _embedding_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    table, indices = shapes
    if not table:
        raise ShapeError("table is 0-d, but needs a row for each index")
    if (rank := len(indices or ()) + len(table) - 1) > MAX_AXES:
        raise ShapeError(
            f"`table` and `indices` give a result of {rank} axes, but the limit is {MAX_AXES}"
        )
    return (*(indices or ()), *table[1:]), {"bounds": Bounds(range(table[0]))}


@define(_embedding_rule, Accuracy.ROUNDED, keeps="biu", samples=_samples.EMBEDDING)
def embedding(table: Values, indices: Indices) -> Any:
    """The rows of `table` at `indices`. A negative index raises `IndexingError`.

    Parameters
    ----------
    table : array
        The rows to select from, along axis 0.
    indices : integer array
        Row indices, of any shape.

    Returns
    -------
    array
        Of shape (*indices.shape, *table.shape[1:]).

    >>> ph.embedding([[0.0, 1.0], [2.0, 3.0]], [1, 1])
    array([[2., 3.],
           [2., 3.]])
    """
    return table[indices]


@define(gradient_rule(_embedding_rule), Accuracy.CONDITIONED, forward=embedding.op)
def embedding_grad(table: Values, dy: Values, indices: Indices) -> Any:
    """Gradient of `embedding`. Only the shape of `table` matters."""
    get_tap_indices = np.arange(table.size).reshape(table.shape)[indices]
    return np.bincount(np.ravel(get_tap_indices), dy.ravel(), table.size).reshape(table.shape)
