"""The host: the one location that core provides. Its arrays are NumPy's."""

import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phloem._base.dtypes import DType, as_dtype
from phloem._base.errors import AllocationError, format_short_repr
from phloem._base.layout import Layout
from phloem._base.shapes import Shape
from phloem._device.casting import cast_into
from phloem._device.dlpack import CapsuleProducer, import_array
from phloem._device.host_allocator import MIN_BYTES, CachingAllocator
from phloem._device.location import Aliasing, Location, Memory


class Host(Location):
    """Main memory. Its methods are those of `Location`."""

    name = "host"
    dlpack_device: tuple[int, int] | None = (1, 0)
    recycles_from = MIN_BYTES
    """Arrays of fewer bytes come straight from `numpy.empty`."""

    def __init__(self) -> None:
        self._allocator = CachingAllocator()

    def empty(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            if nbytes < MIN_BYTES:
                return np.empty(shape, dtype)
            return self._allocator.allocate_array(shape, dtype, nbytes)
        except (MemoryError, ValueError) as error:
            raise AllocationError(
                f"the host cannot hold {dtype} of shape {format_short_repr(shape)} "
                f"({error}): work in pieces"
            ) from None

    def assign(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        if source.dtype is target.dtype:
            np.copyto(target, source)
        else:
            cast_into(source, target)

    upload = download = assign

    def view(self, buffer: NDArray[Any], layout: Layout) -> NDArray[Any]:
        size = buffer.itemsize
        strides = [stride * size for stride in layout.strides]
        return np.ndarray(layout.shape, buffer.dtype, buffer, layout.offset * size, strides)

    def address(self, array: NDArray[Any]) -> int:
        return array.ctypes.data

    def aliasing(self, a: NDArray[Any], b: NDArray[Any]) -> Aliasing:
        return super().aliasing(a, b) if np.may_share_memory(a, b) else Aliasing.NONE

    def is_regular(self, array: NDArray[Any]) -> bool:
        return array.flags.aligned and array.dtype.isnative

    def is_writable(self, array: NDArray[Any]) -> bool:
        return array.flags.writeable

    def read_only(self, array: NDArray[Any]) -> NDArray[Any]:
        view = array.view()
        view.flags.writeable = False
        return view

    def lend(self, buffer: NDArray[Any], layout: Layout, lease: object) -> NDArray[Any]:
        # A view's base is the last array in its chain of bases, so every view shares `root`.
        interface = buffer.reshape(-1).view(f"u{buffer.itemsize}").__array_interface__
        root = np.asarray(SimpleNamespace(__array_interface__=interface, owners=(buffer, lease)))
        return self.view(root.view(buffer.dtype), layout)

    def revoke(self, array: NDArray[Any]) -> bool:
        array.flags.writeable = False
        only_view = np.empty(1)[:]
        return sys.getrefcount(array.base) == sys.getrefcount(only_view.base)

    def from_dlpack(self, source: Any) -> NDArray[Any]:
        return import_array(source)

    def from_torch(self, tensor: Any) -> Any:
        # `tensor.numpy()` would stop the tensor from ever being resized.
        torch = sys.modules["torch"]
        export_capsule = getattr(torch._C, "_to_dlpack_versioned", None)
        if tensor.dtype is torch.bfloat16:
            return self.from_torch(tensor.view(torch.int16)).view(as_dtype("bfloat16"))
        if export_capsule is None:  # an older PyTorch, whose capsules NumPy takes as read-only
            return tensor.numpy()
        producer: Any = CapsuleProducer()
        producer.capsule = export_capsule(tensor)
        return np.from_dlpack(producer)

    def to_torch(self, array: NDArray[Any], torch: Any) -> Any:
        if array.dtype.kind == "V":  # bfloat16
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def empty_cache(self) -> None:
        self._allocator.clear_blocks()


HOST = Host()


class HostMemory(Memory):
    name = "host"

    def locations(self) -> tuple[Location]:
        return (HOST,)

    def locate(self, value: object) -> Location | None:
        return HOST if type(value) is np.ndarray else None
