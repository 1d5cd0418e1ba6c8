"""Reuse of large host arrays. A new one costs more in page faults than most kernels do."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phloem._base.dtypes import DType
from phloem._base.int_math import round_up
from phloem._base.locks import RLock
from phloem._base.shapes import Shape

MIN_BYTES = 1 << 18
"""Below this many bytes, malloc already reuses memory."""
CAPACITY = 1 << 29
"""The most bytes that are tracked, whether in use or idle."""
_MAX_BLOCKS = 64
_ALIGNMENT = 64

_IS_FREE_THREADED = "free-threading" in sys.version
get_refcount_owner: Callable[[], int] = threading.get_ident if _IS_FREE_THREADED else int
"""Identifies the threads for which `sys.getrefcount` of an object created now is exact.

Without the GIL a count is the sum of two fields, one of which the creating thread updates without
synchronisation, so any other thread may read a total that the object never had.
"""


class _Block(NamedTuple):
    array: NDArray[np.uint8]
    capacity: int
    offset: int
    """Where in `array` the aligned `capacity` bytes start."""
    refcount_owner: int


class CachingAllocator:
    """Returns aligned views of blocks, and reuses a block once nothing else refers to it.

    Every view, memoryview and DLPack consumer of an array keeps a reference to its block.
    """

    def __init__(self) -> None:
        self._reset_state()
        block = _Block(np.empty(0, np.uint8), 0, 0, 0)
        self._idle_refcount = sys.getrefcount(block.array)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_state)

    def clear_blocks(self) -> None:
        """Forget every block. Those in use are freed with their last view."""
        with self._lock:
            self._blocks: list[_Block] = []  # the most recently used comes first

    def allocate_array(self, shape: Shape, dtype: DType, nbytes: int) -> NDArray[Any]:
        """An uninitialized C-contiguous array, whose `shape` and `dtype` amount to `nbytes`."""
        with self._lock:
            block = self._find_idle_block(nbytes) or self._allocate_block(nbytes)
            return np.ndarray(shape, dtype, block.array, block.offset)

    def _reset_state(self) -> None:
        """Also runs in a forked child, where another thread may have left the lock held."""
        self._lock = RLock()
        self.clear_blocks()

    def _find_idle_block(self, nbytes: int) -> _Block | None:
        owner = get_refcount_owner()
        for block in self._blocks:
            if (
                nbytes <= block.capacity <= 2 * nbytes
                and block.refcount_owner == owner
                and sys.getrefcount(block.array) == self._idle_refcount
            ):
                if block is not self._blocks[0]:
                    self._blocks = [block, *(other for other in self._blocks if other is not block)]
                return block
        return None

    def _allocate_block(self, nbytes: int) -> _Block:
        capacity = round_up(nbytes, 1 << (nbytes.bit_length() - 5))  # for arrays that keep growing
        blocks = self._blocks
        if capacity <= CAPACITY:
            while (
                len(blocks) >= _MAX_BLOCKS
                or sum(block.capacity for block in blocks) + capacity > CAPACITY
            ):
                blocks.pop()
        try:
            array = np.empty(capacity + _ALIGNMENT, np.uint8)
        except MemoryError:
            blocks.clear()  # freeing the idle blocks may be enough
            array = np.empty(capacity + _ALIGNMENT, np.uint8)
        block = _Block(array, capacity, -array.ctypes.data % _ALIGNMENT, get_refcount_owner())
        if capacity <= CAPACITY:
            blocks.insert(0, block)
        return block
