"""The GEMM microkernel: an MR x NR tile of accumulators that stays in registers.

For each of `kc` steps it loads NR elements from a packed panel of RHS, broadcasts one element from
each of MR rows of LHS, and adds their outer product. Microkernels depend only on the computed
type, so all variants share them.
"""

from functools import cache
from typing import NamedTuple

from phloem_simd.codegen import compiler
from phloem_simd.codegen.ir import I64, PTR, Function, Module, Value, Variable
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import Format

MR = 6
_MR_CHOICES = (2, 4, MR)
INIT_FROM_BIAS = 1
"""Flag: add the tile to the biases, not to the previous contents of `accumulators`."""
CHECK_NAN = 2
"""Flag: store nothing and return 1 if an accumulator may be NaN."""


class TileArguments(NamedTuple):
    """A microkernel's arguments. Offsets are tables of i64 that start at the tile's first row."""

    lhs: Value
    lhs_row_offsets: Value
    lhs_depth_offsets: Value
    rhs_panel: Value
    accumulators: Value
    accumulator_row_offsets: Value
    row_bias: Value
    column_bias: Value
    mr: Value
    """The number of valid rows, at most `MR`."""
    kc: Value
    flags: Value

    def get_address_and_bias(
        self, row: Value, column: Value | int, lanes: int
    ) -> tuple[Value, Value]:
        """Return the address of the accumulator vector at (`row`, `column`), and its bias."""
        bias = self.column_bias.offset_by(column).load(lanes) + self.row_bias[row]
        row_start = self.accumulators.offset_by(self.accumulator_row_offsets[row])
        return row_start.offset_by(column), bias


def get_nr_vectors() -> int:
    """Return NR in vectors: as many as leave registers for a panel row and a broadcast element."""
    return (get_isa().registers - 2) // (MR + 1)


def call_microkernel(format: Format, tile: TileArguments, nr_vectors: Value) -> Value:
    """Call the smallest microkernel that covers `tile.mr` rows and `nr_vectors` vectors."""
    code = nr_vectors.code
    functions = code.define_table("microkernels", _compile_microkernels(format.working))
    index = (nr_vectors - 1) * len(_MR_CHOICES) + (tile.mr - 1) // 2
    return code.emit_call(functions[index].convert_to(PTR), I64, *tile)


@cache
def _compile_microkernels(format: Format) -> list[int]:
    module = Module()
    for nr_vectors in range(1, get_nr_vectors() + 1):
        for mr in _MR_CHOICES:
            name = f"microkernel_{mr}x{nr_vectors}"
            code = module.define_function(name, I64, *[PTR] * 8, *[I64] * 3)
            _emit_microkernel(code, format, mr, nr_vectors)
    return list(compiler.compile_module(module).values())


def _emit_microkernel(code: Function, format: Format, mr: int, nr_vectors: int) -> None:
    real, lanes = format.computed, format.lanes
    pointees = (real, I64, I64, real, real, I64, real, real)
    tile = TileArguments(
        *map(Value.as_pointer, code.parameters, pointees), *code.parameters[len(pointees) :]
    )
    # If `tile.mr` is odd, the last row duplicates the one before it.
    rows = [*(tile.mr.constant_like(row) for row in range(mr - 1)), tile.mr - 1]
    columns = range(0, nr_vectors * lanes, lanes)
    lhs_rows = [tile.lhs.offset_by(tile.lhs_row_offsets[row]) for row in rows]
    registers = [[Variable(code.make_constant(real(lanes), 0)) for _ in columns] for _ in rows]
    for row in rows:
        for column in columns:
            row_start = tile.accumulators.offset_by(tile.accumulator_row_offsets[row])
            row_start.offset_by(column).prefetch()

    with code.for_range(0, tile.kc) as k:
        lhs_offset = tile.lhs_depth_offsets[k]
        panel_row = tile.rhs_panel.offset_by(k * (get_nr_vectors() * lanes))
        if get_isa().name == "avx512":  # the next tile's LHS; narrower ISAs have no free slot
            tile.lhs.offset_by(tile.lhs_row_offsets[MR + k % 8]).offset_by(lhs_offset).prefetch()
        rhs_vectors = [panel_row.offset_by(column).load(lanes) for column in columns]
        for lhs_row, row_registers in zip(lhs_rows, registers, strict=True):
            lhs = lhs_row[lhs_offset].splat(lanes)
            for rhs, register in zip(rhs_vectors, row_registers, strict=True):
                register.value = lhs.call_intrinsic("fmuladd", rhs, register.value)

    all_registers = [register for row_registers in registers for register in row_registers]
    with code.if_then(tile.flags & CHECK_NAN != 0):
        checksum = sum((register.value for register in all_registers[1:]), all_registers[0].value)
        with code.if_then((checksum != checksum).reduce_any()):
            code.emit_return(1)
    for from_bias in (True, False):
        with code.if_then((tile.flags & INIT_FROM_BIAS != 0) == from_bias):
            targets = [
                tile.get_address_and_bias(row, column, lanes) for row in rows for column in columns
            ]
            for register, (address, bias) in zip(all_registers, targets, strict=True):
                register.value += bias if from_bias else address.load(lanes)
            for register, (address, _) in zip(all_registers, targets, strict=True):
                address.store(register.value)
            code.emit_return(0)
