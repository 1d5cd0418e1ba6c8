"""The kernel classes that launch code from csrc/, with a compiled plan for each array layout."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, cast

from cupy import ndarray

from phloem.formula import Formula
from phloem.plugin import Array, BoundedCache, Call
from phloem_cuda.codegen.elementwise import plan_elementwise
from phloem_cuda.codegen.operands import FormulaOperands, OperandLayout
from phloem_cuda.codegen.plan import VECTOR_BYTES, LaunchPlan
from phloem_cuda.codegen.rows import plan_rows
from phloem_cuda.runtime import staging
from phloem_cuda.runtime.gpu import Gpu
from phloem_cuda.runtime.launch import PLAN_BUDGET, CompiledPlan, Launcher

Planner: TypeAlias = Callable[[Call, Sequence[int]], LaunchPlan]
"""Plans for C-contiguous arrays, given their addresses modulo `VECTOR_BYTES`."""


def get_addresses(values: Sequence[Any]) -> list[float]:
    """`values`, with each array replaced by its address."""
    return [value.data.ptr if isinstance(value, ndarray) else value for value in values]


class DirectKernel:
    """A kernel that for most layouts is one `Launcher`, with no staging copies."""

    def __init__(self, call: Call) -> None:
        self.call, self.gpu = call, cast(Gpu, call.location)
        self._input_count = len(call.shapes) + len(call.op.scalars)
        self._output_count = len(call.op.outputs)
        self._plans: BoundedCache[Hashable, Any] = BoundedCache(PLAN_BUDGET)

    def select_values(self, arguments: Sequence[Any]) -> list[Any]:
        """The inputs and then the outputs among a kernel's `arguments`, without the options."""
        return [*arguments[: self._input_count], *arguments[-self._output_count :]]

    def get_launcher(self, values: Sequence[Any]) -> Launcher | None:
        """The launcher for inputs and outputs laid out like `values`, unless they need copies."""
        raise NotImplementedError

    def get_compiled_plan(
        self, planner: Callable[..., LaunchPlan], *key: Hashable, formula: Formula | None = None
    ) -> CompiledPlan:
        """`planner(self.call, key)`, compiled and cached."""
        compiled: CompiledPlan | None = self._plans.get((planner, key))
        if compiled is None:
            compiled = CompiledPlan(self.gpu, planner(self.call, key), formula)
            self._plans.put((planner, key), compiled, compiled.nbytes)
        return compiled


class FormulaKernel(DirectKernel):
    """The kernel of an elementwise or row formula, for any strides and stored dtypes."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._formula, reduced = call.formula, call.op.reduced_outputs
        self._row_outputs = [i - len(reduced) for i, x in enumerate(reduced) if x != all(reduced)]
        """The negative indices of the per-row outputs, if there are per-element ones too."""

    def __call__(self, *arguments: Any) -> None:
        values = self.select_values(arguments)
        for index in self._find_hazards(values):
            copy = self.gpu.empty(values[index].shape, values[index].dtype)
            self.gpu.assign(values[index], copy)
            values[index] = copy
        self._compile_layout(values).launch(get_addresses(values))

    def get_launcher(self, values: Sequence[Any]) -> Launcher | None:
        has_hazards = self._row_outputs and self._find_hazards(values)
        return None if has_hazards else self._compile_layout(values)

    def _find_hazards(self, values: Sequence[Any]) -> list[int]:
        """The inputs that a per-row output overwrites, while other blocks may still read them."""
        return [
            index
            for output in self._row_outputs
            for index, value in enumerate(values[: self._input_count])
            if isinstance(value, ndarray) and value.data.ptr == values[output].data.ptr
        ]

    def _compile_layout(self, values: Sequence[Any]) -> CompiledPlan:
        layouts = [
            (value.strides, value.data.ptr % VECTOR_BYTES)
            for value in values
            if isinstance(value, ndarray)
        ]
        return self.get_compiled_plan(_plan_formula, *layouts, formula=self._formula)


def _plan_formula(call: Call, layouts: Sequence[OperandLayout]) -> LaunchPlan:
    operands = FormulaOperands(call, layouts)
    if call.op.elementwise:
        return plan_elementwise(operands)
    uses_clusters = cast(Gpu, call.location).architecture >= 90 and operands.formula.passes
    return plan_rows(operands, max_cluster_size=8 if uses_clusters else 1)


class ContiguousKernel(DirectKernel):
    """A kernel for contiguous arrays. Other arrays are staged through copies.

    `planner` plans for C order, and `channels_last` for arrays whose axis 1 is innermost.
    """

    def __init__(self, planner: Planner, call: Call, channels_last: Planner | None = None) -> None:
        super().__init__(call)
        self._planner, self._channels_last_planner = planner, channels_last

    def __call__(self, *arguments: Any) -> None:
        *inputs, out = self.select_values(arguments)
        gpu, dtype, count = self.gpu, self.call.dtype, len(self.call.shapes)
        planner, (*operands, out) = self._select_layout([*inputs[:count], out])
        arrays = [staging.stage_input(gpu, operand, dtype) for operand in operands]
        result = staging.stage_output(gpu, out, dtype)
        compiled = self._compile_layout(planner, [*arrays, result])
        compiled.launch(get_addresses([*arrays, *inputs[count:], result]))
        staging.copy_back(gpu, result, out)

    def get_launcher(self, values: Sequence[Any]) -> Launcher | None:
        planner, arrays = self._select_layout([*values[: len(self.call.shapes)], values[-1]])
        for array in arrays:
            if not array.flags.c_contiguous:
                return None
        return self._compile_layout(planner, arrays)

    def _select_layout(self, arrays: Sequence[Array]) -> tuple[Planner, Sequence[Array]]:
        """The planner for the result's layout, and the arrays transposed to that order."""
        if self._channels_last_planner and staging.is_channels_last(arrays[-1]):
            axes = staging.get_channels_last_axes(arrays[-1].ndim)
            return self._channels_last_planner, [array.transpose(axes) for array in arrays]
        return self._planner, arrays

    def _compile_layout(self, planner: Planner, arrays: Sequence[Array]) -> CompiledPlan:
        return self.get_compiled_plan(planner, *[x.data.ptr % VECTOR_BYTES for x in arrays])
