"""Which backend runs a call, and at which location."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from phloem._backends.call import Call
from phloem._backends.interface import Backend, Decline, Kernel
from phloem._backends.registry import Registry
from phloem._backends.selection import Selection
from phloem._base.errors import DeclinedError, LocationError
from phloem._base.fork_safety import SETUP_LOCK
from phloem._device.host import HOST
from phloem._device.location import LazyLocation, Location
from phloem._schema.op import Op

Locations: TypeAlias = tuple[Location, ...]
"""Where one array is up to date."""
_HOST_ONLY = {(HOST,)}


class Placement(NamedTuple):
    """The backend and the location that run a call."""

    backend: Backend
    """For a decomposition, that of its first step."""
    call: Call
    kernel: Kernel | None
    """None for a decomposition."""
    steps: tuple["Placement", ...]
    """The calls that a decomposition makes."""
    data_location: Location
    fell_back: bool
    """Whether `auto` had to move data away from `data_location`."""
    rejection_reasons: dict[str, str]
    """Why each backend that was asked before `backend` has no kernel for the call."""


def find_data_location(operands: Sequence[Locations], targets: Sequence[Locations]) -> Location:
    """Where the data is. A device has priority over the host, and operands over `targets`."""
    if {*operands, *targets} <= _HOST_ONLY:
        return HOST
    devices = [
        item for locations in (*operands, *targets) for item in locations if item is not HOST
    ]
    device_only = [locations for locations in operands if HOST not in locations]
    shared = [device for device in devices if all(device in item for item in device_only)]
    if device_only and not shared:
        names = " and ".join(dict.fromkeys(locations[0].name for locations in device_only))
        raise LocationError(f"operands are on {names}: bring them together with Tensor.sync")
    return max(shared, key=lambda device: sum(device in item for item in operands), default=HOST)


def choose_backend(
    selection: Selection,
    op: Op,
    make_call: Callable[[Backend, Location], Call],
    plan_steps: Callable[[Call], tuple[Placement, ...]],
    operands: Sequence[Locations],
    targets: Sequence[Locations],
    plain: bool,
) -> Placement:
    """The first candidate that has a kernel for the call.

    Before it turns to another memory, it takes the op's decomposition if every step of that runs
    at the location just tried. `plan_steps` gives those steps, or raises `DeclinedError`.
    """
    data_location = find_data_location(operands, targets)
    if plain and all(HOST in locations for locations in operands):
        resident = all(data_location in locations for locations in operands)
        data_location = data_location if resident else HOST
    lazy = (
        data_location
        if data_location is not HOST and isinstance(data_location, LazyLocation)
        else None
    )
    if lazy and targets:
        raise LocationError(
            f"writing to `out` would compute an array on {lazy}: leave it out, or {lazy.remedy}"
        )
    registry, arrays = selection.registry, [*operands, *targets]
    reasons: dict[str, str] = {}
    untried: tuple[Call, bool] | None = None
    decompositions: list[Placement] = []

    def try_decomposition(call: Call, moves: bool) -> bool:
        try:
            steps = plan_steps(call)
        except DeclinedError as error:
            reasons["its decomposition"] = str(error).replace("\n", "\n  ")
            return False
        backend = steps[0].backend if steps else registry.backends[next(iter(reasons))]
        decompositions.append(
            Placement(backend, call, None, steps, data_location, moves, dict(reasons))
        )
        return all(step.call.location is call.location for step in steps)

    for backend, automatic in _list_candidates(selection, data_location):
        if backend.name in reasons:
            continue
        if untried and backend.memory != get_memory_name(untried[0].location):
            if try_decomposition(*untried):
                return decompositions[-1]
            untried = None
        if lazy and backend.memory != get_memory_name(lazy):
            reasons[backend.name] = "would have to compute a lazy array"
            continue
        if reason := registry.get_unavailable_reason(backend):
            reasons[backend.name] = f"unavailable: {reason}"
            continue
        location = _find_backend_location(backend, registry, data_location, arrays)
        moves = False
        if location is not data_location:
            moves = automatic and any(location not in locations for locations in arrays)
            if reason := _find_transfer_obstacle(data_location, location, moves):
                reasons[backend.name] = reason
                continue
        call = make_call(backend, location)
        try:
            kernel = prepare_kernel(backend, call)
        except Decline as decline:
            reasons[backend.name] = str(decline)
            if op.decomposition and not untried:
                untried = call, moves
        else:
            registry.used.add(location)
            return Placement(backend, call, kernel, (), data_location, moves, reasons)
    if untried and try_decomposition(*untried):
        return decompositions[-1]
    if decompositions:
        return decompositions[0]
    if "auto" not in selection.names:
        remedy = f"allow others too, as in ph.use{(*selection.names, 'auto')}"
    else:
        remedy = lazy.remedy if lazy else "install one that can, such as phloem-native"
    raise make_declined_error(remedy, reasons, registry.format_faults())


def prepare_kernel(backend: Backend, call: Call) -> Kernel:
    """The kernel of `backend` for `call`, or raise `Decline`."""
    with SETUP_LOCK:
        if not backend.has_kernel(call.op, call.dtype):
            raise Decline(f"has no {call.op.name} for {call.dtype}")
        return backend.prepare(call)


def make_declined_error(remedy: str, reasons: dict[str, str], notes: str = "") -> DeclinedError:
    lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
    error = DeclinedError(f"no selected backend can run this call: {remedy}{lines}{notes}")
    error.reasons = reasons
    return error


def get_memory_name(location: Location) -> str:
    return location.name.partition(":")[0]


def _find_transfer_obstacle(source: Location, target: Location, automatic: bool) -> str:
    """Why a call on data at `source` may not run at `target`, or "" if it may."""
    if isinstance(target, LazyLocation):
        return f"takes only calls with an operand on {target}"
    if automatic and not source.movable:
        return f"data on {source} is never moved unless a backend is named"
    return ""


def _list_candidates(selection: Selection, data_location: Location) -> list[tuple[Backend, bool]]:
    """Each backend to ask, and whether it was `auto` that offered it."""
    memory = get_memory_name(data_location)
    if memory not in selection.candidates:

        def get_sort_key(backend: Backend) -> Any:
            return backend.memory != memory, backend.memory != "host", -backend.priority

        default = sorted(selection.registry.backends.values(), key=get_sort_key)
        selection.candidates[memory] = [
            (backend, named is None)
            for named in selection.backends
            for backend in (default if named is None else [named])
        ]
    return selection.candidates[memory]


def _find_backend_location(
    backend: Backend, registry: Registry, data_location: Location, arrays: Sequence[Locations]
) -> Location:
    """Where `backend` would run: at an array's location in its memory, or else the current one."""
    if get_memory_name(data_location) == backend.memory:
        return data_location
    for locations in arrays:
        for location in locations:
            if get_memory_name(location) == backend.memory:
                return location
    return registry.memories[backend.memory].current()
