"""Gathers by an index array, and their gradients: csrc/gather.cu and scatter.cu."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

import phloem as ph
from phloem.plugin import Array, BoundedCache, Call, Layout, Loop, Shape, ceil_div, compute_dtype
from phloem_cuda.codegen.copy import ArraySpec, make_byte_loops
from phloem_cuda.codegen.plan import (
    BLOCK_THREADS,
    VECTOR_BYTES,
    LaunchPlan,
    count_iterations,
    exceeds_index32,
    get_element_macros,
    get_vector_width,
    make_flat_step,
    make_grid,
    needs_index64,
    pack_geometry,
    vectorize_loops,
)
from phloem_cuda.runtime import staging
from phloem_cuda.runtime.gpu import Gpu
from phloem_cuda.runtime.kernel import DirectKernel, get_addresses
from phloem_cuda.runtime.launch import PLAN_BUDGET, CompiledPlan

ITEMS_PER_THREAD = 4
MAX_LISTED = 16
"""A row of the result with more sources is summed by atomic additions."""
MAX_ROW_WORKERS = 64
"""The maximum number of threads that share the atomic additions of one row of `dy`."""
_INDEX_BYTES = 8
_PRECISION = {4: 26, 8: 55}
"""The bits of precision that a sum needs, by the itemsize of the compute dtype."""


class GatherKernel(DirectKernel):
    """The kernel of `embedding` or `take_along_axis`."""

    def __call__(self, *arguments: Any) -> None:
        values = self.select_values(arguments)
        self.get_launcher(values).launch(get_addresses(values))

    def get_launcher(self, values: Sequence[Any]) -> CompiledPlan:
        return self.get_compiled_plan(_plan_gather, *map(ArraySpec.from_array, values))


def _plan_gather(call: Call, arrays: Sequence[ArraySpec]) -> LaunchPlan:
    (source, indices, target), axis = arrays, call.options.get("axis", 0)
    length, stride = source.shape[axis], source.strides[axis]
    source = source._replace(shape=(*source.shape[:axis], 1, *source.shape[axis + 1 :]))
    if call.op is ph.embedding.op:
        source = source._replace(shape=source.shape[1:], strides=source.strides[1:])
        ones = (1,) * len(source.shape)
        indices = indices._replace(shape=indices.shape + ones, strides=indices.strides + ones)
    *outer, inner = loop_nest = make_byte_loops(target.shape, (source, indices, target))

    itemsize = load_bytes = call.dtype.itemsize
    if inner.strides == (itemsize, 0, itemsize):
        offsets = [source.misalignment, target.misalignment, stride, inner.length * itemsize]
        offsets += [loop.strides[index] for loop in outer for index in (0, 2)]
        load_bytes = math.gcd(VECTOR_BYTES, *offsets)
    vectors = vectorize_loops(loop_nest, load_bytes // itemsize)
    index64 = needs_index64([*loop_nest, *[Loop(length, (stride, 0, 0))] * (length > 1)])
    macros = {"BYTES": load_bytes, "RANK": len(vectors), "ITEMS": ITEMS_PER_THREAD}
    threads = ceil_div(count_iterations(vectors), BLOCK_THREADS * ITEMS_PER_THREAD) * BLOCK_THREADS
    step = make_flat_step("gather.cu", threads, macros | {"INDEX64": index64})
    return LaunchPlan((step,), "QQQ", pack_geometry([vectors], [length, stride], index64))


class ScatterKernel:
    """The kernel of `embedding_grad` or `take_along_axis_grad`."""

    def __init__(self, call: Call) -> None:
        self._call, self._gpu = call, cast(Gpu, call.location)
        self._plans: BoundedCache[Any, tuple[CompiledPlan, list[int]]] = BoundedCache(PLAN_BUDGET)

    def __call__(self, _: Array, dy: Array, indices: Array, *arguments: Any) -> None:
        gpu, dtype, out = self._gpu, self._call.dtype, arguments[-1]
        if not dy.size:
            return gpu.fill_zeros(out)
        dy, result = staging.stage_input(gpu, dy, dtype), staging.stage_output(gpu, out, dtype)
        addresses = get_addresses([dy, indices, result])
        key = ArraySpec.from_array(indices), math.gcd(VECTOR_BYTES, dy.data.ptr, result.data.ptr)
        if (entry := self._plans.get(key)) is None:
            plan, offsets = _plan_scatter(self._call, *key)
            compiled = CompiledPlan(gpu, plan)
            entry = self._plans.put(key, (compiled, offsets), compiled.nbytes)
        compiled, offsets = entry
        gpu.fill_zeros(workspace := staging.allocate_workspace(gpu, offsets[-1]))
        compiled.launch(addresses + [workspace.data.ptr + offset for offset in offsets[:-1]])
        return staging.copy_back(gpu, result, out)


def _plan_scatter(call: Call, indices: ArraySpec, alignment: int) -> tuple[LaunchPlan, list[int]]:
    """The plan, and the offset of each part of its workspace followed by the total size."""
    shape, sources_shape, width = call.result_shape, cast(Shape, call.shapes[1]), 1
    if call.op is ph.embedding_grad.op:
        sources_shape, width = indices.shape, math.prod(shape[1:])
        length, stride, bases = shape[0], 1, ArraySpec((), (), call.dtype)
    else:
        axis, strides = call.options["axis"], Layout.contiguous(shape).strides
        length, stride = shape[axis], strides[axis]
        bases = ArraySpec((*shape[:axis], 1, *shape[axis + 1 :]), strides, call.dtype)
    dy_rows = ArraySpec(sources_shape, Layout.contiguous(sources_shape).strides, call.dtype)
    sources = [
        Loop(n, (steps[0] // _INDEX_BYTES, steps[1]))
        for n, steps in make_byte_loops(sources_shape, (indices, bases, dy_rows))
    ]
    source_count, rows = count_iterations(sources), math.prod(shape) // width
    vector_width = get_vector_width(call.dtype, width, [alignment])
    workers = make_grid(source_count, min(width, MAX_ROW_WORKERS))
    vectors = make_grid(rows, width // vector_width)

    headroom = source_count.bit_length()
    bits = 63 - headroom
    limbs = ceil_div(_PRECISION[compute_dtype(call.dtype).itemsize] + headroom, bits)
    sum_count = min(source_count // (MAX_LISTED + 1), rows) * width
    sizes = (source_count * width, rows * width, sum_count * limbs)
    index64 = needs_index64(sources) or exceeds_index32(*sizes)
    macros = get_element_macros(call.dtype) | {
        "RANK": len(sources),
        "MAX_LISTED": MAX_LISTED,
        "LIMBS": limbs,
        "WIDTH": vector_width,
        "INDEX64": index64,
    }
    steps = tuple(
        make_flat_step("scatter.cu", count_iterations(loop_nest), macros | {"PASS": index})
        for index, loop_nest in enumerate((sources, workers, workers, vectors))
        if sum_count or loop_nest is not workers
    )
    fields = [length, stride, rows, width, sum_count, bits]
    plan = LaunchPlan(steps, "Q" * 7, pack_geometry([workers, vectors, sources], fields, index64))
    word = 8 if index64 else 4
    limb_bytes, exponent_bytes = 8 * limbs * sum_count, 4 * (sum_count + sum_count % 2)
    parts = (limb_bytes, exponent_bytes, 3 * word * (rows + 1), word * source_count)
    return plan, [0, *accumulate(parts)]
