"""Comparisons with a reference, which ensure that all implementations compute one function."""

import math
from typing import Any, NamedTuple

import numpy as np

from phloem.bench.case import Shape

SAMPLE_SIZE = 1 << 14
NORM_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 3e-2, "bfloat16": 2e-1}
"""Wide enough to accept a fast, less accurate peer, and narrow enough to reject another op."""


class WrongResultError(Exception):
    """An implementation's result differs from the reference."""


class Sample(NamedTuple):
    """Part of a result, on which all implementations of a case must agree."""

    values: Any
    allowed_error: Any


def sample_rows(array: Any) -> Any:
    """Return evenly spaced rows of `array` in float64, including the first and the last."""
    row_count = math.prod(array.shape[:-1])
    sample_count = min(row_count, 2 + SAMPLE_SIZE // array.shape[-1])
    indices = np.linspace(0, row_count - 1, sample_count, dtype=int)
    return array[np.unravel_index(indices, array.shape[:-1])].astype(np.float64)


def check_shape_and_dtype(actual: Any, shape: Shape, dtype: Any) -> None:
    """Raise `WrongResultError` unless `actual` has `shape` and `dtype`."""
    if tuple(actual.shape) != tuple(shape) or actual.dtype != dtype:
        raise WrongResultError(
            f"expected {dtype}{tuple(shape)}, got {actual.dtype}{tuple(actual.shape)}"
        )


def check_elements(actual: Any, expected: Any, allowed_error: Any) -> None:
    """Raise `WrongResultError` if any element's absolute error is NaN or over `allowed_error`."""
    error = abs(actual - expected)
    if not (error <= allowed_error).all():
        raise WrongResultError(f"differs from the reference by up to {error.max():.2g}")


def check_norm(actual: Any, expected: Any, tolerance: float, xp: Any = np) -> None:
    """Raise `WrongResultError` if the error's 2-norm is over `tolerance` times `expected`'s.

    `xp` is the arrays' namespace. Infinite elements must be equal, and count in neither norm.
    """
    is_equal, magnitude = actual == expected, abs(expected)
    error = xp.where(is_equal, 0, actual) - xp.where(is_equal, 0, expected)
    squared_norm = float((xp.where(magnitude < math.inf, magnitude, 0) ** 2).sum())
    relative_error = math.sqrt(float((error**2).sum()) / (squared_norm or 1))
    if not relative_error <= tolerance:
        raise WrongResultError(f"differs from the reference by {relative_error:.2g} of its norm")
