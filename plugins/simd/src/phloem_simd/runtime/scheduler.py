"""Calls to the operating system's scheduler.

Linux tends to wake a thread on its waker's core and leave it there for milliseconds, where a worker
only slows the caller. So on Linux the pool sets the affinity of its workers. It never changes the
affinity of any other thread.
"""

import os
import sys

from phloem_simd.codegen.ir import I32, I64, Function, Value

NO_THREAD = -1
"""The handle of a worker that failed to start."""
_HAS_AFFINITY = sys.platform == "linux"
_MASK_WORDS = 16


def yield_cpu(code: Function) -> None:
    """Emit a call that lets another thread run on this core."""
    code.emit_call("SwitchToThread" if os.name == "nt" else "sched_yield", I32)


def get_current_core(code: Function) -> Value:
    """The index of the core that the thread runs on, or 0 where that is unknown."""
    if not _HAS_AFFINITY:
        return code.make_constant(I64, 0)
    return code.emit_call("sched_getcpu", I32).convert_to(I64) & (64 * _MASK_WORDS - 1)


def set_affinity(handle: Value, core: Value, pin: bool) -> None:
    """Restrict the thread `handle` to `core` if `pin`, or else to the caller's other cores."""
    if not _HAS_AFFINITY:
        return
    code, bit = handle.code, handle.constant_like(1) << core % 64
    mask = code.allocate_stack(I64, _MASK_WORDS)
    mask.store(code.make_constant(I64(_MASK_WORDS), 0))
    if not pin:
        code.emit_call("sched_getaffinity", I32, code.make_constant(I32, 0), 8 * _MASK_WORDS, mask)
    mask[core // 64] = bit if pin else mask[core // 64] & ~bit
    with code.if_then(handle != NO_THREAD):  # the call has no effect if the mask is empty
        code.emit_call("pthread_setaffinity_np", I32, handle, 8 * _MASK_WORDS, mask)
