"""Random operands for a case, the same in every process."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from benchmarks.ops.catalog import OPS, get_keywords
from benchmarks.ops.reference import FORMULAS
from phloem.bench.case import Case, Shape
from phloem.bench.inputs import load_dtype


class Layout(NamedTuple):
    """An operand as a view of a contiguous array, in indexing that every library supports."""

    get_stored_shape: Callable[[Shape], Shape] = lambda shape: shape
    get_view: Callable[[Any], Any] = lambda array: array


LAYOUTS = {
    "contiguous": Layout(),
    "transposed": Layout(lambda shape: shape[::-1], lambda array: array.T),
    "stepped": Layout(lambda shape: (shape[0], 2 * shape[1]), lambda array: array[:, ::2]),
    "trimmed": Layout(lambda shape: (shape[0], shape[1] + 6), lambda array: array[:, 3:-3]),
}
DISTRIBUTIONS = {
    "x": lambda rng, size: 2 * rng.standard_normal(size, np.float32),
    "dy": lambda rng, size: rng.standard_normal(size, np.float32),
    "positive": lambda rng, size: 0.25 + 4 * rng.random(size, np.float32),
    "sparse": lambda rng, size: np.maximum(2 * rng.random(size, np.float32) - 1, 0),
}


def get_reduced_shape(case: Case) -> Shape:
    """Return the first operand's shape, with a length of 1 along the axis."""
    shape = list(case.shapes[0])
    shape[get_keywords(case)["axis"]] = 1
    return tuple(shape)


@lru_cache(maxsize=1)
def create_stored_arrays(case: Case) -> list[np.ndarray]:
    """Return the contiguous arrays that the operands are views of, with NumPy's own alignment."""
    shape = LAYOUTS[case.layout].get_stored_shape(case.shapes[0])
    second_shape = case.shapes[1] if len(case.shapes) > 1 else shape
    if case.op == "logsumexp_grad":
        second_shape = get_reduced_shape(case)

    def create_array(kind: str, shape: Shape) -> np.ndarray:
        if kind == "y":
            forward = FORMULAS[case.op.removesuffix("_grad")]
            return forward(create_array("x", shape), **get_keywords(case))
        size = math.prod(shape)
        return _draw_block(kind, 1 << (size - 1).bit_length())[:size].reshape(shape)

    dtypes = map(load_dtype, case.dtypes * 2)
    specs = zip(OPS[case.op].operands, (shape, second_shape), dtypes, strict=False)
    return [create_array(kind, shape).astype(dtype, copy=False) for kind, shape, dtype in specs]


def create_operands(case: Case) -> list[np.ndarray]:
    """Return the operands of `case`, in its layout."""
    return list(map(LAYOUTS[case.layout].get_view, create_stored_arrays(case)))


@lru_cache(maxsize=8)
def _draw_block(kind: str, size: int) -> np.ndarray:
    return DISTRIBUTIONS[kind](np.random.default_rng(list(kind.encode())), size)
