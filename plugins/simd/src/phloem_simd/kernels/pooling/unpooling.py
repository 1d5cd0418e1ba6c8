"""The vectorised kernels of `max_pool_grad_from_indices`, for small windows with no dilation.

They gather. Along each axis, tap `t` of window `s - t // stride` reads input `t % stride` of step
`s`. With a constant size and stride, the terms of all inputs of a step are therefore unrolled.
The lanes hold either different planes, or consecutive steps along a contiguous last axis.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add, and_, mul
from typing import TypeAlias

from phloem.plugin import Shape
from phloem_simd.codegen.block_transpose import iterate_overlapping_blocks
from phloem_simd.codegen.ir import Value, Variable
from phloem_simd.codegen.vectors import concat_vectors
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.plane_tiles import (
    Box,
    PlaneGroup,
    PlaneLayout,
    Tile,
    copy_plane,
    fill_tile,
    iterate_positions,
)
from phloem_simd.kernels.pooling.axis import Axis, WindowClass
from phloem_simd.kernels.pooling.generator import get_backward_boxes, locate_tile
from phloem_simd.runtime.scratch import acquire_scratch
from phloem_simd.runtime.task_abi import CompiledTask, Task

_Terms: TypeAlias = dict[Shape, list[tuple[int, Shape]]]
"""For each window, by its offset from the step: its tap indices, and the input that each reads."""


@cache_kernel
def compile_unpooling(
    layout: PlaneLayout, window_classes: tuple[WindowClass, ...], row_lanes: int
) -> CompiledTask:
    """Compile the task. Its arrays are dy, the indices and dx.

    If `row_lanes` is not 0, `layout` has one lane, and vectors hold that many steps of a row. A
    tile must then span whole rows, of at least that many steps.
    """
    task = Task(layout.format, (False, False))
    task.arrays[1] = task.arrays[1].as_pointer(layout.get_array_format(1).stored)
    axes = [Axis(task, *pair) for pair in enumerate(window_classes)]
    with acquire_scratch(task) as scratch, task.code.for_range(task.first, task.last) as item:
        steps, groups = locate_tile(task, layout, axes, scratch, item)
        _, outputs = get_backward_boxes(axes, steps)
        steps = [(steps[a.index][0], steps[a.index][1].min(a.load_field("steps"))) for a in axes]
        for group in groups:
            dy, indices = group.read_tile(0, outputs), group.read_tile(1, outputs)
            if row_lanes:
                padded = _copy_with_halo(group, axes, steps, outputs, dy, indices)
                dy, indices = (replace(tile, lanes=row_lanes) for tile in padded)
                with group.write_tile(steps) as dx:
                    _gather_along_rows(axes, steps, dy, indices, dx)
                continue
            for band in group.iterate_bands(-1, steps, task.load_field("band_steps")):
                inputs, _ = get_backward_boxes(axes, band)
                with group.write_tile(inputs) as dx:
                    _gather_across_planes(axes, band, dy, indices, dx)
    return task.compile()


def _list_terms(axes: Sequence[Axis], first_phase: int = 0) -> _Terms:
    """Return the terms of a step that starts `first_phase` inputs later along the last axis."""
    classes = [axis.window_class for axis in axes]
    terms: _Terms = {}
    for index, tap in enumerate(itertools.product(*(range(c.size) for c in classes))):
        positions = (*tap[:-1], tap[-1] - first_phase)
        shift, phase = zip(*map(divmod, positions, (c.stride for c in classes)), strict=True)
        terms.setdefault(tuple(-n for n in shift), []).append((index, phase))
    return terms


def _list_phases(axes: Sequence[Axis]) -> list[Shape]:
    return list(itertools.product(*(range(axis.window_class.stride) for axis in axes)))


def _compute_offset(tile: Tile, shift: Shape) -> Value:
    offset: Value = reduce(add, map(mul, tile.strides, shift))
    return offset


def _copy_with_halo(
    group: PlaneGroup, axes: Sequence[Axis], steps: Box, outputs: Box, dy: Tile, indices: Tile
) -> tuple[Tile, Tile]:
    """Return copies of `dy` and `indices` in which every window near `steps` exists."""
    box = [(steps[a.index][0] - a.load_field("overlaps"), steps[a.index][1] + 1) for a in axes]
    padded_dy, padded_indices = group.allocate_tile(box), group.allocate_tile(box)
    fill_tile(padded_dy, box, 0)
    copy_plane(dy, padded_dy, outputs)
    copy_plane(indices, padded_indices, outputs)  # the halo's indices select a gradient of 0
    return padded_dy, padded_indices


def _gather_along_rows(axes: Sequence[Axis], steps: Box, dy: Tile, indices: Tile, dx: Tile) -> None:
    """`dy` and `indices` have a halo, and equal strides."""
    code, last_axis, stride = dx.origin.code, axes[-1], axes[-1].window_class.stride
    zero, lanes, phases = last_axis.length.constant_like(0), dy.lanes, _list_phases(axes)
    lengths = [axis.length for axis in axes]
    interleaving = [phase * lanes + lane for lane in range(lanes) for phase in range(stride)]
    for outer_step in iterate_positions(steps[:-1]):
        corner = [*map(Axis.get_window_start, axes, outer_step), zero]
        dy_row, index_row = (tile.get_address([*outer_step, zero]) for tile in (dy, indices))
        dx_row = dx.get_address(corner)
        rows = {
            phase[:-1]: (
                dx_row.offset_by(_compute_offset(dx, phase)),
                _are_in_bounds(corner, phase, phase, lengths),
            )
            for phase in phases[::stride]
        }
        for column in iterate_overlapping_blocks(zero, last_axis.length, stride * lanes):
            step = (column + last_axis.before) // stride
            for first_phase in range(stride):
                with code.if_then((column + last_axis.before) % stride == first_phase):
                    sums: dict[Shape, list[Value]] = {phase: [] for phase in phases}
                    for shift, taps in _list_terms(axes, first_phase).items():
                        offset = step + _compute_offset(dy, shift)
                        gradient = dy.load_vector(dy_row.offset_by(offset))
                        selected = indices.load_vector(index_row.offset_by(offset))
                        for index, phase in taps:
                            sums[phase].append((selected == index).select(gradient, 0))
                    zeros = [gradient.constant_like(0)]
                    for row, (address, exists) in rows.items():
                        parts = [reduce(add, sums[(*row, i)] or zeros) for i in range(stride)]
                        with code.if_then(exists):
                            value = concat_vectors(parts).shuffle(interleaving)
                            dx.store_vector(address.offset_by(column), value)


def _gather_across_planes(
    axes: Sequence[Axis], steps: Box, dy: Tile, indices: Tile, dx: Tile
) -> None:
    """A step whose windows and inputs all exist takes a path with no bounds checks."""
    code, phases, terms = dx.origin.code, _list_phases(axes), _list_terms(axes)
    dy_offsets = {shift: _compute_offset(dy, shift) for shift in terms}
    index_offsets = {shift: _compute_offset(indices, shift) for shift in terms}
    dx_offsets = {phase: _compute_offset(dx, phase) for phase in phases}
    window_counts, lengths = [axis.outputs for axis in axes], [axis.length for axis in axes]
    for step in iterate_positions(steps):
        corner = [axis.get_window_start(step[axis.index]) for axis in axes]
        dy_base, index_base = dy.get_address(step), indices.get_address(step)
        dx_base = dx.get_address(corner)
        is_interior = _are_in_bounds(step, min(terms), max(terms), window_counts)
        is_interior &= _are_in_bounds(corner, phases[0], phases[-1], lengths)
        for checks_bounds in False, True:
            with code.if_then(is_interior != checks_bounds):
                zeros = code.make_constant(dx.format.computed(dx.lanes), 0)
                sums = {phase: Variable(zeros) for phase in phases}
                for shift, taps in terms.items():
                    with code.if_then(
                        not checks_bounds or _are_in_bounds(step, shift, shift, window_counts)
                    ):
                        gradient = dy.load_vector(dy_base.offset_by(dy_offsets[shift]))
                        selected = indices.load_vector(index_base.offset_by(index_offsets[shift]))
                        for index, phase in taps:
                            sums[phase].value += (selected == index).select(gradient, 0)
                for phase, total in sums.items():
                    with code.if_then(
                        not checks_bounds or _are_in_bounds(corner, phase, phase, lengths)
                    ):
                        dx.store_vector(dx_base.offset_by(dx_offsets[phase]), total.value)


def _are_in_bounds(
    position: Sequence[Value], low: Sequence[int], high: Sequence[int], lengths: Sequence[Value]
) -> Value:
    """Return whether `position + low` and `position + high` lie in an array of `lengths`."""
    axes = zip(position, low, high, lengths, strict=True)
    return reduce(and_, [(i >= -first) & (i < length - last) for i, first, last, length in axes])
