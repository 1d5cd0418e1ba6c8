"""One device's context, queue and memory pool. All calls into its driver pass through here."""

import atexit
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from phloem import BackendError

MAX_GROUP_SIZE = 256
MAX_POOLED_BYTES = 1 << 30
"""The limit on freed buffers kept for reuse. It is lowered to a quarter of the device's memory."""
_compile_lock = threading.Lock()


class Runtime:
    """The queue is in-order, so a buffer can be reused as soon as it is freed."""

    def __init__(self, name: str, handle: cl.Device) -> None:
        self.name = name
        self.group_size = min(MAX_GROUP_SIZE, 1 << handle.max_work_group_size.bit_length() - 1)
        """The size of every work-group, which is a power of two."""
        self.max_parameter_bytes = handle.max_parameter_size
        self._handle = handle
        self._max_buffer_bytes = handle.max_mem_alloc_size
        self._max_pooled_bytes = min(MAX_POOLED_BYTES, handle.global_mem_size // 4)
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._resources: tuple[cl.CommandQueue, MemoryPool] | None = None

    @property
    def queue(self) -> cl.CommandQueue:
        return self._open_device()[0]

    @property
    def pool(self) -> MemoryPool:
        return self._open_device()[1]

    def _open_device(self) -> tuple[cl.CommandQueue, MemoryPool]:
        if os.getpid() != self._process_id:  # the driver's threads are gone, so it would hang
            raise BackendError(
                f"{self.name} cannot be used in a process that was forked after OpenCL started: "
                "use multiprocessing's 'spawn' method"
            )
        with self._lock:
            if self._resources is None:
                try:
                    queue = cl.CommandQueue(cl.Context([self._handle]))
                except cl.Error as error:
                    raise BackendError(f"{self.name} cannot be opened: {error}") from None
                self._resources = queue, MemoryPool(ImmediateAllocator(queue))
                atexit.register(self._finish_queue)
            return self._resources

    def _finish_queue(self) -> None:
        """Wait for pending work at exit: a driver can crash if it is unloaded while busy."""
        if os.getpid() == self._process_id:
            self.queue.finish()

    def allocate_buffer(self, nbytes: int) -> cl.MemoryObjectHolder:
        """Return a buffer of at least `nbytes`, or raise `MemoryError`."""
        if nbytes > self._max_buffer_bytes:
            raise MemoryError(f"its largest buffer has {self._max_buffer_bytes:,} bytes")
        pool, nbytes = self.pool, max(nbytes, 1)
        with self._lock:
            try:
                if pool.alloc_size(pool.bin_number(nbytes)) > self._max_buffer_bytes:
                    pool.free_held()  # the pool would round the size up beyond the limit
                    return ImmediateAllocator(self.queue)(nbytes)
                buffer = pool.allocate(nbytes)
            except cl.Error as error:
                raise MemoryError(error) from None
            if pool.managed_bytes - pool.active_bytes > self._max_pooled_bytes:
                pool.free_held()
        return buffer

    def empty_pool(self) -> None:
        """Release the freed buffers that are kept for reuse."""
        if self._resources and os.getpid() == self._process_id:
            with self._lock:
                self.pool.free_held()

    def upload_constant(self, data: bytes) -> cl.Buffer:
        """Return a read-only buffer that holds `data`."""
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.queue.context, flags, hostbuf=data)

    def copy_blocking(self, target: Any, source: Any, **offset: Any) -> None:
        """Copy to or from the host, and wait until the copy completes."""
        try:
            cl.enqueue_copy(self.queue, target, source, is_blocking=True, **offset)
        except cl.Error as error:
            raise BackendError(f"a copy between the host and {self.name} failed: {error}") from None

    def compile_source(self, source: str) -> dict[str, cl.Kernel]:
        """Compile `source` and return its kernels by name, or raise `BackendError`."""
        options = ["-w", f"-DGROUP_SIZE={self.group_size}"]
        if self._handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program = cl.Program(self.queue.context, source)
        try:
            # Some compilers write a build log on success, and PyOpenCL warns about any log.
            with (
                _compile_lock,
                warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
            ):
                program.build(options)
            return {kernel.function_name: kernel for kernel in program.all_kernels()}
        except cl.Error as error:
            raise BackendError(f"{self.name} cannot compile a kernel: {error}") from None

    def launch_kernel(self, kernel: cl.Kernel, group_count: int, arguments: Sequence[Any]) -> None:
        """Enqueue `group_count` work-groups of `kernel`, or raise `BackendError`."""
        queue = self.queue
        with self._lock:  # the arguments are state of the kernel object until it is enqueued
            try:
                for position, argument in enumerate(arguments):
                    kernel.set_arg(position, argument)
                cl.enqueue_nd_range_kernel(
                    queue, kernel, (group_count * self.group_size,), (self.group_size,)
                )
            except cl.Error as error:
                raise BackendError(f"{self.name} cannot launch a kernel: {error}") from None
