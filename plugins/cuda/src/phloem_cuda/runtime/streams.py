"""Stream selection and ordering.

Work is enqueued on CuPy's current stream. If the previous work went to another stream, the current
one first waits for it, on the device. All of phloem's work on a GPU therefore runs in the order in
which it was issued, from any stream or thread, and the host does not block.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from cupy.cuda import ExternalStream, driver, get_current_stream, runtime

from phloem import BackendError


def get_stream_handle(stream: Any) -> int:
    """The handle to launch on for a CuPy stream.

    The per-thread stream's handle names a different stream in each thread. It is replaced by the
    legacy stream, which CUDA synchronizes with all of those.
    """
    return 0 if stream.ptr == runtime.streamPerThread else int(stream.ptr)


def is_capturing(handle: int) -> bool:
    """Whether work on the stream `handle` is being captured into a CUDA graph."""
    return bool(handle and runtime.streamIsCapturing(handle))


def check_not_capturing(handle: int, action: str) -> None:
    """Raise `BackendError`, naming `action`, if the stream `handle` is being captured."""
    if is_capturing(handle):
        raise BackendError(
            f"cannot {action} while the current stream is being captured into a CUDA graph: "
            "move the operands to the GPU before the capture, and read the results after it"
        )


def _is_external(stream: Any) -> bool:
    """Whether another library owns `stream`, and so may destroy it at any time."""
    return isinstance(stream, ExternalStream) or stream._foreign_stream_ref is not None


class DeviceQueue:
    """Orders phloem's work on one GPU."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.get_current_stream = partial(get_current_stream, index)
        self.lock = threading.RLock()
        """Locked from the choice of a stream until the work is enqueued."""
        self.stream: Any = None
        """The stream of the last work, unless it is external. This reference keeps it alive."""
        self.handle = 0
        self.is_multi_stream = False
        """Whether more than one stream has been used, for work or for allocation."""
        self._first_handle: int | None = None
        self._external_stream: Any = None
        """The stream of the last work, if it is external. `_external_event` follows that work."""

    @cached_property
    def context(self) -> int:
        """The GPU's primary context, which is created on first use."""
        previous = driver.ctxGetCurrent()
        runtime.setDevice(self.index)
        context: int = driver.ctxGetCurrent()
        driver.ctxSetCurrent(previous)
        return context

    @cached_property
    def _external_event(self) -> int:
        event: int = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        return event

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make this GPU the thread's current device."""
        previous, context = driver.ctxGetCurrent(), self.context
        try:
            if previous != context:
                driver.ctxSetCurrent(context)
            yield
        finally:
            if previous != context and (previous or self.index):  # no context means device 0
                driver.ctxSetCurrent(previous)

    def register_stream(self, handle: int) -> None:
        """Update `is_multi_stream` for a use of the stream `handle`."""
        with self.lock:
            if self._first_handle is None:
                self._first_handle = handle
            self.is_multi_stream |= handle != self._first_handle

    @contextmanager
    def acquire_stream(self) -> Iterator[int]:
        """Lock the queue, and yield the handle of the stream to enqueue work on."""
        with self.lock, self.activate_context():
            stream = self.get_current_stream()
            handle = get_stream_handle(stream)
            # A graph that is being captured cannot depend on work outside it, nor the reverse.
            if stream is self.stream or is_capturing(handle):
                yield handle
                return
            self._wait_for_last_work(stream, handle)
            if not (handle and _is_external(stream)):
                self.stream, self.handle, self._external_stream = stream, handle, None
                yield handle
                return
            self.stream, self.handle, self._external_stream = None, handle, stream
            try:
                yield handle
            finally:
                runtime.eventRecord(self._external_event, handle)

    def _wait_for_last_work(self, stream: Any, handle: int) -> None:
        self.register_stream(handle)
        if self._external_stream is not None:
            if stream is not self._external_stream:  # a new stream can reuse the handle
                runtime.streamWaitEvent(handle, self._external_event)
        elif self.stream is not None and handle != self.handle and not is_capturing(self.handle):
            self.add_dependency(self.handle, handle)

    def order_current_stream(self) -> int:
        """Make the current stream wait for all work so far, and return its handle."""
        with self.lock:
            if self.get_current_stream() is self.stream:
                return self.handle
            with self.acquire_stream() as handle:
                return handle

    def add_dependency(self, producer: int, consumer: int) -> None:
        """Make future work on the stream `consumer` wait for the work now on `producer`."""
        with self.activate_context():
            event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            try:
                runtime.eventRecord(event, producer)
                runtime.streamWaitEvent(consumer, event)
            finally:
                runtime.eventDestroy(event)

    def synchronize_stream(self, handle: int) -> None:
        """Block the host until the work on the stream `handle` has finished."""
        with self.activate_context():
            runtime.streamSynchronize(handle)
