"""What the elementwise and row kernels share: a cache on each formula, and argument formats."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from phloem.formula import Formula
from phloem.plugin import BoundedCache, Call, DType, MemoryBudget, bounded_cache, compute_dtype
from phloem_simd.codegen.casting import get_storage_format
from phloem_simd.codegen.math import estimate_cost
from phloem_simd.codegen.vectors import Format, get_format
from phloem_simd.runtime.task_abi import Task

P = ParamSpec("P")
T = TypeVar("T")
CODE_BUDGET = MemoryBudget(128 << 20)
"""Shared by all caches of compiled kernels."""
cache_kernel = bounded_cache(CODE_BUDGET, attrgetter("nbytes"))
"""Memoizes a function that compiles a task."""


def cache_on_formula(
    function: Callable[Concatenate[Formula, P], T],
) -> Callable[Concatenate[Formula, P], T]:
    """Memoize `function(formula, *key)` in `formula.cache`, so results are freed with the formula.

    A result must not reference the formula. Its attribute `nbytes`, if any, counts toward
    `CODE_BUDGET`.
    """

    @functools.wraps(function)
    def call_cached(formula: Formula, *key: Any) -> Any:
        cache = formula.cache.get(function)
        if cache is None:
            cache = formula.cache[function] = BoundedCache(CODE_BUDGET)
        try:
            return cache[key]
        except KeyError:
            pass
        result = function(formula, *key)  # type: ignore[call-arg]
        return cache.put(key, result, getattr(result, "nbytes", 0))

    return call_cached  # type: ignore[return-value]


@cache_on_formula
def estimate_formula_cost(formula: Formula) -> int:
    """An estimate of the instructions that all results together take for each element."""
    return estimate_cost(*formula.results)


class Signature(NamedTuple):
    """The types of a formula kernel's arguments."""

    format: Format
    """That of the dtype that the call works in."""
    numbers: tuple[bool, ...]
    """For each of the formula's inputs, whether it is a number and not an array."""
    formats: tuple[Format, ...]
    """Those of the array operands, then those of the outputs."""

    @staticmethod
    def from_call(call: Call) -> "Signature":
        """The signature of a call of a formula."""
        numbers = (*[shape is None for shape in call.shapes], *[True] * len(call.op.scalars))
        return _get_signature(call.dtype, numbers, call.dtypes, call.result_dtypes)

    @property
    def operand_count(self) -> int:
        """The number of array operands."""
        return self.numbers.count(False)

    def create_task(self) -> Task:
        """An empty task whose `arrays` correspond to `formats`."""
        other_outputs = len(self.formats) - self.operand_count - 1
        return Task(self.format, self.numbers + (False,) * other_outputs)


@bounded_cache(1 << 20, lambda signature: 32 * len(signature.numbers))
def _get_signature(
    dtype: DType, numbers: tuple[bool, ...], operands: tuple[DType, ...], outputs: tuple[DType, ...]
) -> Signature:
    arrays = [stored for stored, number in zip(operands, numbers, strict=False) if not number]
    formats = [get_storage_format(stored, dtype) for stored in arrays]
    # A float32 output of a 16-bit call is not rounded to 16 bits first.
    computed = compute_dtype(dtype)
    formats += [get_storage_format(d, d if d == computed else dtype) for d in outputs]
    return Signature(get_format(dtype), numbers, tuple(formats))
