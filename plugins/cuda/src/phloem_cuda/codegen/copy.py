"""Plans for csrc/copy.cu and transpose.cu. CuPy's own casts would flush subnormal numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phloem.plugin import Array, DType, Layout, Loop, Shape, ceil_div, loops_over
from phloem_cuda.codegen.plan import (
    BLOCK_THREADS,
    VECTOR_BYTES,
    LaunchPlan,
    LaunchStep,
    Macros,
    Variant,
    count_iterations,
    make_grid,
    needs_index64,
    pack_geometry,
    vectorize_loops,
)

ITEMS_PER_THREAD = 4
TRANSPOSE_TILE = 64
MIN_TRANSPOSE_LENGTH = 16


class ArraySpec(NamedTuple):
    """Everything about an array that a plan depends on."""

    shape: Shape
    strides: tuple[int, ...]
    """In bytes."""
    dtype: DType
    misalignment: int = 0
    """Its address modulo `VECTOR_BYTES`."""

    @classmethod
    def from_array(cls, array: Array) -> "ArraySpec":
        """The spec of a CuPy array."""
        return cls(array.shape, array.strides, array.dtype, array.data.ptr % VECTOR_BYTES)


def make_byte_loops(shape: Shape, arrays: Sequence[ArraySpec]) -> tuple[Loop, ...]:
    """At least one loop over `arrays`, which broadcast to `shape`, in the last one's order."""
    layouts = [Layout(array.shape, array.strides) for array in arrays]
    return loops_over(shape, layouts).kept or (Loop(1, (0,) * len(arrays)),)


def plan_copy(source: ArraySpec, target: ArraySpec) -> LaunchPlan:
    """The plan that broadcasts and casts `source` into `target`."""
    arrays = (source, target)
    *outer, inner = loop_nest = make_byte_loops(target.shape, arrays)
    sizes = [array.dtype.itemsize for array in arrays]
    same_dtype, index64 = source.dtype == target.dtype, needs_index64(loop_nest)
    macros: Macros = {
        "SOURCE": f"uint{8 * sizes[0]}" if same_dtype else source.dtype.name,
        "TARGET": f"uint{8 * sizes[0]}" if same_dtype else target.dtype.name,
        "THREADS": BLOCK_THREADS,
        "INDEX64": index64,
    }

    def is_aligned(index: int, width: int, loops: Sequence[Loop]) -> bool:
        offsets = (arrays[index].misalignment, *(loop.strides[index] for loop in loops))
        return not math.gcd(*offsets) % (width * sizes[index])

    aligned = is_aligned(0, 1, loop_nest) and is_aligned(1, 1, loop_nest)
    dense_target, broadcast = aligned and inner.strides[1] == sizes[1], inner.strides[0] == 0
    source_inner = next((loop for loop in outer if loop.strides[0] == sizes[0]), None)
    if (
        dense_target
        and abs(inner.strides[0]) > sizes[0]
        and source_inner
        and min(inner.length, source_inner.length) >= MIN_TRANSPOSE_LENGTH
    ):
        outer.remove(source_inner)
        return _plan_transpose(outer or [Loop(1, (0, 0))], inner, source_inner, macros, sizes[1])

    width = VECTOR_BYTES // max(sizes) if dense_target and inner.strides[0] in (0, sizes[0]) else 1
    while width > 1 and not (
        is_aligned(1, width, outer)
        and (broadcast or is_aligned(0, width, outer))
        and not (outer and inner.length % width)
    ):
        width //= 2
    macros |= {
        "ALIGNED": aligned,
        "WIDTH": width,
        "BROADCAST": broadcast and width > 1,
        "RANK": len(loop_nest),
        "ITEMS": ITEMS_PER_THREAD,
    }
    vectors = vectorize_loops(loop_nest, width)
    blocks = max(ceil_div(count_iterations(vectors), BLOCK_THREADS * ITEMS_PER_THREAD), 1)
    step = LaunchStep(Variant("copy.cu", tuple(macros.items())), blocks, (BLOCK_THREADS, 1))
    return LaunchPlan((step,), "QQ", pack_geometry([vectors], [inner.length % width], index64))


def _plan_transpose(
    batch: Sequence[Loop], rows: Loop, columns: Loop, macros: Macros, itemsize: int
) -> LaunchPlan:
    side = TRANSPOSE_TILE
    tiles = make_grid(
        count_iterations(batch), ceil_div(rows.length, side), ceil_div(columns.length, side)
    )
    variant = Variant("transpose.cu", (*macros.items(), ("TILE", side), ("RANK", len(batch))))
    shared_bytes = side * (side + 1) * itemsize
    step = LaunchStep(variant, count_iterations(tiles), (BLOCK_THREADS, 1), shared_bytes)
    fields = (rows.length, columns.length, rows.strides[0], columns.strides[1])
    return LaunchPlan((step,), "QQ", pack_geometry([tiles, batch], fields, bool(macros["INDEX64"])))
