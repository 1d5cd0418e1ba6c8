"""Which backends a call may use: `use`, `set_backend` and `PHLOEM_BACKEND`."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from phloem._backends.interface import Backend
from phloem._backends.registry import Registry, get_installed_registry
from phloem._backends.trace_log import Log
from phloem._base.errors import DTypeError, PhloemError, format_short_repr
from phloem._base.exit_guard import guard_exit
from phloem._base.fork_safety import SETUP_LOCK

F = TypeVar("F", bound=Callable[..., Any])
BACKEND_VARIABLE = "PHLOEM_BACKEND"


class Selection:
    """An ordered list of backends, in which None stands for `auto`, and its caches."""

    def __init__(self, registry: Registry, names: tuple[str, ...]) -> None:
        self.registry = registry
        self.names = names
        self.backends: list[Backend | None] = [
            None if name == "auto" else registry.get_backend(name) for name in names
        ]
        self.route_keys = (object(), object())
        """The keys of each op's routes for calls outside a trace, and inside one."""
        self.candidates: dict[str, list[tuple[Backend, bool]]] = {}
        """The backends to ask, by the memory that the data is in."""


def get_selection(registry: Registry, names: tuple[str, ...]) -> Selection:
    """The one `Selection` for `names`, however they are spelt."""
    selections: dict[tuple[str, ...], Selection] = registry.selections
    try:
        return selections[names]
    except (KeyError, TypeError):
        pass
    for name in names:
        if not isinstance(name, str):
            raise DTypeError(
                "backends are named by strings, as in use('a', 'b'), but `names` has "
                + format_short_repr(name)
            )
    words = (word.strip().lower() for name in names for word in name.split(","))
    parsed = tuple(dict.fromkeys(filter(None, words))) or ("auto",)
    if parsed not in selections:
        selections[parsed] = Selection(registry, parsed)
    return selections.setdefault(names, selections[parsed])


class Block:
    """What a `with` block changes. None leaves a setting as it is outside the block."""

    names: tuple[str, ...] | None = None
    plugins: Registry | None = None
    log: Log | None = None

    def __enter__(self) -> None:
        SCOPE.set(Scope(SCOPE.get(), self))

    @guard_exit
    def __exit__(self, *exc_info: object) -> None:
        self.leave_scope()

    def leave_scope(self) -> None:
        """Undo the latest `__enter__` of this thread or task."""
        SCOPE.set(SCOPE.get().remove_block(self))

    def prepare_recovery(self) -> Callable[[], None]:
        """The cleanup for `guard_exit`. A recursive function enters one block several times."""
        entry_count = SCOPE.get().blocks.count(self)
        return lambda: self.leave_scope() if SCOPE.get().blocks.count(self) > entry_count else None


class Scope:
    """The settings in force in one block of one thread or task."""

    __slots__ = ("_trace_blocks", "blocks", "names", "outer", "plugins", "route_key")
    blocks: tuple[Block, ...]
    """The blocks that are open, the innermost last."""
    names: tuple[str, ...] | None
    """From the innermost `use`. None leaves the choice to the process."""
    plugins: Registry | None
    route_key: object
    """The key into `Op.routes`, or None while the selection has to be resolved first."""
    _trace_blocks: tuple[Block, ...]

    def __init__(self, outer: "Scope | None", block: Block) -> None:
        self.outer = outer
        self.blocks = (*outer.blocks, block) if outer else ()
        self.names = block.names or (outer.names if outer else None)
        self.plugins = block.plugins or (outer.plugins if outer else None)
        self._update_route_key()

    @property
    def logs(self) -> Sequence[Log]:
        """The logs of the `trace` blocks that have not ended."""
        if not self._trace_blocks:
            return ()
        logs = [log for block in self._trace_blocks if (log := block.log)]
        if not logs:  # a task outlived them, and may use shortcuts again
            self._update_route_key()
        return logs

    def _update_route_key(self) -> None:
        self._trace_blocks = tuple([block for block in self.blocks if block.log])
        selection = get_selection(self.get_registry(), self.names) if self.names else None
        self.route_key = selection and selection.route_keys[bool(self._trace_blocks)]

    def remove_block(self, block: Block) -> "Scope":
        """This scope without `block`, which in a generator need not be the innermost."""
        if self.outer is None:
            return self
        if self.blocks[-1] is block:
            return self.outer
        return Scope(self.outer.remove_block(block), self.blocks[-1])

    def get_registry(self) -> Registry:
        """The installed plugins, and those of any `registered` block."""
        return self.plugins or get_installed_registry()

    def get_selection(self) -> Selection:
        """From the innermost `use`, or else `set_backend`, or else the environment."""
        global _environment_names
        if names := self.names or _process_names:
            return get_selection(self.get_registry(), names)
        value = (
            os.environ.get(BACKEND_VARIABLE, "")
            if _environment_names is None
            else _environment_names
        )
        try:
            selection = get_selection(self.get_registry(), (value,))
        except PhloemError as error:
            error.add_context(f"{BACKEND_VARIABLE}={value}")
            raise
        _environment_names = value
        return selection

    def resolve_route_key(self) -> tuple[Selection, object]:
        """The selection in force and its route key, which the process scope remembers."""
        with SETUP_LOCK:  # or a `set_backend` in between would be overwritten
            selection = self.get_selection()
            key = selection.route_keys[bool(self.logs)]
            if self.outer is None:
                self.route_key = key
        return selection, key


_PROCESS = Scope(None, Block())
SCOPE: ContextVar[Scope] = ContextVar("phloem.scope", default=_PROCESS)
_process_names: tuple[str, ...] | None = None
_environment_names: str | None = None
"""The environment is read once, so that all ops agree on it."""


class use(Block):
    """Choose the backends for a block or a function, in this thread or task alone.

    Parameters
    ----------
    *names
        The first of these backends that can run a call does. `"auto"` stands for the default order.

    Raises
    ------
    ParameterError
        If no backend has one of the `names`.
    BackendError
        If a named backend is unavailable.

    Examples
    --------
    >>> with ph.use("native"):
    ...     ph.explain(ph.relu, [1.0]).backend
    'native'
    """

    def __init__(self, *names: str) -> None:
        self.names = get_selection(SCOPE.get().get_registry(), names).names

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise DTypeError(
                f"use() cannot decorate the generator {format_short_repr(function)}, whose body "
                "runs after the call returns: put the block around the loop that consumes it"
            )

        def call_sync(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call_sync
        return cast(F, functools.wraps(function)(wrapper))


def set_backend(*names: str | None) -> None:
    """Choose the backends for the whole process.

    Parameters
    ----------
    *names
        As for `use`. With none, or None, `PHLOEM_BACKEND` is read again.

    Raises
    ------
    ParameterError
        If no backend has one of the `names`.
    BackendError
        If a named backend is unavailable.
    """
    global _process_names, _environment_names
    requested = cast(tuple[str, ...], () if len(names) == 1 and names[0] is None else names)
    selected = get_selection(get_installed_registry(), requested).names if requested else None
    with SETUP_LOCK:
        _PROCESS.route_key = None  # first, so that an interruption cannot leave it stale
        _process_names, _environment_names = selected, None


class _PluginBlock(Block, ContextDecorator):
    def __init__(self, plugins: Sequence[object]) -> None:
        self._added_plugins = plugins

    def __enter__(self) -> None:
        self.plugins = SCOPE.get().get_registry().copy_with_plugins(self._added_plugins)
        super().__enter__()

    def _recreate_cm(self) -> "_PluginBlock":
        return _PluginBlock(self._added_plugins)


def registered(*plugins: object) -> _PluginBlock:
    """Add plugins that are not installed, for one `with` block of this thread or task.

    Parameters
    ----------
    *plugins
        Modules or objects with `PHLOEM_API_VERSION` and hooks.

    Returns
    -------
    context manager

    Raises
    ------
    BackendError
        On entry, if a plugin is faulty.
    """
    return _PluginBlock(plugins)
