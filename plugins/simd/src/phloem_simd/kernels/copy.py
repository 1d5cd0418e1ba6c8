"""The ops that only move elements, built from one strided, converting copy."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

import phloem as ph
from phloem.plugin import Backend, Call, DType, Kernel, Shape, bounded_cache, copying_kernel
from phloem_simd.codegen.block_transpose import (
    RowBlock,
    iterate_overlapping_blocks,
    transpose_block,
)
from phloem_simd.codegen.casting import convert_bits, get_raw_format
from phloem_simd.codegen.ir import I1
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import (
    StridedPointer,
    StrideKind,
    choose_unroll,
    get_format,
    iterate_spans,
)
from phloem_simd.kernels import loop_nest
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.launcher import (
    LAUNCH_BUDGET,
    CompiledKernel,
    SingleTaskKernel,
    Step,
    call_compiler,
    measure_launch,
)
from phloem_simd.runtime.task_abi import (
    NONTEMPORAL_MIN_BYTES,
    CompiledTask,
    Task,
    get_trip_count,
    split_innermost,
)

_SINGLE_COPY_OPS = {f.op for f in (ph.contiguous, ph.contiguous_grad, ph.cast, ph.cast_grad)}
_PATCH_ELEMENTS = 8192
_TRANSPOSED_PATCH_WIDTH = 64
_ALIGN_MIN_WIDTH = 512
_RECORDED_STEPS: ContextVar[list[Step]] = ContextVar("recorded_steps")


def prepare_kernel(call: Call, backend: Backend) -> Kernel | None:
    """The kernel of an op that takes several copies, or None if it takes one."""
    return None if call.op in _SINGLE_COPY_OPS else _MultiCopyKernel(call)


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """The packed launch that copies the last operand of `call` to its result."""
    source = call.dtypes[-1], tuple(strides[-2])
    target = call.result_dtype, tuple(strides[-1])
    return _build_copy(call.result_shape, *source, *target, len(strides))


class _RecordingBackend(Backend):
    """Its kernels record their steps instead of running them."""

    def prepare(self, call: Call) -> Kernel:
        kernel = SingleTaskKernel(call)
        return lambda *arguments: _RECORDED_STEPS.get().extend(kernel.get_steps(arguments))


_RECORDING_BACKEND = _RecordingBackend("simd")


def _record_copy(source: Any, target: Any) -> None:
    """Record a copy of `source`, which has the shape of `target` or is 0-d."""
    strides = source.strides or (0,) * target.ndim
    launch = _get_copy(target.shape, source.dtype, strides, target.dtype, target.strides, 2)
    _RECORDED_STEPS.get().append((launch, source, target))


class _MultiCopyKernel(CompiledKernel):
    """Records the copies of core's `copying_kernel`, so that they run in one compiled call."""

    def __init__(self, call: Call) -> None:
        self._record_steps = copying_kernel(call, _RECORDING_BACKEND, _record_copy)

    def get_steps(self, arguments: Sequence[Any]) -> Sequence[Step]:
        steps: list[Step] = []
        token = _RECORDED_STEPS.set(steps)
        try:
            self._record_steps(*arguments)
        finally:
            _RECORDED_STEPS.reset(token)
        return steps


@bounded_cache(LAUNCH_BUDGET, measure_launch)
def _get_copy(*layout: Any) -> bytes:
    return call_compiler(_build_copy, *layout)


def _get_lane_count(*dtypes: DType) -> int:
    return get_isa().vector_bytes // max(4, *(dtype.itemsize for dtype in dtypes))


def _build_copy(
    shape: Shape,
    source: DType,
    source_strides: Shape,
    target: DType,
    target_strides: Shape,
    array_count: int,
) -> bytes:
    """The source and the target are the last two of the task's `array_count` arrays."""
    strides = [loop_nest.to_element_strides(shape, source_strides, source.itemsize)]
    strides *= array_count - 1
    strides.append(loop_nest.to_element_strides(shape, target_strides, target.itemsize))
    nest = loop_nest.merge_loops(loop_nest.make_axis_loops(shape, *strides))
    outer, columns = split_innermost(nest, array_count)
    read, write = map(StrideKind.from_stride, columns.strides[-2:])
    if read is StrideKind.ANY:  # so that a patch uses all of the source's cache lines
        outer.sort(key=lambda loop: loop.strides[0] == 1)
    outer, rows = split_innermost(outer, array_count)
    transposed = (read, write, rows.strides[0]) == (StrideKind.ANY, StrideKind.ONE, 1)
    transposed &= 4 * rows.length > _get_lane_count(source, target)
    if source == target:  # dtypes of one size share a kernel
        source = target = np.dtype(f"u{source.itemsize}")
    width = min(columns.length, _TRANSPOSED_PATCH_WIDTH if transposed else _PATCH_ELEMENTS)
    height = _PATCH_ELEMENTS // width & -16 or 1
    fields, items = loop_nest.partition_into_patches(outer, rows, columns, height, width)
    nbytes = get_trip_count(nest) * (source.itemsize + target.itemsize)
    fields["aligned"] = aligned = width >= _ALIGN_MIN_WIDTH and write is StrideKind.ONE
    fields["streaming"] = aligned and nbytes >= NONTEMPORAL_MIN_BYTES
    if transposed:
        return _compile_transpose(source, target, array_count).pack_launch(
            fields, items, 2 * nbytes
        )
    work = nbytes * (4 if StrideKind.ANY in (read, write) else 1)
    return _compile_copy(source, target, array_count, read, write).pack_launch(fields, items, work)


def _create_task(source: DType, target: DType, array_count: int) -> Task:
    task = Task(get_format(np.dtype(np.float32)), (False,) * (array_count - 1))
    task.arrays[-2] = task.arrays[-2].as_pointer(get_raw_format(source).stored)
    task.arrays[-1] = task.arrays[-1].as_pointer(get_raw_format(target).stored)
    return task


@cache_kernel
def _compile_copy(
    source: DType, target: DType, array_count: int, read: StrideKind, write: StrideKind
) -> CompiledTask:
    task = _create_task(source, target, array_count)
    row_strides, column_strides = task.load_loop("rows")[1], task.load_loop("columns")[1]
    code, streaming = task.code, task.load_field("streaming").convert_to(I1)
    lanes, unroll = _get_lane_count(source, target), choose_unroll((read, write))
    for patch in loop_nest.iterate_patches(task):
        with code.for_range(0, patch.height) as row:
            source_row, target_row = (
                StridedPointer(
                    patch.corners[index].offset_by(row * row_strides[index]),
                    get_raw_format(dtype),
                    stride_kind,
                    column_strides[index],
                )
                for index, dtype, stride_kind in ((-2, source, read), (-1, target, write))
            )
            aligned = task.load_field("aligned").convert_to(I1)
            head = aligned.select(target_row.count_until_aligned(), 0)
            for span in iterate_spans(code, 0, patch.width, lanes, unroll, head):
                value = convert_bits(source_row.load(span), source, target)
                can_stream = span.lanes * target.itemsize >= 16
                target_row.store(span, value, streaming if can_stream else None)
    task.emit_store_fence(streaming)
    return task.compile()


@cache_kernel
def _compile_transpose(source: DType, target: DType, array_count: int) -> CompiledTask:
    """For a source whose columns are contiguous, and a target whose rows are."""
    task, side = _create_task(source, target, array_count), _get_lane_count(source, target)
    target_pitch, source_pitch = task.load_loop("rows")[1][-1], task.load_loop("columns")[1][-2]
    zero = target_pitch.constant_like(0)
    for patch in loop_nest.iterate_patches(task):
        for row in iterate_overlapping_blocks(zero, patch.height, side):
            for column in iterate_overlapping_blocks(zero, patch.width, side):
                source_corner = patch.corners[-2].offset_by(column * source_pitch + row)
                target_corner = patch.corners[-1].offset_by(row * target_pitch + column)
                source_row = StridedPointer(source_corner, get_raw_format(source))
                target_row = StridedPointer(target_corner, get_raw_format(target))
                transpose_block(
                    RowBlock(source_row, source_pitch, patch.width, patch.height),
                    RowBlock(target_row, target_pitch, patch.height, patch.width),
                    side,
                    partial(convert_bits, source=source, target=target),
                )
    return task.compile()
