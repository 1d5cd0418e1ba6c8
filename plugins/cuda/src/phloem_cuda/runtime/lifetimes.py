"""Keeps memory out of CuPy's pool while the GPU may still use it.

The pool reuses a freed block at once, on the stream that allocated it. That is too early for a
block that is still in use on another stream, or whose address a CUDA graph has captured.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from cupy import ndarray
from cupy.cuda import runtime

from phloem.plugin import Array, BoundedCache
from phloem_cuda.runtime.interop import MemoryOwner, get_owner
from phloem_cuda.runtime.streams import DeviceQueue, get_stream_handle, is_capturing


class LifetimeTracker:
    """Delays the release of one GPU's memory. A program on the default stream never needs it."""

    def __init__(self, queue: DeviceQueue) -> None:
        self._queue = queue
        self.default_stream: Any = None
        """Allocations on it need no `record_allocation` until the queue `is_multi_stream`."""
        self.captured: set[object] = set()
        """The memory and modules that CUDA graphs use. No event marks the end of a graph's life."""
        self._allocation_streams: BoundedCache[int, int] = BoundedCache(2**22)
        """By block address. A block that is missing counts as allocated on another stream."""
        self._pending: deque[tuple[int, list[Any]]] = deque()
        """Events in queue order, each with the memory that is in use until it completes."""

    def record_allocation(self, array: Array) -> None:
        """Note that `array` was just allocated on the current stream."""
        stream = self._queue.get_current_stream()
        handle = get_stream_handle(stream)
        if is_capturing(handle):
            self.captured.add(array.data.mem)
            return
        self._queue.register_stream(handle)
        if self._queue.is_multi_stream:
            self._allocation_streams.put(array.data.mem.ptr, handle)
        elif not handle:
            self.default_stream = stream

    def record_use(self, values: Iterable[Any]) -> None:
        """Keep the arrays among `values` allocated until the work enqueued so far has finished.

        That is only necessary if the queue `is_multi_stream`.
        """
        handle = get_stream_handle(self._queue.get_current_stream())
        if is_capturing(handle):
            return
        blocks = [
            block
            for value in values
            if (block := _get_pool_block(value)) is not None
            and self._allocation_streams.get(block.ptr) != handle
        ]
        self.release_blocks(wait=False)
        if blocks:
            with self._queue.acquire_stream():
                event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
                runtime.eventRecord(event, handle)
                self._pending.append((event, blocks))

    def release_blocks(self, wait: bool) -> bool:
        """Release the blocks whose work has finished, or if `wait` all. True if there were any."""
        if not self._pending:
            return False
        released = []  # freed after the lock is released
        with self._queue.lock, self._queue.activate_context():
            while self._pending and (wait or runtime.eventQuery(self._pending[0][0]) == 0):
                if wait:
                    runtime.eventSynchronize(self._pending[0][0])
                released.append(self._pending.popleft())
                runtime.eventDestroy(released[-1][0])
        return bool(released)


def _get_pool_block(value: Any) -> Any:
    """The allocation behind a CuPy array. None for other values, and for PyTorch's memory."""
    if not isinstance(value, ndarray) or not value.size:
        return None
    owner = get_owner(value)
    return _get_pool_block(owner.base) if isinstance(owner, MemoryOwner) else value.data.mem
