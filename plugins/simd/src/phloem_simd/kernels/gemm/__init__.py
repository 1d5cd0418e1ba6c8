"""Generalised GEMM: the one algorithm behind matmul, convolution and its gradients.

An op describes itself as a `Contraction`. `planner` maps its loops to a batch of (M x K) by (K x N)
products and chooses a method, this module chooses the block sizes mc, nc and kc and the split-K
factor, and `generator` emits the task.
"""

from phloem.plugin import ceil_div, round_up
from phloem_simd.kernels.gemm import packed
from phloem_simd.kernels.gemm.block import MAX_ACCUMULATOR_BYTES
from phloem_simd.kernels.gemm.contraction import (
    COORDINATES,
    LHS,
    OUT,
    Contraction,
    get_inner_run,
    make_loop,
)
from phloem_simd.kernels.gemm.direct import DOT_UNROLL, MAX_AXPY_KC
from phloem_simd.kernels.gemm.generator import FLUSH_INTERVAL, compile_kernel
from phloem_simd.kernels.gemm.microkernel import MR, get_nr_vectors
from phloem_simd.kernels.gemm.offset_tables import TABLE_CAPACITY
from phloem_simd.kernels.gemm.planner import GemmPlan, choose_plan
from phloem_simd.runtime.cpu_limits import get_thread_count
from phloem_simd.runtime.task_abi import Fields, get_trip_count

_MAX_KC = {"packed": packed.MAX_KC, "axpy": MAX_AXPY_KC, "dot": TABLE_CAPACITY}
_DIRECT_ACCUMULATOR_BYTES = 64 << 10
_MAX_SPLIT_K, _MIN_CHUNK_DEPTH, _MAX_PARTIAL_SUMS = 32, 512, 1 << 17
_CYCLES_PER_ITEM = 1 << 13
_ITEMS_PER_THREAD = 4
_WORK_PER_CYCLE = 32


def plan_contraction(contraction: Contraction, allow_split_k: bool = True) -> bytes:
    """Return the launch that computes `contraction`. Without split-K it has a single stage."""
    plan = choose_plan(contraction)
    contraction, variant, format = plan.contraction, plan.variant, contraction.format
    nests = {"rows": plan.rows, "columns": plan.columns, "depth": plan.depth}
    batch_size, m, n, k = map(get_trip_count, (plan.batch, *nests.values()))
    chunk_depth = ceil_div(k, _choose_split_k(plan) if allow_split_k else 1) or 1
    split_k = ceil_div(k, chunk_depth) or 1
    kc = _balance_block_length(chunk_depth, _MAX_KC[variant.method], 1)
    if variant.method == "dot":
        kc = round_up(kc, format.lanes)
    accumulates_in_result = (
        variant.method == "packed"
        and format == format.working
        and get_inner_run(plan.columns, OUT) == (1, n)
        and n % format.lanes == 0
        and split_k == 1
        and k <= kc * FLUSH_INTERVAL
    )
    mc, nc = _choose_block_shape(plan, batch_size * split_k, kc, accumulates_in_result)
    item_count = batch_size * ceil_div(m, mc) * ceil_div(n, nc) * split_k
    pitch = _choose_pitch(nc, format.lanes)
    block_size = round_up(mc, _get_row_multiple(plan)) * pitch
    fields: Fields = {
        "batch": plan.batch,
        "swapped": contraction.arguments[0],
        "rows.block": mc,
        "columns.block": nc,
        "depth.block": kc,
        "split_k": split_k,
        "chunk_depth": chunk_depth,
        "pitch": pitch,
        "lhs.pitch": _choose_pitch(mc if variant.vector_nests[LHS] == "rows" else kc, format.lanes),
        "block_size": block_size,
        "accumulates_in_result": accumulates_in_result,
    }
    for name, nest in nests.items():
        fields[name], fields[f"{name}.length"] = nest, get_trip_count(nest)
        fields[f"{name}.inner"] = nest[-1] if nest else make_loop(1, {})
    fields |= {f"origin.{key}": offset for key, offset in enumerate(contraction.origin)}
    fields |= {f"limit.{key}": limit for key, limit in enumerate(contraction.limits, COORDINATES)}
    return compile_kernel(variant).pack_launch(
        fields,
        item_count,
        work=int(batch_size * plan.cycles * _WORK_PER_CYCLE),
        stages=1 if split_k == 1 else 2,
        scratch_bytes=0 if split_k == 1 else item_count * block_size * format.working.size,
    )


def _balance_block_length(length: int, max_length: int, multiple: int) -> int:
    """Return the length, rounded up to `multiple`, of the fewest equal blocks of `length`."""
    block_count = ceil_div(length, max_length // multiple * multiple)
    return round_up(ceil_div(length, block_count), multiple)


def _choose_pitch(length: int, lanes: int) -> int:
    """Return `length` plus padding: an odd number of vectors, which avoids cache set conflicts."""
    return ((ceil_div(length, lanes) + 1) | 1) * lanes


def _get_row_multiple(plan: GemmPlan) -> int:
    """Return the multiple to which the accumulators' row count is padded."""
    is_transposed = plan.variant.vector_nests[OUT] == "rows"
    return plan.variant.row_unroll * (plan.variant.format.lanes if is_transposed else 1)


def _choose_split_k(plan: GemmPlan) -> int:
    """Return the number of K chunks. It ignores the thread count, so that results do too."""
    batch_size, lanes = get_trip_count(plan.batch), plan.variant.format.lanes
    padded_m = round_up(get_trip_count(plan.rows), _get_row_multiple(plan))
    padded_n = _choose_pitch(get_trip_count(plan.columns), lanes)
    limit = min(
        _MAX_SPLIT_K,
        get_trip_count(plan.depth) // _MIN_CHUNK_DEPTH,
        _MAX_PARTIAL_SUMS // (batch_size * padded_m * padded_n),
        int(batch_size * plan.cycles) // _CYCLES_PER_ITEM,
    )
    return 1 << max(limit.bit_length() - 1, 0)


def _choose_block_shape(
    plan: GemmPlan, items_per_block: int, kc: int, accumulates_in_result: bool
) -> tuple[int, int]:
    """Return (mc, nc): the largest that fit, reduced until the items balance over the threads."""
    variant, m, n = plan.variant, get_trip_count(plan.rows), get_trip_count(plan.columns)
    lanes, itemsize = variant.format.lanes, variant.format.working.size
    is_packed = variant.method == "packed"
    row_multiple, column_multiple = MR if is_packed else variant.row_unroll, max(lanes, DOT_UNROLL)
    max_nc = packed.MAX_NC_VECTORS * lanes if is_packed else TABLE_CAPACITY // 2
    nc = _balance_block_length(n, max_nc, column_multiple)
    max_mc = TABLE_CAPACITY
    if not accumulates_in_result:
        buffer_bytes = MAX_ACCUMULATOR_BYTES if is_packed else _DIRECT_ACCUMULATOR_BYTES
        row_capacity = buffer_bytes // itemsize // _choose_pitch(nc, lanes)
        max_mc = min(max_mc, row_capacity - lanes if is_packed else row_capacity)
    if is_packed and variant.vector_nests[LHS]:
        row_capacity = packed.MAX_PACKED_LHS_BYTES // itemsize // _choose_pitch(kc, lanes)
        max_mc = min(max_mc, row_capacity - 2 * lanes)
    mc = _balance_block_length(m, max_mc, row_multiple)

    thread_count = get_thread_count()
    target_item_count = min(
        thread_count * _ITEMS_PER_THREAD if thread_count > 1 else 1,
        plan.cycles * get_trip_count(plan.batch) / _CYCLES_PER_ITEM,
    )
    nr = get_nr_vectors() * lanes
    while True:
        row_blocks, column_blocks = ceil_div(m, mc), ceil_div(n, nc)
        item_count = items_per_block * row_blocks * column_blocks
        if item_count >= target_item_count or item_count % thread_count == 0:
            return mc, nc
        if nc > nr and 2 * nc >= mc:
            nc = min(
                nc - column_multiple, round_up(ceil_div(n, column_blocks + 1), column_multiple)
            )
        elif mc > row_multiple:
            mc = min(mc - row_multiple, round_up(ceil_div(m, row_blocks + 1), row_multiple))
        else:
            return mc, nc
