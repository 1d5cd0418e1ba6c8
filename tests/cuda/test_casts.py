"""Casts on the GPU, against exact integer and rational arithmetic."""

import itertools

import numpy as np
import pytest

import phloem as ph
from phloem.plugin import FLOATS
from tests.exact_casts import INTEGERS, create_saturation_case, create_tie_case

SATURATING = [("float32", "uint32"), ("float64", "int64"), ("bfloat16", "int8")]
ROUNDING = [("float64", "bfloat16"), ("float64", "float16"), ("int64", "bfloat16")]
WIDE = ["float64", "int32", "uint32", "int64", "uint64"]
CASES = [
    *((create_saturation_case, pair) for pair in itertools.product(FLOATS, INTEGERS)),
    *((create_tie_case, pair) for pair in itertools.product(WIDE, ["bfloat16", "float16"])),
]


@pytest.mark.parametrize(
    ("create_case", "source_dtype", "target_dtype"),
    [
        pytest.param(create, *pair, marks=[] if pair in SATURATING + ROUNDING else pytest.mark.full)
        for create, pair in CASES
    ],
)
def test_a_cast_saturates_or_rounds_once(gpu, create_case, source_dtype, target_dtype):
    source, expected = create_case(source_dtype, target_dtype)
    with ph.use("cuda"):
        assert ph.cast(ph.tensor(source, location=gpu), target_dtype).numpy().tolist() == expected


def test_absmax_of_signed_integers_is_unsigned(gpu):
    with pytest.warns(ph.TransferWarning, match="cuda has no absmax for int16"):
        result = ph.absmax(ph.tensor([-32768, 5], "int16", gpu))
    assert (result.dtype, result.item()) == (np.uint16, 32768)
