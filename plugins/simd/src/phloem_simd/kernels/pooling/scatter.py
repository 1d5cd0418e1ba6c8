"""The scalar kernel of `max_pool_grad_from_indices`: a scatter-add, for any window.

A tile of one plane is accumulated in scratch space that includes the padding and the halo, so no
tap needs a bounds check. A table gives each tap's offset.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from phloem_simd.codegen.ir import I64, Value, Variable
from phloem_simd.codegen.vectors import Format
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.plane_tiles import (
    Box,
    PlaneLayout,
    Tile,
    copy_plane,
    fill_elements,
    iterate_positions,
)
from phloem_simd.kernels.pooling.axis import Axis, WindowClass
from phloem_simd.kernels.pooling.generator import get_backward_boxes, locate_tile
from phloem_simd.runtime.scratch import acquire_scratch
from phloem_simd.runtime.task_abi import CompiledTask, Task

_SCALAR_UNROLL = 4


class _TapTable(NamedTuple):
    offsets: Value
    """Each tap's offset from its window's first tap, in C order."""
    last: Value


@cache_kernel
def compile_scatter(layout: PlaneLayout, sum_format: Format, rank: int) -> CompiledTask:
    """Compile the task for a `layout` of one lane. Its arrays are dy, the indices and dx."""
    task = Task(layout.format, (False, False))
    task.arrays[1] = task.arrays[1].as_pointer(layout.get_array_format(1).stored)
    axes = [Axis(task, index, WindowClass(0, 0, True, False)) for index in range(rank)]
    strides = [axis.load_field("accumulator_stride") for axis in axes]
    with acquire_scratch(task) as scratch:
        taps = _fill_tap_table(axes, strides, scratch.as_pointer(I64))
        buffer = scratch.offset_by(task.load_field("table_bytes"))
        buffer = buffer.as_pointer(sum_format.stored)
        with task.code.for_range(task.first, task.last) as item:
            steps, groups = locate_tile(task, layout, axes, scratch, item)
            inputs, outputs = get_backward_boxes(axes, steps)
            corner = [axis.get_window_start(outputs[axis.index][0]) for axis in axes]
            sums = Tile(buffer, sum_format, strides, layout.lanes)
            sums = replace(sums, origin=sums.get_address([-start for start in corner]))
            for group in groups:
                fill_elements(buffer, task.load_field("accumulator_count"), sums.format, 0)
                dy, indices = group.read_tile(0, outputs), group.read_tile(1, outputs)
                _scatter_gradients(axes, outputs, dy, indices, sums, taps)
                with group.write_tile(inputs) as dx:
                    copy_plane(sums, dx, inputs)
    return task.compile()


def _fill_tap_table(axes: Sequence[Axis], strides: Sequence[Value], table: Value) -> _TapTable:
    count = Variable(table.code.make_constant(I64, 0))
    for tap in iterate_positions([(count.value.constant_like(0), a.get_size()) for a in axes]):
        terms = [tap[a.index] * a.load_field("dilation") * strides[a.index] for a in axes]
        table[count.value] = reduce(add, terms)
        count.value += 1
    return _TapTable(table, count.value - 1)


def _scatter_gradients(
    axes: Sequence[Axis], outputs: Box, dy: Tile, indices: Tile, sums: Tile, taps: _TapTable
) -> None:
    """Add each window's gradient to its selected tap.

    The addresses of several windows are computed before the first store, so that no load has to be
    speculated past a store whose address is unknown.
    """
    code, (start, stop) = sums.origin.code, outputs[-1]
    strides = (dy.strides[-1], indices.strides[-1], axes[-1].stride)
    unrolled_stop = stop - ((stop - start) & (_SCALAR_UNROLL - 1))
    for row in iterate_positions(outputs[:-1]):
        first = [*row, start]
        corner = [axis.get_window_start(first[axis.index]) for axis in axes]
        addresses = dy.get_address(first), indices.get_address(first), sums.get_address(corner)
        dy_pointer, index_pointer, sum_pointer = pointers = list(map(Variable, addresses))
        for bounds in (start, unrolled_stop, _SCALAR_UNROLL), (unrolled_stop, stop, 1):
            with code.for_range(*bounds):
                updates = []
                for _ in range(bounds[2]):
                    # Clamped, because another thread may change the indices after core's check.
                    tap = index_pointer.value.load().convert_to(I64, signed=False)
                    offset = taps.offsets[tap.call_intrinsic("umin", taps.last)]
                    gradient = dy.format.widen_stored(dy_pointer.value.load(1)).get_lane(0)
                    updates.append((sum_pointer.value.offset_by(offset), gradient))
                    for pointer, stride in zip(pointers, strides, strict=True):
                        pointer.value = pointer.value.offset_by(stride)
                for target, gradient in updates:
                    target.store(target.load() + gradient.convert_to(sums.format.computed))
