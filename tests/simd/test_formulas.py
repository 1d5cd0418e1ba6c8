"""Formulas with several outputs, mixed dtypes or the row index, in every kernel variant."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import phloem as ph
from phloem import formula as f
from phloem.formula import PerRow, Value
from phloem.plugin import Accuracy, Axis, declare

from .layouts import make_random_array, make_random_shape

pytestmark = pytest.mark.usefixtures("use_simd")
FLOATS = [np.dtype(dtype) for dtype in ("float16", ml_dtypes.bfloat16, "float32", "float64")]
# Along rows, aligned, across rows, short rows, split into segments, and with unmergeable axes.
ROW_LAYOUTS = [
    ((5, 131), (1,)),
    ((3, 1003), (1,)),
    ((131, 70), (0,)),
    ((70, 5), (1,)),
    ((2, 40_001), (1,)),
    ((40_001, 9), (0,)),
    ((7, 3, 50), (0, 2)),
    ((7, 3, 5, 40), (0, 2)),
]


def compute_no_reference(m, *arguments):
    raise NotImplementedError


@declare(compute_no_reference, Accuracy.ROUNDED, outputs=("total", "scaled", "repeated"))
def add_and_scale(a: Value, b: Value) -> tuple[Value, Value, Value]:
    return a + b, f.sqrt(abs(b)) * a, a + b


@declare(compute_no_reference, Accuracy.ROUNDED, outputs=("total", "y", "doubled", "updated"))
def softmax_with_statistics(
    x: Value, running: PerRow, axis: Axis = -1, keepdims: bool = False
) -> tuple[Value, Value, Value, Value]:
    power = f.exp(x - f.row_max(x))
    total = f.row_sum(power)
    return total, power / total, power * running, running + f.row_max(x)


@declare(compute_no_reference, Accuracy.ROUNDED, outputs=("index", "last_positive"))
def index_elements(x: Value, axis: Axis = -1, keepdims: bool = False) -> tuple[Value, Value]:
    return f.row_index(x), f.row_max(f.where(x > 0, f.row_index(x), -1))


def test_elementwise_outputs_in_random_layouts():
    random = np.random.default_rng(0)
    for _ in range(12):
        shape = make_random_shape(random)
        a, *outputs = (make_random_array(random, shape) for _ in range(3))
        b = make_random_array(random, [n if random.random() < 0.5 else 1 for n in shape])
        expected = [a + b, np.sqrt(abs(b)) * a, a + b]
        assert_array_equal(add_and_scale(a, b), expected)
        assert_array_equal(add_and_scale(a, b, out=(a, *outputs)), expected)


@pytest.mark.parametrize(("shape", "axes"), ROW_LAYOUTS)
def test_per_row_and_per_element_outputs_may_overwrite_the_operands(shape, axes):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32)
    row_max = x.max(axes, keepdims=True)
    running, power = random.random(row_max.shape, np.float32), np.exp(x.astype(float) - row_max)
    total = power.sum(axes, keepdims=True)
    expected = total, power / total, power * running, running + row_max
    results = softmax_with_statistics(x, running, axes, True)
    out = np.empty_like(running), np.empty_like(x), x, running
    softmax_with_statistics.plain(x, running, axes, True, out=out)
    for result, overwritten, reference in zip(results, out, expected, strict=True):
        assert_allclose(result, reference, rtol=1e-5)
        assert_array_equal(overwritten, result)


@pytest.mark.parametrize(("shape", "axes"), ROW_LAYOUTS)
@pytest.mark.parametrize("order", ["C", pytest.param("F", marks=pytest.mark.full)])
def test_the_row_index_counts_in_c_order(shape, axes, order):
    x = np.random.default_rng(0).standard_normal(shape, np.float32).copy(order)
    row_shape = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    expected = np.broadcast_to(np.arange(np.prod(row_shape)).reshape(row_shape), shape)
    index, last_positive = index_elements(x, axes)
    assert_array_equal(index, expected)
    assert_array_equal(last_positive, np.where(x > 0, expected, -1).max(axes))


def test_per_row_outputs_of_empty_rows():
    index, last_positive = index_elements(np.ones((3, 0), np.float32))
    assert (index.shape, last_positive.tolist()) == ((3, 0), [-np.inf] * 3)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        pytest.param(stored, dtype, marks=() if dtype == np.float32 else pytest.mark.full)
        for stored, dtype in itertools.product([*FLOATS, *map(np.dtype, "?bBhHiIqQ")], FLOATS)
    ],
    ids=str,
)
def test_an_operand_is_read_as_stored(stored, dtype):
    random = np.random.default_rng(0)
    a = random.integers(0, 256, 301 * stored.itemsize, np.uint8).view(stored)
    a, b = (a.view(np.uint8) > 127 if stored.kind == "b" else a), random.random(301).astype(dtype)
    actual = ph.maximum(a, b)
    ph.maximum.plain(a, b, out=actual)  # which would raise if it had to convert
    with ph.use("native"), np.errstate(all="ignore"):
        expected = np.maximum(ph.cast(a, actual.dtype), ph.cast(b, actual.dtype))
        assert_array_equal(actual.astype(float), expected.astype(float))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_16_bit_output_of_a_mixed_call_is_written_as_stored(dtype):
    a = np.random.default_rng(0).standard_normal(1001).astype(dtype)
    b, out = np.arange(1001).astype(np.int8), np.empty_like(a)
    expected = (a.astype(np.float32) * b).astype(dtype)
    assert_array_equal(ph.mul.plain(a, b, out=out).view(np.uint16), expected.view(np.uint16))


@pytest.mark.parametrize(("shape", "axes"), ROW_LAYOUTS[1:5])
def test_rows_of_mixed_dtypes(shape, axes):
    random = np.random.default_rng(0)
    x = random.integers(-3, 3, shape, np.int8)
    row_max = x.max(axes, keepdims=True)
    running = random.random(row_max.shape).astype(np.float16)
    out = tuple(np.empty(array.shape, np.float16) for array in (running, x, x, running))
    softmax_with_statistics.plain(x, running, axes, True, out=out)
    power = np.exp(x.astype(float) - row_max)
    total = power.sum(axes, keepdims=True)
    expected = total, power / total, power * running, running + row_max.astype(float)
    for result, reference in zip(out, expected, strict=True):
        assert_allclose(result, reference, rtol=2.0**-10, atol=2.0**-24)


def test_cast_grad_and_concat_convert_in_their_own_kernels():
    x, dy = np.zeros(99, np.float32), np.linspace(-1, 1, 99).astype(np.float16)
    gradient = ph.cast_grad.plain(x, dy, "float16", out=np.empty_like(x))
    assert_array_equal(gradient, dy.astype(np.float32))
    parts = [dy, np.arange(5, dtype=np.int8), x]
    assert_array_equal(ph.concat.plain(parts, out=np.empty(203, np.float32)), np.concatenate(parts))
