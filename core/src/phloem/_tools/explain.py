"""Asking what is installed, and what a call would do."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phloem._backends.selection import SCOPE, Selection
from phloem._backends.trace_log import Transfer
from phloem._base.errors import DTypeError, PhloemError, format_short_repr
from phloem._device.host import HOST
from phloem._dispatch.arguments import as_kernel_number
from phloem._dispatch.dispatcher import get_route
from phloem._dispatch.operands import ArrayOperand, Operand, TensorOperand
from phloem._dispatch.placement import Placement, get_memory_name
from phloem._dispatch.plan import Plan
from phloem._dispatch.staging import Conversion, list_conversions, list_step_conversions
from phloem._fuse import Fused
from phloem._schema.op import Op
from phloem._tensor.transfer import get_transfer_hops
from phloem.formula import Role


@dataclass(frozen=True)
class BackendInfo:
    """One installed backend. `reason` says why it is not `available`, and how to fix that."""

    name: str
    available: bool
    reason: str
    locations: tuple[str, ...]
    devices: tuple[str, ...]
    version: str
    priority: int


def backends() -> dict[str, BackendInfo]:
    """List the installed backends.

    Returns
    -------
    dict of str to BackendInfo
        By name, the highest priority first.

    >>> ph.backends()["native"].locations
    ('host',)
    """
    registry = SCOPE.get().get_registry()
    infos = {}
    for backend in sorted(registry.backends.values(), key=lambda backend: -backend.priority):
        reason = registry.get_unavailable_reason(backend)
        locations = () if reason else registry.memories[backend.memory].locations()
        infos[backend.name] = BackendInfo(
            backend.name,
            not reason,
            reason,
            tuple(location.name for location in locations),
            tuple(location.description or location.name for location in locations),
            backend.version,
            backend.priority,
        )
    return infos


@dataclass(frozen=True)
class Explanation:
    """What a call would do."""

    op: str
    backend: str
    location: str
    dtype: Any
    """Of the first result."""
    losers: dict[str, str]
    """Why each other backend would not run it."""
    transfers: tuple[Transfer, ...]
    """The copies between locations."""
    conversions: tuple[Conversion, ...] = ()
    """The copies within the location, of arrays that the kernel cannot take as they are."""
    steps: tuple[tuple[str, str], ...] = ()
    """If it runs by a decomposition, the op and the backend of each step."""

    def __str__(self) -> str:
        lines = [f"{self.op} on {self.dtype} runs on {self.backend}, at {self.location}"]
        lines += [f"  calls {op} on {backend}" for op, backend in self.steps]
        lines += [f"  not {name}: {reason}" for name, reason in self.losers.items()]
        copies = [f"  copies {n} bytes from {a} to {b}" for a, b, n in self.transfers]
        copies += [
            f"  copies `{name}` ({nbytes} bytes), which {reason.partition(':')[0]}"
            for name, reason, nbytes in self.conversions
        ]
        return "\n".join(lines + (copies or ([] if self.steps else ["  copies nothing"])))


def explain(function: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say what a call would do under the settings in force, without running it.

    Parameters
    ----------
    function
        Any form of an op or of a fused function, such as `ph.softmax` or `ph.relu.plain`.
    *args, **kwargs
        Its arguments.

    Returns
    -------
    Explanation
        The backend, why the others lose, and every copy.

    Raises
    ------
    PhloemError
        Whatever the call would raise before it reads any values.

    >>> with ph.use("native"):
    ...     ph.explain(ph.softmax, np.ones((2, 3)), axis=0).backend
    'native'
    """
    owner = getattr(function, "__self__", function)
    if isinstance(owner, Fused):
        form = "" if owner is function else function.__name__
        out = args[0] if form == "pointwise" and args else kwargs.pop("out", None)
        function, arguments, out = owner.resolve_last_op(args, kwargs, out, form == "plain")
        return explain(function.plain if form == "plain" else function, *arguments, out=out)
    op = getattr(function, "op", None)
    if not isinstance(op, Op):
        raise DTypeError(
            f"explain: `function` must be an op such as ph.softmax, "
            f"not {format_short_repr(function)}"
        )
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise DTypeError(f"{op.name}: {error}") from None
    bound.apply_defaults()
    route, out = get_route(op), bound.arguments[function.writes_to]
    try:
        plan, operands, targets, _ = route.check_call(bound.args, out, function.is_plain)
        placement = plan.placement
        for operand in operands:
            if not isinstance(operand, ArrayOperand):
                as_kernel_number(operand, placement.call.dtype)
    except PhloemError as error:
        error.add_context(op.name)
        raise
    return Explanation(
        op.name,
        placement.backend.name,
        placement.call.location.name,
        plan.result_dtypes[0],
        _explain_losers(route.selection, placement),
        _list_transfers(plan, operands, targets),
        tuple(
            list_step_conversions(plan, operands)
            if placement.kernel is None
            else list_conversions(plan, operands, targets)
        ),
        tuple((step.call.op.name, step.backend.name) for step in placement.steps),
    )


def _explain_losers(selection: Selection, placement: Placement) -> dict[str, str]:
    winner, location = placement.backend, placement.call.location
    losers = {}
    for name, backend in selection.registry.backends.items():
        if backend is winner:
            continue
        if name in placement.rejection_reasons:
            losers[name] = placement.rejection_reasons[name]
        elif name not in selection.names and "auto" not in selection.names:
            losers[name] = f"not in the selection ({', '.join(selection.names)})"
        elif reason := selection.registry.get_unavailable_reason(backend):
            losers[name] = f"unavailable: {reason}"
        elif backend.memory != get_memory_name(location) and winner.name not in selection.names:
            losers[name] = f"works in {backend.memory} memory, and the call runs on {location}"
        else:
            losers[name] = f"comes after {winner.name}"
    return losers


def _list_transfers(
    plan: Plan, operands: Sequence[Operand], targets: Sequence[ArrayOperand]
) -> tuple[Transfer, ...]:
    """The copies in, and then the copies out."""
    call = plan.placement.call
    location = call.location
    inputs = [operand for operand in operands if isinstance(operand, ArrayOperand)]
    inputs += [
        target
        for target in targets
        if isinstance(target, TensorOperand)
        and target.origin.has_values_outside(target.tensor._view_layout)
    ]
    moves = [
        (operand.locations[0], location, operand.origin.shape, operand.dtype)
        for operand in {id(operand.origin): operand for operand in inputs}.values()
        if location not in operand.locations
    ]
    for role, operand in zip(call.op.roles, inputs, strict=False):
        if role is Role.INDICES and HOST not in (location, *operand.locations):  # to be checked
            moves.insert(0, (operand.locations[0], HOST, operand.origin.shape, operand.dtype))
    for index, (shape, dtype) in enumerate(
        zip(call.result_shapes, plan.result_dtypes, strict=True)
    ):
        receiver: Any = targets[index] if targets else operands[plan.prototype]
        if not isinstance(receiver, TensorOperand):
            moves.append((location, receiver.locations[0], shape, dtype))
        elif targets and (lease_location := receiver.origin.get_lease_location()):
            moves.append((location, lease_location, receiver.origin.shape, dtype))
    return tuple(
        Transfer(start.name, end.name, math.prod(shape) * dtype.itemsize)
        for source, destination, shape, dtype in moves
        for start, end in get_transfer_hops(source, destination)
    )
