"""Generates the pooling tasks: one pass for each axis, over one tile of one group of planes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import phloem
from phloem.plugin import Op
from phloem_simd.codegen.ir import Type, Value
from phloem_simd.codegen.vectors import Format
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.plane_tiles import (
    Box,
    PlaneGroup,
    PlaneLayout,
    Tile,
    iterate_plane_groups,
    split_item,
)
from phloem_simd.kernels.pooling import passes
from phloem_simd.kernels.pooling.axis import Axis, WindowClass
from phloem_simd.runtime.scratch import acquire_scratch
from phloem_simd.runtime.task_abi import CompiledTask, Task

Pass: TypeAlias = Callable[[Tile, Tile, Box], None]
"""Takes a source, a target, and the box of the target to fill."""


@cache_kernel
def compile_kernel(
    op: Op, layout: PlaneLayout, window_classes: tuple[WindowClass, ...]
) -> CompiledTask:
    """Compile the task of the pooling op or gradient `op`."""
    task = Task(layout.format, (False,) * (len(layout.accesses) - 1))
    task.arrays[-1] = task.arrays[-1].as_pointer(layout.get_array_format(-1).stored)
    axes = [Axis(task, index, window_class) for index, window_class in enumerate(window_classes)]
    is_mean = (op.forward or op) is phloem.avg_pool.op
    with acquire_scratch(task) as scratch, task.code.for_range(task.first, task.last) as item:
        steps, groups = locate_tile(task, layout, axes, scratch, item)
        for group in groups:
            generator = _TileGenerator(group, layout.format, axes, task.load_field("band_height"))
            if op.forward:
                generator.emit_backward(steps, is_mean)
            elif op is phloem.max_pool_with_indices.op:
                generator.emit_forward_with_indices(steps)
            else:
                generator.emit_forward(steps, passes.emit_mean if is_mean else passes.emit_max)
    return task.compile()


def locate_tile(
    task: Task, layout: PlaneLayout, axes: Sequence[Axis], scratch: Value, item: Value
) -> tuple[Box, Iterator[PlaneGroup]]:
    """Return the steps of the tile that `item` covers, and the loop over its plane groups."""
    chunk, index = split_item(task, item)
    tiles: list[Value] = []
    for axis in reversed(axes):
        tiles.insert(0, index % axis.load_field("tile_count"))
        index //= axis.load_field("tile_count")
    tiles[0], plane_count = _resolve_strips(task, tiles[0])
    sizes = [axis.load_field("tile_steps") for axis in axes]
    steps = [(tile * size, (tile + 1) * size) for tile, size in zip(tiles, sizes, strict=True)]
    return steps, iterate_plane_groups(task, layout, scratch, chunk, index, plane_count)


def get_forward_boxes(axes: Sequence[Axis], steps: Box) -> tuple[Box, Box]:
    """Return the inputs that the windows in `steps` read, and those windows."""
    outputs = [(steps[a.index][0], steps[a.index][1].min(a.outputs)) for a in axes]
    return _get_inputs(axes, outputs), outputs


def _get_inputs(axes: Sequence[Axis], outputs: Box) -> Box:
    return [axis.clip_range(*axis.get_receptive_field(*outputs[axis.index])) for axis in axes]


def get_backward_boxes(axes: Sequence[Axis], steps: Box) -> tuple[Box, Box]:
    """Return the inputs in `steps`, and all windows that may read them."""
    inputs, outputs = [], []
    for axis, (start, stop) in zip(axes, steps, strict=True):
        inputs.append(axis.clip_range(*map(axis.get_window_start, (start, stop))))
        first = (start - axis.load_field("overlaps")).max(0)
        outputs.append((first, stop.min(axis.outputs).max(first)))
    return inputs, outputs


def _resolve_strips(task: Task, index: Value) -> tuple[Value, Value]:
    """Return the tile along the first axis that `index` denotes, and the lane loop's length.

    With few planes, the lanes hold consecutive interior tiles of one plane instead. No window of an
    interior tile touches an edge, so all have the geometry of the first, shifted.
    """
    start, stop = task.load_field("interior_start"), task.load_field("interior_stop")
    group_size = task.load_field("strips_per_group")
    group_count, offset = task.load_field("strip_group_count"), index - start
    is_interior = (offset >= 0) & (offset < group_count)
    tile = (offset < 0).select(
        index, is_interior.select(start + offset * group_size, stop + offset - group_count)
    )
    return tile, is_interior.select((stop - tile).min(group_size), task.load_field("plane_count"))


class _TileGenerator:
    def __init__(
        self, group: PlaneGroup, format: Format, axes: Sequence[Axis], band_height: Value
    ) -> None:
        self._group, self._format, self._axes, self._band_height = group, format, axes, band_height

    def emit_forward(self, steps: Box, emit_pass: Callable[[Axis, Tile, Tile, Box], None]) -> None:
        """Compute the windows in `steps`."""
        inputs, outputs = get_forward_boxes(self._axes, steps)
        with self._group.write_tile(outputs) as result:
            boxes = _list_pass_boxes(inputs, outputs)[1:-1]
            targets = [result, *map(self._group.allocate_tile, boxes)]
            axis_passes = [partial(emit_pass, axis) for axis in self._axes]
            self._emit_reduction(axis_passes, targets, inputs, outputs)

    def emit_forward_with_indices(self, steps: Box) -> None:
        """Compute the maxima of the windows in `steps`, and their tap indices."""
        inputs, outputs = get_forward_boxes(self._axes, steps)
        group, boxes = self._group, _list_pass_boxes(inputs, outputs)[1:-1]
        with group.write_tile(outputs, 1) as maxima, group.write_tile(outputs, 2) as indices:
            taps = [indices, *map(group.allocate_tile, boxes)]
            axis_passes: list[Pass] = []
            tap_stride, source_taps = steps[0][0].constant_like(1), None
            for axis, target_taps in zip(self._axes[::-1], taps[::-1], strict=True):
                axis_passes.insert(
                    0,
                    partial(passes.emit_max_with_taps, axis, tap_stride, source_taps, target_taps),
                )
                tap_stride, source_taps = tap_stride * axis.get_size(), target_taps
            targets = [maxima, *map(group.allocate_tile, boxes)]
            self._emit_reduction(axis_passes, targets, inputs, outputs)

    def emit_backward(self, steps: Box, is_mean: bool) -> None:
        """Compute the gradient of the inputs in `steps`, from all windows that read them."""
        inputs, outputs = get_backward_boxes(self._axes, steps)
        *outer_passes, last_pass = (
            self._prepare_mean_gradient(outputs)
            if is_mean
            else self._prepare_max_gradient(inputs, outputs)
        )
        source = self._group.read_tile(1, outputs)
        for emit_pass, box in zip(
            outer_passes, _list_pass_boxes(inputs, outputs)[1:], strict=False
        ):
            emit_pass(source, source := self._group.allocate_tile(box), box)
        for band in self._group.iterate_bands(-1, inputs, self._band_height):
            with self._group.write_tile(band) as result:
                last_pass(source, result, band)

    def _emit_reduction(
        self, axis_passes: Sequence[Pass], targets: Sequence[Tile], inputs: Box, outputs: Box
    ) -> None:
        """Reduce x, the last axis first, so that a tie resolves to the first tap in C order."""
        for band in self._group.iterate_bands(0, inputs, self._band_height):
            axis_passes[-1](self._group.read_tile(0, band), targets[-1], [*band[:-1], outputs[-1]])
        boxes = _list_pass_boxes(inputs, outputs)
        for axis in reversed(range(len(axis_passes) - 1)):
            axis_passes[axis](targets[axis + 1], targets[axis], boxes[axis])

    def _prepare_max_gradient(self, inputs: Box, outputs: Box) -> list[Pass]:
        """Find the argmax along each axis, and return the passes that route gradients by them."""
        pairs = zip(_get_inputs(self._axes, outputs), inputs, strict=True)
        field = [(a[0].min(b[0]), a[1].max(b[1])) for a, b in pairs]
        integer = Type(f"i{self._format.computed.bits}")
        boxes = _list_pass_boxes(field, outputs)[:-1]
        indices = [self._group.allocate_tile(b, Format("indices", integer, integer)) for b in boxes]
        axes_and_indices = list(zip(self._axes, indices, strict=True))
        argmax_passes = [partial(passes.emit_argmax, *pair) for pair in axes_and_indices]
        maxima = list(map(self._group.allocate_tile, boxes))
        self._emit_reduction(argmax_passes, maxima, field, outputs)
        return [partial(passes.emit_max_gradient, *pair) for pair in axes_and_indices]

    def _prepare_mean_gradient(self, outputs: Box) -> list[Pass]:
        """Tabulate each window's weight, and return the passes that distribute gradients."""
        gradient_passes: list[Pass] = []
        for axis, (start, stop) in zip(self._axes, outputs, strict=True):
            weights = self._group.allocate_elements(self._format.working, stop - start)
            weights = weights.offset_by(-start)
            with self._group.code.for_range(start, stop) as window:
                weights[window] = 1 / axis.get_divisor(window).convert_to(self._format.computed)
            gradient_passes.append(partial(passes.emit_mean_gradient, axis, weights))
        return gradient_passes


def _list_pass_boxes(inputs: Box, outputs: Box) -> list[Box]:
    """Return the boxes from `outputs` to `inputs`. In box `i`, axes before `i` are not pooled."""
    return [inputs[:axis] + outputs[axis:] for axis in range(len(inputs) + 1)]
