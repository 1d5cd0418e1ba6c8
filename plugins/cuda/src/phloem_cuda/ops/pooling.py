"""Pooling and its gradient: csrc/pool.cu and pool_grad.cu."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import phloem as ph
from phloem.plugin import Call, Kernel, ceil_div
from phloem_cuda.codegen.plan import (
    LaunchPlan,
    Macros,
    count_iterations,
    exceeds_index32,
    get_element_macros,
    get_vector_width,
    make_flat_step,
    make_grid,
    pack_geometry,
)
from phloem_cuda.runtime.kernel import ContiguousKernel

MAX_UNROLLED_TAPS = 32
"""Loops over a larger window are not unrolled."""
MAX_TILE_SIZE = 32
PREFERRED_TILE_SIZE = 16
STRIP = 4


class Axis(NamedTuple):
    """As in window.cuh."""

    inputs: int
    outputs: int
    window: int
    stride: int
    dilation: int
    before: int
    low: int
    high: int

    @classmethod
    def make_identity(cls, length: int) -> "Axis":
        """An axis that is not pooled."""
        return cls(length, length, 1, 1, 1, 0, 0, length)

    @property
    def span(self) -> int:
        """The distance from a window's first tap to its last."""
        return (self.window - 1) * self.dilation

    def count_windows(self, extent: int) -> int:
        """How many windows overlap a tile of `extent` inputs."""
        return (
            (self.before + extent - 1) // self.stride + (self.span - self.before) // self.stride + 1
        )


def prepare_pooling(call: Call) -> Kernel:
    """The kernel of max or average pooling, or of its gradient."""
    return ContiguousKernel(
        _plan_channels_first, call, _plan_channels_last if len(call.result_shape) < 5 else None
    )


def _plan_channels_first(call: Call, misalignments: Sequence[int]) -> LaunchPlan:
    return _plan_pooling(call, math.prod(call.result_shape[:2]), _get_axes(call), misalignments)


def _plan_channels_last(call: Call, misalignments: Sequence[int]) -> LaunchPlan:
    batch, channels = call.result_shape[:2]
    return _plan_pooling(
        call, batch, [*_get_axes(call), Axis.make_identity(channels)], misalignments
    )


def _plan_pooling(
    call: Call, planes: int, axes: list[Axis], misalignments: Sequence[int]
) -> LaunchPlan:
    while len(axes) < 3:
        planes, axes = 1, [Axis.make_identity(planes), *axes]
    gradient, is_max = len(call.shapes) == 2, call.op in (ph.max_pool.op, ph.max_pool_grad.op)
    taps = math.prod(axis.window for axis in axes)
    strides = tuple(axis.stride for axis in axes)
    static_window = (
        taps <= MAX_UNROLLED_TAPS
        and max(math.prod(strides), *(axis.span for axis in axes)) <= MAX_TILE_SIZE
        and (not gradient or _count_windows(axes, strides) <= MAX_UNROLLED_TAPS)
    )
    outputs = planes * math.prod(axis.outputs for axis in axes)
    inputs = planes * math.prod(axis.inputs for axis in axes)
    max_offsets = (axis.outputs * axis.stride + 2 * axis.span + axis.dilation for axis in axes)
    index64 = exceeds_index32(inputs, outputs, taps, *max_offsets)
    tap_index_bytes = 1 if taps <= 256 else 8 if index64 else 4
    macros: Macros = {
        **get_element_macros(call.dtype),
        "MAX": is_max,
        "GRADIENT": gradient,
        "STATIC_WINDOW": static_window,
        "TAP_INDEX": f"uint{8 * tap_index_bytes}",
        "INDEX64": index64,
    }
    if static_window:
        for name in ("window", "stride", "dilation", "before"):
            macros[name.upper()] = _format_list([getattr(axis, name) for axis in axes])

    depth, height, width = axes
    strip = STRIP if static_window and (depth.window == 1 or width.window == 1) else 1
    strips = make_grid(planes, depth.outputs, ceil_div(height.outputs, strip), width.outputs)
    vector_width = get_vector_width(call.dtype, width.inputs, misalignments[-1:])
    tile, vector_width = _choose_tile(axes, vector_width) if static_window else ((1, 1, 1), 1)
    tiles = make_grid(planes, *(ceil_div(a.inputs, n) for a, n in zip(axes, tile, strict=True)))
    steps = []
    if is_max or not gradient:
        steps.append(make_flat_step("pool.cu", count_iterations(strips), macros | {"STRIP": strip}))
    if gradient:
        macros |= {"TILE": _format_list(tile), "WIDTH": vector_width}
        steps.append(make_flat_step("pool_grad.cu", count_iterations(tiles), macros))
    return LaunchPlan(
        tuple(steps),
        "Q" * (len(call.shapes) + 1),
        pack_geometry([strips, tiles], [number for axis in axes for number in axis], index64),
        outputs * tap_index_bytes if is_max and gradient else 0,
    )


def _get_axes(call: Call) -> list[Axis]:
    padding_counts = call.options.get("count_include_pad", False)
    axes = []
    for length, size, stride, dilation, before, after, outputs in call.options["windows"]:
        counted = (-before, length + after) if padding_counts else (0, length)
        axes.append(Axis(length, outputs, size, stride, dilation, before, *counted))
    return axes


def _count_windows(axes: Sequence[Axis], tile: Sequence[int]) -> int:
    return math.prod(axis.count_windows(extent) for axis, extent in zip(axes, tile, strict=True))


def _choose_tile(axes: Sequence[Axis], vector_width: int) -> tuple[tuple[int, int, int], int]:
    """A thread's tile of inputs, and the largest width up to `vector_width` that divides it."""
    depth, height, width = (axis.stride for axis in axes)

    def fits_registers(tile: tuple[int, int, int], max_size: int) -> bool:
        return math.prod(tile) <= max_size and _count_windows(axes, tile) <= MAX_UNROLLED_TAPS

    while vector_width > 1 and not fits_registers(
        (depth, height, math.lcm(width, vector_width)), MAX_TILE_SIZE
    ):
        vector_width //= 2
    width = math.lcm(width, vector_width)
    while height < STRIP and fits_registers(
        (depth, 2 * height, width), PREFERRED_TILE_SIZE * max(vector_width // 4, 1)
    ):
        height *= 2
    return (depth, height, width), vector_width


def _format_list(values: Sequence[int]) -> str:
    return ", ".join(map(str, values))
