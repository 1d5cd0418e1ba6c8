"""The one path of a call: the shortcut cache, an interceptor, the checks, the plan, the kernel."""

import sys
import warnings
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from phloem._backends.selection import SCOPE, Selection
from phloem._base.bounded_cache import BoundedCache, MemoryBudget
from phloem._base.errors import AllocationError, PhloemError, TransferWarning
from phloem._dispatch.arguments import gather_operands, gather_targets
from phloem._dispatch.decomposition import resolve_meta_locations
from phloem._dispatch.dynamo import hide_from_dynamo
from phloem._dispatch.executor import execute_plan
from phloem._dispatch.interceptor import find_interceptor
from phloem._dispatch.operands import ArrayOperand, Operand
from phloem._dispatch.placement import Placement
from phloem._dispatch.plan import Plan, make_plan, make_plan_key
from phloem._dispatch.shortcut_cache import ShortcutCache
from phloem._dispatch.staging import check_plain
from phloem._schema.op import Op

PLAN_BUDGET = MemoryBudget(32 << 20)
"""Shared by the plans of all ops."""
_PLAN_BYTES, _KEY_ITEM_BYTES = 2048, 128
_MAX_ROUTES = 32
"""For one op. Each `registered` block makes new selections."""


class CheckedCall(NamedTuple):
    """A call that has passed every check that needs no values."""

    plan: Plan
    operands: list[Operand]
    """The operands, and then the scalars."""
    targets: Sequence[ArrayOperand]
    """One for each output, or none if the results are new arrays."""
    out: Any
    """What `targets` stand for. An op that accumulates has one even if the caller gave none."""


@hide_from_dynamo
def get_route(op: Op) -> "Route":
    """The route of `op` under the settings in force."""
    scope = SCOPE.get()
    route: Route | None = op.routes.get(scope.route_key)
    if route is None:
        selection, key = scope.resolve_route_key()
        if key not in op.routes and len(op.routes) >= _MAX_ROUTES:
            op.routes.pop(next(iter(op.routes.copy())), None)
        route = op.routes.get(key) or op.routes.setdefault(
            key, Route(op, selection, key is selection.route_keys[1])
        )
    return route


class Route(ShortcutCache):
    """Dispatches the calls of one op under one selection."""

    __slots__ = ("_memories", "_plans", "_traced", "selection")

    def __init__(self, op: Op, selection: Selection, traced: bool) -> None:
        super().__init__(op)
        self.selection = selection
        self._traced = traced  # a shortcut would bypass the log
        self._plans: BoundedCache[Hashable, Plan] = BoundedCache(PLAN_BUDGET)
        named = {backend.memory for backend in selection.backends if backend} - {"host"}
        self._memories = [selection.registry.memories[name] for name in named]

    @hide_from_dynamo
    def dispatch_call(self, arguments: tuple[Any, ...], out: Any, plain: bool) -> Any:
        """What an op's function does when the shortcut cache misses."""
        try:
            values = [*arguments, out]
            if self.op.variadic and isinstance(arguments[0], list | tuple):
                values += arguments[0]
            if type(out) in (tuple, list):
                values += out
            if interceptor := find_interceptor(values):
                return interceptor.intercept_call(self, arguments, out, plain)
            return self._run_plan(arguments, out, plain)
        except PhloemError as error:
            error.add_context(self.op.name)
            raise
        except MemoryError as error:
            raise AllocationError(
                f"{self.op.name}: no memory for its workspace ({error}): work in pieces"
            ) from None

    def run_call(self, arguments: tuple[Any, ...], out: Any, plain: bool) -> Any:
        """Run a call that an interceptor has seen."""
        result = None
        if out is not None or not plain:
            result = self.run_shortcut([*arguments, out], False)
        return self._run_plan(arguments, out, plain) if result is None else result

    def check_call(self, arguments: tuple[Any, ...], out: Any, plain: bool) -> CheckedCall:
        """Raise what the call would before it reads any values."""
        op = self.op
        operands = gather_operands(op, arguments)
        out, targets = gather_targets(op, arguments, operands, out, plain)
        resolve_meta_locations([*operands, *targets])
        options = arguments[len(op.operands) + len(op.scalars) :]
        parts = make_plan_key(operands, options, targets)
        key = (plain, *parts, *[memory.current() for memory in self._memories]) if parts else ()
        plan = self._plans.get(key)
        if plan is None:
            plan = make_plan(self.selection, op, operands, options, targets, plain)
            rejected = plan.placement.rejection_reasons
            if key and not (rejected and self.selection.registry.has_pending_probe(rejected)):
                self._plans.put(key, plan, _PLAN_BYTES + _KEY_ITEM_BYTES * len(key))
        if plain:
            check_plain(plan, operands, targets)
        return CheckedCall(plan, operands, targets, out)

    def _run_plan(self, arguments: tuple[Any, ...], out: Any, plain: bool) -> Any:
        return self.run_checked_call(arguments, self.check_call(arguments, out, plain))

    def run_checked_call(self, arguments: tuple[Any, ...], checked: CheckedCall) -> Any:
        """Run the call for which `check_call` returned `checked`."""
        op = self.op
        plan, operands, targets, out = checked
        if plan.placement.fell_back and op not in self.selection.registry.warned:
            _warn_of_fallback(plan.placement)
            self.selection.registry.warned.add(op)
        results, direct = execute_plan(plan, operands, targets)
        if direct and not self._traced:
            self.learn_call(
                plan, arguments[len(op.operands) + len(op.scalars) :], direct, bool(targets)
            )
        return out if targets else op.pack_results(results)


def _warn_of_fallback(placement: Placement) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("phloem."):
        frame, level = frame.f_back, level + 1
    reasons = "".join(f"; {name} {reason}" for name, reason in placement.rejection_reasons.items())
    warnings.warn(
        f"{placement.call.op.name}: no backend on {placement.data_location} can run this call, so "
        f"the data moves to {placement.call.location} for {placement.backend.name}{reasons}",
        TransferWarning,
        stacklevel=level,
    )
