"""Seeded random layouts, which reach every kernel variant, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.special

import phloem as ph

from .layouts import make_random_array, make_random_shape


@pytest.mark.parametrize("seed", range(4))
@ph.use("simd")
def test_broadcasting(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        shape = make_random_shape(random)
        a, out = make_random_array(random, shape), make_random_array(random, shape)
        b = make_random_array(random, [length if random.random() < 0.5 else 1 for length in shape])
        np.testing.assert_array_equal(ph.sub(a, b), a - b)
        np.testing.assert_array_equal(ph.sub(a, b, out=out), a - b)


@pytest.mark.parametrize("seed", range(4))
@ph.use("simd")
def test_rows(seed):
    random = np.random.default_rng(seed)
    for _ in range(50):
        x = make_random_array(random, make_random_shape(random))
        axes = tuple(random.permutation(x.ndim)[: random.integers(1, 3)].tolist())
        exact = x.astype(np.float64)
        expected = scipy.special.logsumexp(exact, axes)
        np.testing.assert_allclose(ph.logsumexp(x, axes), expected, rtol=3e-5, atol=1e-6)
        for result in (ph.softmax(x, axes), ph.softmax.pointwise(x, axes)):
            np.testing.assert_allclose(result, scipy.special.softmax(exact, axes), rtol=3e-5)
