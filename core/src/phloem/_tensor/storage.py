"""The buffers of one logical array, and which of them are up to date.

The invariant lives here: no value read is stale, and the only copy is never lost. An exception may
arrive between any two instructions, so each method orders its assignments to keep the invariant
after every one, and the methods that end a write may be repeated.
"""

import math
import os
import weakref
from functools import partial
from typing import Any

from phloem._base.dtypes import DType
from phloem._base.errors import GradientError, LocationError, UnwrittenError
from phloem._base.layout import Layout
from phloem._base.locks import RLock
from phloem._base.shapes import Shape
from phloem._base.signals import defer_signals
from phloem._device.host import HOST
from phloem._device.location import Array, Location
from phloem._tensor.transfer import get_transfer_hops, transfer_array
from phloem._tensor.uninitialized_mask import UninitializedMask

_fork_count = 0


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


class Lease:
    """Lives as long as an exported array through which other code can write to `buffer`."""

    def __init__(self, buffer: Array) -> None:
        self.buffer = buffer


class Storage:
    """Shared by a Tensor and its views. A `layout` is a view's, or None for the whole buffer."""

    _uninitialized: UninitializedMask | bool = False
    """The elements that hold no value: none (False), all (True), or those of a mask."""
    _lease_location: Location | None = None
    """While a lease lives, the buffer here is authoritative and every other counts as stale."""
    _leases: "weakref.WeakSet[Lease]"
    _state_before_lease: tuple[tuple[Location, ...], UninitializedMask | bool] | None = None
    """The other copies and `_uninitialized` when the last lease began, while those are intact."""
    permanent_export: Array | None = None
    """Holds a lease for a consumer that never reports when it is done."""
    _watcher_count = 0
    writes = 0
    """Grows with each write that may have happened, as long as there is a watcher."""
    interceptor: Any = None
    """The `Interceptor` that takes over the calls on these values, if any."""
    grad_buffer: Any = None
    """Set while `value_and_grad` tracks what is computed from these values."""

    def __init__(self, location: Location, buffer: Array) -> None:
        self.shape: Shape = buffer.shape
        self.size = math.prod(self.shape)
        self.dtype: DType = buffer.dtype
        self.buffers = {location: buffer}
        self._locations: tuple[Location, ...] = (location,)
        self.resident_location: Location | None = location
        """Where `auto` reads, if that is unambiguous and a read there needs no bookkeeping."""
        self._locks: dict[int, RLock] = {}

    @property
    def lock(self) -> RLock:
        """A forked child gets a new lock, since a thread that it lacks may hold the parent's."""
        return self._locks.get(_fork_count) or self._locks.setdefault(_fork_count, RLock())

    def get_locations(self) -> tuple[Location, ...]:
        """Where the up-to-date buffers are, the host first. There is always one."""
        if self._lease_location is not None:
            with self.lock:
                if self._lease_location is not None:
                    self._set_locations((self._lease_location,))
                    if not self._leases:
                        self._lease_location = None
                        self._set_locations(self._locations)
        return self._locations

    def get_lease_location(self) -> Location | None:
        """Where an exported array may still write."""
        self.get_locations()
        return self._lease_location

    def get_source_location(self, location: Location) -> Location:
        """Where a copy for `location` would come from."""
        locations = self.get_locations()
        return location if location in locations else locations[0]

    def is_exclusive_at(self, location: Location) -> bool:
        """Whether a complete write at `location` needs no bookkeeping."""
        is_only_copy = self.resident_location is location and len(self._locations) == 1
        return is_only_copy and not self._watcher_count and self.interceptor is None

    def watch(self, change: int) -> None:
        """Add `change` to the number of watchers. While there is one, `writes` misses nothing."""
        with self.lock:
            self._watcher_count += change

    def check_untracked(self, action: str) -> None:
        """Raise `GradientError`, which names `action`, if an interceptor tracks these values."""
        if self.interceptor is not None:
            raise GradientError(
                f"{action} would cut this tensor off from its gradient: use phloem's ops, or "
                ".numpy() or .item() for a constant"
            )

    def is_written(self, layout: Layout | None) -> bool:
        """Whether every element of `layout` holds a value."""
        return self._uninitialized is False or not self._count_uninitialized(layout)

    def check_written(self, layout: Layout | None) -> None:
        """Raise `UnwrittenError` unless every element of `layout` holds a value."""
        if not self.is_written(layout):
            raise UnwrittenError(
                f"{self._count_uninitialized(layout)} of this tensor's "
                f"{self._count_elements(layout)} elements were never written, or a failed write "
                "left them undefined: write them first, or start from ph.zeros"
            )

    def has_values_outside(self, layout: Layout | None) -> bool:
        """Whether there are values outside `layout`, which a write to `layout` must keep."""
        outside_count = self.size - self._count_elements(layout)
        if outside_count and self.get_lease_location() is None:
            outside_count -= self._count_uninitialized(None) - self._count_uninitialized(layout)
        return outside_count > 0

    def has_only_copy_at(self, location: Location, layout: Layout | None) -> bool:
        """Whether a write to `layout` that stopped halfway at `location` would lose values."""
        if self.get_locations() != (location,):
            return False
        if self._uninitialized is False:
            return True
        return self._count_uninitialized(layout) < self._count_elements(layout)

    def read_buffer(self, location: Location, layout: Layout | None) -> Array:
        """The buffer at `location`, brought up to date."""
        with self.lock:
            self.check_written(layout)
            return self._fetch_buffer(location)

    def open_buffer(self, location: Location, layout: Layout | None) -> Array:
        """The buffer at `location`, in which to replace `layout`. The value is not yet changed."""
        with self.lock:
            if self.has_values_outside(layout):
                return self._fetch_buffer(location)
            if location not in self.buffers:
                self.buffers[location] = location.empty(self.shape, self.dtype)
            return self.buffers[location]

    def can_open_in_place(self, location: Location, layout: Layout | None) -> bool:
        """Whether writing `layout` at `location` needs no allocation and no transfer."""
        is_ready = location in self.get_locations() or not self.has_values_outside(layout)
        return is_ready and location in self.buffers and self._lease_location in (None, location)

    def begin_atomic_write(self, location: Location) -> None:
        """Keep the invariant whether or not an atomic write at `location` and its commit follow."""
        with self.lock:
            self.writes += 1
            if location in self.get_locations():
                self._state_before_lease = None
                self._set_locations((location,))

    def commit_write(self, location: Location, layout: Layout | None) -> None:
        """Record that `layout` was written at `location`."""
        with self.lock:
            self.writes += 1
            self._state_before_lease = None
            if self.resident_location is location and len(self._locations) == 1:
                return
            lease_location = self.get_lease_location()
            if lease_location is not None and lease_location is not location:
                defer_signals(partial(self._update_lease, location, lease_location, layout))
            else:
                self._set_locations((location,))
                self._mark_elements(layout, is_uninitialized=False)

    def abort_write(self, location: Location, layout: Layout | None) -> None:
        """Record that a write to `layout` stopped halfway. Other copies keep the old value."""
        with self.lock:
            self.writes += 1
            self._state_before_lease = None
            if other_locations := self._get_other_locations(location):
                self._set_locations(other_locations)
            else:
                self._mark_elements(layout, is_uninitialized=True)

    def check_lendable(self, location: Location) -> None:
        """Raise `LocationError` if there is a lease anywhere but at `location`."""
        if self.get_lease_location() not in (None, location):
            raise LocationError(
                f"an array that can write to this tensor on {self._lease_location} is still "
                f"alive, so there cannot be another on {location}: delete the first"
            )

    def lend_array(self, location: Location, layout: Layout) -> tuple[Array, Lease]:
        """An array that other code may write to, after `check_lendable` and reading or opening.

        If the buffer is stale, the Tensor has no value until `commit_write` or `cancel_lease`.
        """
        with self.lock:
            self.check_untracked("an array that can write to it")
            self.writes += 1
            lease = Lease(self.buffers[location])
            array = location.lend(lease.buffer, layout, lease)
            others = self._get_other_locations(location)
            self._state_before_lease = (others, self._uninitialized) if others else None
            if self._lease_location is None:
                self._leases = weakref.WeakSet()
            self._leases.add(lease)
            self.resident_location = None
            if location not in self._locations:
                self._uninitialized = True
            self._lease_location = location
            self._set_locations((location,))
            return array, lease

    def release_lease(self, lease: Lease) -> None:
        """End `lease` early: its array can no longer write."""
        with self.lock:
            self._leases.discard(lease)

    def cancel_lease(self, location: Location) -> None:
        """Undo `lend_array` of a stale buffer. The array no longer shares the Tensor's memory."""
        with self.lock:
            if self._state_before_lease is not None and self._uninitialized is True:
                self._restore_state_before_lease()
                self.buffers.pop(location, None)

    def abort_leased_write(self, location: Location, layout: Layout | None) -> None:
        """Like `abort_write`, for a write through an array from `lend_array`."""
        with self.lock:
            if self.get_lease_location() is None:
                self._restore_state_before_lease()
            self.abort_write(location, layout)

    def drop_buffer(self, location: Location) -> None:
        """Free the buffer at `location`, after copying it if it is the only one up to date."""
        with self.lock:
            if location not in self.buffers:
                return
            if self.get_lease_location() is location:
                raise LocationError(
                    f"cannot drop {location} while an array that can write to it is alive: "
                    "delete that array first"
                )
            if self._locations == (location,):
                self._copy_elsewhere(location)
            self._state_before_lease = None
            if other_locations := self._get_other_locations(location):
                self._set_locations(other_locations)
                del self.buffers[location]

    def _copy_elsewhere(self, location: Location) -> None:
        """Make a second copy of what only `location` has."""
        if self._uninitialized is True:  # there are no values, so any buffer will do
            substitute = next((other for other in self.buffers if other is not location), HOST)
            self.open_buffer(substitute, None)
            self._set_locations((substitute,))
        elif location is HOST:
            raise LocationError(
                "cannot drop the host's copy, which is the only one: sync it to a device first"
            )
        else:
            self._fetch_buffer(HOST)

    def _fetch_buffer(self, location: Location) -> Array:
        source = self.get_source_location(location)
        if source is not location:
            self._state_before_lease = None
            self._transfer_buffer(source, location)
            devices = (other for other in (*self._locations, location) if other is not HOST)
            self._set_locations((HOST, *devices))
        return self.buffers[location]

    def _transfer_buffer(self, source: Location, target: Location) -> None:
        buffers = dict(self.buffers)  # a new buffer is kept only if every hop succeeds
        for start, end in get_transfer_hops(source, target):
            if end not in buffers:
                buffers[end] = end.empty(self.shape, self.dtype)
            transfer_array(start, buffers[start], end, buffers[end])
        self.buffers = buffers

    def _update_lease(
        self, location: Location, lease_location: Location, layout: Layout | None
    ) -> None:
        """Commit a write at `location` by copying it to the buffer that exported arrays share."""
        failure: BaseException | None = None
        try:
            self._transfer_buffer(location, lease_location)
        except Exception as error:
            failure = error
        except BaseException:  # an interruption, so a second attempt is likely to succeed
            try:
                self._transfer_buffer(location, lease_location)
            except BaseException as error:
                failure = error
            else:
                raise
        if failure is not None:
            self._lease_location = None
            self._set_locations((location,))
            del self.buffers[lease_location]
            failure.add_note(
                f"The tensor has its new value on {location}. The arrays that shared its memory "
                f"on {lease_location} could not be updated, and no longer share it."
            )
        self._mark_elements(layout, is_uninitialized=False)
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # or the traceback and this frame would form a reference cycle

    def _restore_state_before_lease(self) -> None:
        if self._state_before_lease is not None:
            locations, uninitialized = self._state_before_lease
            self._lease_location = None
            self._set_locations(locations)
            self._uninitialized = uninitialized
            self._set_locations(locations)
            self._state_before_lease = None

    def _get_other_locations(self, location: Location) -> tuple[Location, ...]:
        return tuple([other for other in self.get_locations() if other is not location])

    def _set_locations(self, locations: tuple[Location, ...]) -> None:
        """Set the up-to-date locations, and derive `resident_location`."""
        is_plain = self._lease_location is None and self._uninitialized is False
        is_unambiguous = len(locations) == 1 or (len(locations) == 2 and locations[0] is HOST)
        self.resident_location = None
        self._locations = locations
        if is_plain and is_unambiguous:
            self.resident_location = locations[-1]

    def _count_elements(self, layout: Layout | None) -> int:
        return self.size if layout is None else math.prod(layout.shape)

    def _count_uninitialized(self, layout: Layout | None) -> int:
        mask = self._uninitialized
        if isinstance(mask, bool):
            return self._count_elements(layout) if mask else 0
        return mask.count_elements(layout)

    def _mark_elements(self, layout: Layout | None, is_uninitialized: bool) -> None:
        mask = self._uninitialized
        if mask is is_uninitialized or not self._count_elements(layout):
            return
        self.resident_location = None
        if layout is None or self._count_elements(layout) == self.size:
            self._uninitialized = is_uninitialized
        else:
            if isinstance(mask, bool):
                self._uninitialized = True  # the safe answer, should the mask not fit in memory
                self._uninitialized = mask = UninitializedMask(self.size, mask)
            mask.mark_elements(layout, is_uninitialized)
            if mask.count_elements(None) == self.size * is_uninitialized:
                self._uninitialized = is_uninitialized
        self._set_locations(self._locations)
