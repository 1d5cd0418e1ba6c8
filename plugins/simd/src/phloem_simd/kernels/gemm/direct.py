"""The axpy and dot methods, for products with too little reuse to amortise packing."""

from functools import reduce
from operator import and_

from phloem_simd.codegen.ir import Value, Variable
from phloem_simd.codegen.vectors import StrideKind, concat_vectors, fold_vector
from phloem_simd.kernels.gemm.block import Block
from phloem_simd.kernels.gemm.contraction import AXPY_ACCUMULATORS, LHS, RHS
from phloem_simd.kernels.gemm.offset_tables import TABLE_CAPACITY, Offsets, Run

DOT_UNROLL = 4
"""Columns that the dot method processes together."""
MAX_AXPY_KC = 32


def _add_product(
    block: Block,
    register: Variable,
    offsets: Offsets,
    mask: Value | None,
    gathered: Value | None = None,
) -> None:
    """Add `lhs * rhs` at `offsets` to `register`. A `mask` of None means all lanes are valid."""
    variant = block.variant

    def load_factor(operand: int) -> Value:
        if gathered is not None and operand == variant.gathered_operand:
            return gathered.load(block.lanes)
        is_padded = operand == variant.padded_operand and variant.padded_axis_count
        is_broadcast = variant.stride_kinds[operand] is StrideKind.NONE
        if variant.method == "axpy" and is_broadcast and not is_padded:
            return variant.format.widen_stored(offsets[operand].load().splat(block.lanes))
        return block.load_operand(operand, offsets, mask)

    updated = load_factor(LHS).call_intrinsic("fmuladd", load_factor(RHS), register.value)
    if variant.skips_padding and mask is not None:
        updated = block.mask_padding(offsets, mask).select(updated, register.value)
    register.value = updated


class AxpyMethod:
    """Vectorised along the columns, as for a vector-matrix product or a depthwise convolution."""

    def __init__(self, block: Block) -> None:
        self._block, self._runs = block, block.columns.track_runs([LHS, RHS], block.lanes)
        self._gathered = block.workspace.allocate_array(
            block.element_type, MAX_AXPY_KC * TABLE_CAPACITY
        )

    def _get_gathered_address(self, k: Value, run: Run) -> Value:
        return self._gathered.offset_by(k * self._block.pitch + run.start)

    def accumulate_products(self, is_first: Value) -> None:
        """Add the current kc range to the accumulators, or to the bias if it `is_first`."""
        block, code, row_unroll = self._block, self._block.code, self._block.variant.row_unroll
        if (operand := block.variant.gathered_operand) is not None:
            with code.for_range(0, block.depth.count) as k, self._runs.loop_over_runs() as run:
                offsets = block.origin + run.offsets + block.depth[k]
                target = self._get_gathered_address(k, run)
                target.store(block.load_operand(operand, offsets, run.mask))
        with code.for_range(0, block.rows.count, row_unroll) as row:
            row_offsets = [block.rows.get_clamped(row + i) for i in range(row_unroll)]
            with self._runs.loop_unrolled(AXPY_ACCUMULATORS // row_unroll) as runs:
                tile = [(row + i, run) for run in runs for i in range(row_unroll)]
                starts = [
                    block.origin + run.offsets + offsets for run in runs for offsets in row_offsets
                ]
                registers = self._reduce_depth([run for _, run in tile], starts)
                self._update_accumulators(tile, registers, is_first)

    def _reduce_depth(self, runs: list[Run], starts: list[Offsets]) -> list[Variable]:
        block, code, variant = self._block, self._block.code, self._block.variant
        registers = block.make_registers(len(runs))
        common_mask = reduce(and_, (run.mask for run in runs))

        def add_products(k: Value, masked: bool) -> None:
            depth_offsets = block.depth[k]
            for register, start, run in zip(registers, starts, runs, strict=True):
                mask = run.mask if masked else None
                _add_product(
                    block, register, start + depth_offsets, mask, self._get_gathered_address(k, run)
                )

        # Within one row, if the columns advance no coordinate, all of them are padding or none is.
        uniform_padding = variant.row_unroll == 1 and "columns" not in variant.coordinate_nests
        all_lanes_valid = ~(~common_mask).reduce_any()
        with code.for_range(0, block.depth.count) as k:
            if not uniform_padding:
                add_products(k, masked=True)
            else:
                needs_no_mask = block.mask_padding(starts[0] + block.depth[k], all_lanes_valid)
                with code.if_then(needs_no_mask):
                    add_products(k, masked=False)
                with code.if_then(~needs_no_mask):
                    add_products(k, masked=True)
        return registers

    def _update_accumulators(
        self, tile: list[tuple[Value, Run]], registers: list[Variable], is_first: Value
    ) -> None:
        """All loads precede the first store, because the last run may be duplicated."""
        block, updates = self._block, []
        for (row, run), register in zip(tile, registers, strict=True):
            address = block.get_accumulator(row, run.start)
            bias = block.column_bias.offset_by(run.start).load(block.lanes) + block.row_bias[row]
            previous = is_first.select(bias, address.load(block.lanes))
            updates.append((address, previous + run.mask.select(register.value, 0)))
        for address, value in updates:
            address.store(value)


class DotMethod:
    """Vectorised along the depth, as for a matrix-vector product or a depthwise filter gradient."""

    def __init__(self, block: Block) -> None:
        self._block, self._runs = block, block.depth.track_runs([LHS, RHS], block.lanes)

    def accumulate_products(self, is_first: Value) -> None:
        """Add the current kc range to the accumulators, or to the bias if it `is_first`."""
        block, code = self._block, self._block.code
        with code.for_range(0, block.columns.count, DOT_UNROLL) as column:
            column_offsets = [block.columns.get_clamped(column + i) for i in range(DOT_UNROLL)]
            with code.for_range(0, block.rows.count) as row:
                start, registers = block.origin + block.rows[row], block.make_registers(DOT_UNROLL)
                with self._runs.loop_over_runs() as run:
                    run_start = start + run.offsets
                    for register, offsets in zip(registers, column_offsets, strict=True):
                        _add_product(block, register, run_start + offsets, run.mask)
                address = block.get_accumulator(row, column)
                bias = block.column_bias.offset_by(column).load(DOT_UNROLL) + block.row_bias[row]
                dot_products = concat_vectors(
                    [fold_vector(register.value, Value.__add__) for register in registers]
                )
                address.store(is_first.select(bias, address.load(DOT_UNROLL)) + dot_products)
