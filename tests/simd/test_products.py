"""Convolution and matmul of random geometry and layout. Small integers make every sum exact."""

import numpy as np
import pytest

import phloem as ph

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(12, 200))]


def copy_with_random_layout(rng, values):
    """Return a copy of `values` with permuted axes, and negative or non-unit strides."""
    if rng.random() < 0.3 or not values.ndim:
        return values.copy()
    order = rng.permutation(values.ndim)
    steps = rng.choice([1, 1, 1, 1, -1, 2], values.ndim)
    buffer = np.zeros((np.array(values.shape) * abs(steps))[order], values.dtype)
    view = buffer.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return view


def create_array_factory(rng):
    dtype = rng.choice(["float32", "float32", "float64", "float16"])
    return lambda *shape: copy_with_random_layout(rng, rng.integers(-2, 3, shape).astype(dtype))


def assert_matches_native(rng, op, *operands, **options):
    with ph.use("native"):
        expected = np.asarray(op(*operands, **options))
    with ph.use("simd"):
        out = copy_with_random_layout(rng, np.full_like(expected, np.nan))
        np.testing.assert_array_equal(op(*operands, **options, out=out), expected)
    return expected


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    make_array, rank = create_array_factory(rng), rng.choice([1, 2, 2, 3])
    groups, channels, filters = (rng.choice([1, 1, 2, 3, 19]) for _ in range(3))
    window, dilation = rng.integers(1, 5, rank), rng.choice([1, 1, 2], rank)
    lengths = (window - 1) * dilation + rng.integers(1, [0, 90, 20, 6][rank], rank)
    options = {
        "stride": rng.choice([1, 1, 2, 3], rank).tolist(),
        "padding": rng.choice([0, 1, 1, 4], (rank, 2)).tolist(),
        "dilation": dilation.tolist(),
        "groups": groups,
    }
    x = make_array(rng.integers(1, 4), groups * channels, *lengths)
    w = make_array(groups * filters, channels, *window)
    y = assert_matches_native(rng, ph.conv, x, w, make_array(len(w)), **options)
    dy = make_array(*y.shape)
    assert_matches_native(rng, ph.conv_grad_data, w, dy, x.shape, **options)
    assert_matches_native(rng, ph.conv_grad_filter, x, dy, w.shape, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul(seed):
    rng = np.random.default_rng(seed)
    make_array = create_array_factory(rng)
    m, k, n = (rng.choice([1, 2, 5, 16, 37, 130, 701]) for _ in range(3))
    a_batch, b_batch = (rng.choice([1, 3], rng.integers(3)) for _ in range(2))
    assert_matches_native(rng, ph.matmul, make_array(*a_batch, m, k), make_array(*b_batch, k, n))
