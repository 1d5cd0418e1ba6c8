"""A call's arguments as the formula templates see them: see csrc/formula_operands.cuh."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from phloem import c
from phloem.formula import Formula, Role, walk
from phloem.plugin import Accuracy, Call, Layout, Loop, compute_dtype, loops
from phloem_cuda.codegen.plan import (
    VECTOR_BYTES,
    Macros,
    Variant,
    count_iterations,
    get_element_macros,
)

_EXPRESSIONS = {
    **c.EXPRESSIONS,
    "exp": "compute_exp({})",
    "div": "compute_quotient({}, {})",
    "pow": "compute_power({}, {})",
    "row_maximum": "maximum({}, {})",
    "row_minimum": "minimum({}, {})",
}

OperandLayout: TypeAlias = tuple[tuple[int, ...], int]
"""An array's strides, and its address modulo `VECTOR_BYTES`, in bytes."""


class FormulaCode(NamedTuple):
    """What plans need of a formula, whatever the layout."""

    source: str
    used_inputs: frozenset[int]
    live_value_count: int
    """The maximum number of values per element that stay live from one pass to the next."""


def get_formula_code(formula: Formula, double: bool) -> FormulaCode:
    """The code of `formula`, which is cached on it."""
    if (code := formula.cache.get(FormulaCode)) is None:
        nodes, live_counts = set(walk(formula.results)), [0] * (len(formula.passes) + 1)
        for lifetime in c.find_lifetimes(formula).values():
            for index in lifetime[1:]:
                live_counts[index] += 1
        code = formula.cache[FormulaCode] = FormulaCode(
            c.emit(formula, double, _EXPRESSIONS, carry=True),
            frozenset(index for index, node in enumerate(formula.inputs) if node in nodes),
            max(live_counts),
        )
    return code


class FormulaOperands:
    """The formula's inputs, the row index if it has one, and its outputs, numbered in that order.

    `layouts` has one entry for each array operand, and then for each output.
    """

    def __init__(self, call: Call, layouts: Sequence[OperandLayout]) -> None:
        op, formula = call.op, call.formula
        self.call, self.formula, self.real = call, formula, compute_dtype(call.dtype)
        self.code = get_formula_code(formula, self.real.itemsize == 8)
        self._row_index = [len(formula.inputs)] * bool(formula.row_index)
        first_output = len(formula.inputs) + len(self._row_index)
        self._outputs = range(first_output, first_output + len(op.outputs))
        inputs = [index for index, shape in enumerate(call.shapes) if shape is not None]
        self._scalars = [index for index in range(len(formula.inputs)) if index not in inputs]
        self._dtypes = {index: call.dtypes[index] for index in inputs}
        self._dtypes |= zip(self._outputs, call.result_dtypes, strict=True)

        self._per_row = [index for index in inputs if op.roles[index] is Role.PER_ROW]
        self._per_row += [i for i in self._outputs if op.reduced_outputs[i - first_output]]
        self.in_memory = [index for index in self._dtypes if index not in self._per_row]
        """The arrays with a value for each element."""
        self.per_element = self.in_memory + self._row_index
        itemsizes = [self._dtypes[index].itemsize for index in self.in_memory]
        self.max_width = VECTOR_BYTES // max([self.real.itemsize // 2, *itemsizes])
        """The elements in the widest vector that all of those arrays can load or store."""

        self.kept, self.reduced = map(self._expand_loops, loops(call, [x[0] for x in layouts]))
        """As from `loops`, but never empty, and with a stride for every operand."""
        self._starts = self._expand_values(
            misalignment // dtype.itemsize
            for (_, misalignment), dtype in zip(layouts, self._dtypes.values(), strict=True)
        )
        self.primary = max(self.in_memory, key=self._count_elements, default=first_output)
        """The first of the arrays that broadcast least. The plan follows its layout."""
        self.primary_itemsize = self._dtypes[self.primary].itemsize
        if self._row_index:
            self._add_row_index()

        used = [index for index in self.in_memory if index in self.code.used_inputs]
        has_rows = not op.elementwise and count_iterations(self.kept) > 1
        shared = [i for i in used if has_rows and not any(loop.strides[i] for loop in self.kept)]
        self._deferred = self._row_index + [index for index in shared if index != self.primary]
        """The inputs that all rows share, such as a norm's weights, or that need no load."""
        self.preloaded = [index for index in used if index not in self._deferred]

    @property
    def argument_format(self) -> str:
        """The `struct` format of the kernel's arguments. The row index is padding."""
        formats = dict.fromkeys(self._scalars, "d") | dict.fromkeys(self._row_index, "8x")
        return "".join(formats.get(index, "Q") for index in range(self._outputs.stop))

    @property
    def has_element_outputs(self) -> bool:
        """Whether any output has a value for each element."""
        return not self.call.op.reduces

    def get_register_bytes(self, indices: Iterable[int], width: int) -> int:
        """The registers, in bytes, that a vector of each of the arrays `indices` takes."""
        return sum(max(self._dtypes[index].itemsize * width, 4) for index in indices)

    def can_vectorize(self, inner: Loop, outer: Sequence[Loop], width: int) -> bool:
        """Whether `width` iterations of `inner` are an aligned vector or a scalar of each array."""
        return all(
            (inner.strides[index] == 0 and index not in self._outputs)
            or (inner.strides[index] == 1 and self._is_aligned(index, outer, width))
            for index in self.per_element
        )

    def get_misalignments(
        self, index: int, loop_nest: Sequence[Loop], width: int
    ) -> tuple[int, ...]:
        """The start and the strides of operand `index`, in elements, modulo `width`."""
        offsets = (self._starts[index], *(loop.strides[index] for loop in loop_nest))
        return tuple(offset % width for offset in offsets)

    def make_variant(self, template: str, inner: Loop, width: int, **macros: int | str) -> Variant:
        """The kernel whose vectors span `width` iterations of the loop `inner`."""
        broadcast = {i for i in self.per_element if width > 1 and inner.strides[i] == 0}

        def format_list(indices: Iterable[int], outputs: bool) -> str:
            return ", ".join(
                self.format_operand(index, index in broadcast)
                for index in indices
                if (index in self._outputs) == outputs
            )

        dtype, accuracy = self.call.dtype, self.call.op.accuracy
        dtypes = (dtype, *self.call.result_dtypes)
        settings: Macros = {
            **get_element_macros(dtype),
            "FAST_MATH": max(x.itemsize for x in dtypes) == 2 and accuracy is not Accuracy.ROUNDED,
            "PRECISE_EXP": dtype.itemsize == 4 and accuracy is Accuracy.ULP,
            "SCALARS": ", ".join(f"Operand<{index}>" for index in self._scalars),
            "ELEMENT_INPUTS": format_list(self.per_element, outputs=False),
            "ELEMENT_OUTPUTS": format_list(self.per_element, outputs=True),
            "ROW_INPUTS": format_list(self._per_row, outputs=False),
            "ROW_OUTPUTS": format_list(self._per_row, outputs=True),
            "OUTPUTS": len(self._outputs),
            "WIDTH": width,
            **macros,
        }
        return Variant(template, tuple(settings.items()), self.code.source)

    def format_operand(self, index: int, broadcast: bool = False) -> str:
        """The C++ type that describes array `index`. Booleans are read and written as bytes."""
        name = "RowIndex" if index in self._row_index else self._dtypes[index].name
        flags = " | ".join(["BROADCAST"] * broadcast + ["DEFERRED"] * (index in self._deferred))
        return f"Operand<{index}, {'uint8' if name == 'bool' else name}, {flags or 0}>"

    def _is_aligned(self, index: int, loop_nest: Sequence[Loop], width: int) -> bool:
        return index in self._row_index or not any(self.get_misalignments(index, loop_nest, width))

    def _add_row_index(self) -> None:
        """Give the row index the strides of C order. The loops can then follow memory order."""
        index, lengths = self._row_index[0], tuple(loop.length for loop in self.reduced)
        reduced = [
            Loop(length, (*strides[:index], stride, *strides[index + 1 :]))
            for (length, strides), stride in zip(
                self.reduced, Layout.contiguous(lengths).strides, strict=True
            )
        ]
        self.reduced = tuple(sorted(reduced, key=lambda loop: -abs(loop.strides[self.primary])))

    def _count_elements(self, index: int) -> int:
        return count_iterations(loop for loop in self.kept + self.reduced if loop.strides[index])

    def _expand_values(self, values: Iterable[int]) -> tuple[int, ...]:
        """One value for each array, with zeros inserted for the other operands."""
        by_index = dict(zip(self._dtypes, values, strict=True))
        return tuple(by_index.get(index, 0) for index in range(self._outputs.stop))

    def _expand_loops(self, loop_nest: Sequence[Loop]) -> tuple[Loop, ...]:
        expanded = tuple(Loop(n, self._expand_values(strides)) for n, strides in loop_nest)
        return expanded or (Loop(1, (0,) * self._outputs.stop),)
