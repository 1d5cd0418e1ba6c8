"""Formulas on rows, and argmax: kernels/rows.cl and argmax.cl."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from phloem.plugin import Call, Layout, Loops, compute_dtype, loops, loops_over
from phloem_opencl.array import DeviceArray
from phloem_opencl.device import Device
from phloem_opencl.elementwise import bind_copy
from phloem_opencl.launch import (
    BindableKernel,
    Geometry,
    cache_geometry,
    chain_launches,
    pack_arrays,
    pack_longs,
    upload_loop_nest,
)
from phloem_opencl.operands import Operands
from phloem_opencl.partition import partition_rows
from phloem_opencl.program import Program
from phloem_opencl.runtime import Runtime

_PARTIAL_DTYPE = np.dtype("int64")  # as wide as any partial total


class _Schedule(NamedTuple):
    """One launch or, if rows are segmented, one for each pass and one for the results."""

    stages: list[Geometry]
    partial_count: int
    """The size of the workspace in which segments exchange their totals."""

    def bind_stages(
        self, device: Device, program: Program, arguments: Sequence[Any]
    ) -> Callable[[], None]:
        if len(self.stages) == 1:
            return program.bind_launch(self.stages[0], (*arguments, None))
        arguments = (*arguments, device.empty((self.partial_count,), _PARTIAL_DTYPE).buffer)
        return chain_launches([program.bind_launch(stage, arguments) for stage in self.stages])


def _create_schedule(
    runtime: Runtime,
    kernel_name: str,
    loop_nests: Loops,
    stride_count: int,
    term_counts: Sequence[int],
    reduces: bool,
) -> _Schedule:
    """`term_counts` has the number of reductions in each pass."""
    partition = partition_rows(loop_nests, runtime.group_size)
    segments, group_count = partition.segment_count, partition.groups_per_segment
    tables = [upload_loop_nest(runtime, loop_nest, stride_count) for loop_nest in loop_nests]
    stage_segments = [segments] * len(term_counts) + [1 if reduces else segments]
    stages = [
        Geometry(kernel_name, group_count * count, (*tables, pack_longs(*partition), pack_longs(i)))
        for i, count in enumerate(stage_segments if segments > 1 else [1])
    ]
    totals_per_segment = len(term_counts) * max(term_counts, default=0)
    return _Schedule(stages, totals_per_segment * segments * partition.row_count)


def prepare_kernel(call: Call, device: Device) -> BindableKernel:
    """Return the kernel of a formula on rows."""
    operands = Operands("rows.cl", call, device.runtime)
    term_counts = [len(reductions) for reductions in call.formula.passes]

    @cache_geometry
    def get_schedule(strides: tuple[Any, ...]) -> _Schedule:
        loop_nests = loops(call, strides)
        return _create_schedule(
            device.runtime, "map_rows", loop_nests, len(strides), term_counts, call.op.reduces
        )

    def bind_arguments(*arguments: Any) -> Callable[[], None]:
        inputs, copies = _copy_overwritten_operands(call, device, arguments)
        strides, values = operands.pack_arguments(inputs)
        run_stages = get_schedule(strides).bind_stages(device, operands.program, values)
        return chain_launches([*copies, run_stages]) if copies else run_stages

    return BindableKernel(bind_arguments)


def _copy_overwritten_operands(
    call: Call, device: Device, arguments: Sequence[Any]
) -> tuple[Sequence[Any], list[Callable[[], None]]]:
    """Replace each per-row operand that is also an output with a copy, and return its launch.

    One work-item stores a row's outputs, while others may still have to load the row's operands.
    """
    op, copies = call.op, []
    if len(op.outputs) > 1:
        arguments, buffers = list(arguments), [out.buffer for out in arguments[-len(op.outputs) :]]
        for index in map(op.operands.index, op.per_row):
            source = arguments[index]
            if isinstance(source, DeviceArray) and any(source.buffer is b for b in buffers):
                arguments[index] = device.empty(source.shape, source.dtype)
                copies.append(bind_copy(source, arguments[index]))
    return arguments, copies


def prepare_argmax(call: Call, device: Device) -> BindableKernel:
    """Return the kernel of `argmax`, whose partial total is a value and its index."""
    shape, axes = call.shapes[0] or (), call.options["axis"]
    indices = Layout.contiguous(tuple(n if axis in axes else 1 for axis, n in enumerate(shape)))
    macros = {"STRIDE_COUNT": 3, "ELEMENT": call.dtype.name}
    program = Program(device.runtime, "argmax.cl", compute_dtype(call.dtype), macros)

    @cache_geometry
    def get_schedule(x_strides: tuple[int, ...], out_strides: tuple[int, ...]) -> _Schedule:
        out = Layout(call.result_shape, out_strides)
        if not call.options["keepdims"]:
            out = out.indexed(tuple(None if a in axes else slice(None) for a in range(len(shape))))
        loop_nests = loops_over(shape, [Layout(shape, x_strides), indices, out], axes)
        return _create_schedule(device.runtime, "compute_argmax", loop_nests, 3, [2], reduces=True)

    def bind_arguments(x: DeviceArray, *arguments: Any) -> Callable[[], None]:
        out = arguments[-1]
        schedule = get_schedule(x.layout.strides, out.layout.strides)
        return schedule.bind_stages(device, program, pack_arrays(x, out))

    return BindableKernel(bind_arguments)
