"""The location `opencl:N`."""

import math
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from phloem import AllocationError
from phloem.plugin import HOST, Aliasing, DType, Layout, Location, Shape
from phloem_opencl import elementwise
from phloem_opencl.array import DeviceArray
from phloem_opencl.runtime import Runtime

_BASE_ADDRESS = 1 << 20  # not 0, which NumPy treats as a null pointer


class Device(Location):
    """One OpenCL device. Its arrays are `DeviceArray`s."""

    def __init__(self, index: int, handle: cl.Device) -> None:
        self.name = f"opencl:{index}"
        self.description = handle.name.strip()
        self.has_float64 = "cl_khr_fp64" in handle.extensions.split()
        self.runtime = Runtime(self.name, handle)

    @property
    def queue(self) -> cl.CommandQueue:
        """The in-order queue of all work on this device. Enqueue your own kernels here too."""
        return self.runtime.queue

    def can_compute_in(self, *dtypes: DType) -> bool:
        """Whether kernels can work in all of `dtypes`. Any dtype can be stored and copied."""
        return self.has_float64 or np.float64 not in dtypes

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        try:
            buffer = self.runtime.allocate_buffer(math.prod(shape) * dtype.itemsize)
        except MemoryError as error:
            raise AllocationError(
                f"{self.name} cannot hold {dtype} of shape {shape}: {error}\n"
                f"Delete arrays, or free a Tensor's copy with drop({self.name!r})"
            ) from None
        return DeviceArray(self, buffer, dtype, Layout.contiguous(shape))

    def upload(self, source: NDArray[Any], target: DeviceArray) -> None:
        if source.size:
            self.runtime.copy_blocking(target.buffer, _view_bytes(source), dst_offset=target.offset)

    def download(self, source: DeviceArray, target: NDArray[Any]) -> None:
        if target.size:
            self.runtime.copy_blocking(_view_bytes(target), source.buffer, src_offset=source.offset)

    def assign(self, source: DeviceArray, target: DeviceArray) -> None:
        if not target.size:
            return
        if source.dtype != target.dtype and not self.can_compute_in(source.dtype, target.dtype):
            source = self._cast_on_host(source, target.dtype)
        elementwise.bind_copy(source, target)()

    def _cast_on_host(self, source: DeviceArray, dtype: DType) -> DeviceArray:
        contiguous, result = self.empty(source.shape, source.dtype), self.empty(source.shape, dtype)
        host_source = np.empty(source.shape, source.dtype)
        host_result = np.empty(source.shape, dtype)
        elementwise.bind_copy(source, contiguous)()
        self.download(contiguous, host_source)
        HOST.assign(host_source, host_result)
        self.upload(host_result, result)
        return result

    def view(self, buffer: DeviceArray, layout: Layout) -> DeviceArray:
        return buffer.view(layout._replace(offset=buffer.layout.offset + layout.offset))

    def address(self, array: DeviceArray) -> int:
        """OpenCL hides addresses, so this one is comparable only within one buffer."""
        return _BASE_ADDRESS + array.offset

    def aliasing(self, a: DeviceArray, b: DeviceArray) -> Aliasing:
        return super().aliasing(a, b) if a.buffer is b.buffer else Aliasing.NONE

    def empty_cache(self) -> None:
        self.runtime.empty_pool()


def _view_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)  # the buffer protocol has no bfloat16
