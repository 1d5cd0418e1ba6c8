"""The `with` blocks of `Tensor.write` and `Tensor.overwrite`."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from phloem._base.errors import LocationError
from phloem._base.exit_guard import guard_exit
from phloem._base.layout import Layout
from phloem._device.host_allocator import get_refcount_owner
from phloem._device.location import Array, Location
from phloem._tensor.storage import Storage


class WriteBlock:
    """Lends an array for a block, and revokes it if only the block's variable refers to it.

    An array that cannot be revoked keeps its lease until it is collected.
    """

    _array: Array = None
    _lease: Any = None
    _is_open = _is_stale = _is_shared = False
    _has_failed: bool | None = None
    """Whether the body raised, or None until `__exit__` knows."""

    def __init__(
        self, storage: Storage, layout: Layout, location: Location, keeps_values: bool
    ) -> None:
        self._storage, self._layout, self._location = storage, layout, location
        self._keeps_values = keeps_values

    def __enter__(self) -> Array:
        storage, layout, location = self._storage, self._layout, self._location
        if self._is_open:
            raise LocationError("this block is already open: call write() again for another")
        self._is_stale, self._has_failed = False, None
        try:
            self._is_open = True
            with storage.lock:
                storage.check_lendable(location)
                get_buffer = storage.read_buffer if self._keeps_values else storage.open_buffer
                get_buffer(location, layout)
                self._is_stale = location not in storage.get_locations()
                self._array, self._lease = storage.lend_array(location, layout)
            self._base_refcount = sys.getrefcount(self._array)
            self._refcount_owner = get_refcount_owner()
        except BaseException:
            self._close_block()
            raise
        return self._array

    @guard_exit
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        storage, location = self._storage, self._location
        with storage.lock:
            self._is_shared = storage.buffers.get(location) is self._lease.buffer
            self._has_failed = error_type is not None
            if not self._has_escaped(sys._getframe(2)) and location.revoke(self._array):
                storage.release_lease(self._lease)
            self._close_block()
        if not self._is_shared and error_type is None:
            raise LocationError(
                f"a failed transfer cut this block's array on {location} off from its tensor, "
                "which lacks what was written since: write it again"
            )

    def prepare_recovery(self) -> Callable[[], None]:
        """The cleanup for `guard_exit`. A block that is already open has another statement's."""
        return (lambda: None) if self._is_open else self._close_block

    def _close_block(self) -> None:
        """Record the block's outcome. It may be repeated."""
        if not self._is_open:
            return
        storage, location, layout = self._storage, self._location, self._layout
        self._array = self._lease = None
        if self._has_failed is None:  # the body never started, or finished: no value is partial
            if self._is_stale:
                storage.cancel_lease(location)
        elif self._is_shared and not self._keeps_values:
            # As with NumPy, what a `write` block wrote stays written even if it raised.
            end_write = storage.abort_leased_write if self._has_failed else storage.commit_write
            end_write(location, layout)
        self._is_open = False

    def _has_escaped(self, frame: FrameType) -> bool:
        """Whether something holds the array that could ignore its flags, as PyTorch does."""
        if self._refcount_owner != get_refcount_owner():
            return True
        holder_count = sys.getrefcount(self._array) - self._base_refcount
        return holder_count > 1 or (holder_count == 1 and not _is_variable(self._array, frame))


def _is_variable(value: object, frame: FrameType) -> bool:
    variables = frame.f_locals
    is_bound = id(value) in map(id, list(variables.values()))
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()  # only a snapshot, which would keep every local alive
    return is_bound
