"""A formula's inputs and outputs, as kernels/operands.cl takes them."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

from phloem.formula import Formula, Node
from phloem.plugin import Call, Decline, DType, compute_dtype
from phloem_opencl.array import DeviceArray
from phloem_opencl.launch import pack_arrays
from phloem_opencl.program import Program, get_type_name
from phloem_opencl.runtime import Runtime

_GEOMETRY_BYTES = 128
"""An upper bound on the size of any template's other parameters."""


def create_formula_program(
    runtime: Runtime,
    template: str,
    formula: Formula,
    real: DType,
    input_dtypes: Sequence[DType | None],
    output_dtypes: Sequence[DType],
) -> Program:
    """Specialise `template` for `formula`. None in `input_dtypes` marks a number."""
    stride_indices = itertools.count()

    def format_entries(nodes: Sequence[Node], dtypes: Sequence[DType | None]) -> str:
        return " ".join(
            f"NUMBER({index})"
            if dtype is None
            else f"ARRAY({index}, {next(stride_indices)}, {get_type_name(dtype)}, {node.varies:d})"
            for index, (node, dtype) in enumerate(zip(nodes, dtypes, strict=True))
        )

    varies = [node.varies for node in formula.results]
    macros = {
        "FOR_EACH_INPUT(ARRAY, NUMBER)": format_entries(formula.inputs, input_dtypes),
        "FOR_EACH_OUTPUT(ARRAY)": format_entries(formula.results, output_dtypes),
        "STRIDE_COUNT": next(stride_indices),
        "PASS_COUNT": len(formula.passes),
        "OUTPUTS": len(varies),
        "HAS_ELEMENT_OUTPUT": int(any(varies)),
        "HAS_ROW_OUTPUT": int(not all(varies)),
    }
    return Program(runtime, template, real, macros, formula)


class Operands:
    """The program of a call to a formula, and the packing of its arguments.

    Raises `Decline` if the arguments exceed the device's limit for one kernel.
    """

    def __init__(self, template: str, call: Call, runtime: Runtime) -> None:
        formula, real = call.formula, compute_dtype(call.dtype)
        pairs = zip(call.shapes, call.dtypes, strict=True)
        dtypes = [None if shape is None else dtype for shape, dtype in pairs]
        dtypes += [None] * (len(formula.inputs) - len(dtypes))
        self._input_count, self._output_count = len(dtypes), len(formula.results)
        self._scalar_type = ctypes.c_double if real.itemsize == 8 else ctypes.c_float
        parameter_count = sum(1 if dtype is None else 2 for dtype in (*dtypes, *call.result_dtypes))
        if 8 * parameter_count + _GEOMETRY_BYTES > runtime.max_parameter_bytes:
            raise Decline(f"{len(dtypes)} inputs are too many for a kernel on {runtime.name}")
        self.program = create_formula_program(
            runtime, template, formula, real, dtypes, call.result_dtypes
        )

    def pack_arguments(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """From a `Kernel`'s arguments, return its arrays' byte strides and the `OPERANDS`."""
        strides, values = [], []
        for argument in (*arguments[: self._input_count], *arguments[-self._output_count :]):
            if isinstance(argument, DeviceArray):
                strides.append(argument.strides)
                values += pack_arrays(argument)
            else:
                values.append(bytes(self._scalar_type(argument)))
        return tuple(strides), values
