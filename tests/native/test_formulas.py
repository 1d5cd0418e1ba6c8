"""What the conformance suite does not cover: users' ops, integer limits and stored dtypes."""

import tracemalloc

import numpy as np
import pytest

import phloem as ph
from tests.formula_ops import add_index, compute_row_indices, shift_rows, swap_pair
from tests.impostors import compute_expected, declare_impostor, define_impostor


@pytest.fixture(autouse=True)
def _select_native():
    with ph.use("native"):
        yield


@pytest.mark.parametrize("name", ["cast", "matmul", "concat", "argmax"])
def test_a_structured_op_does_not_get_the_kernel_of_its_namesake(name):
    with pytest.raises(ph.BackendError, match=f"has no {name}"):
        define_impostor(name)(np.ones((2, 2)))


@pytest.mark.parametrize("name", ["sum", "prod"])
def test_an_integer_formula_does_not_get_the_kernel_of_its_namesake(name):
    x = np.arange(6).reshape(2, 3)
    np.testing.assert_array_equal(declare_impostor(name)(x), compute_expected(x), strict=True)


@pytest.mark.parametrize("length", [2, 100_000], ids=["whole rows", "segmented rows"])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_absmax_of_the_minimum_integer(bits, length):
    x = np.full((2, length), 5, f"int{bits}")
    x[:, -1] = -(2 ** (bits - 1)), 1 - 2 ** (bits - 1)
    expected = np.array([2 ** (bits - 1), 2 ** (bits - 1) - 1], f"uint{bits}")
    np.testing.assert_array_equal(ph.absmax(x, 1), expected, strict=True)


def test_outputs_may_overwrite_the_operands_that_they_return():
    a, b = np.arange(20_000.0), np.ones(20_000)
    swap_pair(a, b, out=(a, b))
    np.testing.assert_array_equal([a, b], [np.ones(20_000), np.arange(20_000)])


@pytest.mark.parametrize("length", [3, 70_000], ids=["whole rows", "segmented rows"])
def test_a_per_row_output_may_overwrite_a_per_row_operand(length):
    x, shift = np.arange(2.0 * length).reshape(2, length), np.array([10.0, 20.0])
    expected = x - x.max(1, keepdims=True) + shift[:, None], x.max(1), x.min(1) + shift
    with ph.trace() as log:
        actual = shift_rows(x, shift, out=(x, shift, np.empty(2)))
    assert len(log.calls) == 1
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("shape", [(3, 2, 5), (3, 2, 40_000), (300, 2, 200)])
def test_row_index_over_several_axes(shape):
    actual = add_index(np.zeros(shape, "float32", order="F"), (0, 2))
    np.testing.assert_array_equal(actual, compute_row_indices(shape, (0, 2)))


@pytest.mark.parametrize("function", [ph.add, ph.softmax_grad, lambda *xs: ph.concat(xs)])
def test_mixed_dtypes_are_read_without_a_full_size_copy(function):
    half, integers = np.ones((1024, 256), "float16"), np.ones((1024, 256), "int8")
    expected = function(half, integers.astype("float16"))
    ph.empty_cache()
    tracemalloc.start()
    try:
        actual = function(half, integers)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert peak_bytes - actual.nbytes < 4 * half.size  # less than one operand in float32
