"""What keeps a forked child from waiting for a thread that only its parent has."""

import functools
import logging  # noqa: F401 (first, so that a fork takes its lock, which imports need, after ours)
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from phloem._base.locks import RLock

SETUP_LOCK = RLock()
"""Held while plugins load, probe and prepare, which import and compile. A fork waits for it."""
_RESETS: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def reset_after_fork(method: Any) -> None:
    """Call the bound `method` in each forked child, for as long as its object lives."""
    _RESETS[method.__self__] = method.__func__


def _run_resets() -> None:
    for owner, reset in list(_RESETS.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_resets)
    os.register_at_fork(
        before=SETUP_LOCK.acquire,
        after_in_parent=SETUP_LOCK.release,
        after_in_child=SETUP_LOCK.release,
    )

if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11 has for each property."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
