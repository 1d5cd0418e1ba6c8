"""`max_pool_with_indices` for small windows, vectorised along a contiguous last axis.

All taps are unrolled, and nothing is transposed. If windows reach into the padding, a tile of x is
first copied into a buffer that has a border of -inf.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add

from phloem_simd.codegen.block_transpose import iterate_overlapping_blocks
from phloem_simd.codegen.ir import I1, I32, Value, Variable
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.plane_tiles import (
    Box,
    PlaneLayout,
    Tile,
    copy_plane,
    fill_tile,
    iterate_positions,
)
from phloem_simd.kernels.pooling.axis import Axis, WindowClass
from phloem_simd.kernels.pooling.generator import get_forward_boxes, locate_tile
from phloem_simd.runtime.scratch import acquire_scratch
from phloem_simd.runtime.task_abi import CompiledTask, Task


@cache_kernel
def compile_row_argmax(
    layout: PlaneLayout, window_classes: tuple[WindowClass, ...], lanes: int, is_padded: bool
) -> CompiledTask:
    """Compile the task for a `layout` of one lane. Its arrays are x, the maxima and the indices.

    A tile must span whole rows, of at least `lanes` windows.
    """
    task = Task(layout.format, (False, False))
    task.arrays[-1] = task.arrays[-1].as_pointer(layout.get_array_format(-1).stored)
    code, axes = task.code, [Axis(task, *pair) for pair in enumerate(window_classes)]
    with acquire_scratch(task) as scratch, code.for_range(task.first, task.last) as item:
        steps, groups = locate_tile(task, layout, axes, scratch, item)
        inputs, outputs = get_forward_boxes(axes, steps)
        padded_box = [axis.get_receptive_field(*outputs[axis.index]) for axis in axes]
        has_border = Variable(code.make_constant(I1, 0))
        for group in groups:
            x = group.read_tile(0, inputs)
            if is_padded:
                buffer = group.allocate_tile(padded_box)
                with code.if_then(~has_border.value):  # every plane of the item reuses it
                    fill_tile(buffer, padded_box, -math.inf)
                    has_border.value = 1
                copy_plane(x, buffer, inputs)
                x = buffer
            with group.write_tile(outputs, 1) as maxima, group.write_tile(outputs, 2) as indices:
                _emit_rows(axes, outputs, replace(x, lanes=lanes), (maxima, indices), is_padded)
    return task.compile()


def _emit_rows(
    axes: Sequence[Axis], outputs: Box, x: Tile, targets: Sequence[Tile], is_padded: bool
) -> None:
    zero, sizes = outputs[-1][0].constant_like(0), [axis.window_class.size for axis in axes]
    stride = axes[-1].window_class.stride
    order = _get_lane_order(x, stride)
    for row in iterate_positions(outputs[:-1]):
        corner = list(map(Axis.get_window_start, axes, [*row, zero]))
        tap_rows = [
            x.get_address([start + tap for start, tap in zip(corner, (*taps, 0), strict=True)])
            for taps in itertools.product(*map(range, sizes[:-1]))
        ]
        target_rows = [target.get_address([*row, zero]) for target in targets]
        for column in iterate_overlapping_blocks(*outputs[-1], x.lanes):
            values = [
                _load_tap(x, tap_row.offset_by(column * stride).offset_by(tap), stride, order)
                for tap_row in tap_rows
                for tap in range(sizes[-1])
            ]
            first_tap = values[0].constant_like(0)
            if is_padded:
                first_tap = _get_first_input_tap(axes, corner, column, order)
            results = _find_argmax(values, first_tap.convert_to(x.format.computed))
            for target, address, result in zip(targets, target_rows, results, strict=True):
                ordered = result.shuffle([order.index(lane) for lane in range(x.lanes)])
                target.store_vector(address.offset_by(column), ordered)


def _get_lane_order(x: Tile, stride: int) -> list[int]:
    """Return each lane's window. At stride 2, no shuffle may cross a 128-bit boundary."""
    if stride == 1:
        return list(range(x.lanes))
    half, step = x.lanes // 2, 64 // x.format.computed.bits
    return sorted(range(x.lanes), key=lambda window: (window % half // step, window))


def _load_tap(x: Tile, address: Value, stride: int, order: Sequence[int]) -> Value:
    """At stride 2, the second load ends on the last element that is needed."""
    first = x.load_vector(address)
    if stride == 1:
        return first
    second = x.load_vector(address.offset_by(x.lanes - 1))
    return first.shuffle([2 * window + (2 * window >= x.lanes) for window in order], second)


def _find_argmax(values: Sequence[Value], first_tap: Value) -> tuple[Value, Value]:
    """Return the first maximum or NaN and its index, which is `first_tap` if all are -inf."""
    maximum, argmax = Variable(values[0]), Variable(first_tap)
    for index, value in enumerate(values[1:], 1):
        argmax.value = (maximum.value < value).select(index, argmax.value)
        maximum.value = maximum.value.max(value)
    checksum = reduce(add, values)
    with first_tap.code.if_then((checksum != checksum).reduce_any()):
        for index, value in reversed(list(enumerate(values))):
            is_nan = value != value
            maximum.value = is_nan.select(value, maximum.value)
            argmax.value = is_nan.select(index, argmax.value)
    return maximum.value, argmax.value


def _get_first_input_tap(
    axes: Sequence[Axis], corner: Sequence[Value], column: Value, order: Sequence[int]
) -> Value:
    """Return the first tap outside the padding, for the windows `column + order` of a row."""
    index = column.constant_like(0)
    for axis, next_axis in itertools.pairwise(axes):
        index = (index + (-corner[axis.index]).max(0)) * next_axis.window_class.size
    stride = axes[-1].window_class.stride
    starts = column.code.make_vector(I32, [window * stride for window in order])
    starts += axes[-1].get_window_start(column).convert_to(I32)
    return (-starts).max(0) + index.convert_to(I32)
