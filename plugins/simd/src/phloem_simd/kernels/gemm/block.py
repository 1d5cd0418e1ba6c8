"""An mc x nc block of the result: its offset tables, operand loads, accumulators and store."""

from collections.abc import Iterator
from contextlib import contextmanager

from phloem_simd.codegen.ir import I1, I32, I64, Value, ValueLike, Variable
from phloem_simd.codegen.vectors import transpose_vectors
from phloem_simd.kernels.gemm.contraction import (
    BIAS,
    COORDINATES,
    LHS,
    OUT,
    RHS,
    STRIDE_COUNT,
    Variant,
)
from phloem_simd.kernels.gemm.offset_tables import (
    TABLE_CAPACITY,
    MaskedAccess,
    Offsets,
    OffsetTable,
)
from phloem_simd.runtime.task_abi import Task
from phloem_simd.runtime.workspace import Workspace

MAX_ACCUMULATOR_BYTES = 512 << 10
_TRANSPOSE_PITCH = TABLE_CAPACITY + 48


class Block:
    """`accumulators` is a matrix of the computed type. Each row has one vector of padding."""

    def __init__(self, task: Task, workspace: Workspace, variant: Variant) -> None:
        self.task, self.code, self.workspace, self.variant = task, task.code, workspace, variant
        self.element_type, self.lanes = variant.format.computed, variant.format.lanes
        self._coordinate_type = I64 if variant.wide_coordinates else I32
        self.tables = {name: self._create_table(name) for name in ("rows", "columns", "depth")}
        self.rows, self.columns, self.depth = self.tables.values()
        self.pitch = task.load_field("pitch")
        self._biases = {
            name: workspace.allocate_array(self.element_type, TABLE_CAPACITY + 64)
            for name in ("rows", "columns")
        }
        self.row_bias, self.column_bias = self._biases.values()
        self._transpose_buffer = workspace.allocate_array(
            self.element_type, self.lanes * _TRANSPOSE_PITCH
        )
        self._out_runs = self.get_vector_table(OUT).track_runs([OUT], self.lanes)
        self._limits = {
            key: self._flip_sign_bit(task.load_field(f"limit.{key}"))
            for key in self._coordinate_keys
        }
        self._accesses = {
            array: MaskedAccess(
                variant.format,
                variant.stride_kinds[array],
                self.get_vector_table(array).get_inner_stride(array),
            )
            for array in (LHS, RHS, OUT)
        }
        self.origin, self.accumulators = Offsets(), self._transpose_buffer  # until `select_batch`
        for name, biases in self._biases.items():
            with self.code.for_range(0, task.load_field(f"{name}.block"), self.lanes) as index:
                biases.offset_by(index).store(self.make_zeros())

    @property
    def _coordinate_keys(self) -> range:
        return range(COORDINATES, COORDINATES + self.variant.padded_axis_count)

    def _create_table(self, name: str) -> OffsetTable:
        variant = self.variant
        keys = [LHS, RHS] if name == "depth" else [LHS, RHS, OUT]
        if variant.method == "packed" and name != "depth":
            keys.remove(RHS if name == "rows" else LHS)
        entry_types = dict.fromkeys(keys + [BIAS] * (variant.bias == name), I64)
        if name in variant.coordinate_nests:
            entry_types |= dict.fromkeys(self._coordinate_keys, self._coordinate_type)
        return OffsetTable(self.task, self.workspace, name, entry_types)

    def _flip_sign_bit(self, value: Value) -> Value:
        """Make a signed comparison act as an unsigned one, which tests both ends of a range."""
        return value.convert_to(self._coordinate_type) + (1 << self._coordinate_type.bits - 1)

    def get_vector_table(self, array: int) -> OffsetTable:
        """Return the table of the nest along which `array` is vectorised."""
        return self.tables[self.variant.vector_nests[array] or "depth"]

    def make_zeros(self) -> Value:
        """Return a vector of zeros of the computed type."""
        return self.code.make_constant(self.element_type(self.lanes), 0)

    def make_registers(self, count: int) -> list[Variable]:
        """Return `count` vector variables that are initialised to zero."""
        return [Variable(self.make_zeros()) for _ in range(count)]

    def select_batch(self, batch_index: Value, accumulators: Value) -> None:
        """Point `origin` at the matrices of `batch_index`, and accumulate in `accumulators`."""
        task, (first, second, *bias_and_out) = self.task, self.task.arrays
        offsets = task.compute_offsets("batch", batch_index, STRIDE_COUNT)
        offsets = [offset + task.load_field(f"origin.{key}") for key, offset in enumerate(offsets)]
        swapped = task.load_field("swapped") != 0
        arrays = [swapped.select(second, first), swapped.select(first, second), *bias_and_out[::-1]]
        self.origin = Offsets(
            {key: array.offset_by(offsets[key]) for key, array in enumerate(arrays)}
        )
        self.origin.update({key: self._flip_sign_bit(offsets[key]) for key in self._limits})
        self.accumulators = accumulators

    def load_bias(self, enabled: Value) -> None:
        """Fill `row_bias` or `column_bias`, with zeros unless `enabled`. The other stays zero."""
        bias, format = self.variant.bias, self.variant.format
        if bias is None:
            return
        table = self.columns if bias == "columns" else self.rows
        with self.code.for_range(0, table.count) as index:
            if bias == "number":
                (value,) = self.task.numbers.values()
            else:
                value = format.widen_stored((self.origin + table[index])[BIAS].load())
            self._biases[table.name][index] = enabled.select(value, 0)

    def get_accumulator(self, row: ValueLike, column: ValueLike) -> Value:
        """Return the address of the accumulator at (`row`, `column`)."""
        return self.accumulators.offset_by(self.pitch * row + column)

    @contextmanager
    def loop_over_accumulators(self) -> Iterator[Value]:
        """Loop over the offsets of all accumulator vectors."""
        with self.code.for_range(0, self.rows.count * self.pitch, self.lanes) as offset:
            yield offset

    def mask_padding(self, offsets: Offsets, mask: Value) -> Value:
        """Return `mask` without the lanes whose coordinates in `offsets` lie in the padding."""
        in_bounds = None
        for key, limit in self._limits.items():
            is_below = offsets[key] < limit
            in_bounds = is_below if in_bounds is None else in_bounds & is_below
        return mask if in_bounds is None else mask & in_bounds

    def load_operand(self, operand: int, offsets: Offsets, mask: Value | None) -> Value:
        """Load a run of `operand`. If there is a `mask`, padding and other lanes read as zero."""
        if mask is None:
            mask = self.code.make_constant(I1(self.lanes), 1)
        elif operand == self.variant.padded_operand:
            mask = self.mask_padding(offsets, mask)
        return self._accesses[operand].load_run(offsets[operand], mask)

    def get_transpose_row(self, index: ValueLike) -> Value:
        """Return the address of row `index` of the buffer in which `lanes` rows are transposed."""
        return self._transpose_buffer.offset_by(index * _TRANSPOSE_PITCH)

    def store_result(self) -> None:
        """Round the accumulators into the result."""
        code, lanes = self.code, self.lanes

        def store_row(source: Value, offsets: Offsets) -> None:
            start = self.origin + offsets
            with self._out_runs.loop_over_runs() as run:
                value = source.offset_by(run.start).load(lanes)
                self._accesses[OUT].store_run((start + run.offsets)[OUT], run.mask, value)

        if self.get_vector_table(OUT) is self.columns:
            with code.for_range(0, self.rows.count) as row:
                store_row(self.get_accumulator(row, 0), self.rows[row])
            return
        with code.for_range(0, self.columns.count, lanes) as column:
            with code.for_range(0, self.rows.count, lanes) as row:
                square = [self.get_accumulator(row + i, column).load(lanes) for i in range(lanes)]
                for lane, vector in enumerate(transpose_vectors(square)):
                    self.get_transpose_row(lane).offset_by(row).store(vector)
            with code.for_range(0, (self.columns.count - column).min(lanes)) as index:
                store_row(self.get_transpose_row(index), self.columns[column + index])
