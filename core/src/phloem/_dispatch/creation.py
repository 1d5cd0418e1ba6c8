"""Making Tensors, and assigning to them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from phloem._backends.selection import SCOPE
from phloem._base.dtypes import DType, as_dtype
from phloem._base.errors import DTypeError, ShapeError, format_short_repr
from phloem._base.layout import MAX_AXES
from phloem._base.shapes import Shape, broadcast_shapes
from phloem._device.host import HOST
from phloem._device.location import Aliasing
from phloem._dispatch.arguments import as_kernel_number, as_number, as_operand, number_as_array
from phloem._dispatch.interceptor import find_interceptor
from phloem._dispatch.operands import ArrayOperand, ConvertedOperand, TensorOperand
from phloem._dispatch.writes import assign_target
from phloem._schema.function_table import FUNCTIONS
from phloem._tensor.tensor import Tensor, adopt_array, find_location
from phloem._tensor.transfer import copy_array


def tensor(data: Any, dtype: Any = None, location: str | None = None) -> Tensor:
    """A Tensor with a copy of `data`.

    Parameters
    ----------
    data
        Any array, DLPack producer, nested list or number.
    dtype
        By default that of `data`. Arrays are cast as by `ph.cast`; Python's numbers must fit.
    location
        A name such as "host" or "cuda:0". By default where `data` is.

    Returns
    -------
    Tensor

    Raises
    ------
    DTypeError
        If `data` is not an array of real numbers, or `dtype` is not supported.
    ParameterError
        If `location` is unknown, or a number does not fit in `dtype`.
    AllocationError
        If `location` has no memory for it.

    Examples
    --------
    >>> ph.tensor([1, 2], "float32")
    Tensor([1., 2.], dtype=float32, locations=('host',))
    """
    result_dtype = None if dtype is None else as_dtype(dtype)
    source = _convert_source(data, result_dtype)
    result_dtype = as_dtype(source.dtype) if result_dtype is None else result_dtype
    resolved = source.locations[-1] if location is None else find_location(location)

    def copy_data() -> Tensor:
        array = source.read_array(resolved, {})
        is_new = resolved not in source.locations and not isinstance(source, TensorOperand)
        reusable = is_new and array.dtype == result_dtype
        return adopt_array(
            resolved, array if reusable else copy_array(resolved, array, result_dtype)
        )

    interceptor = find_interceptor([data])
    return interceptor.intercept_copy(data, None, copy_data) if interceptor else copy_data()


def empty(shape: int | Shape, dtype: Any = "float32", location: str = "host") -> Tensor:
    """A Tensor with a buffer but no values. Reading an element raises until it is written.

    Parameters
    ----------
    shape
        An int or a tuple of ints.
    dtype
        A float, integer or boolean dtype, or its name.
    location
        A name such as "host" or "cuda:0".

    Returns
    -------
    Tensor

    Raises
    ------
    ShapeError, DTypeError, ParameterError
        If `shape`, `dtype` or `location` is invalid.
    AllocationError
        If `location` has no memory for it.
    """
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    except TypeError:
        raise DTypeError(
            f"shape must be an int or a tuple of ints, not {format_short_repr(shape)}"
        ) from None
    if min(lengths, default=0) < 0 or len(lengths) > MAX_AXES:
        raise ShapeError(
            f"shape {format_short_repr(lengths)} must be at most 64 lengths, none negative"
        )
    resolved = find_location(location)
    result = adopt_array(resolved, resolved.empty(lengths, as_dtype(dtype)))
    result._storage.abort_write(resolved, None)
    return result


def full(shape: int | Shape, value: Any, dtype: Any = None, location: str = "host") -> Tensor:
    """A Tensor filled with `value`.

    Parameters
    ----------
    shape, location
        As for `empty`.
    value
        A number, nested list or array that broadcasts to `shape`.
    dtype
        By default that of `value` if it is an array, and otherwise float32.

    Returns
    -------
    Tensor

    Raises
    ------
    ShapeError, DTypeError, ParameterError, AllocationError
        As `empty` and `tensor` do, or if `value` does not broadcast.
    """
    if dtype is None:
        is_array = as_number(value) is None and not isinstance(value, Sequence)
        dtype = _convert_source(value, None).dtype if is_array else "float32"
    result = empty(shape, dtype, location)
    assign_value(value, result)
    return result


def zeros(shape: int | Shape, dtype: Any = "float32", location: str = "host") -> Tensor:
    """A Tensor of zeros.

    Parameters
    ----------
    shape, dtype, location
        As for `empty`.

    Returns
    -------
    Tensor

    Raises
    ------
    ShapeError, DTypeError, ParameterError, AllocationError
        As `empty` does.
    """
    return full(shape, 0, dtype, location)


def ones(shape: int | Shape, dtype: Any = "float32", location: str = "host") -> Tensor:
    """A Tensor of ones.

    Parameters
    ----------
    shape, dtype, location
        As for `empty`.

    Returns
    -------
    Tensor

    Raises
    ------
    ShapeError, DTypeError, ParameterError, AllocationError
        As `empty` does.
    """
    return full(shape, 1, dtype, location)


def empty_cache() -> None:
    """Free the memory that is being kept for later results, in every location."""
    for location in list(SCOPE.get().get_registry().used):
        location.empty_cache()


def assign_value(value: Any, target: Tensor) -> None:
    """Broadcast and cast `value` into `target`, where `target` is."""
    source, operand = _convert_source(value, target.dtype), TensorOperand(target)
    if broadcast_shapes([source.shape, target.shape]) != target.shape:
        raise ShapeError(
            f"cannot assign shape {source.shape} to shape {target.shape}: the value must broadcast"
        )
    if not target.size:
        return

    def copy_value() -> Tensor:
        resolved, out = operand.open_array(target._get_location(), {})
        array = source.read_array(resolved, {})
        aliasing = resolved.aliasing(array, out)
        if aliasing is Aliasing.PARTIAL:
            array = copy_array(resolved, array, target.dtype)
        if aliasing is not Aliasing.SAME:  # as in `t[i] += v`, which has already written
            assign_target(operand, resolved, array, out)
        return target

    if interceptor := find_interceptor([value, target]):
        interceptor.intercept_copy(value, target, copy_value)
    else:
        copy_value()


def _convert_source(data: Any, dtype: DType | None) -> ArrayOperand:
    """`data` as an array. Python's numbers must fit in `dtype`, while arrays are cast."""
    number = as_number(data)
    if number is not None:
        if dtype is None:
            dtype = as_dtype(data.dtype if isinstance(data, np.generic) else type(number))
        return ArrayOperand(number_as_array(number, dtype), HOST)
    operand = as_operand(data)
    assert isinstance(operand, ArrayOperand)
    if type(operand) is ConvertedOperand and dtype is not None and dtype.kind in "iu":
        for extreme in operand.origin.min(initial=0), operand.origin.max(initial=0):
            as_kernel_number(extreme.item(), dtype)
    return operand


FUNCTIONS.update(tensor=tensor, assign=assign_value)
