"""Pooling and its gradients.

Maxima and means are separable, so a window takes one pass for each axis, and its gradient is the
chain of the passes' gradients. An item is one tile of some planes, and writes only that tile.
"""

import math
from collections.abc import Sequence

import phloem
from phloem.plugin import Backend, Call, Decline, Loop, Window, ceil_div, loops
from phloem_simd.codegen.vectors import Format, get_format
from phloem_simd.kernels.plane_tiles import PlaneLayout, PlanePlan, classify_accesses
from phloem_simd.kernels.pooling.axis import (
    WindowClass,
    get_extent,
    get_padded_length,
    normalise_window,
)
from phloem_simd.kernels.pooling.generator import compile_kernel
from phloem_simd.kernels.pooling.indices import (
    add_array_formats,
    plan_gradient_from_indices,
    plan_row_argmax,
)
from phloem_simd.kernels.pooling.planning import make_scalar, make_tile_fields, plan_planes
from phloem_simd.kernels.pooling.tiling import Tiling, choose_tiling
from phloem_simd.kernels.registry import get_kernel_module
from phloem_simd.runtime import scratch

_MAX_SCRATCH_BYTES = 16 << 20
"""For one thread. A tiling that needs more processes one plane at a time."""
_MAX_INTERMEDIATE_RATIO = 4
_MAX_TAP_COUNT = 1 << 24
"""Tap indices are computed in the working float type, which must hold them exactly."""


def prepare_kernel(call: Call, backend: Backend) -> None:
    """Raise `Decline` for a geometry that `build_launch` cannot handle."""
    windows = call.options["windows"]
    if any(max(*w, get_extent(w)) >= 1 << 60 for w in map(normalise_window, windows)):
        raise Decline("takes `window`, `stride` and `padding` below 2**60")
    # Passes run from the last axis to the first, so padding can make an intermediate the largest.
    lengths, outputs = [w.length for w in windows], [w.outputs for w in windows]
    sizes = [math.prod(lengths[:i] + outputs[i:]) for i in range(len(windows) + 1)]
    max_size = max(_MAX_INTERMEDIATE_RATIO * (sizes[0] + sizes[-1]), _MAX_SCRATCH_BYTES // 8)
    if max(sizes) > max_size:
        raise Decline("would need scratch space far larger than its operands for this `padding`")
    if call.op in (phloem.max_pool_with_indices.op, phloem.max_pool_grad_from_indices.op):
        if math.prod(w.size for w in windows) > _MAX_TAP_COUNT:
            raise Decline(f"takes a `window` of at most {_MAX_TAP_COUNT} taps")
        if math.prod(get_padded_length(normalise_window(w)) for w in windows) > max_size:
            raise Decline("would need scratch space far larger than its operands for this `window`")


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """Return the launch of `call` for arrays with these byte `strides`."""
    format, windows = get_format(call.dtype), list(map(normalise_window, call.options["windows"]))
    is_backward, has_indices = call.op.forward is not None, len(call.op.outputs) > 1
    if call.op in (phloem.max_pool.op, phloem.avg_pool.op) and all(map(_is_global, windows)):
        return _plan_global_pooling(call, strides)
    plan, spatial = plan_planes(call, strides)
    if call.op is phloem.max_pool_grad_from_indices.op:
        return plan_gradient_from_indices(call, plan, spatial, windows)
    if has_indices and (launch := plan_row_argmax(call, plan, spatial, windows)):
        return launch
    bytes_per_lane = format.working.size * (1 + has_indices)
    tiling = choose_tiling(windows, is_backward, plan.layout.lanes * bytes_per_lane)
    strips = range(0)
    if tiling.scratch_bytes > _MAX_SCRATCH_BYTES:
        plan = make_scalar(plan)
        tiling = choose_tiling(windows, is_backward, bytes_per_lane)
    elif strip_plan := _plan_strips(plan, tiling, spatial, format):
        plan, tiling = strip_plan
        strips = tiling.interior_tiles
    layout = add_array_formats(call, plan.layout) if has_indices else plan.layout
    fields, item_count = make_tile_fields(call, plan, tiling, spatial, strips)
    element_cost = 8 + sum(2 * ceil_div(min(w.size, w.length), w.stride) for w in windows)
    work = math.prod(call.shapes[0] or ()) * element_cost * (1 + is_backward) * bytes_per_lane // 4
    return scratch.pack_launch(
        compile_kernel(call.op, layout, tuple(map(WindowClass.from_window, windows))),
        fields,
        item_count,
        work=min(work, 1 << 60),
        size=tiling.scratch_bytes * (1 + has_indices),
    )


def _is_global(window: Window) -> bool:
    return window.size == window.length and window.before == window.after == 0


def _plan_global_pooling(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """A window that covers the whole plane is a row reduction."""
    op = (phloem.max if call.op is phloem.max_pool.op else phloem.mean).op
    options = {"axis": tuple(range(2, len(call.result_shape))), "keepdims": True}
    reduction = Call(op, call.dtype, call.shapes, options, call.result_shape, call.location)
    packed: bytes = get_kernel_module(op).build_launch(reduction, loops(reduction, strides))
    return packed


def _plan_strips(
    plan: PlanePlan, tiling: Tiling, spatial: Sequence[Loop], format: Format
) -> tuple[PlanePlan, Tiling] | None:
    """If planes would leave half of the lanes idle, vectorise over strips of one plane instead."""
    if plan.lane_loop.length > format.lanes // 2:
        return None
    max_first_steps = ceil_div(tiling.step_counts[0], 4 * format.lanes)
    tiling = choose_tiling(tiling.windows, tiling.is_backward, tiling.vector_bytes, max_first_steps)
    strip_count, tile_count = len(tiling.interior_tiles), tiling.tile_counts[0]
    group_count = tile_count - strip_count + ceil_div(strip_count, format.lanes)
    if 2 * group_count * plan.lane_loop.length > tile_count:
        return None
    output_shift = tiling.tile_steps[0]
    input_shift = output_shift * tiling.windows[0].stride
    last_shift = input_shift if tiling.is_backward else output_shift
    shifts = (input_shift, output_shift, last_shift)[: len(spatial[0].strides)]
    lane_loop = Loop(2, tuple(a * b for a, b in zip(shifts, spatial[0].strides, strict=True)))
    accesses = classify_accesses(lane_loop, spatial[-1], format.lanes)
    layout = PlaneLayout(format, format.lanes, accesses)
    return PlanePlan(layout, lane_loop, [*plan.outer_loops, plan.lane_loop]), tiling
