"""Casts at the edges of each dtype, against Python's exact arithmetic."""

import math

import ml_dtypes
import numpy as np
import pytest

import phloem as ph

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def saturate(value, limits):
    return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))


@pytest.mark.parametrize(
    "source",
    [
        "float32",
        "float64",
        *(pytest.param(d, marks=pytest.mark.full) for d in ("float16", "bfloat16")),
    ],
)
@pytest.mark.parametrize("target", INTEGERS)
@ph.use("simd")
def test_float_to_integer_saturates_and_nan_gives_zero(source, target):
    powers = [2.0**bits for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64, 100)]
    factors = [1, 1 - 2.0**-8, 1 - 2.0**-24, 1 - 2.0**-53, 1 + 2.0**-23]
    magnitudes = [0, 5e9, math.inf, math.nan, *np.outer(powers, factors).flat]
    with np.errstate(over="ignore"):
        values = np.outer([1, -1], magnitudes).astype(source).repeat(37)
    expected = [saturate(float(value), np.iinfo(target)) for value in values]
    assert ph.cast(values, target).tolist() == expected


@pytest.mark.parametrize(("source", "sign"), [("int64", 1), ("int64", -1), ("uint64", 1)])
@ph.use("simd")
def test_a_64_bit_integer_is_rounded_to_bfloat16_once(source, sign):
    tie = 2**60 + 2**52
    values = np.array([sign * n for n in (tie - 1, tie, tie + 1, 3)], source)
    expected = [sign * n for n in (2**60, 2**60, 2**60 + 2**53, 3)]
    assert [int(value) for value in ph.cast(values, ml_dtypes.bfloat16).astype(float)] == expected
