"""Views, which share their operand's memory and run no kernel."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from phloem._base.errors import PhloemError, ShapeError, format_short_repr
from phloem._base.layout import check_permutation, inverse, resolve_shape
from phloem._base.shapes import Shape
from phloem._dispatch.arguments import as_operand
from phloem._dispatch.operands import ArrayOperand, TensorOperand, TorchOperand
from phloem._schema.shape_rules import as_ints

__all__ = ["reshape", "reshape_grad", "transpose", "transpose_grad", "nd_strided", "unpad"]

Ints = int | Sequence[int]


def _get_array(context: str, value: Any) -> Any:
    """Return `value` if it is a Tensor or a torch tensor, and otherwise its array."""
    operand = _call_in_context(context, as_operand, value)
    if not isinstance(operand, ArrayOperand):
        return np.asarray(value)
    return value if isinstance(operand, TensorOperand | TorchOperand) else operand.origin


def _call_in_context(context: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, and prefix the message of any phloem error with `context`."""
    try:
        return function(*arguments)
    except PhloemError as error:
        error.add_context(context)
        raise


def _permute_axes(array: Any, axes: Sequence[int]) -> Any:
    is_torch = isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
    return array.permute(axes) if is_torch else array.transpose(axes)


def make_strided_index(strides: Sequence[int]) -> tuple[Any, ...]:
    """Return the basic index that is equivalent to `nd_strided`."""
    return (*(slice(None, None, stride) for stride in strides), ...)


def make_unpad_index(lengths: Sequence[int]) -> tuple[Any, ...]:
    """Return the basic index that is equivalent to `unpad`."""
    return (*(slice(length, -length or None) for length in lengths), ...)


def check_strides(strides: Any, shape: Shape) -> tuple[int, ...]:
    return as_ints("strides", strides, len(shape), 1)


def check_lengths(lengths: Any, shape: Shape) -> tuple[int, ...]:
    checked = as_ints("lengths", lengths, len(shape), 0)
    if any(2 * padding > length for padding, length in zip(checked, shape, strict=True)):
        raise ShapeError(
            f"`lengths` is {format_short_repr(lengths)}, which cannot be taken off both ends of "
            f"`x` of shape {tuple(shape)}"
        )
    return checked


def reshape(x: Any, shape: Ints) -> Any:
    """The same elements in a new shape: a view where the strides allow, and otherwise a copy.

    Parameters
    ----------
    x : array
        The input.
    shape : int or sequence of int
        The new shape. One length may be -1, and is then inferred.

    Returns
    -------
    array
        The same kind of array as `x`.

    Raises
    ------
    DTypeError
        An argument has an unsupported type.
    ShapeError
        `shape` does not have the element count of `x`.

    Examples
    --------
    >>> ph.reshape([1, 2, 3, 4], (2, -1))
    array([[1, 2],
           [3, 4]])
    """
    array = _get_array("reshape: `x`", x)
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    return array.reshape(
        _call_in_context("reshape: `shape`", resolve_shape, tuple(array.shape), lengths)
    )


def reshape_grad(x: Any, dy: Any, shape: Ints | None = None) -> Any:
    """Gradient of `reshape`: `dy` in the shape of `x`.

    Parameters
    ----------
    x : array
        The forward input. Only its shape is read.
    dy : array
        The gradient with respect to the forward result.
    shape : int or sequence of int, optional
        The forward op's `shape`. It is not used.

    Returns
    -------
    array
        The same kind of array as `dy`.

    Raises
    ------
    DTypeError
        An argument has an unsupported type.
    ShapeError
        `dy` does not have the element count of `x`.
    """
    x_shape, dy = (
        tuple(_get_array("reshape_grad: `x`", x).shape),
        _get_array("reshape_grad: `dy`", dy),
    )
    return dy.reshape(
        _call_in_context("reshape_grad: `dy`", resolve_shape, tuple(dy.shape), x_shape)
    )


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """A view with the axes permuted, or reversed if none are given.

    Parameters
    ----------
    x : array
        The input.
    axes : sequence of int, optional
        For each axis of the forward result, the axis of `x` that it is.

    Returns
    -------
    array
        A view of `x`.

    Raises
    ------
    DTypeError
        An argument has an unsupported type.
    ShapeError
        `axes` is not a permutation of the axes of `x`.

    Examples
    --------
    >>> ph.transpose(np.ones((1, 2, 3)), (2, 0, 1)).shape
    (3, 1, 2)
    """
    array = _get_array("transpose: `x`", x)
    return _permute_axes(
        array, _call_in_context("transpose", check_permutation, axes, tuple(array.shape))
    )


def transpose_grad(x: Any, dy: Any, axes: Sequence[int] | None = None) -> Any:
    """Gradient of `transpose`: a view of `dy` with the inverse permutation.

    Parameters
    ----------
    x : array
        The forward input. Only its shape is read.
    dy : array
        The gradient with respect to the forward result.
    axes : sequence of int, optional
        For each axis of the forward result, the axis of `x` that it is.

    Returns
    -------
    array
        A view of `dy`.

    Raises
    ------
    DTypeError
        An argument has an unsupported type.
    ShapeError
        `axes` is not a permutation of the axes of `x` and of `dy`.
    """
    x, dy = _get_array("transpose_grad: `x`", x), _get_array("transpose_grad: `dy`", dy)
    order = _call_in_context("transpose_grad", check_permutation, axes, tuple(x.shape))
    if len(dy.shape) != len(order):
        raise ShapeError(f"transpose_grad: `dy` has {len(dy.shape)} axes, but `x` has {len(order)}")
    return _permute_axes(dy, inverse(order))


def nd_strided(x: Any, strides: Ints) -> Any:
    """The view `x[::a, ::b, ...]`.

    Parameters
    ----------
    x : array
        The input.
    strides : int or sequence of int
        The step along each axis.

    Returns
    -------
    array
        A view of `x`.

    Raises
    ------
    DTypeError
        An argument has an unsupported type.
    ParameterError
        A stride is less than 1.
    ShapeError
        `strides` does not have one entry for each axis.

    Examples
    --------
    >>> ph.nd_strided([[0, 1, 2], [3, 4, 5]], (1, 2))
    array([[0, 2],
           [3, 5]])
    """
    array = _get_array("nd_strided: `x`", x)
    return array[
        make_strided_index(_call_in_context("nd_strided", check_strides, strides, array.shape))
    ]


def unpad(x: Any, lengths: Ints) -> Any:
    """The view without `lengths[i]` elements at both ends of axis `i`.

    Parameters
    ----------
    x : array
        The input.
    lengths : int or sequence of int
        The element count to remove from both ends of each axis.

    Returns
    -------
    array
        A view of `x`.

    Raises
    ------
    DTypeError
        An argument has an unsupported type.
    ParameterError
        A length is negative.
    ShapeError
        `lengths` does not have one entry for each axis, or exceeds half of an axis.

    Examples
    --------
    >>> ph.unpad([[0, 1, 2], [3, 4, 5]], (0, 1))
    array([[1],
           [4]])
    """
    array = _get_array("unpad: `x`", x)
    return array[make_unpad_index(_call_in_context("unpad", check_lengths, lengths, array.shape))]
