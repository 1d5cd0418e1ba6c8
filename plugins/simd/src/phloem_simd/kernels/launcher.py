"""The kernels that the dispatcher calls. Each turns a call's arrays into packed launches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from phloem.plugin import HOST, SETUP_LOCK, BoundedCache, Call, Decline, Launch, MemoryBudget, loops
from phloem_simd.kernels.registry import get_kernel_module
from phloem_simd.runtime.entry_points import get_entry_points
from phloem_simd.runtime.task_abi import MAX_ARGUMENTS

T = TypeVar("T")
Step: TypeAlias = tuple[Any, ...]
"""A packed launch, then its task's arguments, then its result."""

LAUNCH_BUDGET = MemoryBudget(16 << 20)
"""Shared by all caches of packed launches."""
_BYTE = np.dtype(np.uint8)


class CompiledKernel:
    """A kernel whose steps all run in one compiled call, which Ctrl-C cannot interrupt."""

    def get_steps(self, arguments: Sequence[Any]) -> Sequence[Step]:
        """The steps for a kernel's `arguments`, compiled if necessary. Nothing is written."""
        raise NotImplementedError

    def bind_arguments(self, arguments: Sequence[Any]) -> Launch:
        """An atomic launch for `arguments`.

        Raises
        ------
        AllocationError
            If its scratch space or the thread's kernel stack cannot be allocated.
        """
        steps = self.get_steps(arguments)
        size = 0
        for step in steps:
            size = max(size, step[0].header.scratch_bytes)
        scratch = HOST.empty((size,), _BYTE) if size else None
        run_steps = get_entry_points().run_steps
        run_steps(scratch)  # maps the stack
        return Launch(partial(run_steps, scratch, *steps), True)

    def __call__(self, *arguments: Any) -> None:
        self.bind_arguments(arguments).run()


class SingleTaskKernel(CompiledKernel):
    """Runs the calls of one shape. Machine code is shared between shapes, and made on first use."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._input_count = len(call.op.operands) + len(call.op.scalars)
        self._first_launch: tuple[object, bytes] | None = None
        """With its strides. Most kernels see one layout, and never fill `_other_launches`."""
        self._other_launches: BoundedCache[object, bytes] | None = None
        self._output_count = len(call.op.outputs)
        if self._input_count + self._output_count - 1 > MAX_ARGUMENTS:
            raise Decline(f"takes at most {MAX_ARGUMENTS} operands, scalars and further outputs")

    def get_steps(self, arguments: Sequence[Any]) -> Sequence[Step]:
        values = (*arguments[: self._input_count], *arguments[-self._output_count :])
        return ((self.get_launch(values), *values),)

    def get_launch(self, values: Sequence[Any]) -> bytes:
        """The packed launch for the layout of `values`: the inputs, then the outputs."""
        strides = tuple([value.strides for value in values if type(value) is np.ndarray])
        first = self._first_launch
        if first is None:
            first = self._first_launch = strides, call_compiler(self._build_launch, strides)
        if first[0] == strides:
            return first[1]
        if self._other_launches is None:
            self._other_launches = BoundedCache(LAUNCH_BUDGET)
        launch = self._other_launches.get(strides)
        if launch is None:
            launch = call_compiler(self._build_launch, strides)
            self._other_launches.put(strides, launch, measure_launch(launch))
        return launch

    def _build_launch(self, strides: Sequence[Sequence[int]]) -> Any:
        call = self.call
        layout = strides if call.op.structured else loops(call, strides)
        return get_kernel_module(call.op).build_launch(call, layout)


def measure_launch(launch: bytes) -> int:
    """An estimate of the memory of `launch`, its Python objects and its cache key."""
    return len(launch) + 1024


def call_compiler(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, which may generate a kernel.

    It runs in the default floating-point mode, since the constants that it computes are compiled
    in, and under `SETUP_LOCK`, so that threads that need the same kernel compile it once.
    """
    with SETUP_LOCK:
        result: T = get_entry_points().call_in_ieee_mode(function, *arguments)
    return result
