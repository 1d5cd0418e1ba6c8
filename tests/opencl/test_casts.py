"""Casts on the device, against exact integer and rational arithmetic."""

import itertools

import numpy as np
import pytest

import phloem as ph
from phloem.plugin import FLOATS
from tests.exact_casts import INTEGERS, create_saturation_case, create_tie_case

pytestmark = pytest.mark.usefixtures("device")


def mark_slow_pairs(pairs, fast_pairs):
    """Each pair of dtypes needs a compilation."""
    marks = {True: [], False: [pytest.mark.full]}
    return [pytest.param(*pair, marks=marks[pair in fast_pairs]) for pair in pairs]


def cast_on_device(source, dtype):
    """Return the values from `ph.cast`, after checking that assignment gives the same."""
    tensor = ph.tensor(source, location="opencl")
    with ph.use("opencl"):
        result = ph.cast(tensor, dtype).numpy()
    target = ph.empty(source.shape, dtype, "opencl")
    target[...] = tensor
    assert target.numpy().tobytes() == result.tobytes()
    return result.tolist()


@pytest.mark.parametrize(
    ("source_dtype", "target_dtype"),
    mark_slow_pairs(
        itertools.product(FLOATS, INTEGERS),
        [("float32", "uint32"), ("float64", "int64"), ("float16", "int8"), ("bfloat16", "uint64")],
    ),
)
def test_a_float_saturates_and_nan_gives_zero(source_dtype, target_dtype):
    source, expected = create_saturation_case(source_dtype, target_dtype)
    assert cast_on_device(source, target_dtype) == expected


@pytest.mark.parametrize(
    ("source_dtype", "target_dtype"),
    mark_slow_pairs(
        itertools.product(
            ["float64", "int32", "uint32", "int64", "uint64"], ["bfloat16", "float16", "float32"]
        ),
        [("float64", "bfloat16"), ("int64", "bfloat16"), ("uint32", "bfloat16")],
    ),
)
def test_a_value_next_to_a_tie_is_rounded_once(source_dtype, target_dtype):
    source, expected = create_tie_case(source_dtype, target_dtype)
    assert cast_on_device(source, target_dtype) == expected


def test_float64_to_bfloat16_does_not_round_through_float32():
    assert cast_on_device(np.array([2 + 2**-7 + 2**-35]), "bfloat16") == [2.015625]
