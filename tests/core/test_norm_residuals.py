"""Under `value_and_grad`, `layer_norm` and `rms_norm` save their statistics."""

import ml_dtypes
import mpmath
import numpy as np
import pytest

import phloem as ph

pytestmark = [
    pytest.mark.parametrize("norm", [ph.layer_norm, ph.rms_norm]),
    pytest.mark.parametrize("backend", ["native", "auto"]),
]


def compute_gradients(norm, backend, x, weight, dy, eps):
    """Return the gradients for `x` and `weight`, and the names of the ops that ran."""
    function = ph.value_and_grad(lambda p: ph.sum(norm(*p, eps=eps) * dy))
    with ph.use(backend), ph.trace() as log:
        gradients = function((x, weight))[1]
    return *gradients, [call.op for call in log.calls]


@mpmath.workprec(300)
def compute_exact_gradients(norm, x, weight, dy, eps):
    """Return the textbook gradients, and for that of `x` the magnitude of each row's terms."""
    to_exact = np.frompyfunc(lambda value: mpmath.mpf(float(value)), 1, 1)
    x, weight, dy = (to_exact(array.astype(float)) for array in (x, weight, dy))

    def center_rows(rows):
        return rows - rows.mean(-1, keepdims=True) * (norm is ph.layer_norm)

    x = center_rows(x)
    std = ((x * x).mean(-1, keepdims=True) + float(eps)) ** 0.5
    normalized, g = x / std, dy * weight
    dx = (center_rows(g) - normalized * (g * normalized).mean(-1, keepdims=True)) / std
    dweight = (dy * normalized).reshape(-1, x.shape[-1]).sum(0)
    return dx.astype(float), dweight.astype(float), (abs(g).max() / std).astype(float)


def check_gradients(norm, backend, x, eps, tolerance):
    random = np.random.default_rng(0)
    weight, dy = (random.uniform(-2, 2, shape).astype(x.dtype) for shape in (x.shape[-1], x.shape))
    dx, dweight, names = compute_gradients(norm, backend, x, weight, dy, eps)
    exact_dx, exact_dweight, magnitude = compute_exact_gradients(norm, x, weight, dy, eps)
    assert dx.dtype == dweight.dtype == x.dtype
    assert (abs(dx.astype(float) - exact_dx) <= tolerance * magnitude).all()
    np.testing.assert_allclose(dweight.astype(float), exact_dweight, tolerance, tolerance)
    return names


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float64", 1e-14), ("float32", 2e-6), ("float16", 1e-3), (ml_dtypes.bfloat16, 8e-3)],
)
def test_the_statistics_are_computed_once(norm, backend, dtype, tolerance):
    x = np.random.default_rng(1).normal(3, 2, (2, 3, 19)).astype(dtype)
    names = check_gradients(norm, backend, x, 1e-5, tolerance)
    name = norm.__name__
    assert [op for op in names if "norm" in op] == [
        f"{name}_with_statistics",
        f"{name}_grad_from_statistics",
        "norm_grad_weight",
    ]
    assert "cast" not in names


@pytest.mark.parametrize("eps", [0, 2.0**-17])
def test_extreme_rows_keep_their_accuracy(norm, backend, eps):
    steps = np.arange(19.0)
    rows = [
        40000 + steps,
        935072 + 0.0625 * (steps == 3),
        2.0**100 * np.sin(steps),
        2.0**120 * (100 + steps),
        2.0**-100 * np.cos(steps),
        *([np.full(19, 2.0**127), np.zeros(19)] if eps else []),
    ]
    check_gradients(norm, backend, np.float32(rows), eps, 3e-6)


def test_a_single_row_and_empty_arrays(norm, backend):
    check_gradients(norm, backend, np.float32([1, 2, 4]), 0, 2e-6)
    for shape in [(0, 3), (2, 0)]:
        x = np.ones(shape, "float32")
        dx, dweight, _ = compute_gradients(norm, backend, x, np.ones(shape[1], "float32"), x, 1)
        assert dx.shape == shape and dweight.tolist() == [0] * shape[1]
