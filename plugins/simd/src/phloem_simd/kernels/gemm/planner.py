"""Maps a contraction's loops to batched matrices, and chooses a method from a cycle cost model."""

from collections.abc import Iterator
from typing import NamedTuple

from phloem.plugin import ceil_div
from phloem_simd.codegen.vectors import StrideKind
from phloem_simd.kernels.gemm.contraction import (
    AXPY_ACCUMULATORS,
    BIAS,
    COORDINATES,
    LHS,
    OUT,
    RHS,
    Contraction,
    LoopNest,
    Variant,
    advances_operand,
    get_inner_run,
    sort_by_layout,
    swap_operand_strides,
)
from phloem_simd.runtime.task_abi import get_trip_count

_MAX_DIRECT_REUSE = 4
"""Uses of each operand element above which packing is always faster."""
_TYPICAL_BLOCK_LENGTH = 512
"""A number of rows or columns that fills any block."""
_ACCESS_CYCLES = {StrideKind.NONE: 1, StrideKind.ONE: 1, StrideKind.TWO: 3, StrideKind.ANY: 12}
_PACK_CYCLES, _TRANSPOSE_CYCLES, _HORIZONTAL_SUM_CYCLES = 3, 4, 8


class GemmPlan(NamedTuple):
    """A contraction as a batch of (rows x depth) by (depth x columns) products."""

    cycles: float
    """The estimate for one product of the batch."""
    contraction: Contraction
    variant: Variant
    batch: LoopNest
    rows: LoopNest
    columns: LoopNest
    depth: LoopNest


def choose_plan(contraction: Contraction) -> GemmPlan:
    """Return the plan for `contraction` with the lowest estimated cost."""
    batch: LoopNest = []
    rows: LoopNest = []
    columns: LoopNest = []
    for loop in contraction.output_loops:
        if loop.length > 1:
            in_lhs = advances_operand(loop, LHS, contraction.padded_operand)
            in_rhs = advances_operand(loop, RHS, contraction.padded_operand)
            (batch if in_lhs and in_rhs else columns if in_rhs else rows).append(loop)
    reduction_loops = [loop for loop in contraction.reduction_loops if loop.length != 1]
    reuse, plans = min(get_trip_count(rows), get_trip_count(columns)), []
    if reuse > 1:
        depth = sort_by_layout(reduction_loops, RHS)
        plans.append(_plan_packed(contraction, batch, rows, columns, depth))
        transposed = map(swap_operand_strides, (batch, columns, rows, depth))
        plans.append(_plan_packed(contraction.swap_operands(), *transposed))
    if reuse <= _MAX_DIRECT_REUSE:
        plans += _plan_direct(contraction, batch, rows, columns, reduction_loops)
    cheapest = min(plans, key=lambda plan: plan.cycles * get_trip_count(plan.batch))
    return _specialise_bias_and_padding(cheapest)


def _estimate_access(nest: LoopNest, array: int, lanes: int) -> tuple[StrideKind, float]:
    """Return the stride kind of vectors along `nest` in `array`, and the cycles per element."""
    stride, length = get_inner_run(nest, array)
    stride_kind, length = StrideKind(stride if 0 <= stride <= 2 else None), max(length, 1)
    return stride_kind, _ACCESS_CYCLES[stride_kind] * ceil_div(length, lanes) / length


def _choose_copy_nest(
    array: int, lanes: int, transpose_cycles: float, **nests: LoopNest
) -> tuple[float, str, StrideKind]:
    """Return the cycles per element, name and stride kind of the cheaper of two `nests`.

    Copying `array` along the second costs `transpose_cycles` more per vector.
    """
    candidates = []
    for extra_cycles, (name, nest) in zip((0, transpose_cycles), nests.items(), strict=True):
        stride_kind, cost = _estimate_access(nest, array, lanes)
        candidates.append((_PACK_CYCLES * cost + extra_cycles / lanes, name, stride_kind))
    return min(candidates, key=lambda candidate: candidate[0])


def _plan_packed(
    contraction: Contraction, batch: LoopNest, rows: LoopNest, columns: LoopNest, depth: LoopNest
) -> GemmPlan:
    format, lanes = contraction.format, contraction.format.lanes
    batch, rows, columns = list(batch), sort_by_layout(rows, LHS), sort_by_layout(columns, RHS)
    while get_trip_count(columns[1:]) >= _TYPICAL_BLOCK_LENGTH:
        batch.append(columns.pop(0))
    m, n, k = get_trip_count(rows), get_trip_count(columns), get_trip_count(depth)
    lhs_cost, lhs_nest, lhs_stride = _choose_copy_nest(LHS, lanes, 1, depth=depth, rows=rows)
    rhs_cost, rhs_nest, rhs_stride = _choose_copy_nest(
        RHS, lanes, _TRANSPOSE_CYCLES, columns=columns, depth=depth
    )
    out_cost, out_nest, out_stride = _choose_copy_nest(
        OUT, lanes, _TRANSPOSE_CYCLES, columns=columns, rows=rows
    )
    packs_lhs = (
        format != format.working
        or (contraction.limits and contraction.padded_operand == LHS)
        or (lhs_nest == "rows" and lhs_stride is StrideKind.ONE)
    )
    n_vectors = max(ceil_div(n, lanes), 1.5)  # a single vector cannot saturate the FMA units
    cycles = (
        (m + m % 2) * n_vectors * k / 2
        + (lhs_cost * m * k * ceil_div(n, _TYPICAL_BLOCK_LENGTH) if packs_lhs else 0)
        + rhs_cost * n * k * ceil_div(m, _TYPICAL_BLOCK_LENGTH)
        + out_cost * m * n
    )
    vector_nests = (lhs_nest if packs_lhs else None, rhs_nest, out_nest)
    stride_kinds = (lhs_stride if packs_lhs else StrideKind.ONE, rhs_stride, out_stride)
    variant = Variant(format, "packed", vector_nests, stride_kinds)
    return GemmPlan(cycles, contraction, variant, batch, rows, columns, depth)


def _plan_direct(
    contraction: Contraction,
    batch: LoopNest,
    lhs_loops: LoopNest,
    rhs_loops: LoopNest,
    reduction_loops: LoopNest,
) -> Iterator[GemmPlan]:
    """Yield the dot plan and the axpy plans. They fold the batch into the rows or columns."""
    format, lanes = contraction.format, contraction.format.lanes
    larger_operand, short_nest, long_nest = (
        (LHS, rhs_loops, lhs_loops)
        if get_trip_count(lhs_loops) > get_trip_count(rhs_loops)
        else (RHS, lhs_loops, rhs_loops)
    )
    depth = sort_by_layout(reduction_loops, larger_operand)
    output_count, k = get_trip_count(batch + lhs_loops + rhs_loops), get_trip_count(depth)

    def estimate_cycles(
        vector_nest: LoopNest, rows: LoopNest, columns: LoopNest
    ) -> tuple[float, str, tuple[StrideKind, StrideKind, StrideKind]]:
        lhs_stride, lhs_cost = _estimate_access(vector_nest, LHS, lanes)
        rhs_stride, rhs_cost = _estimate_access(vector_nest, RHS, lanes)
        out_cost, out_nest, out_stride = _choose_copy_nest(
            OUT, lanes, _TRANSPOSE_CYCLES, columns=columns, rows=rows
        )
        cycles = output_count * (k * (lhs_cost + rhs_cost) + out_cost)
        return cycles, out_nest, (lhs_stride, rhs_stride, out_stride)

    rows = sort_by_layout(short_nest, larger_operand)
    columns = sort_by_layout(batch + long_nest, larger_operand)
    cycles, out_nest, stride_kinds = estimate_cycles(depth, rows, columns)
    cycles += output_count * _HORIZONTAL_SUM_CYCLES
    variant = Variant(format, "dot", ("depth", "depth", out_nest), stride_kinds)
    yield GemmPlan(cycles, contraction, variant, [], rows, columns, depth)

    for columns, rows in ((long_nest, batch + short_nest), (batch, long_nest + short_nest)):
        if not columns:
            continue
        rows, columns = (
            sort_by_layout(rows, larger_operand),
            sort_by_layout(columns, larger_operand),
        )
        cycles, out_nest, stride_kinds = estimate_cycles(columns, rows, columns)
        uniform_padding = contraction.limits and not _advances_coordinates(columns)
        is_wide = get_trip_count(columns) >= 3 * lanes
        row_unroll = (
            1 if uniform_padding and is_wide else min(get_trip_count(rows), AXPY_ACCUMULATORS)
        )
        variant = Variant(
            format, "axpy", ("columns", "columns", out_nest), stride_kinds, row_unroll
        )
        for operand in LHS, RHS:
            is_padded = contraction.limits and operand == contraction.padded_operand
            is_reused = get_trip_count(rows) > row_unroll and not any(
                advances_operand(loop, operand, contraction.padded_operand) for loop in rows
            )
            if is_reused and stride_kinds[operand] is StrideKind.ANY and not is_padded:
                variant = variant._replace(gathered_operand=operand)
                gather_cost = _estimate_access(columns, operand, lanes)[1]
                cycles -= output_count * k * (gather_cost - 1 / lanes)
        yield GemmPlan(cycles, contraction, variant, [], rows, columns, depth)


def _advances_coordinates(nest: LoopNest) -> bool:
    return any(any(loop.strides[COORDINATES:]) for loop in nest)


def _specialise_bias_and_padding(plan: GemmPlan) -> GemmPlan:
    """Return `plan` with the variant's fields for the bias and the padding filled in."""
    contraction, batch, rows, columns = plan.contraction, plan.batch, plan.rows, plan.columns
    bias: str | None = contraction.bias
    if bias == "array":
        bias = "columns" if any(loop.strides[BIAS] for loop in columns) else "rows"
    if bias == "columns":  # then it must not vary along the rows
        batch = batch + [loop for loop in rows if loop.strides[BIAS]]
        rows = [loop for loop in rows if not loop.strides[BIAS]]
    variant = plan.variant._replace(bias=bias)
    if rows != plan.rows:
        lhs_stride, rhs_stride, out_stride = (
            _estimate_access(rows, array, contraction.format.lanes)[0]
            if variant.vector_nests[array] == "rows"
            else variant.stride_kinds[array]
            for array in (LHS, RHS, OUT)
        )
        variant = variant._replace(stride_kinds=(lhs_stride, rhs_stride, out_stride))
    if contraction.limits:
        nests = {"rows": rows, "columns": columns}
        coordinate_nests = [name for name, nest in nests.items() if _advances_coordinates(nest)]
        coordinate_bound = sum(map(abs, contraction.origin[COORDINATES:] + contraction.limits))
        for length, strides in contraction.output_loops + contraction.reduction_loops:
            coordinate_bound += length * sum(map(abs, strides[COORDINATES:]))
        variant = variant._replace(
            padded_operand=contraction.padded_operand,
            padded_axis_count=len(contraction.limits),
            coordinate_nests=(*coordinate_nests, "depth"),
            wide_coordinates=coordinate_bound >= 1 << 31,
            skips_padding=contraction.skips_padding,
        )
    return plan._replace(variant=variant, batch=batch, rows=rows)
