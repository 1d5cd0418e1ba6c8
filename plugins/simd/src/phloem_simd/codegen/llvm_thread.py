"""Runs calls into LLVM on a temporary thread.

LLVM needs more stack than the calling thread may have. Python also raises the exceptions of signal
handlers in the main thread only, so on another thread a Ctrl-C can neither leave llvmlite's lock
acquired nor be discarded by one of its `__del__` methods.
"""

import _thread
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TypeVar

from phloem.plugin import SETUP_LOCK

T = TypeVar("T")
_STACK_BYTES = 16 << 20


def run_on_llvm_thread(function: Callable[[], T]) -> T:
    """Return `function()`, or raise its exception.

    If the caller is interrupted, `function` is either cancelled or finishes before the exception
    propagates. `SETUP_LOCK` is acquired meanwhile, so a fork never finds LLVM in use, and
    `function` must not acquire it.
    """
    with SETUP_LOCK:
        return _run_and_wait(function)


def import_uninterrupted(name: str) -> ModuleType:
    """Import the module `name` on the temporary thread.

    A Ctrl-C inside `importlib` can leave its global lock acquired, which blocks every other
    thread's imports.
    """
    return run_on_llvm_thread(partial(import_module, name))


def _run_and_wait(function: Callable[[], T]) -> T:
    results: list[T] = []
    errors: list[BaseException] = []
    pending = [function]
    running, finished = _thread.allocate_lock(), _thread.allocate_lock()

    def run_pending() -> None:
        with running:
            try:
                if pending:
                    results.append(function())
            except BaseException as error:
                errors.append(error)
        finished.release()

    finished.acquire()
    try:
        if not _start_thread(run_pending):
            return function()
        finished.acquire()
    finally:
        pending.clear()
        running.acquire()  # waits for `function` if it has started
        running.release()
    if errors:
        raise errors.pop()
    return results[0]


def _start_thread(target: Callable[[], None]) -> bool:
    """Return False if no thread can start: at the system's limit, or during interpreter exit."""
    if sys.is_finalizing():
        return False
    # Python's stack size is a process-wide setting, and reading it also resets it. `extend` stores
    # the old value without returning to the interpreter, where an exception could lose it.
    previous: list[int] = []
    try:
        previous.extend(map(_thread.stack_size, [_STACK_BYTES]))
        _thread.start_new_thread(target, ())
    except RuntimeError as error:
        if "new thread" not in str(error):  # raised by a signal handler
            raise
        return False
    finally:
        if previous:
            _thread.stack_size(previous[0])
    return True
