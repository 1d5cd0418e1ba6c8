"""The gradients of fused functions."""

import numpy as np
import pytest

import phloem as ph
from phloem.formula import Value, exp
from phloem.plugin import Accuracy, declare, derive

from .chains import chains
from .checks import compute_finite_differences, draw_normal, list_kernels


@chains
def test_gradients_match_finite_differences(chain, reference):
    fused, arrays = ph.fuse(chain), [draw_normal(4, 6, dtype=float), draw_normal(6, dtype=float)]
    weights = draw_normal(*np.shape(reference(*arrays)), dtype=float)
    _, gradients = ph.value_and_grad(lambda p: ph.sum(fused(*p) * weights))(arrays)
    expected = compute_finite_differences(lambda *p: np.sum(reference(*p) * weights), arrays)
    for pair in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: ph.tanh(a * b) * c,
        lambda a, b, c: ph.layer_norm(a, b, c * 2),
        lambda a, b, c: a * b / ph.sqrt(ph.sum(a * a + c * c, -1, keepdims=True)),
    ],
)
def test_all_gradients_come_from_one_kernel(backend, function):
    fused, arrays = ph.fuse(function), [draw_normal(3, 5), draw_normal(5), draw_normal(5)]
    differentiate = ph.value_and_grad(lambda p: ph.sum(fused(*p)))
    kernels = [name for name in list_kernels(differentiate, arrays) if name.startswith("fuse")]
    assert kernels == ["fuse(<lambda>)", "fuse(<lambda>_grad)"]
    expected = ph.value_and_grad(lambda p: ph.sum(function(*p)))(arrays)[1]
    for pair in zip(differentiate(arrays)[1], expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)


def test_gradients_pass_through_integer_steps_and_several_kernels():
    fused = ph.fuse(lambda x, i: ph.softmax(ph.softmax(x * (i + 1)), axis=0) * x)
    x, i = draw_normal(3, 4, dtype=float), np.array([127, 0, 1, -3], "int8")
    x[:, 0] /= 128
    actual = ph.value_and_grad(lambda x: ph.sum(fused(x, i)))(x)[1]
    [expected] = compute_finite_differences(lambda x: fused.__wrapped__(x, i).sum(), [x])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_the_branch_that_where_did_not_select_has_no_effect(backend):
    fused = ph.fuse(lambda x: ph.sum(ph.where(x > 0, ph.sqrt(x), x)))
    assert ph.value_and_grad(fused)(np.array([-4.0, 0, 4]))[1].tolist() == [1, 1, 0.25]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_gradient_takes_the_branch_that_the_forward_kernel_took(backend, dtype):
    fused = ph.fuse(lambda x, n: ph.sum(ph.where(x == n, x * 3, x)))
    assert ph.value_and_grad(fused)(np.array([0.1, 0.2], dtype), 0.1)[1].tolist() == [3, 1]


def test_a_gradient_that_needs_only_the_result_lets_the_operand_be_overwritten():
    fused = ph.fuse(lambda x: ph.relu(x + 1))
    gradient = ph.value_and_grad(lambda x: ph.sum(fused.pointwise(x)))(np.array([-3.0, 3.0]))[1]
    assert gradient.tolist() == [0, 1]


@declare(lambda m, a, b: a * m.exp(b), Accuracy.CONDITIONED)
def grown(a: Value, b: Value) -> Value:
    return a * exp(b)


derive(grown, a=lambda dy, b: dy * ph.exp(b))


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (lambda x, n: ph.maximum(x, n), [0, 1]),
        (lambda x, n: ph.minimum(n, x), [1, 0]),
        (lambda x, n: n / x, [-2, -2 / 9]),
        (lambda x, n: x**n, [2, 6]),
        (lambda x, n: ph.rms_norm(x, eps=n), [5 / 7**1.5, 1 / 7**1.5]),
        (lambda x, n: grown(x, n), [np.exp(2)] * 2),
    ],
)
def test_gradients_with_a_number_argument(backend, function, slopes):
    fused = ph.fuse(lambda x, n: ph.sum(function(x, n), axis=-1))
    actual = ph.value_and_grad(fused)(np.array([1.0, 3.0]), 2.0)[1]
    np.testing.assert_allclose(actual, slopes, rtol=1e-12)


def test_a_count_has_a_gradient_of_zeros(backend):
    count = ph.fuse(lambda x: ph.mean(x > 0))
    value, gradient = ph.value_and_grad(count)(np.array([[1.0, -1.0]]))
    assert (float(value), gradient.tolist()) == (0.5, [[0, 0]])


def test_a_captured_tensor_gets_its_gradient():
    def compute_loss(w):
        return ph.sum(ph.fuse(lambda x: x * w * w)(np.array([1.0, 2.0])))

    assert ph.value_and_grad(compute_loss)(np.array([3.0, 4.0]))[1].tolist() == [6, 16]
