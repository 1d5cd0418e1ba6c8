"""Sizes at which stores bypass the cache, and row kernels prefetch."""

import numpy as np
import pytest
import scipy.special

import phloem as ph
from phloem_simd.runtime.task_abi import NONTEMPORAL_MIN_BYTES


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("float16", 1e-3)])
def test_streamed_results_are_whole_and_stay_within_bounds(dtype, tolerance, offset):
    block = np.random.default_rng(0).uniform(0, 1, (7, 1003)).astype(dtype)
    x = np.tile(block, (NONTEMPORAL_MIN_BYTES // 2 // block.nbytes + 1, 1))
    memory = np.full(x.size + 64, 7, dtype)
    out = memory[offset : offset + x.size].reshape(x.shape)
    exact = block.astype(np.float64)
    for op, expected in ((ph.exp, np.exp(exact)), (ph.softmax, scipy.special.softmax(exact, -1))):
        with ph.use("simd"):
            op(x, out=out)
        np.testing.assert_allclose(out[:7], expected, rtol=tolerance)
        bits = out.view(f"u{out.itemsize}").reshape(-1, block.size)
        assert (bits == bits[0]).all()
        assert (memory[:offset] == 7).all()
        assert (memory[offset + x.size :] == 7).all()
