"""Finds plugins, and isolates each plugin's faults from the others."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import pluggy

from phloem._backends import hookspecs
from phloem._backends.interface import Backend
from phloem._base.errors import BackendError, DTypeError, ParameterError, format_short_repr
from phloem._base.fork_safety import SETUP_LOCK
from phloem._base.signals import propagate_signal_errors
from phloem._device.dlpack import HOST_DEVICES
from phloem._device.host import HOST, HostMemory
from phloem._device.location import Location, Memory
from phloem._schema.function_table import list_builtin_ops
from phloem._schema.op import Op

_NAME = re.compile(r"[a-z_][a-z0-9_.-]*")
_MAX_PROBE_RETRIES = 3
"""For `auto`, after a probe raised anything but the `BackendError` that means "unavailable"."""


class _ProbeResult(NamedTuple):
    unavailable_reason: str
    retries_left: int = 0


@dataclass(frozen=True)
class Fault:
    """A plugin that was left out, and why."""

    plugin: str
    reason: str


class Registry:
    """The backends, memories and ops of a set of plugins."""

    def __init__(self, plugins: Iterable[tuple[str, Callable[[], object]]]) -> None:
        """Load each `(name, loader)`. One that is at fault adds nothing but a `Fault`."""
        self.backends: dict[str, Backend] = {}
        self.memories: dict[str, Memory] = {"host": HostMemory()}
        self.ops: dict[str, Op] = {op.name: op for op in list_builtin_ops()}
        self.faults: list[Fault] = []
        self.selections: dict[tuple[str, ...], Any] = {}
        self.used: set[Location] = {HOST}
        """The locations that may be holding memory for reuse."""
        self.warned: WeakSet[Op] = WeakSet()
        """The ops for which `auto` has said that it moves data."""
        self._probe_results: dict[Backend, _ProbeResult] = {}
        for name, load in plugins:
            propagate_signal_errors(partial(self._load_plugin, name, load))

    def _load_plugin(self, name: str, load: Callable[[], object]) -> None:
        try:
            self.add_plugin(load())
        except MemoryError:  # which says nothing about the plugin
            raise
        except (Exception, SystemExit) as error:
            self.faults.append(Fault(name, describe_error(error)))

    def copy_with_plugins(self, plugins: Iterable[object]) -> "Registry":
        """A registry that also has `plugins`, and shares this one's probe results."""
        registry = copy.copy(self)
        registry.selections, registry.warned = {}, WeakSet()
        for plugin in plugins:
            registry.add_plugin(plugin)
        return registry

    def add_plugin(self, plugin: object) -> None:
        """Add all that `plugin` contributes, or raise and add nothing."""
        version = getattr(plugin, "PHLOEM_API_VERSION", None)
        if version != hookspecs.API_VERSION:
            remedy = (
                f"put `PHLOEM_API_VERSION = {hookspecs.API_VERSION}` beside its hooks"
                if version is None
                else "install versions of the two that match"
            )
            raise BackendError(
                f"its PHLOEM_API_VERSION is {version!r}, but this phloem has "
                f"{hookspecs.API_VERSION}: {remedy}"
            )
        manager = pluggy.PluginManager("phloem")  # one each, so that a failing hook has an owner
        manager.add_hookspecs(hookspecs)
        manager.register(plugin)
        manager.check_pending()
        backends, memories, functions = (
            _call_hook(manager, plugin, f"phloem_{noun}")
            for noun in ("backends", "memories", "ops")
        )
        ops = [getattr(function, "op", function) for function in functions]
        ops += [op.gradient for op in ops if getattr(op, "gradient", None) not in (None, *ops)]
        self.backends, self.memories, self.ops = (
            _extend_table(self.backends, backends, Backend),
            _extend_table(self.memories, memories, Memory),
            _extend_table(self.ops, ops, Op),
        )

    def get_unavailable_reason(self, backend: Backend) -> str:
        """Why `backend` is unavailable, or "" if it is available."""
        result = self._probe_results.get(backend)
        if result is None or result.retries_left:
            result = self._probe_backend(backend)
        return result.unavailable_reason

    def has_pending_probe(self, names: Iterable[str]) -> bool:
        """Whether a backend in `names` will be probed again, so that no choice should be cached."""
        backends = filter(None, map(self.backends.get, names))
        results = map(self._probe_results.get, backends)
        return any(result and result.retries_left for result in results)

    def _probe_backend(self, backend: Backend) -> _ProbeResult:
        """Store and return the result. If a signal handler raises, there is none."""
        with SETUP_LOCK:
            result = propagate_signal_errors(partial(self._run_probe, backend))
            self._probe_results[backend] = result
        return result

    def _run_probe(self, backend: Backend) -> _ProbeResult:
        try:
            if backend.memory not in self.memories:
                raise BackendError(f"no plugin provides its memory, {backend.memory!r}")
            _check_locations(self.memories[backend.memory])
            backend.probe()
        except BackendError as error:
            return _ProbeResult(describe_error(error))
        except Exception as error:
            previous = self._probe_results.get(backend)
            retries_left = max(previous.retries_left - 1, 0) if previous else _MAX_PROBE_RETRIES
            return _ProbeResult(describe_error(error), retries_left)
        return _ProbeResult("")

    def get_backend(self, name: str) -> Backend:
        """The available backend called `name`."""
        if name not in self.backends:
            raise ParameterError(
                f"there is no backend called {name!r}: choose from "
                f"{', '.join(['auto', *self.backends])}, or install its plugin"
                + self.format_faults()
            )
        backend = self.backends[name]
        result = self._probe_results.get(backend)
        if result is None or result.unavailable_reason:  # naming a backend always probes it again
            result = self._probe_backend(backend)
        if reason := result.unavailable_reason:
            raise BackendError(f"backend {name!r} is unavailable: {reason}")
        return backend

    def format_faults(self) -> str:
        """A line for each plugin that was left out, to append to a message."""
        return "".join(
            f"\nplugin {fault.plugin} was left out: {fault.reason}" for fault in self.faults
        )

    def get_location(self, name: str) -> Location:
        """The location called `name`. A memory's name stands for its current location."""
        if not isinstance(name, str) or name.partition(":")[0] not in self.memories:
            raise ParameterError(
                f"there is no location called {format_short_repr(name)}: "
                f"use one of {', '.join(self.memories)}"
            )
        memory = self.memories[name.partition(":")[0]]
        named = {location.name: location for location in memory.locations()}
        if name != memory.name and name not in named:
            raise ParameterError(f"there is no location called {name!r}, only {', '.join(named)}")
        location = named.get(name) or memory.current()
        self.used.add(location)
        return location

    def get_producer_location(self, producer: Any) -> Location:
        """The location of a DLPack producer's memory. Raises `DTypeError` if there is none."""
        device_type, index = producer.__dlpack_device__()
        if device_type in HOST_DEVICES:
            return HOST
        location = self.find_dlpack_location((int(device_type), index))
        if location is None:
            raise DTypeError(
                f"no installed plugin provides the DLPack device {(int(device_type), index)}: "
                "install one, or move the array to the host"
            )
        return location

    def find_dlpack_location(self, device: tuple[int, int]) -> Location | None:
        """The location that DLPack calls `device`, if a plugin provides it."""
        if device == HOST.dlpack_device:
            return HOST
        locations: list[Location] = []

        def list_locations() -> None:
            for memory in self.memories.values():
                with suppress(Exception):  # `get_unavailable_reason` reports it
                    locations.extend(memory.locations())
                if any(location.dlpack_device == device for location in locations):
                    return

        propagate_signal_errors(list_locations)
        return next((location for location in locations if location.dlpack_device == device), None)


def describe_error(error: BaseException) -> str:
    """The message of `error`, after its type unless that is `BackendError`."""
    return (isinstance(error, BackendError) and str(error)) or f"{type(error).__name__}: {error}"


def _call_hook(manager: pluggy.PluginManager, plugin: object, name: str) -> list[Any]:
    """What the plugin's hook called `name` returns, if it has that hook."""
    hook = getattr(manager.hook, name)
    if not hook.get_hookimpls():
        if hasattr(plugin, name):
            raise BackendError(f"its {name} is not marked as a hook: decorate it with @hookimpl")
        return []
    results = hook() or [None]  # pluggy leaves out a None
    for result in results:
        if not isinstance(result, Iterable):
            raise BackendError(f"its {name} must return a list, not {format_short_repr(result)}")
    return [item for result in results for item in result]


def _check_locations(memory: Memory) -> None:
    """Core finds a location's memory by its name, and tells locations apart by identity."""
    locations = list(memory.locations())
    if not locations:
        raise BackendError(f"the memory {memory.name!r} has no locations")
    for location, repeated in zip(locations, memory.locations(), strict=True):
        name = getattr(location, "name", "")
        if name.partition(":")[0] != memory.name:
            raise BackendError(f"a location is called {name!r}: name it like '{memory.name}:0'")
        if location is not repeated:
            raise BackendError(f"{name} is made anew each time: keep what locations() returns")


def _extend_table(table: Mapping[str, Any], items: Iterable[Any], kind: type) -> Any:
    extended = dict(table)
    noun = kind.__name__.lower()
    for item in items:
        if not isinstance(item, kind):
            raise BackendError(f"a hook returned {item!r}, which is not a {kind.__name__}")
        name = getattr(item, "name", "")
        if not _NAME.fullmatch(name) or name == "auto":
            raise BackendError(f"{name!r} cannot name a {noun}: use a lower-case word, not 'auto'")
        if name in extended:
            raise BackendError(f"it repeats the {noun} name {name!r}, which is taken")
        if isinstance(item, Backend) and not isinstance(item.priority, int | float):
            raise BackendError(f"the priority of {name!r} is {item.priority!r}, not a number")
        extended[name] = item
    return extended


def _find_entry_points() -> list[tuple[str, Callable[[], object]]]:
    from importlib.metadata import EntryPoint, distributions  # slow, and only needed here

    points: set[EntryPoint] = set()  # a distribution that is on the path twice counts once
    for distribution in distributions():
        with suppress(TypeError, ValueError, OSError):  # any package may have corrupt metadata
            if "phloem" in (distribution.read_text("entry_points.txt") or ""):
                points.update(distribution.entry_points.select(group="phloem"))
    # phloem's own plugins go first, so that another's clashing name cannot displace them.
    ordered = sorted(
        points, key=lambda point: (point.value != f"phloem_{point.name}", point.name, point.value)
    )
    return [(f"{point.name} ({point.value})", point.load) for point in ordered]


_installed: Registry | None = None
_is_loading = False


def get_installed_registry() -> Registry:
    """The registry of the plugins that are installed, which are found at the first call."""
    global _installed, _is_loading
    if _installed is None:
        with SETUP_LOCK:
            if _is_loading:
                raise BackendError("a plugin may not call ops while it is being loaded")
            if _installed is None:
                try:
                    _is_loading = True
                    _installed = Registry(propagate_signal_errors(_find_entry_points))
                    _is_loading = False
                except BaseException:  # unlike `finally`, this covers the assignment above too
                    _is_loading = False
                    raise
    return _installed
