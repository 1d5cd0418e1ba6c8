"""Casts on the host saturate, and round once. Python's integers and fractions are the oracle."""

import math
from fractions import Fraction

import numpy as np
import pytest

import phloem as ph
from phloem._device import casting
from phloem.plugin import FLOATS

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def cast_by_assignment(array, dtype):
    tensor = ph.zeros((len(array), 2), dtype)
    tensor[...] = array[:, None]
    return tensor.numpy()[:, 1]


CASTS = {
    "tensor": lambda array, dtype: ph.tensor(array, dtype).numpy(),
    "assignment": cast_by_assignment,
    "native": ph.use("native")(ph.cast),
}


def saturate_exactly(value, limits):
    return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))


def round_to_bfloat16(value):
    exponent = max(int(abs(Fraction(value)) * 2**200).bit_length() - 201, -126)
    step = Fraction(2) ** (exponent - 7)
    rounded = round(Fraction(value) / step) * step
    return float(rounded) if abs(rounded) < 2**128 else math.copysign(math.inf, value)


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("source", [*FLOATS, ">f8"])
def test_float_to_integer_saturates(cast, source):
    powers = [2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
    magnitudes = [0, 0.9, 1.5, 5e9, 1e30, math.inf, math.nan]
    magnitudes += [power * (1 - 2.0**-bits) for power in powers for bits in (8, 11, 24, 53, 99)]
    array = ph.tensor([*magnitudes, *np.negative(magnitudes)] * 3, source).numpy().astype(source)
    for dtype in INTEGERS:
        expected = [saturate_exactly(float(value), np.iinfo(dtype)) for value in array]
        assert CASTS[cast](array, dtype).tolist() == expected


def test_saturation_reaches_every_block():
    array = np.full((3, 40_000), 5e9, np.float32).T
    array[-1] = 7
    actual = ph.tensor(array, "uint32").numpy()
    assert (actual[:-1] == 4294967295).all() and (actual[-1] == 7).all()


@pytest.fixture(params=["installed", "fallback"])
def _bfloat16_cast(request, monkeypatch):
    """Also runs the cast that replaces that of an ml_dtypes which rounds twice."""
    if request.param == "fallback":
        monkeypatch.setattr(casting, "_is_rounded_once", lambda *_: False)
    casting.find_block_cast.cache_clear()
    yield
    casting.find_block_cast.cache_clear()


@pytest.mark.usefixtures("_bfloat16_cast")
@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("source", ["float64", "int32", "uint32", "int64", "uint64"])
def test_bfloat16_is_rounded_once(cast, source):
    if source == "float64":
        ties = [tie * 2.0**bits for tie in (1, 3, 257, 259, 511) for bits in (-134, -7, 60, 119)]
        values = [tie * (1 + offset) for tie in ties for offset in (-(2.0**-40), 0, 2.0**-40)]
        values += [2 + 2**-7 + 2**-35, 1e300, 1e-300]
        values += [-value for value in values]
    else:
        limits = np.iinfo(source)
        ties = [tie << bits for tie in (257, 259, 511, -257, -259) for bits in range(56)]
        values = [tie + offset for tie in ties for offset in (-1, 0, 1)] + [limits.min, limits.max]
        values = [value for value in values if limits.min <= value <= limits.max]
    actual = CASTS[cast](np.array(values, source), "bfloat16").astype(np.float64)
    assert actual.tolist() == list(map(round_to_bfloat16, values))


@pytest.mark.usefixtures("_bfloat16_cast")
def test_bfloat16_keeps_special_values():
    special = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0])
    actual = ph.tensor(special, "bfloat16").numpy().astype(np.float64)
    assert str(actual) == str(special)
