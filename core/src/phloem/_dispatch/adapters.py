"""How a compiled shortcut on the host takes arrays that are not NumPy's, without the dispatcher.

Compiled code reads these records by position, so new fields go at the end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from phloem._base.dtypes import DType
from phloem._base.layout import Layout
from phloem._device.host import HOST
from phloem._device.location import Array
from phloem._tensor.tensor import Tensor, adopt_array

Guard: TypeAlias = tuple[Callable[..., object], object]
"""A function, and the object that it must return. Any other result or an exception is a miss."""


class TensorAdapter(NamedTuple):
    """Unwraps Tensors. A call with one as an operand returns Tensors."""

    unwrap: Callable[[Tensor, bool], Array | tuple[Array, Layout] | None]
    """Given a Tensor and whether it is `out`: its array, a buffer and a view's layout in that
    buffer, or None for a miss. A write to it must be atomic."""
    wrap: Callable[[Any], Any]
    """What the op returns, given a new array or a tuple of them."""


class DLPackAdapter(NamedTuple):
    """Describes another library's array type, which has DLPack's C exchange API."""

    exchange_api: int
    """The address of its `DLPackExchangeAPI`, of major version 1."""
    dtypes: tuple[tuple[int, DType], ...]
    """Each `DLDataType`, as a 32-bit word, with its NumPy dtype."""
    state_guards: tuple[Guard, ...]
    """Called without arguments, before any array is read."""
    array_guards: tuple[Guard, ...]
    """Called with each array."""
    low_address_guards: tuple[Guard, ...]
    """Called with each array whose address is below `min_address`, so that it may be an offset
    from a null pointer."""
    min_address: int
    record_writes: Callable[[tuple[Any, ...]], object]
    """Called with a tuple of the arrays that were written."""


def _unwrap_tensor(tensor: Tensor, is_out: bool) -> Array | tuple[Array, Layout] | None:
    if lazy_storage := tensor._lazy_storage:
        return lazy_storage[1] if lazy_storage[0] is HOST else None
    storage = tensor._shared_storage
    if storage.resident_location is not HOST or storage.interceptor:
        return None
    if is_out and not storage.is_exclusive_at(HOST):
        return None
    buffer, layout = storage.buffers.get(HOST), tensor._view_layout
    return buffer if layout is None or buffer is None else (buffer, layout)


def _wrap_result(result: Any) -> Any:
    if type(result) is tuple:
        return tuple([adopt_array(HOST, array) for array in result])
    return adopt_array(HOST, result)


HOST_ADAPTERS: dict[type, TensorAdapter | DLPackAdapter] = {
    Tensor: TensorAdapter(_unwrap_tensor, _wrap_result)
}
"""By exact type. PyTorch's is added once a tensor has been seen, and none is ever removed."""
