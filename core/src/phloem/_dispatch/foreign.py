"""Other libraries' arrays, and nested lists, as operands."""

import sys
from collections import UserList, deque
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phloem._backends.selection import SCOPE
from phloem._base.dtypes import check_supported, is_supported
from phloem._base.errors import DTypeError, PhloemError, ShapeError, format_short_repr
from phloem._base.layout import MAX_AXES
from phloem._device.host import HOST
from phloem._device.location import LazyLocation, Location
from phloem._dispatch.dynamo import hide_from_dynamo
from phloem._dispatch.operands import ArrayOperand, ConvertedOperand, TensorOperand
from phloem._dispatch.torch_tensors import is_torch_tensor, share_torch_tensor
from phloem._tensor.tensor import Tensor

NUMBER_TYPES = frozenset({bool, int, float})
_SEQUENCE_TYPES = (list, tuple, deque, UserList)
_CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError, BufferError)


@hide_from_dynamo
def share_array(value: Any) -> ArrayOperand | None:
    """`value` as an operand that shares its memory, or None unless its array type is known."""
    if type(value) is np.ndarray:
        operand = ArrayOperand(value, HOST)
    elif type(value) is Tensor:
        return TensorOperand(value)
    elif is_torch_tensor(value):
        operand = share_torch_tensor(value)
    elif isinstance(value, np.ndarray):
        operand = ArrayOperand(_to_base_array(value), HOST)
    else:
        location = _locate_array(value)
        if location is None:
            return None
        operand = ArrayOperand(value, location)
    check_supported(operand.dtype)
    return operand


def convert_array(value: Any) -> ArrayOperand:
    """The array of a list, or of an object that has DLPack or one of NumPy's protocols."""
    try:
        operand = _import_dlpack(value) if hasattr(value, "__dlpack__") else None
        if operand is None:
            array = convert_to_numpy(value)
            operand = (ConvertedOperand if array.base is None else ArrayOperand)(array, HOST)
    except PhloemError:
        raise
    except _CONVERSION_ERRORS as error:
        error_type = ShapeError if isinstance(error, ValueError) else DTypeError
        raise error_type(
            f"cannot make an array of this {type(value).__name__} ({error}): "
            "pass an array, or nested lists of numbers with equal lengths"
        ) from error
    if not is_supported(operand.dtype):
        raise DTypeError(
            f"the {type(value).__name__} {format_short_repr(value)} has dtype {operand.dtype}: "
            "pass real numbers of at most 64 bits"
        )
    return operand


def convert_to_numpy(value: Any) -> NDArray[Any]:
    """`numpy.asarray`, which on its own would drop a mask or compute a lazy array in a list."""
    if isinstance(value, _SEQUENCE_TYPES) and _has_foreign_items(value):
        value = _convert_items(value, {}, MAX_AXES)
    return _to_base_array(np.asanyarray(value))


def _import_dlpack(value: Any) -> ArrayOperand | None:
    """None if DLPack cannot describe `value`, and its `__array__` is still to be tried."""
    _check_unmasked(getattr(value.__dlpack__, "__self__", None))  # a wrapper may forward to one
    try:
        location = SCOPE.get().get_registry().get_producer_location(value)
        return ArrayOperand(location.from_dlpack(value), location)
    except (*_CONVERSION_ERRORS, AttributeError) as error:
        if hasattr(value, "__array__"):
            return None
        if isinstance(error, AttributeError):
            raise TypeError(error) from error
        raise


def _has_foreign_items(sequence: Any) -> bool:
    """Whether nested sequences hold anything but numbers, Tensors and plain NumPy arrays."""
    sequences = [sequence]
    for _ in range(MAX_AXES):
        items = list(chain.from_iterable(sequences))
        item_types = set(map(type, items)) - NUMBER_TYPES - {np.ndarray, Tensor}
        if not all(issubclass(kind, (*_SEQUENCE_TYPES, np.generic)) for kind in item_types):
            return True
        if not any(issubclass(kind, _SEQUENCE_TYPES) for kind in item_types):
            break
        distinct = {id(item): item for item in items if isinstance(item, _SEQUENCE_TYPES)}
        sequences = list(distinct.values())
    return False


def _convert_items(value: Any, converted: dict[int, Any], max_depth: int) -> Any:
    """Nested sequences with each foreign array checked, and replaced by a NumPy array."""
    if isinstance(value, _SEQUENCE_TYPES):
        if id(value) not in converted and max_depth:
            converted[id(value)] = [_convert_items(i, converted, max_depth - 1) for i in value]
        return converted.get(id(value), value)
    if type(value) in NUMBER_TYPES or isinstance(value, np.generic | Tensor):
        return value
    if is_torch_tensor(value):  # NumPy refuses those that are left
        return (
            share_torch_tensor(value).origin if value.is_cpu and not value.requires_grad else value
        )
    location = _locate_array(value)
    if isinstance(location, LazyLocation):
        raise DTypeError(f"a list holds a lazy array: use ph.concat, or {location.remedy}")
    if location is None and (hasattr(value, "__array__") or hasattr(value, "__dlpack__")):
        operand = convert_array(value)
        return operand.origin if operand.locations == (HOST,) else value
    return value


def _locate_array(value: Any) -> Location | None:
    memories = SCOPE.get().get_registry().memories.values()
    return next(filter(None, (memory.locate(value) for memory in memories)), None)


def _to_base_array(array: NDArray[Any]) -> NDArray[Any]:
    if type(array) is np.ndarray:
        return array
    _check_unmasked(array)
    return np.asarray(array)


def _check_unmasked(value: object) -> None:
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise DTypeError("masked arrays are not supported: pass array.filled(value)")
