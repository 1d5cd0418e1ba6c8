"""The cache in front of the dispatcher: backends' shortcuts, which repeat checked calls."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from phloem._backends.interface import Backend, Shortcut
from phloem._base.errors import PhloemError
from phloem._device.host import HOST
from phloem._device.location import Array, Location
from phloem._dispatch.arguments import gather_operands
from phloem._dispatch.dynamo import hide_from_dynamo
from phloem._dispatch.executor import DirectCall
from phloem._dispatch.foreign import NUMBER_TYPES, convert_array, share_array
from phloem._dispatch.interceptor import find_interceptor
from phloem._dispatch.kernel_shortcut import KernelShortcut
from phloem._dispatch.operands import ArrayOperand
from phloem._dispatch.plan import Plan
from phloem._dispatch.torch_tensors import TORCH_VIEWERS
from phloem._schema.op import Op
from phloem._schema.shape_rules import elementwise_rule
from phloem._tensor.tensor import Tensor, adopt_array
from phloem.formula import Role

_NUMBER_TYPES = NUMBER_TYPES | {np.float32, np.float64}
_PLAIN_TYPES = _NUMBER_TYPES | {np.ndarray, type(None)}
_MAX_LIST_LENGTH = 64


class ShortcutCache:
    """One op's shortcut for each location.

    A shortcut knows only its location's arrays. `run_shortcut` unwraps the Tensors and other
    libraries' arrays that share memory with one, and wraps the result.
    """

    __slots__ = (
        "_array_indices",
        "_enable_adapters",
        "_operand_indices",
        "_owners",
        "_uncached_backends",
        "op",
        "shortcut",
        "shortcuts",
    )

    def __init__(self, op: Op) -> None:
        self.op = op
        self.shortcuts: dict[Location, Shortcut] = {}
        self.shortcut: Callable[..., Array | None] = lambda *_: None
        """The `run` of the shortcut that learned last, which the op's function calls first."""
        self._operand_indices = tuple(range(len(op.operands)))
        self._array_indices = (*self._operand_indices, -1)
        self._enable_adapters: Callable[[], None] | None = None
        self._owners: dict[Location, Backend] = {}
        self._uncached_backends: set[Backend] = set()
        """The backends whose `shortcut` returned None, or that do not check this op's indices."""

    @hide_from_dynamo
    def run_shortcut(self, values: list[Any], intercept: bool) -> Any:
        """The result for `values`, the arguments and then `out`, or None on a miss.

        If `intercept`, a call that has an interceptor misses.
        """
        if not self.shortcuts:
            return None
        out = values[-1]
        indices = self._operand_indices if out is None else self._array_indices
        if variadic := self.op.variadic:
            if out is not None or type(values[0]) not in (list, tuple):
                return None
            indices, values = tuple(range(len(values[0]))), [*values[0], *values[1:]]
        location = foreign = shared = None
        has_torch = False
        wrap: Callable[[Location, Array], Any]
        for index in indices:
            value = values[index]
            if type(value) is Tensor:
                if lazy_storage := value._lazy_storage:
                    resident = lazy_storage[0]
                    values[index] = lazy_storage[1]
                else:
                    storage = value._shared_storage
                    resident = storage.resident_location
                    if resident is None or (intercept and storage.interceptor):
                        return None
                    if index < 0 and not storage.is_exclusive_at(resident):
                        return None
                    buffer, layout = storage.buffers[resident], value._view_layout
                    values[index] = buffer if layout is None else resident.view(buffer, layout)
                if location is not resident and location is not None:
                    return None
                location = resident
            elif type(value) not in _PLAIN_TYPES:
                viewer = TORCH_VIEWERS.get(type(value))
                if viewer and index >= 0 and (array := viewer(value)) is not None:
                    values[index], has_torch = array, True
                    continue
                if intercept and find_interceptor(values):
                    return None
                if (shared := _share_foreign(value, out is None)) is None:
                    return None
                values[index] = shared.origin
                foreign = foreign if foreign and foreign.rank >= shared.rank else shared
        shortcut = self.shortcuts.get(
            location or (HOST if has_torch else foreign and foreign.locations[0])  # type: ignore[arg-type]
        )
        if shortcut is None:
            return self._run_on_numbers(values) if type(values[0]) in _NUMBER_TYPES else None
        if variadic:
            values = [values[: len(indices)], *values[len(indices) :]]
        if (enable := self._enable_adapters) and intercept and (location is HOST or has_torch):
            enable()
            self._enable_adapters, self.shortcut = None, shortcut.run
        if out is None:
            result = shortcut.run(*values)
            if result is None:
                return None
            if location:
                wrap = adopt_array
            elif has_torch:
                location, wrap = HOST, _wrap_for_torch
            else:
                assert foreign is not None
                location, wrap = foreign.locations[0], foreign.wrap_result
            if type(result) is tuple:
                return tuple([wrap(location, array) for array in result])
            return wrap(location, result)
        if type(out) is Tensor:
            if not getattr(shortcut, "atomic", False):
                return None
        elif shared and values[-1] is shared.origin:
            try:
                shared.check_writable()
            except PhloemError:  # the dispatcher raises it again, with the parameter's name
                return None
            result = shortcut.run(*values)
            if result is not None:
                shared.commit_write(shared.locations[0])
            return None if result is None else out
        return None if shortcut.run(*values) is None else out

    def _run_on_numbers(self, values: list[Any]) -> Any:
        """`run_shortcut` for a call whose operands are all numbers, which gives a NumPy scalar."""
        op, shortcut = self.op, self.shortcuts.get(HOST)
        if shortcut is None or values[-1] is not None or not (op.repeatable and op.elementwise):
            return None
        if not _NUMBER_TYPES.issuperset(map(type, values[: len(op.operands)])):
            return None
        try:
            operands = gather_operands(op, values)
        except PhloemError:  # the dispatcher raises it again, with the op's name
            return None
        inputs = [item.origin if isinstance(item, ArrayOperand) else item for item in operands]
        result = shortcut.run(*inputs, *values[len(inputs) :])
        if result is None:
            return None
        return op.pack_results([array[()] for array in op.unpack_results(result)])

    def learn_call(
        self, plan: Plan, options: Sequence[Any], direct: DirectCall, has_out: bool
    ) -> None:
        """Offer a call that the kernel took unchanged to its backend's shortcut."""
        backend, call, kernel, _, location = plan.placement[:5]
        if (
            backend in self._uncached_backends
            or call.location is not location
            or call.result_dtypes != plan.result_dtypes
            or 0 in call.result_shape
            or (call.other_result_shapes and not backend.multiple_outputs)
        ):
            return
        if not self.op.repeatable:
            if location is HOST and not has_out and KernelShortcut.can_repeat(self.op):
                self._learn_kernel(plan, options, direct)
            return
        if location not in self.shortcuts:
            safe = backend.checks_indices or Role.INDICES not in self.op.roles
            shortcut = backend.shortcut(self.op, location) if safe else None
            if shortcut is None:
                self._uncached_backends.add(backend)
                return
            self._owners.setdefault(location, backend)
            if self._owners[location] is backend:
                shortcut = self.shortcuts.setdefault(location, shortcut)
                if location is HOST:
                    self._enable_adapters = getattr(shortcut, "enable_adapters", None)
        if self._owners[location] is backend and kernel is not None:
            inputs, result = direct
            shortcut = self.shortcuts[location]
            example = kernel, [*inputs, *options], result if has_out else None, result
            shortcut.learn(*example)
            # A backend that declined this call might take another shape.
            if (
                self.op.rule is elementwise_rule
                and not plan.placement.rejection_reasons
                and hasattr(shortcut, "learn_any_shape")
            ):
                shortcut.learn_any_shape(*example)
            self.shortcut = shortcut.run

    def _learn_kernel(self, plan: Plan, options: Sequence[Any], direct: DirectCall) -> None:
        backend = plan.placement.backend
        if self._owners.setdefault(HOST, backend) is backend:
            shortcut: Any = self.shortcuts.get(HOST) or KernelShortcut(self.op, backend)
            shortcut = self.shortcuts.setdefault(HOST, shortcut)
            shortcut.learn_plan(plan, direct[0], options, direct[1])
            self.shortcut = shortcut.run


def _wrap_for_torch(location: Location, array: Array) -> Any:
    return location.to_torch(array, sys.modules["torch"])


def _share_foreign(value: Any, may_copy: bool) -> ArrayOperand | None:
    """`value` as an operand, if that costs so little that a miss may do it again."""
    try:
        if may_copy and type(value) is list and len(value) <= _MAX_LIST_LENGTH:
            return convert_array(value) if NUMBER_TYPES.issuperset(map(type, value)) else None
        return share_array(value)
    except PhloemError:  # the dispatcher raises it again, with the parameter's name
        return None
