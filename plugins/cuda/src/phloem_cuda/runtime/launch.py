"""A plan, compiled and loaded on one GPU."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from cupy.cuda import driver

from phloem.formula import Formula
from phloem.plugin import Array, MemoryBudget
from phloem_cuda.codegen.plan import LaunchPlan
from phloem_cuda.runtime.device import Device
from phloem_cuda.runtime.streams import is_capturing

PLAN_BUDGET = MemoryBudget(32 * 2**20)
"""For the host memory of all cached plans, library descriptors and shortcut entries."""
STEP_BYTES = 2048
"""About what the Python objects of one launch step or one library call take."""
_STRUCT_PADDING = 8
"""The maximum trailing padding of a struct."""
_BYTE = np.dtype("uint8")


class Launcher(Protocol):
    """Runs a kernel on raw addresses. Only its last enqueue writes the outputs."""

    def launch(self, values: Sequence[float]) -> None:
        """Enqueue the kernel, given each input's address or number, then each output's address."""

    def bind_values(self, values: Sequence[float]) -> Callable[[], None]:
        """A function that does `launch(values)` and allocates nothing."""


class CompiledPlan:
    """The `Launcher` of a plan, for any arrays with the layouts that it was made for."""

    def __init__(self, device: Device, plan: LaunchPlan, formula: Formula | None = None) -> None:
        """`formula` is the one that `plan` evaluates, if any."""
        self._device, self._queue = device, device.queue
        self._workspace_bytes = plan.workspace_bytes
        self._modules = [device.modules.load_module(step.variant, formula) for step in plan.steps]
        arguments = struct.Struct(plan.argument_format)
        self._pack_arguments = arguments.pack_into
        # The driver copies these at each launch, so the queue's lock makes them safe to reuse.
        self._arguments = (ctypes.c_uint64 * (arguments.size // 8 + 1))()
        self._buffers, self._steps = [], []
        for step, module in zip(plan.steps, self._modules, strict=True):
            data = plan.geometry + step.extra_geometry
            geometry = ctypes.create_string_buffer(data, len(data) + _STRUCT_PADDING)
            table = (ctypes.c_void_p * 2)(
                ctypes.addressof(self._arguments), ctypes.addressof(geometry)
            )
            self._buffers.append((geometry, table))
            shape = (step.blocks, *step.threads, step.shared_bytes)
            self._steps.append((module.function, *shape, ctypes.addressof(table)))
        self.nbytes = len(plan.steps) * (STEP_BYTES + len(plan.geometry))
        """Its size in a cache. Its modules are charged to their own."""

    def launch(self, values: Sequence[float], workspace: Array = None) -> None:
        """As in `Launcher`. It allocates the `workspace` if it needs one and has none."""
        queue = self._queue
        if self._workspace_bytes and workspace is None:
            workspace = self._allocate_workspace()
        with queue.lock:
            self._pack_arguments(self._arguments, 0, *values)
            if workspace is not None:
                self._arguments[-1] = workspace.data.ptr
            same_stream = queue.get_current_stream() is queue.stream
            if same_stream and driver.ctxGetCurrent() == queue.context:
                self._enqueue_steps(queue.handle, workspace)
            else:
                with queue.acquire_stream() as stream:
                    self._enqueue_steps(stream, workspace)

    def bind_values(self, values: Sequence[float]) -> Callable[[], None]:
        """As in `Launcher`."""
        workspace = self._allocate_workspace() if self._workspace_bytes else None
        return partial(self.launch, values, workspace)

    def _allocate_workspace(self) -> Array:
        return self._device.empty((self._workspace_bytes,), _BYTE)

    def _enqueue_steps(self, stream: int, workspace: Array) -> None:
        if stream and is_capturing(stream):
            self._device.lifetimes.captured.update(self._modules)
            if workspace is not None:
                self._device.lifetimes.captured.add(workspace.data.mem)
        for function, blocks, x, y, shared, parameters in self._steps:
            driver.launchKernel(function, blocks, 1, 1, x, y, 1, shared, stream, parameters, 0)
        if workspace is not None and self._queue.is_multi_stream:
            self._device.lifetimes.record_use([workspace])
