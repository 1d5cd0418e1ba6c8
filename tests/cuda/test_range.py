"""The host backends' tests of results that are in range although an intermediate value is not."""

import pytest

import phloem as ph
from tests.robustness.test_range import (  # noqa: F401
    _precision,
    test_batch_norm,
    test_lrn_in_float64,
    test_the_mean_cross_entropy,
)


@pytest.fixture
def backend(gpu):
    with ph.use("cuda"):
        yield "cuda"
