"""CuPy arrays on memory that something else keeps alive: a Tensor's lease, or a PyTorch tensor."""

import sys
import weakref
from functools import cache
from typing import Any, NoReturn, cast

import numpy as np
from cupy import ndarray
from cupy.cuda import MemoryPointer, UnownedMemory

from phloem import AllocationError, BackendError, LocationError
from phloem.plugin import Array, DType, Shape
from phloem_cuda.runtime.streams import DeviceQueue, get_stream_handle, is_capturing


class MemoryOwner:
    """Keeps `base` and `lease` alive while any array, view or export uses one of its pointers.

    `base` is a CuPy array or a PyTorch tensor. If `is_result`, it is a tensor that only phloem has.
    """

    def __init__(self, base: Any = None, lease: object = None, is_result: bool = False) -> None:
        self.base, self.lease, self.is_result = base, lease, is_result

    def make_pointer(self, address: int, size: int, device: int) -> Any:
        """A CuPy pointer to `size` bytes at `address`, which references this owner."""
        return MemoryPointer(UnownedMemory(address, size, self, device), 0)


def get_owner(array: Array) -> object:
    """The object that keeps the memory of `array` alive, or None if that is CuPy's own."""
    return getattr(array.data.mem, "_owner", None)


def attach_owner(array: Array, owner: MemoryOwner) -> Array:
    """The same elements as `array`, whose memory `owner` must keep alive."""
    pointer = owner.make_pointer(array.data.ptr, array.nbytes, array.data.device_id)
    return ndarray(array.shape, array.dtype, pointer, array.strides)


def _raise_revoked(*_: object, **__: object) -> NoReturn:
    raise LocationError("this array's `with` block has ended: open another, or use Tensor.read")


class RevokedArray(ndarray):  # type: ignore[misc]
    """The class of a lent array after its block. It rejects reads as well as writes."""

    __slots__ = ()
    __getitem__ = __setitem__ = __array_ufunc__ = __array_function__ = __dlpack__ = _raise_revoked
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __ipow__ = _raise_revoked

    def __getattribute__(self, name: str) -> Any:
        return type(self) if name == "__class__" else _raise_revoked()

    def __repr__(self) -> str:
        return "<a CuPy array whose `with` block has ended>"

    __str__ = __repr__


def revoke_array(array: Array) -> bool:
    """Detach an array from its `MemoryOwner`. True if no other array references that."""
    owner, device = weakref.ref(get_owner(array)), array.data.device_id
    # CuPy's compiled code ignores the class, so the array is also emptied. `_init` extends a shape.
    array._set_shape_and_strides((), (), True, True)
    array._init((0,), array.dtype, MemoryOwner().make_pointer(0, 0, device))
    array.__class__ = RevokedArray
    return owner() is None


@cache
def _to_numpy_dtype(torch_dtype: Any) -> DType:
    name = str(torch_dtype).removeprefix("torch.")
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (registers the name with NumPy)
    return np.dtype(name)


def from_torch(tensor: Any, queue: DeviceQueue, is_result: bool = False) -> Array:
    """A view of `tensor`. Its stream waits for PyTorch's, and the reverse when it is freed."""
    dtype, address = _to_numpy_dtype(tensor.dtype), tensor.data_ptr()
    owner = MemoryOwner(tensor, is_result=is_result)
    pointer = owner.make_pointer(address, tensor.nbytes, queue.index)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    if streams := wait_for_torch(queue):
        owner_references = (tensor, queue.get_current_stream())  # which outlive the dependency
        finalizer = weakref.finalize(owner, _release_to_torch, queue, streams, owner_references)
        finalizer.atexit = False
    return ndarray(tuple(tensor.shape), dtype, pointer, strides)


def _release_to_torch(queue: DeviceQueue, streams: tuple[int, int], _: object) -> None:
    queue.add_dependency(*streams)


def wait_for_torch(queue: DeviceQueue) -> tuple[int, int] | None:
    """Make the current stream wait for PyTorch's. Returns both handles, unless they are equal.

    Raises `BackendError` if they differ and one is being captured into a CUDA graph.
    """
    stream, torch_stream = get_stream_handle(queue.get_current_stream()), _get_torch_stream(queue)
    if stream == torch_stream:
        return None
    if is_capturing(stream) or is_capturing(torch_stream):
        raise BackendError(
            "a CUDA graph is being captured, but CuPy's and PyTorch's current streams differ: "
            "call phloem inside `with cupy.cuda.Stream.from_external(torch.cuda.current_stream())`"
        )
    queue.add_dependency(torch_stream, stream)
    return stream, torch_stream


def to_torch(array: Array, queue: DeviceQueue) -> Any:
    """A tensor with the layout of `array`, which is a view of a result that PyTorch allocated."""
    tensor = cast(MemoryOwner, get_owner(array)).base
    stream, torch_stream = get_stream_handle(queue.get_current_stream()), _get_torch_stream(queue)
    if stream != torch_stream:
        queue.add_dependency(stream, torch_stream)
    if array.flags.c_contiguous and array.shape == tensor.shape:
        return tensor
    strides = [stride // array.itemsize for stride in array.strides]
    offset = (array.data.ptr - tensor.data_ptr()) // array.itemsize
    return tensor.as_strided(array.shape, strides, offset)


def may_torch_be_recording() -> bool:
    """Whether forward-mode AD or a tracer may be active. Core then has to check each tensor."""
    torch = sys.modules["torch"]
    return bool(
        getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
    )


def get_torch_signature(tensor: Any) -> tuple[int, tuple[Any, ...]]:
    """Its address, and the shape, strides, dtype and device that `from_torch` would give it.

    The signature is `(None,)` for anything but a plain dense tensor on a GPU.
    """
    if tensor.requires_grad or not tensor.is_cuda or tensor.is_neg():
        return 0, (None,)
    try:
        dtype = _to_numpy_dtype(tensor.dtype)
        strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
        address = tensor.data_ptr()
        if address and address != tensor.storage_offset() * dtype.itemsize:  # it has storage
            return address, (tensor.shape, strides, dtype, tensor.get_device())
    except (TypeError, RuntimeError):  # such as a sparse one
        pass
    return 0, (None,)


def allocate_tensor(index: int, shape: Shape, dtype: DType) -> Any:
    """A new tensor from PyTorch's pool, on GPU `index`. Raises `AllocationError`."""
    torch = sys.modules["torch"]
    try:
        return torch.empty(shape, dtype=_to_torch_dtype(dtype), device=_get_torch_device(index))
    except torch.cuda.OutOfMemoryError as error:
        raise AllocationError(str(error)) from None


def mark_written(tensor: Any) -> None:
    """Increment the version of `tensor`, so that autograd notices if it saved the old value."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


@cache
def _get_torch_device(index: int) -> Any:
    return sys.modules["torch"].device("cuda", index)


@cache
def _to_torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def _get_torch_stream(queue: DeviceQueue) -> int:
    """The handle of PyTorch's current stream. The public API costs more than a launch."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(queue.index))
