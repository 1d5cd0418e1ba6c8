"""Cleanup for a `with` block whose `__enter__` or `__exit__` is itself interrupted.

A signal handler can raise before the first instruction of `__exit__`, where no `try` catches it.
The `with` statement holds the bound `__exit__` from before `__enter__` is called until the block
is over, however it ends, so a weak reference to that object detects every such case.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def guard_exit(method: F) -> F:
    """Decorate the `__exit__` of a class that has a method `prepare_recovery`.

    That is called before `__enter__`, and returns the function to call if the `with` statement
    ends although `__exit__` has not returned. `__exit__` runs two frames below the statement's.
    """
    return cast(F, _GuardedExit(method))


class _GuardedExit:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, manager: Any, owner: object = None) -> Callable[..., None]:
        guards: list[weakref.ref[Any]] = []
        if manager is None:  # as `contextlib.ExitStack` looks it up
            return partial(self._call_exit, guards)
        recover = manager.prepare_recovery()
        bound_exit = partial(self._call_exit, guards, manager)
        guards.append(weakref.ref(bound_exit, lambda _: recover()))
        return bound_exit

    def _call_exit(self, guards: list[weakref.ref[Any]], manager: Any, *exc_info: Any) -> None:
        self._method(manager, *exc_info)
        guards.clear()
