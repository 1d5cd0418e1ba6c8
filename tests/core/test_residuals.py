"""`max_pool` and `dropout` under `value_and_grad`: the residuals that they save, and their ops."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import phloem as ph
from phloem import philox

pytestmark = pytest.mark.usefixtures("host_backend")
SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 80))]


@pytest.fixture(params=["native", "simd"])
def host_backend(request):
    with ph.use(request.param):
        yield


def pool_by_loops(x, dy, window, stride, padding, dilation):
    """Return the maxima, their taps and the gradient, one window of one plane at a time."""
    y, taps, dx = np.empty_like(dy), np.empty(dy.shape, int), np.zeros(x.shape)
    for output in np.ndindex(dy.shape[2:]):
        candidates = []
        for number, tap in enumerate(itertools.product(*map(range, window))):
            position = np.array(output) * stride - padding + np.array(tap) * dilation
            if (position >= 0).all() and (position < x.shape[2:]).all():
                candidates.append((number, tuple(position)))
        for plane in np.ndindex(x.shape[:2]):
            number, position = candidates[np.argmax([x[plane + p] for _, p in candidates])]
            y[plane + output], taps[plane + output] = x[plane + position], number
            dx[plane + position] += dy[plane + output]
    return y, taps, dx


@pytest.mark.parametrize("seed", SEEDS)
def test_max_pool_gradient_with_ties_and_nan(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = rng.choice([1, 2, 2, 3]), rng.choice(["float32", "float32", "float64", "float16"])
    window, stride = rng.choice([1, 2, 3, 3, 7][: 7 - rank], rank), rng.choice([1, 2, 2, 3], rank)
    padding, dilation = rng.integers(window // 2 + 1), np.full(rank, rng.choice([1, 1, 1, 2]))
    lengths = window * dilation + rng.integers([5, 5, 40][-rank:])
    x = rng.integers(-2, 3, (2, rng.choice([1, 9]), *lengths)).astype(dtype)
    x.flat[rng.integers(x.size, size=x.size // 8)] = rng.choice([np.nan, -np.inf], x.size // 8)
    if rng.random() < 0.3:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    geometry = [value.tolist() for value in (window, stride, padding, dilation)]

    y, indices = ph.max_pool_with_indices(x, *geometry)
    dy = rng.integers(1, 4, y.shape).astype(dtype)
    expected_y, expected_indices, expected_dx = pool_by_loops(x, dy, *map(np.array, geometry))
    assert_array_equal(y, expected_y)
    assert_array_equal(indices, expected_indices)
    assert indices.dtype == (np.uint8 if max(window) < 7 else np.uint32)
    for _ in range(3):  # a repeated call may take a shortcut
        dx = ph.max_pool_grad_from_indices(dy, indices, x.shape, *geometry)
        assert_array_equal(dx, expected_dx)
    assert_array_equal(
        ph.value_and_grad(lambda x: ph.sum(ph.max_pool(x, *geometry) * dy))(x)[1], dx
    )


def trace_gradient(function, x):
    with ph.trace() as log:
        gradient = ph.value_and_grad(lambda x: ph.sum(function(x)))(x)[1]
    return gradient, [call.op for call in log.calls if not call.op.startswith("sum")]


def test_max_pool_finds_its_maxima_once():
    gradient, ops = trace_gradient(lambda x: ph.max_pool(x, 2), np.array([[[1.0, 3, 2, 2]]]))
    assert ops == ["max_pool_with_indices", "max_pool_grad_from_indices"]
    assert_array_equal(gradient, [[[0, 1, 1, 0]]])


@pytest.mark.parametrize(("window", "forward"), [(3, "max_pool_with_indices"), (4, "max_pool")])
def test_max_pool_recomputes_where_more_than_nine_windows_overlap(window, forward):
    x = np.arange(64.0).reshape(1, 1, 8, 8)
    gradient, ops = trace_gradient(lambda x: ph.max_pool(x, window, 1), x)
    assert ops[0] == forward
    assert_array_equal(gradient[0, 0], np.pad(np.ones((9 - window,) * 2), (window - 1, 0)))


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_dropout_draws_its_mask_once(p):
    x = np.ones((37, 5), np.float32).T
    is_kept = philox.words(7, 0, x.size).reshape(x.shape) >= philox.threshold(p)
    gradient, ops = trace_gradient(lambda x: ph.dropout(x, p, 7), x)
    assert ops == ["dropout_with_mask", "dropout_grad_from_mask"]
    assert_allclose(gradient, is_kept / (1 - p or 1), rtol=1e-6)


def test_max_pool_does_not_save_its_operand():
    def compute_loss(x):
        doubled = x * 2
        y = ph.max_pool(doubled, 2)
        doubled[...] = 0
        return ph.sum(y)

    assert_array_equal(ph.value_and_grad(compute_loss)(np.array([[[1.0, 3]]]))[1], [[[0, 2]]])


def test_the_ops_with_residuals_are_differentiable():
    x = np.array([[[1.0, 3, 2, 2]]])
    gradient, _ = trace_gradient(lambda x: ph.max_pool_with_indices(x, 2)[0], x)
    assert_array_equal(gradient, [[[0, 1, 1, 0]]])
    gradient, _ = trace_gradient(lambda x: ph.dropout_with_mask(x, 0.5, 0)[0], x)
    assert_array_equal(gradient, [[[0, 2, 2, 2]]])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32", "int64"])
def test_an_index_beyond_the_window_is_refused(dtype):
    dy, indices = np.ones((1, 1, 8), np.float32), np.ones((1, 1, 8), dtype)
    for _ in range(3):
        assert_array_equal(
            ph.max_pool_grad_from_indices(dy, indices, (1, 1, 16), 2)[0, 0], [0, 1] * 8
        )
    indices[..., -1] = 2
    with pytest.raises(ph.IndexingError, match="indices holds 2"):
        ph.max_pool_grad_from_indices(dy, indices, (1, 1, 16), 2)


def test_shapes_that_do_not_match_the_geometry_are_refused():
    dy, indices = np.ones((1, 1, 2)), np.ones((1, 1, 2), int)
    with pytest.raises(ph.ShapeError, match="dy has shape"):
        ph.max_pool_grad_from_indices(dy, indices, (1, 1, 6), 2)
    with pytest.raises(ph.ShapeError, match="indices has shape"):
        ph.max_pool_grad_from_indices(dy, indices[..., :1], (1, 1, 4), 2)
    with pytest.raises(ph.ShapeError, match="x_shape"):
        ph.max_pool_grad_from_indices(dy, indices, (1, 4), 2)


def test_a_window_with_too_many_taps_for_indices_still_has_a_gradient():
    size = 2**20
    geometry, x = ((size, size), None, [(size - 2, 0)] * 2), np.array([[[[1.0, 4], [3, 2]]]])
    with pytest.raises(ph.ParameterError, match="window"):
        ph.max_pool_with_indices(x, *geometry)
    gradient, ops = trace_gradient(lambda x: ph.max_pool(x, *geometry), x)
    assert ops == ["max_pool", "max_pool_grad"]
    assert_array_equal(gradient, [[[[0, 1], [0, 0]]]])
