"""Caches that are bounded in bytes.

Eviction is random, one entry at a time. A hit therefore needs no bookkeeping, and a program that
cycles through slightly more keys than fit keeps most of its hits, which LRU would lose entirely.
"""

import functools
import random
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from phloem._base.fork_safety import reset_after_fork
from phloem._base.locks import RLock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
P = ParamSpec("P")
ENTRY_BYTES = 256
"""Charged for each entry besides its own size: a small key, a dict slot and a ledger record."""


class MemoryBudget:
    """A number of bytes that one or more `BoundedCache`s share.

    Parameters
    ----------
    max_bytes
        The most that the entries of all those caches hold together.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        """Counts an entry that its cache has dropped until eviction comes across it."""
        self._ledger: list[tuple[weakref.ref[BoundedCache[Any, Any]], Any, int]] = []
        self._random = random.Random(0)  # the global generator's stream belongs to the user
        self._reset_lock()
        reset_after_fork(self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = RLock()

    def charge_entry(self, cache: "BoundedCache[Any, Any]", key: Any, nbytes: int) -> None:
        """Account for a new entry of `cache`, evicting other entries until it fits."""
        victims = []
        with self._lock:
            ledger = self._ledger
            while ledger and self.used_bytes + nbytes > self.max_bytes:
                index = self._random.randrange(len(ledger))
                ledger[index], ledger[-1] = ledger[-1], ledger[index]
                self.used_bytes -= ledger[-1][2]
                victims.append(ledger.pop())
            self.used_bytes = nbytes + (self.used_bytes if ledger else 0)
            ledger.append((weakref.ref(cache), key, nbytes))
        for reference, victim_key, _ in victims:  # outside the lock: finalizers may take others
            if (owner := reference()) is not None:
                owner.evict(victim_key)


class BoundedCache(dict[K, V]):
    """A dict that is filled with `put`, and drops random entries to stay within a budget.

    Parameters
    ----------
    budget
        A number of bytes, or a `MemoryBudget` that several caches share. The latest entry is kept
        even if it alone exceeds the budget.
    on_evict
        Called with each value that is evicted.

    >>> cache = BoundedCache(10_000)
    >>> for key in range(100):
    ...     _ = cache.put(key, str(key), nbytes=2000)
    >>> len(cache), cache[99]
    (4, '99')
    """

    __slots__ = ("__weakref__", "_on_evict", "budget")

    def __init__(
        self, budget: MemoryBudget | int, on_evict: Callable[[V], object] | None = None
    ) -> None:
        self.budget = budget if isinstance(budget, MemoryBudget) else MemoryBudget(budget)
        self._on_evict = on_evict

    def put(self, key: K, value: V, nbytes: int = 0) -> V:
        """Store and return `value`, which with its key keeps about `nbytes` alive.

        A value that replaces another keeps the size that was given first.
        """
        if key not in self:
            self.budget.charge_entry(self, key, nbytes + ENTRY_BYTES)
        self[key] = value
        return value

    def evict(self, key: K) -> None:
        """Drop the entry for `key`, if there is one."""
        try:
            value = self.pop(key)
        except KeyError:
            return
        if self._on_evict:
            self._on_evict(value)


def bounded_cache(
    max_bytes: MemoryBudget | int, measure: Callable[[Any], int] = lambda _: 0
) -> Callable[[Callable[P, V]], Callable[P, V]]:
    """Memoise a function of hashable arguments in a `BoundedCache`, its attribute `cache`.

    Parameters
    ----------
    max_bytes
        The cache's budget.
    measure
        Gives the bytes that a result keeps alive.
    """

    def decorate(function: Callable[P, V]) -> Callable[P, V]:
        cache: BoundedCache[Hashable, V] = BoundedCache(max_bytes)

        @functools.wraps(function)
        def call_cached(*args: P.args, **kwargs: P.kwargs) -> V:
            key = (args, *kwargs.items(), ...) if kwargs else args
            try:
                return cache[key]
            except KeyError:
                pass
            result = function(*args, **kwargs)
            return cache.put(key, result, measure(result))

        vars(call_cached)["cache"] = cache
        return call_cached

    return decorate
