"""The location `cuda:N`: transfers, copies, views and exports."""

import math
import threading
from typing import Any

import cupy
from cupy import ndarray
from cupy.cuda import runtime
from numpy.typing import NDArray

from phloem import BackendError
from phloem.plugin import Array, BoundedCache, DType, Layout, Shape, inverse, memory_order
from phloem_cuda.codegen.copy import ArraySpec, plan_copy
from phloem_cuda.runtime import interop
from phloem_cuda.runtime.device import Device
from phloem_cuda.runtime.launch import PLAN_BUDGET, CompiledPlan
from phloem_cuda.runtime.streams import check_not_capturing

_lock = threading.Lock()
_gpus: list["Gpu"] = []


def get_gpus() -> list["Gpu"]:
    """Every visible GPU. Raises `BackendError` if there is none."""
    with _lock:
        if not _gpus:
            try:
                count = runtime.getDeviceCount()
                _gpus.extend([Gpu(index, is_only_device=count == 1) for index in range(count)])
            except runtime.CUDARuntimeError as error:
                raise BackendError(
                    f"CUDA shows no GPU ({error}): check that nvidia-smi lists one, with a driver "
                    "as new as CuPy's CUDA, and that CUDA_VISIBLE_DEVICES does not hide it"
                ) from None
    return _gpus


def get_current_index() -> int:
    """The index of the thread's current device."""
    index: int = runtime.getDevice()
    return index


class Gpu(Device):
    """One CUDA device."""

    def __init__(self, index: int, is_only_device: bool) -> None:
        super().__init__(index, is_only_device)
        self._copies: BoundedCache[tuple[ArraySpec, ...], CompiledPlan] = BoundedCache(PLAN_BUDGET)

    def fill_zeros(self, array: Array) -> None:
        """Set every element of `array` to zero."""
        array = array if array.flags.c_contiguous else array.transpose(memory_order(array))
        if not array.flags.c_contiguous:
            self.fill_zeros(zero := self.empty((), array.dtype))
            self.assign(zero, array)
        elif array.size:
            with self.queue.acquire_stream() as stream:
                runtime.memsetAsync(array.data.ptr, 0, array.nbytes, stream)

    def upload(self, source: NDArray[Any], target: Array) -> None:
        if not source.size:
            return
        address, kind = source.ctypes.data, runtime.memcpyHostToDevice
        with self.queue.acquire_stream() as stream:
            check_not_capturing(stream, "copy from the host")  # a replay would read freed memory
            runtime.memcpyAsync(target.data.ptr, address, source.nbytes, kind, stream)
            memory_type = runtime.pointerGetAttributes(address).type
        # Pinned memory is read only when the copy runs, so the caller must not change it yet.
        if memory_type != runtime.memoryTypeUnregistered:
            self.queue.synchronize_stream(stream)
        elif self.queue.is_multi_stream:
            self.lifetimes.record_use([target])

    def download(self, source: Array, target: NDArray[Any]) -> None:
        if not target.size:
            return
        stream, kind = self.queue.order_current_stream(), runtime.memcpyDeviceToHost
        check_not_capturing(stream, "copy to the host")
        with self.queue.activate_context():  # not locked, so that other threads can launch
            runtime.memcpyAsync(target.ctypes.data, source.data.ptr, target.nbytes, kind, stream)
        self.queue.synchronize_stream(stream)

    def assign(self, source: Array, target: Array) -> None:
        if not target.size:
            return
        specs = ArraySpec.from_array(source), ArraySpec.from_array(target)
        if specs[0][:3] != specs[1][:3] or not target.flags.c_contiguous:
            if (compiled := self._copies.get(specs)) is None:
                compiled = CompiledPlan(self, plan_copy(*specs))
                self._copies.put(specs, compiled, compiled.nbytes)
            compiled.launch([source.data.ptr, target.data.ptr])
        elif source.data.ptr != target.data.ptr:
            kind = runtime.memcpyDeviceToDevice
            with self.queue.acquire_stream() as stream:
                runtime.memcpyAsync(target.data.ptr, source.data.ptr, target.nbytes, kind, stream)
        if self.queue.is_multi_stream:
            self.lifetimes.record_use([source, target])

    def view(self, buffer: Array, layout: Layout) -> Array:
        size = buffer.itemsize
        strides = [stride * size for stride in layout.strides]
        return ndarray(layout.shape, buffer.dtype, buffer.data + layout.offset * size, strides)

    def address(self, array: Array) -> int:
        address: int = array.data.ptr
        return address

    def is_regular(self, array: Array) -> bool:
        return not math.gcd(array.data.ptr, *array.strides) % array.itemsize

    def read_only(self, array: Array) -> Array:
        """CuPy has no read-only arrays. This only orders the read after earlier work."""
        self.queue.order_current_stream()
        return array.view()

    def lend(self, buffer: Array, layout: Layout, lease: object) -> Array:
        self.queue.order_current_stream()
        return interop.attach_owner(self.view(buffer, layout), interop.MemoryOwner(buffer, lease))

    def revoke(self, array: Array) -> bool:
        self.queue.order_current_stream()  # later work waits for the block's work on this stream
        if self.queue.is_multi_stream:
            self.lifetimes.record_use([array])
        return interop.revoke_array(array)

    def from_dlpack(self, source: Any) -> Array:
        with self.queue.activate_context():  # CuPy passes the current device's stream
            return cupy.from_dlpack(source)

    def to_dlpack(self, array: Array, stream: Any, max_version: tuple[int, int] | None) -> Any:
        with self.queue.activate_context():  # CuPy orders the current device's stream
            return super().to_dlpack(array, stream, max_version)

    def from_torch(self, tensor: Any) -> Array:
        return interop.from_torch(tensor, self.queue)

    def allocate_for_torch(self, shape: Shape, dtype: DType) -> Array:
        tensor = interop.allocate_tensor(self.queue.index, shape, dtype)
        return interop.from_torch(tensor, self.queue, is_result=True)

    def to_torch(self, array: Array, torch: Any) -> Any:
        """PyTorch's `record_stream` protects only its own memory, so any other is copied."""
        owner = interop.get_owner(array)
        if not (isinstance(owner, interop.MemoryOwner) and owner.is_result):
            order = memory_order(array)
            shape = tuple(array.shape[axis] for axis in order)
            copy = self.allocate_for_torch(shape, array.dtype).transpose(inverse(order))
            self.assign(array, copy)
            array = copy
        return interop.to_torch(array, self.queue)
