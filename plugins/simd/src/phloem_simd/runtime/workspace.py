"""Memory that a task may use while it runs, and that outlives the call so that it stays cached.

There is a fixed number of workspaces of a fixed size, and only the pages in use are resident.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from phloem import AllocationError
from phloem.plugin import SETUP_LOCK
from phloem_simd.codegen.compiler import make_immortal
from phloem_simd.codegen.ir import I8, I64, PTR, Function, Type, Value, Variable
from phloem_simd.codegen.vectors import CACHE_LINE
from phloem_simd.runtime import scheduler
from phloem_simd.runtime.cpu_limits import get_thread_count

_WORKSPACE_BYTES = 4 << 20
_MAX_CALLERS = 16
"""Calling threads that get a workspace each, however small the pool. Further ones wait."""


class Workspace:
    """A bump allocator over one workspace, whose first word is its lock."""

    def __init__(self, start: Value) -> None:
        self._start, self._used_bytes = start.as_pointer(I8), 2 * CACHE_LINE

    def allocate_array(self, element_type: Type, count: int) -> Value:
        """An uninitialized array of `count` elements that starts on a cache line."""
        offset, line_count = self._used_bytes, count * element_type.bits // 8 // CACHE_LINE + 1
        self._used_bytes += line_count * CACHE_LINE
        assert self._used_bytes <= _WORKSPACE_BYTES
        return self._start.offset_by(offset).as_pointer(element_type)


@contextmanager
def acquire_workspace(code: Function) -> Iterator[Workspace]:
    """A block with exclusive use of a workspace: if it is free, the one that this core last used.

    Raises
    ------
    AllocationError
        If this is the first kernel to need the workspaces, and they cannot be allocated.
    """
    with SETUP_LOCK:
        workspaces = _allocate_workspaces()
    memory = code.make_constant(PTR, workspaces.ctypes.data)
    index = Variable(scheduler.get_current_core(code))
    with code.loop_forever() as break_if:
        lock = memory.offset_by(index.value % len(workspaces) * _WORKSPACE_BYTES).as_pointer(I64)
        break_if(lock.compare_exchange(0, 1))
        index.value += 1
        with code.if_then(index.value % len(workspaces) == 0):
            scheduler.yield_cpu(code)
    yield Workspace(lock)
    lock.atomic_update("xchg", 0)


@cache
def _allocate_workspaces() -> Any:
    count = max(get_thread_count(), min(os.cpu_count() or 1, _MAX_CALLERS))
    nbytes = count * _WORKSPACE_BYTES
    try:
        memory = make_immortal(np.zeros(nbytes + CACHE_LINE, np.uint8))
    except MemoryError:
        raise AllocationError(f"cannot allocate {nbytes} bytes for simd's workspaces") from None
    workspaces = memory[-memory.ctypes.data % CACHE_LINE :][:nbytes].reshape(count, -1)

    def release_locks() -> None:
        workspaces[workspaces[:, 0] != 0, 0] = 0

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=release_locks)  # their owners do not exist in the child
    return workspaces
