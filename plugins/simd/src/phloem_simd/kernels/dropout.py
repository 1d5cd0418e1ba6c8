"""Dropout. An item generates random words for a patch in C order, and reads them in any order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phloem import philox
from phloem.plugin import Backend, Call, Kernel, Shape, bounded_cache, round_up
from phloem_simd.codegen.casting import get_raw_format
from phloem_simd.codegen.ir import I8, I32, I64, PTR, Value
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import (
    Format,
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
    Step,
    call_compiler,
    measure_launch,
)
from phloem_simd.runtime.task_abi import CompiledTask, Task, get_trip_count, split_innermost

_PATCH_WORDS = 4096
_MAX_WIDTH, _MAX_TRANSPOSED_WIDTH = 2048, 64
_LOW_32_BITS = 2**32 - 1


def prepare_kernel(call: Call, backend: Backend) -> Kernel:
    """Return a kernel that derives the task's numbers from `p` and `seed`."""
    return _DropoutKernel(call.result_shape, get_format(call.dtype))


class _DropoutKernel(CompiledKernel):
    def __init__(self, shape: Shape, format: Format) -> None:
        self._shape, self._format = shape, format

    def get_steps(self, arguments: Sequence[Any]) -> Sequence[Step]:
        x, p, seed, *outputs = arguments
        # Numbers reach a task as float64, which holds only half of a seed exactly.
        numbers = 1 / (1 - p or 1), philox.threshold(p), seed & _LOW_32_BITS, seed >> 32
        launch = _get_launch(self._shape, self._format, *[array.strides for array in (x, *outputs)])
        return [(launch, x, *numbers, *outputs)]


def _get_words_per_iteration() -> int:
    return get_isa().vector_bytes  # two registers of 64-bit counters, each of which gives 4 words


@bounded_cache(LAUNCH_BUDGET, measure_launch)
def _get_launch(*layout: Any) -> bytes:
    return call_compiler(_plan_launch, *layout)


def _plan_launch(shape: Shape, format: Format, *strides: Shape) -> bytes:
    """`strides` are those of x, the result, and the mask if there is one.

    An element's index in C order is its offset in one more, virtual array.
    """
    index_strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    element_strides = [
        loop_nest.to_element_strides(shape, byte_strides, itemsize)
        for byte_strides, itemsize in zip(strides, (format.size, format.size, 1), strict=False)
    ]
    nest = loop_nest.merge_loops(loop_nest.make_axis_loops(shape, *element_strides, index_strides))
    outer, columns = split_innermost(nest, len(strides) + 1)
    outer, rows = split_innermost(
        sorted(outer, key=lambda loop: -abs(loop.strides[1])), len(strides) + 1
    )
    is_transposed = rows.length > 1 and abs(rows.strides[1]) < abs(columns.strides[1])
    width = min(columns.length, _MAX_TRANSPOSED_WIDTH if is_transposed else _MAX_WIDTH)
    pitch = round_up(width + 3, _get_words_per_iteration())
    height = _PATCH_WORDS // pitch
    fields, item_count = loop_nest.partition_into_patches(
        outer, rows, columns, height & -16 or height, width
    )
    stride_kinds = tuple(
        map(StrideKind.from_stride, (rows if is_transposed else columns).strides[:-1])
    )
    return _compile_kernel(format, stride_kinds, is_transposed).pack_launch(
        fields | {"pitch": pitch}, item_count, work=40 * get_trip_count(nest)
    )


def _emit_philox(counters: Value, keys: Sequence[Value]) -> Value:
    """Return the four words of each counter. During the rounds a word occupies a 64-bit lane."""
    a, b, c, d = counters, counters >> 32, counters.constant_like(0), counters.constant_like(0)
    for _ in range(philox.ROUNDS):
        first = (a & _LOW_32_BITS) * philox.MULTIPLIERS[0]
        second = (c & _LOW_32_BITS) * philox.MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ keys[0], second, first >> 32 ^ d ^ keys[1], first
        keys = [key + step for key, step in zip(keys, philox.KEY_STEPS, strict=True)]
    lanes = counters.type.lanes
    interleaved = [lane + half for lane in range(lanes) for half in (0, lanes)]
    low, high = a & _LOW_32_BITS | b << 32, c & _LOW_32_BITS | d << 32
    return low.shuffle(interleaved, high).bitcast_to(I32(4 * lanes))


@cache_kernel
def _compile_kernel(
    format: Format, stride_kinds: tuple[StrideKind, ...], is_transposed: bool
) -> CompiledTask:
    has_mask = len(stride_kinds) == 3
    formats = [format, format, *[get_raw_format(np.dtype(np.uint8))] * has_mask]
    task = Task(get_format(np.dtype(np.float64)), [False, *[True] * 4, *[False] * has_mask])
    code, word_count = task.code, _get_words_per_iteration()
    task.arrays = [
        *(array.as_pointer(formats[i].stored) for i, array in enumerate(task.arrays)),
        code.make_constant(PTR, 0).as_pointer(I8),
    ]
    scale = task.numbers[1].convert_to(format.computed)
    threshold, *keys = (task.numbers[index].convert_to(I64) for index in (2, 3, 4))
    signed_threshold = (threshold - 2**31).convert_to(I32)  # integer comparisons are signed
    row_strides, column_strides = task.load_loop("rows")[1], task.load_loop("columns")[1]
    pitch = task.load_field("pitch")
    buffer = code.allocate_stack(I32, _PATCH_WORDS + 16).offset_by(16)

    for patch in loop_nest.iterate_patches(task):
        # A row that starts inside a Philox block also writes to the padding of the row before.
        with code.for_range(0, patch.height) as row:
            start = patch.corners[-1].convert_to(I64) + row * row_strides[-1]
            with code.for_range(0 - (start & 3), patch.width, word_count) as column:
                counters = code.make_vector(I64, range(word_count // 4)) + ((start + column) >> 2)
                buffer.offset_by(row * pitch + column).store(_emit_philox(counters, keys))

        line_count, line_length, outer_strides, inner_strides = (
            (patch.width, patch.height, column_strides, row_strides)
            if is_transposed
            else (patch.height, patch.width, row_strides, column_strides)
        )
        with code.for_range(0, line_count) as line:
            x, out, *mask = (
                StridedPointer(
                    patch.corners[i].offset_by(line * outer_strides[i]),
                    formats[i],
                    kind,
                    inner_strides[i],
                )
                for i, kind in enumerate(stride_kinds)
            )
            word_format = get_raw_format(np.dtype(np.uint32))
            words = StridedPointer(buffer.offset_by(line * pitch), word_format)
            if is_transposed:
                words = StridedPointer(buffer.offset_by(line), word_format, StrideKind.ANY, pitch)
            unroll = choose_unroll((*stride_kinds, words.stride_kind))
            for span in iterate_spans(code, 0, line_length, format.lanes, unroll):
                is_kept = (words.load(span) ^ 1 << 31) >= signed_threshold
                is_kept &= threshold <= _LOW_32_BITS
                out.store(span, is_kept.select(x.load(span) * scale, 0))
                if has_mask:
                    mask[0].store(span, is_kept.convert_to(I8, signed=False))
    return task.compile()
