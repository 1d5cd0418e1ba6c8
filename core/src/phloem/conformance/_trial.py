"""Makes the calls of one case on a backend, and writes down what was wrong with them."""

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from phloem._backends.interface import Backend
from phloem._base.dtypes import DType, is_float
from phloem._base.errors import DeclinedError
from phloem._device.location import LazyLocation
from phloem._schema.op import Accuracy, Op
from phloem._tensor.tensor import Tensor
from phloem.conformance._accuracy import EXPECTED, find_errors, find_gross_errors, measure_ulps
from phloem.conformance._arrangement import DENSE, Arrangement, Buffer
from phloem.conformance._formats import Array, to_float64
from phloem.conformance._lazy import compute_lazily, find_lazy_location
from phloem.formula import Role

_MAX_EXAMPLES = 3
_CLEAN = Arrangement()


class Problem(NamedTuple):
    """A call, and its right answer."""

    operands: tuple[Any, ...]
    """NumPy arrays, Python numbers, or None for an absent one. A list of arrays is unpacked."""
    parameters: Mapping[str, Any]
    expected: Array
    """An array of `EXPECTED`, or the result itself if that is not a float."""
    moderate: bool = True
    """Whether the inputs are so ordinary that even an approximate backend must come close."""
    accuracy: Accuracy | None = None
    """If not the op's own."""


class Difference(NamedTuple):
    """The elements of one call that an approximate backend got outside the op's accuracy."""

    elements: int
    ulps: float
    """The largest error."""
    example: str


@dataclass
class Outcome:
    """What one case found. It passed if it made `calls` and has no `failures`."""

    calls: int = 0
    """How many calls the backend ran."""
    declines: list[str] = field(default_factory=list)
    """The reason for each call that it declined."""
    failures: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)


class Trial:
    """One run of one case."""

    def __init__(self, backend: Backend, op: Op, dtype: DType, seed: str, full: bool) -> None:
        self.op = op
        self.dtype = dtype
        self.full = full
        self.memory = backend.memory
        self.library_products = backend.library_products
        self.random = np.random.default_rng(zlib.crc32(seed.encode()))
        self.outcome = Outcome()
        self._approximate = backend.approximate
        self._lazy = find_lazy_location(backend)

    def result_dtype(self, parameters: Mapping[str, Any]) -> DType:
        return self.op.infer_dtypes(self.dtype, {**self.op.defaults, **parameters})[0]

    def check(self, problem: Problem, arrangement: Arrangement = _CLEAN) -> None:
        """Make a call. Judge its result, and see that it wrote to nothing else."""
        if self._lazy:
            self._check_lazily(self._lazy, problem)
            return
        layout = _Layout(self.op, problem, arrangement, self.result_dtype(problem.parameters))
        operands, out = layout.make_arguments(
            self.memory if (self.memory == "host") == arrangement.foreign else None
        )
        function, keywords = self.op.function, dict(problem.parameters)
        if arrangement.form != "managed":
            function = getattr(function, arrangement.form)
        if out is not None and not layout.implicit:
            keywords["out"] = out
        result = self.call(problem, lambda: function(*pack_operands(self.op, operands), **keywords))
        if result is None:
            return
        if out is not None and result is not out:
            self._add_failure(problem, "returned something other than its target")
        self.check_result(problem, result)
        for name in layout.find_corruption():
            self._add_failure(problem, f"changed {name}")

    def _check_lazily(self, lazy: LazyLocation, problem: Problem) -> None:
        def deferred(operands: Sequence[Any]) -> Any:
            return self.op.function(*pack_operands(self.op, operands), **problem.parameters)

        result = self.call(problem, lambda: compute_lazily(lazy, problem.operands, deferred))
        if result is not None:
            self.check_result(problem, result)

    def call(self, problem: Problem, function: Callable[[], Any]) -> Any:
        """What `function` returns, or None if the backend declines, raises or warns."""
        try:
            with warnings.catch_warnings(action="error"), np.errstate(all="warn"):
                result = function()
        except Exception as error:
            if isinstance(error, DeclinedError):
                self.outcome.declines += [f"{name}: {why}" for name, why in error.reasons.items()]
            else:
                self._add_failure(problem, f"raised {type(error).__name__}: {error}")
            return None
        self.outcome.calls += 1
        return result

    def check_result(self, problem: Problem, result: Any) -> None:
        actual = result.numpy() if isinstance(result, Tensor) else np.asarray(result)
        actual = actual if actual.dtype.isnative else actual.astype(actual.dtype.newbyteorder())
        expected, dtype = problem.expected, self.result_dtype(problem.parameters)
        if (actual.dtype, actual.shape) != (dtype, expected.shape):
            self._add_failure(
                problem, f"gave {actual.dtype}{actual.shape}, not {dtype}{expected.shape}"
            )
            return
        bad = find_errors(actual, expected, problem.accuracy or self.op.accuracy)
        if not bad.any():
            return
        indices = np.flatnonzero(bad)
        errors = (
            measure_ulps(actual[bad], expected[bad])
            if is_float(actual.dtype)
            else np.zeros(len(indices))
        )
        worst = indices[np.argsort(-errors, kind="stable")[:_MAX_EXAMPLES]]
        examples = [self._format_example(problem, actual, int(index)) for index in worst]
        if self._approximate and not (
            problem.moderate and find_gross_errors(actual, expected).any()
        ):
            self.outcome.differences.append(Difference(len(indices), errors.max(), examples[0]))
        else:
            count = f"has {len(indices)} of {actual.size} results wrong"
            self._add_failure(problem, "\n  ".join([count, *examples]))

    def _add_failure(self, problem: Problem, what: str) -> None:
        arguments = [
            f"{operand.dtype.name}{list(operand.shape)}"
            if isinstance(operand, np.ndarray)
            else repr(operand)
            for operand in problem.operands
        ]
        arguments += [f"{name}={value!r}" for name, value in problem.parameters.items()]
        self.outcome.failures.append(f"{self.op.name}({', '.join(arguments)}) {what}")

    def _format_example(self, problem: Problem, actual: Array, position: int) -> str:
        index: Any = tuple(map(int, np.unravel_index(position, actual.shape)))
        value, expected = actual[(*index, ...)], problem.expected[(*index, ...)]
        inputs = "".join(
            f", {name}={_format_values(_get_source_elements(self.op, problem, name, index))}"
            for name, operand in zip(self.op.operands, problem.operands, strict=False)
            if operand is not None and not self.op.structured
        )
        right = _format_values(expected["value"] if expected.dtype == EXPECTED else expected)
        if is_float(actual.dtype):
            right += f" (off by {measure_ulps(value, expected):.3g} ULP)"
        return f"at {list(index)}{inputs}: got {_format_values(value)}, expected {right}"


def pack_operands(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """The operands as the op takes them."""
    return [list(operands)] if op.variadic else operands


def find_overwritable_operands(problem: Problem, dtype: DType) -> list[int]:
    """The operands that a result of `dtype` could be written to."""
    return [
        index
        for index, operand in enumerate(problem.operands)
        if isinstance(operand, np.ndarray)
        and (operand.shape, operand.dtype) == (problem.expected.shape, dtype)
    ]


class _Layout:
    """The buffers of one call, by the operand's position. That of `out` comes after them."""

    def __init__(self, op: Op, problem: Problem, arrangement: Arrangement, dtype: DType) -> None:
        self._op, self._problem, self._overlap = op, problem, arrangement.overlap
        self._buffers: dict[int, Buffer] = {}
        self._target = len(problem.operands)
        self.implicit = arrangement.form == "pointwise" or (
            op.accumulates and not (arrangement.out or self._overlap)
        )
        """Whether the call writes to an operand without being told to."""
        if self._overlap:
            self._target = find_overwritable_operands(problem, dtype)[0]
        elif self.implicit:
            self._target = op.operands.index(op.overwrites)
        elif arrangement.out:
            shape = problem.expected.shape
            self._buffers[self._target] = Buffer(shape, dtype, arrangement.out if shape else DENSE)
        for index, values in enumerate(problem.operands):
            if not isinstance(values, np.ndarray):
                continue
            storage = arrangement.operands[min(index, len(arrangement.operands) - 1)]
            if self._overlap and index == self._target:
                buffer = Buffer((len(values) + 1, *values.shape[1:]), values.dtype, storage)
                self._overlap(buffer.get_contents())[0][...] = values
            else:
                buffer = Buffer(values.shape, values.dtype, storage if values.ndim else DENSE)
                buffer.get_contents()[...] = values
            self._buffers[index] = buffer

    def make_arguments(self, location: str | None) -> tuple[list[Any], Any]:
        """The operands, and the array that the call is to write to, if any."""
        placed = [*self._problem.operands, None]
        for index, buffer in self._buffers.items():
            placed[index] = buffer.make_arguments(location)
        out = placed[self._target]
        if self._overlap:
            placed[self._target], out = self._overlap(out)
        return placed[:-1], out

    def find_corruption(self) -> list[str]:
        def written(array: Array) -> Array:
            return self._overlap(array)[1] if self._overlap else array

        slots = self._op.slots(len(self._problem.operands))
        return [
            "memory around its target" if i == self._target else f"its operand {slots[i][0]}"
            for i, buffer in self._buffers.items()
            if not buffer.is_intact(written if i == self._target else None)
        ]


def _get_source_elements(op: Op, problem: Problem, name: str, index: Any) -> Array:
    """The element or the row of an operand that the result at `index` comes from."""
    operand = np.asarray(problem.operands[op.operands.index(name)])
    if op.elementwise:
        if op.roles[op.operands.index(name)] is Role.PER_CHANNEL and operand.ndim:
            return operand[index[1], ...]
        return np.broadcast_to(operand, problem.expected.shape)[(*index, ...)]
    axis = {**op.defaults, **problem.parameters}.get("axis", -1)
    if name in op.per_row or name in op.absent or axis is None or not operand.ndim:
        return operand.ravel()
    axes, position = np.atleast_1d(axis) % operand.ndim, iter(index)
    if len(index) == operand.ndim:
        position = (at for dimension, at in enumerate(index) if dimension not in axes)
    row = tuple(
        slice(None) if dimension in axes else next(position) for dimension in range(operand.ndim)
    )
    return operand[row].ravel()


def _format_values(values: Array) -> str:
    numbers = (to_float64(values) if is_float(values.dtype) else values).ravel()
    if not values.ndim:
        return repr(numbers.item())
    more = f", ... ({numbers.size} in all)" if numbers.size > 6 else ""
    return f"[{', '.join(map(repr, numbers[:6].tolist()))}{more}]"
