"""One GPU's allocator, queue and modules: what a launch needs of a location."""

import math

import cupy
from cupy import ndarray
from cupy.cuda import runtime

from phloem import AllocationError
from phloem.plugin import Array, DType, Location, Shape
from phloem_cuda.runtime.lifetimes import LifetimeTracker
from phloem_cuda.runtime.modules import ModuleLoader
from phloem_cuda.runtime.streams import DeviceQueue

_DLPACK_CUDA = 2
_new_array = ndarray.__base__.__new__


class Device(Location):
    """The part of a CUDA location that launches no kernel. Its arrays are CuPy's."""

    def __init__(self, index: int, is_only_device: bool) -> None:
        properties = runtime.getDeviceProperties(index)
        self.name = f"cuda:{index}"
        self.description = properties["name"].decode()
        self.dlpack_device = (_DLPACK_CUDA, index)
        self.architecture: int = 10 * properties["major"] + properties["minor"]
        self.queue = DeviceQueue(index)
        self.lifetimes = LifetimeTracker(self.queue)
        self.modules = ModuleLoader(self.queue, self.architecture)
        self._capacity: int = properties["totalGlobalMem"]
        self._is_only_device = is_only_device

    def empty(self, shape: Shape, dtype: DType) -> Array:
        queue = self.queue
        try:
            if math.prod(shape) * dtype.itemsize > self._capacity:  # CuPy's product could overflow
                raise MemoryError(f"its capacity is {self._capacity:,} bytes")
            array = _new_array(ndarray)  # as `ndarray(shape, dtype)` does, in half the time
            if self._is_only_device:
                array._init(shape, dtype)
            else:
                with queue.activate_context():
                    array._init(shape, dtype)
        except MemoryError as error:
            if self.lifetimes.release_blocks(wait=True):
                return self.empty(shape, dtype)
            raise AllocationError(
                f"{self.name} cannot hold {dtype} of shape {shape}: {error}\n"
                f"Delete arrays, or free a Tensor's copy with drop({self.name!r})"
            ) from None
        if queue.is_multi_stream or queue.get_current_stream() is not self.lifetimes.default_stream:
            self.lifetimes.record_allocation(array)
        return array

    def empty_cache(self) -> None:
        self.lifetimes.release_blocks(wait=True)
        self.modules.unload_unreferenced()
        with self.queue.activate_context():
            cupy.get_default_memory_pool().free_all_blocks()
