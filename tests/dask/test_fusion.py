"""Fused functions with several outputs, reused reductions and integer steps, on Dask arrays."""

import dask
import dask.array as da
import numpy as np
import pytest

import phloem as ph
from tests.core.fusion.chains import draw_arguments, tuple_functions
from tests.core.fusion.checks import assert_same_results


@tuple_functions
@pytest.mark.parametrize("chunks", [(3, 20), (2, 7)], ids=["whole rows", "split rows"])
def test_several_outputs(native_chunks, function, chunks):
    x, *others = draw_arguments()
    lazy = ph.fuse(function)(da.from_array(x, chunks), da.from_array(others[0], chunks), others[1])
    assert all(isinstance(result, da.Array) for result in lazy)
    assert_same_results(dask.compute(*lazy), function(x, *others), 1e-5)


def test_integer_steps_and_numpy_promotion(native_chunks):
    def compute_result(t, x):
        return ph.where(t - 1 >= 1_700_000_000, x, 0) * t

    times, x = np.array([1_700_000_000, 1_700_000_001]), np.ones(2, "float32")
    lazy = ph.fuse(compute_result)(da.from_array(times, 1), da.from_array(x, 1))
    assert lazy.dtype == np.float64
    assert_same_results(lazy.compute(), np.array([0, 1_700_000_001.0]))
