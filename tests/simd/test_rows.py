"""Reductions, norms, selection, argmax and the loss in seeded random layouts, against NumPy."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import phloem as ph

from .layouts import make_random_array, make_random_shape

pytestmark = pytest.mark.usefixtures("use_simd")


@pytest.fixture(params=[0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 8))])
def arrays(request):
    """A random generator, and arrays in random layouts."""
    random = np.random.default_rng(request.param)
    return random, (make_random_array(random, make_random_shape(random)) for _ in range(20))


def test_reductions(arrays):
    random, xs = arrays
    for x in xs:
        axes = tuple(random.permutation(x.ndim)[: random.integers(1, 4)].tolist())
        assert_allclose(ph.mean(x, axes), x.mean(axes, np.float64), atol=1e-6)
        x[tuple(random.integers(x.shape))] = np.nan
        assert_array_equal(ph.min(x, axes), x.min(axes))
        x[...] = 1 + x / 100
        assert_allclose(ph.prod(x, axes), x.prod(axes, np.float64), rtol=1e-6)


def test_gradients_of_reductions(arrays):
    random, xs = arrays
    for x in xs:
        axes = tuple(random.permutation(x.ndim)[: random.integers(1, 4)].tolist())
        x[...] = x.round()
        row_max = x.max(axes, keepdims=True)
        dy, ties = make_random_array(random, row_max.shape), x == row_max
        assert_array_equal(ph.sum_grad(x, dy, axes, True), np.broadcast_to(dy, x.shape))
        expected = ties * dy / ties.sum(axes, keepdims=True)
        assert_allclose(ph.max_grad(x, dy, axes, True), expected, rtol=1e-6)


def test_layer_norm(arrays):
    random, xs = arrays
    for x in xs:
        weight, bias = (
            make_random_array(random, x.shape[-1:]) if random.random() < 0.7 else 2 for _ in "wb"
        )
        centred = x - x.mean(-1, np.float64, keepdims=True)
        expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 0.1) * weight + bias
        assert_allclose(ph.layer_norm(x, weight, bias, 0.1), expected, atol=1e-5)


def test_batch_norm(arrays):
    random, xs = arrays
    for x in (x for x in xs if x.ndim > 1):
        statistics = [abs(make_random_array(random, x.shape[1:2])) for _ in range(4)]
        mean, var, weight, bias = (vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in statistics)
        expected = (x - mean) / np.sqrt(var + 0.1) * weight + bias
        assert_allclose(ph.batch_norm(x, *statistics, 0.1), expected, rtol=1e-5, atol=1e-5)


def test_selection(arrays):
    random, xs = arrays
    for x in xs:
        other = make_random_array(
            random, [length if random.random() < 0.5 else 1 for length in x.shape]
        )
        assert_array_equal(ph.less(x, other), x < other)
        assert_array_equal(ph.where(other > 0, x, 2), np.where(other > 0, x, 2))


def test_where_of_numbers_notices_their_types():
    condition = np.array([True, False])
    with ph.use("auto"):
        for _ in range(2):
            assert ph.where(condition, 1.0, 0.0).dtype == np.float64
            assert ph.where(condition, 1, 0).dtype == np.int64


def test_argmax(arrays):
    random, xs = arrays
    for x in xs:
        x[...] = x.round()
        for special in (x.flat[0], np.inf, np.nan, -np.nan):
            x[tuple(random.integers(x.shape))] = special
            for axis in (None, int(random.integers(x.ndim))):
                assert_array_equal(ph.argmax(x, axis), x.argmax(axis))


def test_cross_entropy(arrays):
    random, xs = arrays
    for x in xs:
        axis = min(1, x.ndim - 1)
        logs = scipy.special.log_softmax(x.astype(np.float64), axis)
        targets = random.integers(-1, x.shape[axis], logs.max(axis, keepdims=True).shape)
        targets.flat[0] = 0
        chosen = targets == np.indices(x.shape, sparse=True)[axis]
        losses, counts = -(logs * chosen).sum(axis), targets >= 0
        gradient, targets = (np.exp(logs) - chosen) * counts, targets.squeeze(axis)
        assert_allclose(ph.cross_entropy(x, targets, -1, "none"), losses, rtol=1e-5)
        assert_allclose(ph.cross_entropy(x, targets, -1), losses.sum() / counts.sum(), rtol=1e-5)
        assert_allclose(ph.cross_entropy_grad(x, targets, 2, -1), 2 * gradient / counts.sum(), 1e-5)
        dy = np.asarray(random.standard_normal(targets.shape, np.float32))
        expected = gradient * np.expand_dims(dy, axis)
        assert_allclose(ph.cross_entropy_grad(x, targets, dy, -1, "none"), expected, rtol=1e-5)


@pytest.mark.full
def test_positions_beyond_float32s_whole_numbers():
    x = np.zeros(2**24 + 4, np.float32)
    x[-3] = 40
    assert ph.argmax(x) == 2**24 + 1
    assert ph.cross_entropy(x, 2**24 + 1) < 1e-9
    assert_array_equal(np.flatnonzero(ph.cross_entropy_grad(x, 2**24 + 2) < 0), [2**24 + 2])


@pytest.mark.parametrize(("shape", "axis"), [((99, 400), 1), ((400, 99), 0), ((1, 200_000), 1)])
def test_one_product_that_leaves_the_range_on_the_way(shape, axis):
    x = np.ones(shape, np.float32)
    row = np.moveaxis(x, axis, -1)[-1]
    row[: len(row) // 2], row[len(row) // 2 :] = 2.0**100, 2.0**-100
    row[0] *= -3
    with ph.use("simd"):
        products = ph.prod(x, axis)
    assert (products[:-1] == 1).all()
    assert np.isfinite(products[-1])
    assert products[-1] < 0
