"""Fills an op's dispatch cache with the calls that the dispatcher has checked."""

import sys
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from phloem.plugin import (
    HOST,
    BoundedCache,
    Call,
    MemoryBudget,
    Op,
    Role,
    get_overlap_range,
    inverse,
    is_float,
    memory_order,
)
from phloem_simd.kernels.launcher import SingleTaskKernel, call_compiler, measure_launch
from phloem_simd.runtime.dense_calls import MAX_LAUNCH_WORDS
from phloem_simd.runtime.dispatch_cache import CacheEntry, CacheState
from phloem_simd.runtime.entry_points import get_adapted_factory, get_entry_points

_ENTRY_BUDGET = MemoryBudget(32 << 20)
_NO_BOUNDS = [0] * 5


class CompiledShortcut:
    """The `Shortcut` of one op. Its `run` is compiled code."""

    atomic = True

    def __init__(self, op: Op) -> None:
        self._in_place = op.in_place
        self._entries: BoundedCache[int, CacheEntry] = BoundedCache(_ENTRY_BUDGET)
        self._input_count = len(op.operands) + len(op.scalars)
        exact = CacheState(self._entries, self._input_count, len(op.operands))
        self._state = exact._replace(may_be_dense=op.elementwise and len(op.outputs) == 1)
        self.run: Callable[..., Any] = get_entry_points().make_run_cached(self._state)
        self._get_signature = get_entry_points().make_get_signature(exact)
        self._get_dense_signature = get_entry_points().make_get_signature(self._state)

    def enable_adapters(self) -> None:
        """Make `run` take the arrays of `HOST_ADAPTERS` too."""
        self.run = call_compiler(get_adapted_factory)(self._state)

    def learn(self, kernel: Any, arguments: Sequence[Any], out: Any, result: Any) -> None:
        """Cache the call `run(*arguments, out)`, if its signature determines `kernel`."""
        signature: Any = self._get_signature(*arguments, out)
        if not self._is_new_call(signature, kernel, arguments):
            return
        inputs = arguments[: self._input_count]
        bounds = _get_bounds(kernel.call, inputs)
        if bounds is None:
            return
        results = result if type(result) is tuple else (result,)
        geometry: list[int] = []
        allocate: Callable[[], Any] | None = None
        if out is not None:
            geometry = self._list_overlaps(inputs, out)
        elif len(results) > 1:
            allocate = partial(_allocate_results, list(map(_make_allocator, results)))
        elif result.nbytes >= HOST.recycles_from:
            allocate = _make_allocator(result)
        else:
            geometry = [result.ndim, *result.shape, *result.strides]
        entry = CacheEntry(
            signature,
            kernel.get_launch((*inputs, *results)),
            array("q", geometry).tobytes(),
            array("q", bounds).tobytes(),
            results[0].dtype,
            allocate,
            tuple(arguments[self._input_count :]),
        )
        self._add_entry(entry)

    def learn_any_shape(self, kernel: Any, arguments: Sequence[Any], out: Any, result: Any) -> None:
        """Like `learn`, for the dense calls of this one's length class, if it is dense."""
        signature: Any = self._state.may_be_dense and self._get_dense_signature(*arguments, out)
        if not self._is_new_call(signature, kernel, arguments):
            return
        max_length = array("q", signature)[0]
        if out is None and max_length * result.itemsize >= HOST.recycles_from:
            return
        from phloem_simd.kernels.elementwise import build_dense_launch

        launch, length_index = call_compiler(build_dense_launch, kernel.call, max_length)
        if len(launch) > 8 * MAX_LAUNCH_WORDS:
            return
        elements = [
            value.reshape(-1)[:1] if type(value) is np.ndarray else value
            for value in (*arguments[: self._input_count], result)
        ]
        geometry = self._list_overlaps(elements[:-1], elements[-1])
        entry = CacheEntry(
            signature,
            launch,
            array("q", geometry).tobytes(),
            array("q", _NO_BOUNDS).tobytes(),
            result.dtype,
            None,
            tuple(arguments[self._input_count :]),
            length_index,
        )
        self._add_entry(entry)

    def _is_new_call(self, signature: Any, kernel: Any, arguments: Sequence[Any]) -> bool:
        """Whether `signature` determines `kernel`, and has no entry yet."""
        if not signature or type(kernel) is not SingleTaskKernel:
            return False
        cached = self._entries.get(_get_key(signature))
        if cached and cached.signature == signature:
            return False
        if None in kernel.call.shapes and not any(
            type(value) is np.ndarray and is_float(value.dtype) for value in arguments
        ):
            return False  # a number's type then determines the dtype, and signatures omit it
        return all(map(_is_constant, arguments[self._input_count :]))

    def _list_overlaps(self, inputs: Sequence[Any], out: Any) -> list[int]:
        return [word for value in inputs for word in _get_overlap(value, out, self._in_place)]

    def _add_entry(self, entry: CacheEntry) -> None:
        nbytes = len(entry.signature) + measure_launch(entry.launch)
        self._entries.put(_get_key(entry.signature), entry, nbytes)


def _get_key(signature: bytes) -> int:
    return int.from_bytes(signature[-8:], sys.byteorder)


def _get_bounds(call: Call, inputs: Sequence[Any]) -> list[int] | None:
    """`CacheEntry.bounds`, or None if compiled code cannot check these indices."""
    if "bounds" not in call.options:
        return _NO_BOUNDS
    position, (allowed, ignored) = call.op.roles.index(Role.INDICES), call.options["bounds"]
    indices = inputs[position]
    is_vector = indices.dtype in (np.int64, np.uint8) and indices.flags.c_contiguous
    if not (allowed and is_vector and abs(ignored or 0) < 2**63):
        return None
    ignored = allowed.start if ignored is None else ignored
    return [position, indices.size, allowed.start, allowed.stop, ignored]


def _is_constant(option: Any) -> bool:
    """Whether a signature determines `option`: by its value, or by the address of a constant."""
    if type(option) in (tuple, list):
        return all(map(_is_constant, option))
    is_literal = type(option) in (type(None), bool, int, float, str)
    return is_literal or isinstance(option, type | np.dtype)


def _get_overlap(value: Any, out: Any, in_place: bool) -> tuple[int, int, bool]:
    return get_overlap_range(value, out, in_place) if type(value) is np.ndarray else (0, 0, False)


def _allocate_results(allocators: Sequence[Callable[[], Any]]) -> tuple[Any, ...]:
    return tuple([allocate() for allocate in allocators])


def _make_allocator(prototype: Any) -> Callable[[], Any]:
    """A function that allocates arrays with the shape, dtype and axis order of `prototype`."""
    if prototype.flags.c_contiguous:
        return partial(HOST.empty, prototype.shape, prototype.dtype)
    order = memory_order(prototype)
    allocate, axes = _make_allocator(prototype.transpose(order)), inverse(order)
    return lambda: allocate().transpose(axes)
