"""Local response normalisation: `x / base ** beta`, where `base = k + scale * sum(x ** 2)`.

Each lane processes one pixel, and an item is a range of channels of some pixels. A tile is computed
in float32 first. If that may be inaccurate, as when squares overflow, it is recomputed in float64.
A float64 tile is likewise recomputed from the fourth roots of the bases.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from phloem.plugin import Call, ceil_div
from phloem_simd.codegen.ir import F64, I1, Value, Variable
from phloem_simd.codegen.math import exponential
from phloem_simd.codegen.math.floats import muladd
from phloem_simd.codegen.vectors import CACHE_LINE, Format, get_format
from phloem_simd.kernels import loop_nest
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.plane_tiles import (
    PlaneGroup,
    PlaneLayout,
    Tile,
    choose_plane_plan,
    iterate_plane_groups,
    split_item,
)
from phloem_simd.runtime.scratch import acquire_scratch, pack_launch
from phloem_simd.runtime.task_abi import CompiledTask, Task

_TILE_CHANNELS = 64
_ELEMENTS_PER_ITEM = 1 << 15
_MAX_UNROLL = 4
_MAX_FLOAT32_LOG = 14
"""The largest magnitude of the logarithm of a base, or of its power, that float32 handles."""
_RESCALE_THRESHOLD, _RESCALE_FACTOR = 2.0**900, 2.0**300
_ChannelRange: TypeAlias = tuple[Value, Value]


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """Return the launch of `call` for arrays with these byte `strides`."""
    format, shape = get_format(call.dtype), call.result_shape
    size, alpha, beta, k = (call.options[name] for name in ("size", "alpha", "beta", "k"))
    element_strides = loop_nest.get_element_strides(call, strides)
    batch, channels, *spatial = loop_nest.make_axis_loops(shape, *element_strides)
    pixel_loops = loop_nest.merge_loops([batch, *spatial])
    plan = choose_plane_plan(pixel_loops, channels, format, _MAX_UNROLL)
    lanes, scale = plan.layout.lanes, alpha / size
    before, after = (min(radius, channels.length) for radius in ((size - 1) // 2, size // 2))
    halo = before + after
    tile_channels = ceil_div(
        channels.length, ceil_div(channels.length, max(_TILE_CHANNELS, 8 * halo))
    )
    tile_count = ceil_div(channels.length, tile_channels)
    fields, item_count = plan.partition_items(max(_ELEMENTS_PER_ITEM // (tile_channels * lanes), 1))
    fields |= {
        "axis0": channels,
        "tile_channels": tile_channels,
        "tile_count": tile_count,
        "before": before,
        "after": after,
        "tries_float32": halo <= 256 and abs(beta) <= 16 and k >= 0 and 2.0**-30 < scale < 2.0**30,
        "base_is_nonnegative": min(k, alpha) >= 0,
        "max_base": _encode_float(2.0 ** (300 / max(abs(beta), 1))),
        "scale": _encode_float(scale),
        "beta": _encode_float(beta),
        "k": _encode_float(k),
    }
    loaded_channels = min(tile_channels + 2 * halo, channels.length)
    return pack_launch(
        _compile_kernel(plan.layout),
        fields,
        item_count * tile_count,
        work=math.prod(shape) * (30 + halo) * (len(strides) - 1) * format.working.size // 4,
        size=8 * (loaded_channels * lanes * 8 + CACHE_LINE),
    )


def _encode_float(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


@cache_kernel
def _compile_kernel(layout: PlaneLayout) -> CompiledTask:
    is_backward = len(layout.accesses) == 3
    task = Task(layout.format, (False,) * (1 + is_backward))
    code, (channel_count, _) = task.code, task.load_loop("axis0")
    before, after = task.load_field("before"), task.load_field("after")
    tile_channels = task.load_field("tile_channels")
    with acquire_scratch(task) as scratch, code.for_range(task.first, task.last) as item:
        chunk, index = split_item(task, item)
        start = index % task.load_field("tile_count") * tile_channels
        channels = start, (start + tile_channels).min(channel_count)
        pixel_count = task.load_loop("lane_loop")[0]
        outer_index = index // task.load_field("tile_count")
        for group in iterate_plane_groups(task, layout, scratch, chunk, outer_index, pixel_count):
            # A gradient needs the outputs that depend on its channels, and those outputs' inputs.
            outputs = _add_halo(channels, after, before, channel_count) if is_backward else channels
            operands = [group.read_tile(0, [_add_halo(outputs, before, after, channel_count)])]
            operands += [group.read_tile(1, [outputs])] if is_backward else []
            with group.write_tile([channels]) as result:
                _emit_with_fallbacks(task, group, layout, [*operands, result], channels, outputs)
    return task.compile()


def _emit_with_fallbacks(
    task: Task,
    group: PlaneGroup,
    layout: PlaneLayout,
    tiles: Sequence[Tile],
    channels: _ChannelRange,
    outputs: _ChannelRange,
) -> None:
    code, working, double = task.code, layout.format.working, get_format(np.dtype(np.float64))
    needs_float64 = Variable(code.make_constant(I1, 1))
    if working != double:
        with code.if_then(task.load_field("tries_float32") != 0):
            fast = _DirectPass(task, group, working, layout.lanes, outputs)
            fast.emit_tile(tiles, channels)
            needs_float64.value = fast.out_of_range.value.reduce_any()
    slow = _DirectPass(task, group, double, double.lanes, outputs)
    with code.if_then(needs_float64.value), code.for_range(0, layout.lanes, double.lanes) as lane:
        parts = [replace(t, origin=t.origin.offset_by(lane), lanes=double.lanes) for t in tiles]
        slow.out_of_range.value = slow.out_of_range.value.constant_like(0)
        slow.emit_tile(parts, channels)
        if working == double:
            out_of_range = slow.out_of_range.value.reduce_any()
            with code.if_then(out_of_range & (task.load_field("base_is_nonnegative") != 0)):
                _FourthRootPass(task, group, double, double.lanes, outputs).emit_tile(
                    parts, channels
                )


def _add_halo(
    channels: _ChannelRange, before: Value, after: Value, channel_count: Value
) -> _ChannelRange:
    return (channels[0] - before).max(0), (channels[1] + after).min(channel_count)


class _DirectPass:
    """Evaluates the definition in `format`. `outputs` are the forward channels that it needs."""

    def __init__(
        self, task: Task, group: PlaneGroup, format: Format, lanes: int, outputs: _ChannelRange
    ) -> None:
        self._task, self._group, self._format, self._outputs = task, group, format, outputs
        self._zero = task.code.make_constant(format.computed(lanes), 0)
        self._scale, self._beta, self._k = (
            task.load_field(name).bitcast_to(F64).convert_to(format.computed)
            for name in ("scale", "beta", "k")
        )
        self.out_of_range = Variable(task.code.make_constant(I1(lanes), 0))

    def emit_tile(self, tiles: Sequence[Tile], channels: _ChannelRange) -> None:
        """Fill `channels` of the last of `tiles`, which are (x, y) or (x, dy, dx)."""
        if len(tiles) == 2:
            self._emit_forward(*tiles, channels=channels)
        else:
            self._emit_backward(*tiles, channels=channels)

    def _emit_forward(self, x: Tile, y: Tile, *, channels: _ChannelRange) -> None:
        with self._task.code.for_range(*channels) as channel:
            value = self._load_channel(x, channel)
            result = value * self._compute_power(self._compute_base(x, channel))
            y[[channel]] = result.convert_to(y.format.computed)

    def _emit_backward(self, x: Tile, dy: Tile, dx: Tile, *, channels: _ChannelRange) -> None:
        code = self._task.code
        direct_terms, cross_terms = self._allocate_tiles(2)
        with code.for_range(*self._outputs) as channel:
            base = self._compute_base(x, channel)
            direct = self._load_channel(dy, channel) * self._compute_power(base)
            direct_terms[[channel]] = direct
            cross_terms[[channel]] = direct * self._load_channel(x, channel) / base
        factor = self._scale * self._beta * -2
        with code.for_range(*channels) as channel:
            total = Variable(self._zero)
            with code.for_range(*self._get_readers(channel)) as reader:
                total.value += cross_terms[[reader]]
            value = self._load_channel(x, channel)
            result = muladd(factor * value, total.value, direct_terms[[channel]])
            self.out_of_range.value |= ~(abs(result) < math.inf)
            dx[[channel]] = result.convert_to(dx.format.computed)

    def _allocate_tiles(self, count: int) -> list[Tile]:
        tiles = (self._group.allocate_tile([self._outputs], self._format) for _ in range(count))
        return [replace(tile, lanes=self._zero.type.lanes) for tile in tiles]

    def _load_channel(self, tile: Tile, channel: Value) -> Value:
        return tile[[channel]].convert_to(self._format.computed)

    def _get_window(
        self, channel: Value, fields: Sequence[str] = ("before", "after")
    ) -> _ChannelRange:
        """Return the channels whose squares are in the base of `channel`."""
        before, after = map(self._task.load_field, fields)
        return _add_halo((channel, channel + 1), before, after, self._task.load_loop("axis0")[0])

    def _get_readers(self, channel: Value) -> _ChannelRange:
        """Return the channels whose windows contain `channel`."""
        return self._get_window(channel, ("after", "before"))

    def _compute_base(self, x: Tile, channel: Value) -> Value:
        """Sum each window separately: a running sum would retain a large term's rounding error."""
        total = Variable(self._zero)
        with self._task.code.for_range(*self._get_window(channel)) as neighbour:
            value = self._load_channel(x, neighbour)
            total.value = muladd(value, value, total.value)
        return muladd(total.value, self._scale, self._k)

    def _compute_power(self, base: Value) -> Value:
        """Return `base ** -beta`, and update `out_of_range`."""
        if self._format.computed == F64:
            max_base = self._task.load_field("max_base").bitcast_to(F64)
            self.out_of_range.value |= ~(base < max_base) | (base * max_base < 1)
            return exponential.pow(base, (-self._beta).splat(base.type.lanes))
        log = exponential.log(base)
        self.out_of_range.value |= ~(abs(log) * abs(self._beta).max(1) < _MAX_FLOAT32_LOG)
        return exponential.exp(log * -self._beta)


class _FourthRootPass(_DirectPass):
    """Uses the fourth root of each base, which is representable where the base is not."""

    def _emit_forward(self, x: Tile, y: Tile, *, channels: _ChannelRange) -> None:
        with self._task.code.for_range(*channels) as channel:
            y[[channel]] = self._divide_by_power(x[[channel]], self._compute_root(x, channel))

    def _emit_backward(self, x: Tile, dy: Tile, dx: Tile, *, channels: _ChannelRange) -> None:
        """A second iteration scales `dy` up, so that a subnormal result is rounded only once."""
        code, factor = self._task.code, self._scale * self._beta * -2
        direct_terms, cross_terms, roots = self._allocate_tiles(3)
        with code.for_range(0, 2) as iteration:
            dy_scale = (self._zero + iteration.convert_to(F64) * _RESCALE_FACTOR).max(1)
            with code.for_range(*self._outputs) as channel:
                roots[[channel]] = root = self._compute_root(x, channel)
                direct = self._divide_by_power(dy[[channel]] * dy_scale, root)
                direct_terms[[channel]] = direct
                cross_terms[[channel]] = x[[channel]] / root / root * factor * direct
            with code.for_range(*channels) as channel:
                total = Variable(direct_terms[[channel]])
                with code.for_range(*self._get_readers(channel)) as reader:
                    total.value += (
                        x[[channel]] / roots[[reader]] / roots[[reader]] * cross_terms[[reader]]
                    )
                is_valid = (dy_scale == 1) | (abs(total.value) < math.inf)
                dx[[channel]] = is_valid.select(total.value / dy_scale, dx[[channel]])

    def _compute_root(self, x: Tile, channel: Value) -> Value:
        one = self._zero.constant_like(1)
        base = self._compute_scaled_base(x, channel, one)
        root_scale = (base > _RESCALE_THRESHOLD).select(
            1 / _RESCALE_FACTOR, (base < 1 / _RESCALE_THRESHOLD).select(_RESCALE_FACTOR, one)
        )
        scaled_base = self._compute_scaled_base(x, channel, root_scale)
        return scaled_base.call_intrinsic("sqrt").call_intrinsic("sqrt") / root_scale

    def _compute_scaled_base(self, x: Tile, channel: Value, root_scale: Value) -> Value:
        """Return `base * root_scale ** 4`."""
        weight = root_scale * self._scale.call_intrinsic("sqrt")
        total = Variable(root_scale * root_scale * self._k * (root_scale * root_scale))
        with self._task.code.for_range(*self._get_window(channel)) as neighbour:
            value = x[[neighbour]] * root_scale * weight
            total.value = muladd(value, value, total.value)
        return total.value

    def _divide_by_power(self, value: Value, root: Value) -> Value:
        """Return `value / base ** beta`. Each intermediate lies between `value` and the result."""
        factor = self._compute_power(root)
        return value * factor * factor * factor * factor
