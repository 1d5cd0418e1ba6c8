"""Repeats a call with one cache lookup, since the dispatcher costs more than a launch.

A call's arrays must be all CuPy's or all PyTorch's.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cupy import ndarray

from phloem import AllocationError
from phloem.plugin import (
    Array,
    BoundedCache,
    DType,
    Kernel,
    Op,
    Shape,
    get_option_signature,
    get_overlap_range,
    inverse,
    memory_order,
)
from phloem_cuda.codegen.plan import VECTOR_BYTES
from phloem_cuda.runtime import interop
from phloem_cuda.runtime.gpu import Gpu
from phloem_cuda.runtime.kernel import DirectKernel
from phloem_cuda.runtime.launch import PLAN_BUDGET, STEP_BYTES


class CacheEntry(NamedTuple):
    """How to repeat one call."""

    launch: Callable[[Sequence[float]], None]
    shape: Shape
    """The result's shape, with its axes in memory order."""
    dtype: DType
    axes: tuple[int, ...] | None
    """The permutation from memory order to the result's axes, unless it is the identity."""
    overlap_ranges: list[tuple[int, int, int, bool]]
    """If there is an `out`, each array operand's index and `get_overlap_range`."""


class LaunchShortcut:
    """The `Shortcut` of one op on one GPU."""

    atomic = True

    def __init__(self, op: Op, gpu: Gpu) -> None:
        self._input_count = len(op.operands) + len(op.scalars)
        self._in_place = op.in_place
        self._gpu, self._queue = gpu, gpu.queue
        self._torch_type: type | None = None
        self._entries: BoundedCache[tuple[Any, ...], CacheEntry] = BoundedCache(PLAN_BUDGET)

    def _make_key(
        self, arguments: Sequence[Any], torch: bool
    ) -> tuple[tuple[Any, ...], list[float]]:
        """The call's cache key (empty if uncacheable), and its addresses and scalars."""
        key: list[Any] = []
        values = []
        for value in arguments:
            kind = type(value)
            if kind is ndarray and not torch:
                data = value.data
                address = data.ptr
                misalignment = address % VECTOR_BYTES
                key += value.shape, value.strides, value.dtype, data.device_id, misalignment
                values.append(address)
            elif torch and kind is self._torch_type:
                address, signature = interop.get_torch_signature(value)
                key += *signature, address % VECTOR_BYTES
                values.append(address)
            elif len(values) < self._input_count:
                if kind is not float and not (kind is int and -(2**63) < value < 2**63):
                    return (), values
                key.append(float)
                values.append(value)
            elif value is None or kind is int or kind is str:
                key.append(value)
            elif (option := get_option_signature(value)) is not None:
                key.append(option)
            else:
                return (), values
        return tuple(key), values

    def run(self, *arguments: Any) -> Array | None:
        """As in `Shortcut`."""
        torch = type(arguments[0]) is self._torch_type
        key, values = self._make_key(arguments, torch)
        entry = self._entries.get(key)
        if entry is None:
            return None
        launch, shape, dtype, axes, overlap_ranges = entry
        out = arguments[-1]
        for index, min_offset, max_offset, may_coincide in overlap_ranges:
            offset = values[-1] - values[index]
            if min_offset <= offset <= max_offset and (offset or not may_coincide):
                return None
        try:
            if torch:
                return self._run_on_torch(entry, values, out)
            if out is None:
                out = self._gpu.empty(shape, dtype)
                values.append(out.data.ptr)
                if axes:
                    out = out.transpose(axes)
            launch(values)
        except AllocationError:
            return None  # the dispatcher raises it again, with the op's name
        if self._queue.is_multi_stream:
            self._gpu.lifetimes.record_use(arguments)
        return out

    def _run_on_torch(self, entry: CacheEntry, values: list[float], out: Any) -> Any:
        if interop.may_torch_be_recording():
            return None
        if out is None:
            out = interop.allocate_tensor(self._queue.index, entry.shape, entry.dtype)
            values.append(out.data_ptr())
            if entry.axes:
                out = out.permute(entry.axes)
        else:
            interop.mark_written(out)
        streams = interop.wait_for_torch(self._queue)
        try:
            entry.launch(values)
        finally:
            if streams:
                self._queue.add_dependency(*streams)
        return out

    def learn(self, kernel: Kernel, given: Sequence[Any], out: Array | None, result: Array) -> None:
        """As in `Shortcut`."""
        self._torch_type = getattr(sys.modules.get("torch"), "Tensor", None)
        key = self._make_key([*given, out], torch=False)[0]
        inputs, options = given[: self._input_count], given[self._input_count :]
        if not key or any(isinstance(option, ndarray) for option in options):
            return
        if not isinstance(kernel, DirectKernel):
            return
        if (launcher := kernel.get_launcher([*inputs, result])) is None:
            return
        order = tuple(range(result.ndim)) if result.flags.c_contiguous else memory_order(result)
        entry = CacheEntry(
            launcher.launch,
            tuple(result.shape[axis] for axis in order),
            result.dtype,
            None if result.flags.c_contiguous else inverse(order),
            [
                (index, *get_overlap_range(value, out, self._in_place))
                for index, value in enumerate(inputs)
                if out is not None and type(value) is ndarray
            ],
        )
        self._entries.put(key, entry, STEP_BYTES)
