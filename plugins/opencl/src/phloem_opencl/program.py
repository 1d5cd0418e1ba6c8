"""Assembles programs from the files in kernels/, compiles them on demand, and caches them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import pyopencl as cl

from phloem import c
from phloem.formula import Formula
from phloem.plugin import BoundedCache, DType, MemoryBudget, is_float
from phloem_opencl.launch import Geometry
from phloem_opencl.runtime import Runtime

PROGRAM_BUDGET = MemoryBudget(512 << 20)
"""Shared by the compiled programs of all devices and formulas."""
_PROGRAM_BYTES, _BYTES_PER_SOURCE_BYTE = 1 << 19, 32
"""An estimate of a compiled program's memory. PoCL recompiles a program to report its size."""
_EXPRESSIONS = {
    **c.EXPRESSIONS,
    "exp": "EXP({})",
    "log1p": "LOG1P({})",
    "where": "WHERE({}, {}, {})",
}
_structured_programs: BoundedCache[object, dict[str, cl.Kernel]] = BoundedCache(PROGRAM_BUDGET)


class Program:
    """A template, specialised for dtypes and a formula but for no shape, stride or scalar.

    Parameters
    ----------
    runtime
        The device to compile for.
    template
        The name of a file in kernels/.
    real
        The dtype of the arithmetic.
    macros
        The definitions that the template and its includes document.
    formula
        The formula that the template evaluates, if any. It owns the compiled code, which is
        therefore freed with it.
    """

    def __init__(
        self,
        runtime: Runtime,
        template: str,
        real: DType,
        macros: Mapping[str, object],
        formula: Formula | None = None,
    ) -> None:
        self.runtime = runtime
        self._template, self._real, self._formula = template, real, formula
        macros = {"REAL": get_type_name(real), "REAL_IS_FLOAT": int(is_float(real)), **macros}
        self._defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        self._key = runtime, template, self._defines
        self._cache = _structured_programs
        if formula is not None:
            self._cache = formula.cache.setdefault(__name__, BoundedCache(PROGRAM_BUDGET))

    def build_source(self) -> str:
        """Return the whole OpenCL C source."""
        uses_float64 = f"#define USES_FLOAT64 {'float64' in self._defines:d}"
        parts = [self._defines, uses_float64, _read_source("types.cl")]
        if self._formula is not None:
            is_double = self._real.itemsize == 8
            formula_source = c.emit(self._formula, is_double, _EXPRESSIONS, carry=True)
            parts += [_read_source("primitives.cl"), formula_source]
        return "\n".join([*parts, _read_source(self._template)])

    def bind_launch(self, geometry: Geometry, arguments: Sequence[Any]) -> Callable[[], None]:
        """Compile if necessary, and return a function that enqueues one kernel.

        The kernel receives `arguments`, and then `geometry.arguments`.
        """
        kernels = self._cache.get(self._key)
        if kernels is None:
            source = self.build_source()
            nbytes = _PROGRAM_BYTES + _BYTES_PER_SOURCE_BYTE * len(source)
            kernels = self._cache.put(self._key, self.runtime.compile_source(source), nbytes)
        kernel, arguments = kernels[geometry.kernel_name], (*arguments, *geometry.arguments)
        return partial(self.runtime.launch_kernel, kernel, geometry.group_count, arguments)


def get_type_name(dtype: DType) -> str:
    """Return the name of `dtype` in kernels/types.cl, where `bool` is a keyword."""
    return "boolean" if dtype.kind == "b" else dtype.name


def _read_source(name: str) -> str:
    """Read a file and inline its includes, since drivers cache a program by its own text alone."""
    lines = (files(__package__) / "kernels" / name).read_text(encoding="utf-8").splitlines()
    return "\n".join(
        _read_source(line.split('"')[1]) if line.startswith("#include") else line for line in lines
    )
