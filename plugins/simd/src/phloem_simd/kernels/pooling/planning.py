"""What the launches of all pooling kernels share: the loops over planes, and the tiles' fields."""

import math
from collections.abc import Sequence

import phloem
from phloem.plugin import Call, Loop, ceil_div
from phloem_simd.codegen.vectors import get_format
from phloem_simd.kernels import loop_nest
from phloem_simd.kernels.plane_tiles import Access, PlaneLayout, PlanePlan, choose_plane_plan
from phloem_simd.kernels.pooling.axis import make_axis_fields
from phloem_simd.kernels.pooling.tiling import Tiling
from phloem_simd.runtime.task_abi import Fields

_MAX_UNROLL = 4
_NO_STRIPS = range(0)


def plan_planes(call: Call, strides: Sequence[Sequence[int]]) -> tuple[PlanePlan, list[Loop]]:
    """Return the loops over planes, and a loop with the strides of each spatial axis."""
    shapes = [shape or () for shape in call.shapes + call.result_shapes]
    element_strides = loop_nest.get_element_strides(call, strides)
    if call.op is phloem.avg_pool_grad.op:
        element_strides[0] = element_strides[-1]  # x is not read, so its layout must not matter
    batch, channels, *spatial = loop_nest.make_axis_loops(shapes[0], *element_strides)
    pairs = zip(shapes, spatial[-1].strides, strict=True)
    last_strides = tuple(1 if shape[-1] == 1 else stride for shape, stride in pairs)
    spatial[-1] = spatial[-1]._replace(strides=last_strides)
    plane_loops = loop_nest.merge_loops([batch, channels])
    return choose_plane_plan(plane_loops, spatial[-1], get_format(call.dtype), _MAX_UNROLL), spatial


def make_scalar(plan: PlanePlan) -> PlanePlan:
    """Return `plan` for one plane at a time, which is accessed in place in any layout."""
    accesses = (Access.DIRECT,) * len(plan.layout.accesses)
    return plan._replace(layout=PlaneLayout(plan.layout.format, 1, accesses))


def make_tile_fields(
    call: Call, plan: PlanePlan, tiling: Tiling, spatial: Sequence[Loop], strips: range = _NO_STRIPS
) -> tuple[Fields, int]:
    """Return the fields that `locate_tile` and each `Axis` read, and the number of items."""
    lanes, plane_count = plan.layout.format.lanes, plan.lane_loop.length
    tile_counts, strip_group_count = tiling.tile_counts, ceil_div(len(strips), lanes)
    tile_counts[0] += strip_group_count - len(strips)
    fields, item_count = plan.partition_items(plane_count if strips else tiling.groups_per_item)
    fields |= {"plane_count": 1 if strips else plane_count, "band_height": tiling.band_height}
    fields |= {"interior_start": strips.start, "interior_stop": strips.stop}
    fields |= {"strips_per_group": lanes, "strip_group_count": strip_group_count}
    for axis, window in enumerate(tiling.windows):
        fields |= make_axis_fields(axis, window, call.options.get("count_include_pad", False))
        fields |= {f"axis{axis}": spatial[axis], f"tile_count{axis}": tile_counts[axis]}
        fields[f"tile_steps{axis}"] = tiling.tile_steps[axis]
    return fields, item_count * math.prod(tile_counts)
