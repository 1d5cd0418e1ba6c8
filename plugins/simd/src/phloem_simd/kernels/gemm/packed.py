"""The packed method: pack a kc x nc block of RHS into NR-wide panels, and run the microkernel."""

from phloem_simd.codegen.ir import I64, Value, ValueLike, Variable
from phloem_simd.codegen.vectors import transpose_vectors
from phloem_simd.kernels.gemm.block import Block
from phloem_simd.kernels.gemm.contraction import LHS, OUT, RHS
from phloem_simd.kernels.gemm.microkernel import (
    CHECK_NAN,
    INIT_FROM_BIAS,
    MR,
    TileArguments,
    call_microkernel,
    get_nr_vectors,
)
from phloem_simd.kernels.gemm.offset_tables import TABLE_CAPACITY, Offsets, Run

MAX_KC = 320
MAX_NC_VECTORS = 24
"""The maximum nc in vectors, so that a block's panels stay in the L2 cache."""
MAX_PACKED_LHS_BYTES = 512 << 10
_PREFETCH_DISTANCE = 12
"""In rows of RHS, which may be too far apart for the hardware prefetcher."""
_PANEL_ROWS = MAX_KC + 17


class PackedMethod:
    """Packing stores each run as a whole vector; later runs overwrite its unused lanes."""

    def __init__(self, block: Block) -> None:
        self._block, code, workspace, lanes = block, block.code, block.workspace, block.lanes
        self._nr = get_nr_vectors() * lanes
        self._panels = workspace.allocate_array(
            block.element_type, MAX_NC_VECTORS * lanes * _PANEL_ROWS
        )
        rhs_table = block.get_vector_table(RHS)
        panel_width = self._nr if rhs_table is block.columns else 0
        self._rhs_runs = rhs_table.track_runs([RHS], lanes, panel_width)
        self._accumulator_row_offsets = self._make_strided_offsets("rows", block.pitch)
        self._lhs_row_offsets = block.rows.entries[LHS]
        self._lhs_depth_offsets = block.depth.entries[LHS]
        if block.variant.vector_nests[LHS]:  # the packed LHS keeps the operand's axis order
            self._packed_lhs = workspace.allocate_array(
                block.element_type, MAX_PACKED_LHS_BYTES * 8 // block.element_type.bits
            )
            self._lhs_runs = block.get_vector_table(LHS).track_runs([LHS], lanes)
            self._lhs_pitch = block.task.load_field("lhs.pitch")
            row_stride, depth_stride = self._lhs_pitch, code.make_constant(I64, 1)
            if block.get_vector_table(LHS) is not block.depth:
                row_stride, depth_stride = depth_stride, row_stride
            self._lhs_row_offsets = self._make_strided_offsets("rows", row_stride)
            self._lhs_depth_offsets = self._make_strided_offsets("depth", depth_stride)

    def _make_strided_offsets(self, nest: str, stride: Value) -> Value:
        offsets = self._block.workspace.allocate_array(I64, TABLE_CAPACITY + 16)
        with stride.code.for_range(0, self._block.task.load_field(f"{nest}.block")) as index:
            offsets[index] = index * stride
        return offsets

    def _get_panel_address(self, k: ValueLike, column: Value) -> Value:
        panel = self._panels.offset_by(column // self._nr * (self._nr * _PANEL_ROWS))
        return panel.offset_by(k * self._nr).offset_by(column % self._nr)

    def _load_run(self, operand: int, start: Offsets, run: Run) -> Value:
        """With `skips_padding`, -0 marks padding, and the operand's own zeros become +0."""
        block, offsets = self._block, start + run.offsets
        value = block.load_operand(operand, offsets, run.mask)
        if block.variant.skips_padding and operand == block.variant.padded_operand:
            return block.mask_padding(offsets, run.mask).select(value + 0.0, -0.0)
        return value

    def _pack_lhs(self) -> None:
        block = self._block
        outer = block.rows if block.get_vector_table(LHS) is block.depth else block.depth
        with block.code.for_range(0, outer.count) as index:
            source = block.origin + outer[index]
            target = self._packed_lhs.offset_by(index * self._lhs_pitch)
            with self._lhs_runs.loop_over_runs() as run:
                target.offset_by(run.start).store(self._load_run(LHS, source, run))

    def _pack_rhs(self) -> None:
        block = self._block
        with block.code.for_range(0, block.depth.count) as k:
            source = block.origin + block.depth[k]
            upcoming = block.origin + block.depth.get_clamped(k + _PREFETCH_DISTANCE)
            with self._rhs_runs.loop_over_runs() as run:
                (upcoming + run.offsets)[RHS].prefetch()
                self._get_panel_address(k, run.start).store(self._load_run(RHS, source, run))

    def _pack_rhs_transposed(self) -> None:
        block, code, lanes = self._block, self._block.code, self._block.lanes
        with code.for_range(0, block.columns.count, lanes) as column:
            with code.for_range(0, lanes) as index:
                source = block.origin + block.columns.get_clamped(column + index)
                with self._rhs_runs.loop_over_runs() as run:
                    target = block.get_transpose_row(index).offset_by(run.start)
                    target.store(self._load_run(RHS, source, run))
            with code.for_range(0, block.depth.count, lanes) as k:
                square = [block.get_transpose_row(i).offset_by(k).load(lanes) for i in range(lanes)]
                target = self._get_panel_address(k, column)
                for row, vector in enumerate(transpose_vectors(square)):
                    target.offset_by(row * self._nr).store(vector)

    def accumulate_products(self, is_first: Value) -> None:
        """Add the current kc range to the accumulators, or to the bias if it `is_first`."""
        block, code, variant = self._block, self._block.code, self._block.variant
        if block.get_vector_table(RHS) is block.columns:
            self._pack_rhs()
        else:
            self._pack_rhs_transposed()
        if variant.vector_nests[LHS]:
            self._pack_lhs()
        in_result = block.task.load_field("accumulates_in_result") != 0
        accumulators = in_result.select(
            (block.origin + block.columns[0])[OUT], block.accumulators
        ).as_pointer(block.element_type)
        row_offsets = in_result.select(block.rows.entries[OUT], self._accumulator_row_offsets)
        with (
            code.for_range(0, block.rows.count, MR) as row,
            code.for_range(0, block.columns.count, self._nr) as column,
        ):
            tile = TileArguments(
                lhs=self._packed_lhs if variant.vector_nests[LHS] else block.origin[LHS],
                lhs_row_offsets=self._lhs_row_offsets.offset_by(row),
                lhs_depth_offsets=self._lhs_depth_offsets,
                rhs_panel=self._get_panel_address(0, column),
                accumulators=accumulators.offset_by(column),
                accumulator_row_offsets=row_offsets.offset_by(row),
                row_bias=block.row_bias.offset_by(row),
                column_bias=block.column_bias.offset_by(column),
                mr=(block.rows.count - row).min(MR),
                kc=block.depth.count,
                flags=is_first.select(INIT_FROM_BIAS, 0)
                | (CHECK_NAN if variant.skips_padding else 0),
            )
            nr = (block.columns.count - column).min(self._nr)
            has_nan = call_microkernel(variant.format, tile, (nr + block.lanes - 1) // block.lanes)
            if variant.skips_padding:
                with code.if_then(has_nan != 0):
                    self._recompute_without_padding(tile, nr)

    def _recompute_without_padding(self, tile: TileArguments, nr: Value) -> None:
        """The slow path for a tile whose NaNs may come from an infinity or NaN times padding."""
        block, code, lanes = self._block, self._block.code, self._block.lanes
        with code.for_range(0, tile.mr) as row, code.for_range(0, nr, lanes) as column:
            total = Variable(block.make_zeros())
            with code.for_range(0, tile.kc) as k:
                lhs = tile.lhs[tile.lhs_row_offsets[row] + tile.lhs_depth_offsets[k]].splat(lanes)
                rhs = tile.rhs_panel.offset_by(k * self._nr + column).load(lanes)
                padded = lhs if block.variant.padded_operand == LHS else rhs
                updated = lhs.call_intrinsic("fmuladd", rhs, total.value)
                is_padding = padded.to_bits() == padded.constant_like(-0.0).to_bits()
                total.value = is_padding.select(total.value, updated)
            address, bias = tile.get_address_and_bias(row, column, lanes)
            address.store(
                total.value + (tile.flags & INIT_FROM_BIAS != 0).select(bias, address.load(lanes))
            )
