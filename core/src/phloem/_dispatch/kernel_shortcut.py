"""Core's own shortcut on the host, for the ops that a backend's shortcut may not repeat.

Those have a list of operands, or scalars whose values must be checked in every call.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from phloem._backends.interface import Backend, Kernel
from phloem._base.bounded_cache import BoundedCache, MemoryBudget
from phloem._base.dtypes import DType
from phloem._base.errors import PhloemError
from phloem._base.shapes import Shape
from phloem._device.host import HOST
from phloem._device.location import Array
from phloem._dispatch.plan import Plan
from phloem._schema.op import Op
from phloem._schema.options import get_option_signature

_ENTRY_BUDGET = MemoryBudget(8 << 20)
_ENTRY_BYTES, _KEY_ITEM_BYTES = 2048, 128


class _Entry(NamedTuple):
    kernel: Kernel
    options: tuple[Any, ...]
    results: tuple[tuple[Shape, DType], ...]


class KernelShortcut:
    """Binds a planned kernel again, for calls without `out` whose results are C-contiguous."""

    def __init__(self, op: Op, backend: Backend) -> None:
        self._op, self._backend = op, backend
        self._checks = [op.checks[name] for name in op.scalars]
        self._operand_count = len(op.operands)
        self._input_count = len(op.operands) + len(op.scalars)
        self._entries: BoundedCache[Hashable, _Entry] = BoundedCache(_ENTRY_BUDGET)

    @staticmethod
    def can_repeat(op: Op) -> bool:
        """Whether the shapes and `op.checks` are all that a call of `op` is checked by."""
        has_only_checked_scalars = op.checks.keys() >= set(op.scalars)
        return has_only_checked_scalars and op.takes_only_values and not op.accumulates

    def run(self, *arguments: Any) -> Any:
        """As `Shortcut.run`."""
        arrays = arguments[0] if self._op.variadic else arguments[: self._operand_count]
        if arguments[-1] is not None or type(arrays) not in (tuple, list):
            return None
        values = list(arrays)
        entry = self._entries.get(_make_key(values, arguments[self._input_count : -1]))
        if entry is None:
            return None
        try:
            for index, check in enumerate(self._checks, self._operand_count):
                values.append(check(arguments[index]))
            values += entry.options
            for shape, dtype in entry.results:
                values.append(HOST.empty(shape, dtype))
            self._backend.bind(entry.kernel, values).run()
        except (PhloemError, MemoryError):  # the dispatcher raises it again, with the op's name
            return None
        return values[-1] if len(entry.results) == 1 else tuple(values[-len(entry.results) :])

    def learn_plan(
        self, plan: Plan, inputs: Sequence[Any], options: Sequence[Any], result: Any
    ) -> None:
        """Note that the kernel of `plan` took `inputs` unchanged, and filled a new `result`."""
        call, kernel = plan.placement.call, plan.placement.kernel
        key = _make_key(inputs[: len(call.shapes)], options)
        results: Sequence[Array] = self._op.unpack_results(result)
        if key and kernel and all(array.flags.c_contiguous for array in results):
            specs = tuple(zip(call.result_shapes, call.result_dtypes, strict=True))
            nbytes = _ENTRY_BYTES + _KEY_ITEM_BYTES * len(key)
            self._entries.put(key, _Entry(kernel, plan.options, specs), nbytes)


def _make_key(arrays: Sequence[Any], options: Sequence[Any]) -> tuple[Hashable, ...] | None:
    key: list[Any] = []
    for option in options:
        key.append(signature := get_option_signature(option))
        if signature is None:
            return None
    for array in arrays:
        if type(array) is not np.ndarray or not array.flags.aligned:
            return None
        key += array.shape, array.strides, array.dtype
    return tuple(key)
