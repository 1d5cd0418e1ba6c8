"""Convolution and its gradients as implicit GEMM: the loop strides perform im2col on the image."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import phloem
from phloem.plugin import Call, Window, ceil_div
from phloem_simd.codegen.vectors import get_format
from phloem_simd.kernels.gemm import plan_contraction
from phloem_simd.kernels.gemm.contraction import (
    BIAS,
    COORDINATES,
    LHS,
    OUT,
    RHS,
    Contraction,
    LoopNest,
    make_loop,
)
from phloem_simd.kernels.loop_nest import get_element_strides
from phloem_simd.runtime.task_abi import interleave_launches


class SpatialAxis(NamedTuple):
    """Tap `t` at output position `p` reads the input at `start + p * stride + t * dilation`."""

    length: int
    start: int
    position_count: int
    stride: int
    tap_count: int
    dilation: int

    @classmethod
    def from_window(cls, w: Window) -> "SpatialAxis":
        """Return the axis along which the forward convolution slides `w`."""
        return cls(w.length, -w.before, w.outputs, w.stride, w.size, w.dilation)

    @property
    def reads_padding(self) -> bool:
        """Whether any tap falls outside `range(length)`."""
        last_tap = (self.tap_count - 1) * self.dilation
        last_start = self.start + (self.position_count - 1) * self.stride
        return self.start + min(last_tap, 0) < 0 or last_start + max(last_tap, 0) >= self.length


class Im2col:
    """The spatial loops over an image that is the RHS operand and has `image_strides`."""

    def __init__(self, axes: Sequence[SpatialAxis], image_strides: Sequence[int]) -> None:
        self._axes, self._image_strides = axes, image_strides
        padded = [index for index, axis in enumerate(axes) if axis.reads_padding]
        self._coordinate_keys = {index: key for key, index in enumerate(padded, COORDINATES)}
        self.limits = tuple(axes[index].length for index in padded)
        self.origin = {key: axes[index].start for index, key in self._coordinate_keys.items()}
        self.origin[RHS] = _compute_offset([axis.start for axis in axes], image_strides)

    def make_position_loops(self, array: int, strides: Sequence[int]) -> LoopNest:
        """Return the loops over output positions, which also advance `array` by `strides`."""
        return self._make_loops([(a.position_count, a.stride) for a in self._axes], array, strides)

    def make_tap_loops(self, array: int, strides: Sequence[int]) -> LoopNest:
        """Return the loops over filter taps, which also advance `array` by `strides`."""
        return self._make_loops([(a.tap_count, a.dilation) for a in self._axes], array, strides)

    def _make_loops(
        self, lengths_and_steps: list[tuple[int, int]], array: int, strides: Sequence[int]
    ) -> LoopNest:
        nest = []
        for index, (length, step) in enumerate(lengths_and_steps):
            loop_strides = {array: strides[index], RHS: step * self._image_strides[index]}
            if index in self._coordinate_keys:
                loop_strides[self._coordinate_keys[index]] = step
            nest.append(make_loop(length, loop_strides))
        return nest


def _compute_offset(indices: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """Return the launch of `call` for arrays with these byte `strides`."""
    element_strides = get_element_strides(call, strides)
    if call.op is phloem.conv.op:
        return plan_contraction(_describe_forward(call, *element_strides))
    if call.op is phloem.conv_grad_filter.op:
        return plan_contraction(_describe_filter_gradient(call, *element_strides))
    phases = list(_describe_data_gradient(call, *element_strides))
    return interleave_launches(
        [plan_contraction(phase, allow_split_k=len(phases) == 1) for phase in phases]
    )


def _describe_forward(
    call: Call, x: Sequence[int], w: Sequence[int], *bias_and_y: Sequence[int]
) -> Contraction:
    """Here and below, a parameter that is named after an array holds its element strides."""
    *bias, y = bias_and_y
    bias_stride, groups = bias[0][0] if bias and bias[0] else 0, call.options["groups"]
    filters, channels = call.result_shape[1] // groups, (call.shapes[1] or ())[1]
    image = Im2col(list(map(SpatialAxis.from_window, call.options["windows"])), x[2:])
    filter_strides = {LHS: w[0], OUT: y[1], BIAS: bias_stride}
    group_strides = {key: stride * filters for key, stride in filter_strides.items()}
    return Contraction(
        get_format(call.dtype),
        output_loops=[
            make_loop(call.result_shape[0], {RHS: x[0], OUT: y[0]}),
            make_loop(groups, group_strides | {RHS: x[1] * channels}),
            make_loop(filters, filter_strides),
            *image.make_position_loops(OUT, y[2:]),
        ],
        reduction_loops=[
            make_loop(channels, {LHS: w[1], RHS: x[1]}),
            *image.make_tap_loops(LHS, w[2:]),
        ],
        arguments=(1, 0),
        bias="array" if bias else "number",
        origin=make_loop(1, image.origin).strides,
        limits=image.limits,
    )


def _describe_filter_gradient(
    call: Call, x: Sequence[int], dy: Sequence[int], dw: Sequence[int]
) -> Contraction:
    groups = call.options["groups"]
    filters, channels = call.result_shape[0] // groups, call.result_shape[1]
    image = Im2col(list(map(SpatialAxis.from_window, call.options["windows"])), x[2:])
    return Contraction(
        get_format(call.dtype),
        output_loops=[
            make_loop(groups, {LHS: dy[1] * filters, RHS: x[1] * channels, OUT: dw[0] * filters}),
            make_loop(filters, {LHS: dy[1], OUT: dw[0]}),
            make_loop(channels, {RHS: x[1], OUT: dw[1]}),
            *image.make_tap_loops(OUT, dw[2:]),
        ],
        reduction_loops=[
            make_loop((call.shapes[0] or ())[0], {LHS: dy[0], RHS: x[0]}),
            *image.make_position_loops(LHS, dy[2:]),
        ],
        arguments=(1, 0),
        origin=make_loop(1, image.origin).strides,
        limits=image.limits,
    )


class Phase(NamedTuple):
    """Every `stride`th input along one axis. The same evenly spaced taps read all of them."""

    first_input: int
    first_tap: int
    tap_step: int
    dy_axis: SpatialAxis


def _iterate_phases(window: Window) -> Iterator[Phase]:
    length, size, stride, dilation, before, _, outputs = window
    tap_step = stride // math.gcd(stride, dilation)
    first_taps = {(tap * dilation - before) % stride: tap for tap in range(min(size, tap_step))}
    for first_input in range(min(stride, length)):
        first_tap = first_taps.get(first_input, size)
        dy_axis = SpatialAxis(
            length=outputs,
            start=(first_input + before - first_tap * dilation) // stride,
            position_count=ceil_div(length - first_input, stride),
            stride=1,
            tap_count=ceil_div(size - first_tap, tap_step),
            dilation=-dilation * tap_step // stride,
        )
        yield Phase(first_input, first_tap, tap_step, dy_axis)


def _describe_data_gradient(
    call: Call, w: Sequence[int], dy: Sequence[int], dx: Sequence[int]
) -> Iterator[Contraction]:
    """Polyphase decomposition: one stride-1 convolution of `dy` for each combination of phases."""
    groups, windows = call.options["groups"], call.options["windows"]
    filters, channels = (call.shapes[0] or ())[0] // groups, call.result_shape[1] // groups
    dx_strides = [stride * window.stride for stride, window in zip(dx[2:], windows, strict=True)]
    for phases in itertools.product(*map(_iterate_phases, windows)):
        image = Im2col([phase.dy_axis for phase in phases], dy[2:])
        origin = {
            LHS: _compute_offset([phase.first_tap for phase in phases], w[2:]),
            OUT: _compute_offset([phase.first_input for phase in phases], dx[2:]),
        }
        tap_strides = [p.tap_step * stride for p, stride in zip(phases, w[2:], strict=True)]
        group_strides = {LHS: w[0] * filters, RHS: dy[1] * filters, OUT: dx[1] * channels}
        yield Contraction(
            get_format(call.dtype),
            output_loops=[
                make_loop(call.result_shape[0], {RHS: dy[0], OUT: dx[0]}),
                make_loop(groups, group_strides),
                make_loop(channels, {LHS: w[1], OUT: dx[1]}),
                *image.make_position_loops(OUT, dx_strides),
            ],
            reduction_loops=[
                make_loop(filters, {LHS: w[0], RHS: dy[1]}),
                *image.make_tap_loops(LHS, tap_strides),
            ],
            origin=make_loop(1, origin | image.origin).strides,
            limits=image.limits,
            skips_padding=True,
        )
