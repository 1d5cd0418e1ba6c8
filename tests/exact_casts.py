"""Boundary inputs of casts, with their results from Python's exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def create_saturation_case(float_dtype, integer_dtype):
    """Return floats around the limits of every integer type, and their saturated values."""
    low, high = int(np.iinfo(integer_dtype).min), int(np.iinfo(integer_dtype).max)
    epsilon = float(ml_dtypes.finfo(float_dtype).eps)
    magnitudes = [0, 0.9, 1.5, 5e9, 1e300, math.inf, math.nan]
    for power in (2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)):
        magnitudes += [power - 1, power * (1 - epsilon / 2), power, power * (1 + epsilon)]
    with np.errstate(all="ignore"):
        source = np.outer([1, -1], magnitudes).ravel().astype(float_dtype)
    values = source.astype("float64").tolist()
    return source, [0 if math.isnan(x) else int(min(max(x, low), high)) for x in values]


def create_tie_case(source_dtype, float_dtype):
    """Return values at and beside the midpoints of `float_dtype`, and their nearest floats."""
    info, is_integer = ml_dtypes.finfo(float_dtype), source_dtype in INTEGERS
    limit = int(np.iinfo(source_dtype).max) if is_integer else 2**64
    values, expected = [], []
    for exponent in range(2 if is_integer else -10, min(limit.bit_length(), info.maxexp)):
        spacing = Fraction(2) ** (exponent - info.nmant)
        step = 1 if is_integer else Fraction(2) ** (exponent - 52)
        for midpoint in (Fraction(2) ** exponent + spacing * odd / 2 for odd in (1, 3)):
            for value in (midpoint - step, midpoint, midpoint + step):
                value = Fraction(int(value)) if is_integer else value
                unit = Fraction(2) ** (math.frexp(value)[1] - 1 - info.nmant)
                for sign in (1,) if source_dtype.startswith("u") else (1, -1):
                    values.append((int if is_integer else float)(sign * value))
                    expected.append(float(sign * round(value / unit) * unit))
    return np.array(values, source_dtype), expected
