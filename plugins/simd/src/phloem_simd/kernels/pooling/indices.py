"""Chooses among the kernels that write or read the tap indices of max pooling."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from phloem.plugin import Call, DType, Loop, Window, ceil_div, round_up
from phloem_simd.codegen.casting import get_raw_format
from phloem_simd.codegen.ir import I32
from phloem_simd.codegen.vectors import CACHE_LINE, Format, get_format
from phloem_simd.kernels.plane_tiles import PlaneLayout, PlanePlan
from phloem_simd.kernels.pooling.axis import (
    MAX_FLOAT32_TERMS,
    WindowClass,
    count_overlaps,
    get_extent,
    get_padded_length,
)
from phloem_simd.kernels.pooling.planning import make_scalar, make_tile_fields
from phloem_simd.kernels.pooling.row_argmax import compile_row_argmax
from phloem_simd.kernels.pooling.scatter import compile_scatter
from phloem_simd.kernels.pooling.tiling import Tiling, choose_tiling
from phloem_simd.kernels.pooling.unpooling import compile_unpooling
from phloem_simd.runtime.scratch import pack_launch

_MAX_UNROLLED_TERMS = 32
_MAX_DIRECT_TAPS = 12
"""For a larger window, separable passes are faster than comparing every tap."""
_MAX_ROW_LENGTH = 2048
_SCALAR_TILE_ITEMSIZE = 16
"""A single plane is tiled as for elements of this size, which keeps a tile in the L1 cache."""


@cache
def _get_index_format(dtype: DType, format: Format) -> Format:
    """Return the format that stores whole numbers of `format`'s computed type as `dtype`."""
    stored = get_raw_format(dtype).stored
    return Format(
        dtype.name,
        stored,
        format.computed,
        decode=lambda index: index.convert_to(I32, signed=False).convert_to(format.computed),
        encode=lambda value: value.convert_to(I32).convert_to(stored),
    )


def add_array_formats(call: Call, layout: PlaneLayout) -> PlaneLayout:
    """Return `layout` with the format of each array of `call`, one of which holds indices."""
    formats = [
        layout.format if dtype == call.dtype else _get_index_format(dtype, layout.format)
        for dtype in call.dtypes + call.result_dtypes
    ]
    return layout._replace(array_formats=tuple(formats))


def _can_unroll(classes: Sequence[WindowClass]) -> bool:
    is_constant = all(c.size and c.stride and not c.is_dilated for c in classes)
    return is_constant and math.prod(max(c.size, c.stride) for c in classes) <= _MAX_UNROLLED_TERMS


def _choose_row_lanes(format: Format, last_axis: Loop, window: Window, step_count: int) -> int:
    """Return how many of a row's `step_count` steps fill a vector, or 0 if rows are unsuitable."""
    if set(last_axis.strides) != {1} or window.stride > 2 or window.length > _MAX_ROW_LENGTH:
        return 0
    return next((lanes for lanes in (format.lanes, format.lanes // 2) if lanes <= step_count), 0)


def _tile_whole_rows(windows: Sequence[Window], is_backward: bool) -> Tiling:
    tiling = choose_tiling(windows, is_backward, _SCALAR_TILE_ITEMSIZE)
    tiling.tile_steps[-1] = tiling.step_counts[-1]
    return tiling


def _estimate_work(windows: Sequence[Window], call: Call) -> int:
    plane_work = 8 * math.prod(w.length for w in windows) + 40 * math.prod(
        w.outputs for w in windows
    )
    return math.prod(call.result_shape[:2]) * plane_work


def plan_row_argmax(
    call: Call, plan: PlanePlan, spatial: Sequence[Loop], windows: Sequence[Window]
) -> bytes | None:
    """Return a launch of `max_pool_with_indices` that is vectorised along rows, if it can be."""
    classes = tuple(map(WindowClass.from_window, windows))
    lanes = _choose_row_lanes(plan.layout.format, spatial[-1], windows[-1], windows[-1].outputs)
    if (
        not (lanes and _can_unroll(classes))
        or math.prod(w.size for w in windows) > _MAX_DIRECT_TAPS
    ):
        return None
    plan, tiling = make_scalar(plan), _tile_whole_rows(windows, False)
    is_padded = any(get_padded_length(window) > window.length for window in windows)
    kernel = compile_row_argmax(add_array_formats(call, plan.layout), classes, lanes, is_padded)
    fields, item_count = make_tile_fields(call, plan, tiling, spatial)
    pairs = zip(tiling.tile_steps, windows, strict=True)
    buffer_size = math.prod((steps - 1) * window.stride + window.size for steps, window in pairs)
    size = buffer_size * plan.layout.format.working.size + CACHE_LINE
    return pack_launch(kernel, fields, item_count, _estimate_work(windows, call), size)


def plan_gradient_from_indices(
    call: Call, plan: PlanePlan, spatial: Sequence[Loop], windows: Sequence[Window]
) -> bytes:
    """Return the launch of `max_pool_grad_from_indices`."""
    format, classes = plan.layout.format, tuple(map(WindowClass.from_window, windows))
    last = windows[-1]
    row_lanes = _choose_row_lanes(format, spatial[-1], last, last.length // last.stride)
    has_many_planes = 2 * plan.lane_loop.length > format.lanes
    if has_many_planes and row_lanes < format.lanes:
        row_lanes = 0
    if not (_can_unroll(classes) and (row_lanes or has_many_planes)):
        return _plan_scatter(call, make_scalar(plan), spatial, windows)
    if row_lanes:
        plan, tiling = make_scalar(plan), _tile_whole_rows(windows, True)
    else:
        tiling = choose_tiling(windows, True, plan.layout.lanes * format.working.size)
    kernel = compile_unpooling(add_array_formats(call, plan.layout), classes, row_lanes)
    fields, item_count = make_tile_fields(call, plan, tiling, spatial)
    fields |= {f"steps{axis}": count for axis, count in enumerate(tiling.step_counts)}
    fields["band_steps"] = ceil_div(tiling.band_height, windows[-2:][0].stride)
    pairs = zip(tiling.tile_steps, windows, strict=True)
    halo_size = math.prod(steps + count_overlaps(window) + 1 for steps, window in pairs)
    vector_count = 2 * halo_size + math.prod(tiling.input_shape)  # dy, the indices and dx
    size = vector_count * tiling.vector_bytes + 3 * CACHE_LINE
    return pack_launch(kernel, fields, item_count, _estimate_work(windows, call), size)


def _plan_scatter(
    call: Call, plan: PlanePlan, spatial: Sequence[Loop], windows: Sequence[Window]
) -> bytes:
    sum_format = plan.layout.format.working
    if math.prod(count_overlaps(window) + 1 for window in windows) > MAX_FLOAT32_TERMS:
        sum_format = get_format(np.dtype(np.float64))
    tiling = choose_tiling(windows, True, _SCALAR_TILE_ITEMSIZE)
    fields, item_count = make_tile_fields(call, plan, tiling, spatial)
    accumulator_count = 1
    for axis, window in reversed(list(enumerate(windows))):
        fields[f"accumulator_stride{axis}"] = accumulator_count
        last_start = (tiling.tile_steps[axis] + count_overlaps(window) - 1) * window.stride
        length = last_start + max(get_extent(window), window.stride)
        accumulator_count *= min(length, get_padded_length(window))
    table_bytes = round_up(8 * math.prod(window.size for window in windows), CACHE_LINE)
    fields |= {"accumulator_count": accumulator_count, "table_bytes": table_bytes}
    kernel = compile_scatter(add_array_formats(call, plan.layout), sum_format, len(windows))
    size = table_bytes + accumulator_count * sum_format.size + CACHE_LINE
    return pack_launch(kernel, fields, item_count, _estimate_work(windows, call), size)
