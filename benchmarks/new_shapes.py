"""The workload in which every call has a shape that the process has not seen before."""

import itertools
import math
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.ops.catalog import OPS, get_keywords
from benchmarks.ops.reference import FORMULAS
from phloem.bench.case import Case, Implementation, PreparedCall, Shape, UnsupportedCaseError
from phloem.bench.inputs import draw_normal
from phloem.bench.verification import check_elements


def generate_shapes() -> Iterator[Shape]:
    """Yield every shape of three axes longer than 1, by size. 10,000 have under 1,000 elements."""
    for size in itertools.count(8):
        divisors = [length for length in range(2, size // 4 + 1) if size % length == 0]
        for first, second in itertools.product(divisors, repeat=2):
            if size % (first * second) == 0 and size > first * second:
                yield first, second, size // (first * second)


def _create_operands(case: Case, shape: Shape) -> list[np.ndarray]:
    return [draw_normal(shape, seed, case.dtype) for seed in range(len(OPS[case.op].operands))]


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    library = implementation.library
    if implementation.variant or library not in ("phloem", "numpy", "torch"):
        raise UnsupportedCaseError  # the others compile for each shape
    module = import_module(library)
    function = FORMULAS[case.op] if library == "numpy" else getattr(module, case.op)
    convert = module.from_numpy if library == "torch" else np.asarray
    options = tuple(get_keywords(case).values())
    unseen_shapes = (shape for shape in generate_shapes() if shape != case.shapes[0])

    def create_arguments(shape: Shape) -> list[Any]:
        return [*map(convert, _create_operands(case, shape)), *options]

    def time_batch(call_count: int) -> float:
        # A peer caches nothing by shape, and would soon reach large ones, so it restarts.
        shapes = unseen_shapes if library == "phloem" else generate_shapes()
        batch = list(map(create_arguments, itertools.islice(shapes, call_count)))
        start = time.perf_counter()
        for arguments in batch:
            function(*arguments)
        return time.perf_counter() - start

    time_batch(100)  # compiles the kernels for each class of layout
    return PreparedCall(
        partial(function, *create_arguments(case.shapes[0])), np.asarray, time_batch
    )


def verify_result(case: Case, result: np.ndarray) -> None:
    operands = [array.astype(np.float64) for array in _create_operands(case, case.shapes[0])]
    expected = FORMULAS[case.op](*operands, **get_keywords(case))
    check_elements(result, expected, math.sqrt(np.finfo(case.dtype).eps) * (1 + abs(expected)))
