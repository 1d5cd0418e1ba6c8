"""A fused function gives the plain function's values, dtype and kind of array."""

import operator

import ml_dtypes
import numpy as np
import pytest

import phloem as ph

from .checks import assert_like_plain, list_kernels, to_numpy

LARGE = np.array([1_700_000_000, 1_700_000_001, 2**53 + 1, -(2**62)])
ONES = np.ones(4, "float32")
INT8, UINT8 = np.array([127, -128, 100, 0], "int8"), np.array([255, 0, 200, 1], "uint8")
MASK = np.array([True, False, True, False])
TENTHS = np.array([0.1, 0.2, 0.3, 4096])
wrappers = pytest.mark.parametrize("wrap", [np.asarray, ph.tensor], ids=["numpy", "tensor"])

CASES = {
    "int64 comparison": (lambda t, x: ph.where(t > 1_700_000_000, x, 0), LARGE, ONES),
    "int64 beyond float64": (lambda t, x: ph.where(t == 2**53, x, 0), LARGE, ONES),
    "int64 difference": (lambda t, x: ph.mul(t - 1_700_000_000, x), LARGE, ONES),
    "uint64 against int64": (lambda a, b: a > b, LARGE.astype("uint64"), LARGE - 1),
    "wrap-around": (lambda i, x: (i + 1) * x, INT8, ONES),
    "unsigned difference": (lambda u, x: ph.relu(u - 1) * x, UINT8, ONES),
    "negated minimum": (lambda i, x: (abs(i) - (-i)) * x + abs(i), INT8, ONES),
    "only integers": (lambda t, i: ph.maximum(t * 3 + i, 5), LARGE, INT8),
    "integer sum": (lambda t: ph.sum(t + 1, -1), LARGE),
    "integer power": (lambda i: i**2, INT8),
    "integer division": (lambda i, u: i / ph.maximum(u, 1), INT8, UINT8),
    "integers have no -0": (lambda m, x: ph.div(x, ph.where(m, 1, 0) * -1), MASK, ONES),
    "count": (lambda x: ph.sum(x > 0.15), TENTHS),
    "selected integers": (lambda x: ph.where(x > 0.15, 2**40 + 1, 0), TENTHS),
    "sum of booleans": (lambda a, b, x: (a + b) * x, MASK, ~MASK[::-1], ONES),
    "boolean times an int": (lambda m: m * 3, MASK),
    "maximum of booleans": (lambda x: ph.max(x > 0.15), TENTHS),
    "int32 with float32": (lambda i, x: i * x, LARGE[:2].astype("int32"), ONES[:2]),
    "float32 against a number": (lambda x, y: ph.where(x > 0.1, y, 0), TENTHS.astype("f4"), TENTHS),
    "float16 against a number": (lambda x: ph.where(x == 0.1, x, 0), TENTHS.astype("f2")),
    "bfloat16 against a variable": (
        lambda x, n: ph.where(x == n, x, 0), TENTHS.astype(ml_dtypes.bfloat16), 0.1,
    ),
    "float32 against a variable": (lambda x, n: ph.where(x == n, x, 0), TENTHS.astype("f4"), 0.1),
    "float32 sum, compared": (lambda x, y: ph.where(x + 1e-9 > x, y, 0), ONES, TENTHS),
    "float32 sum, compared alone": (lambda x: x + 1e-9 > x, ONES),
    "float16 sum, compared": (lambda x, y: ph.where(x + 1 > x, y, 0), TENTHS.astype("f2"), ONES),
    "float16 underflow, as a condition": (
        lambda x, y: ph.where(x * 1e-7, y, 0), TENTHS.astype("f2"), ONES,
    ),
    "int64 in float32, compared": (
        lambda t, x, y: ph.where(ph.greater(t, x), y, 0), LARGE, LARGE.astype("f4"), TENTHS,
    ),
    "tiny number as a condition": (lambda n, x: ph.where(n, x, 0), 1e-60, ONES),
    "wide condition": (lambda y, x: ph.where(y > 0.15, x * 2, x), TENTHS, ONES),
    "NumPy float64 scalar": (lambda x, n: x * n, ONES, np.float64(0.5)),
    "NumPy scalar, compared": (lambda x, n: x == n, TENTHS.astype("f4"), np.float64(0.1)),
    "NumPy scalar on the left": (lambda x, n: n == x, TENTHS.astype("f4"), np.float64(0.1)),
    "NumPy integer scalar": (lambda i, n: i * n, INT8, np.int16(2)),
    "large int variable": (lambda t, n, x: ph.where(t >= n, x, 0), LARGE, 2**53 + 1, ONES),
    "int beyond the dtype": (lambda u, n: (u < n) & (u < 256), UINT8, 10**30),
    "huge int with floats": (lambda x, n: x * n, TENTHS, 10**30),
    "returned argument": (lambda t: t, LARGE),
    "square root as a power": (lambda x: x**0.5, np.array([-np.inf, 4.0])),
}  # fmt: skip


@wrappers
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_exactly_the_plain_one(backend, name, wrap):
    function, *arguments = CASES[name]
    arguments = [wrap(value) if isinstance(value, np.ndarray) else value for value in arguments]
    with np.errstate(all="ignore"):
        assert_like_plain(function, *arguments)


@wrappers
def test_a_timestamp_is_not_compared_in_float32(wrap):
    fused = ph.fuse(lambda t, x: ph.where(t > 1_700_000_000, x, 0))
    result = to_numpy(fused(wrap(LARGE[:2]), wrap(ONES[:2])))
    assert (result.dtype, result.tolist()) == (np.float32, [0, 1])


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x: ph.mul((x > 0) * 2 - 1, x), [ONES]),
        (lambda u, x: ph.where(u > 3, x, 0), [UINT8, ONES]),
        (lambda u: u / 255 - 0.5, [UINT8]),
        (lambda x, y: ph.gelu(x + y), [ONES.astype("f2"), ONES]),
        (lambda x, n: ph.where(abs(x) > n, x, 0), [ONES.astype("f2"), 0.1]),
        (lambda x, y: ph.where(x * x > 1, y, x), [ONES, ONES]),
    ],
)
def test_mixed_dtypes_are_one_kernel_where_that_is_exact(backend, function, arguments):
    tensors = [ph.tensor(value) if isinstance(value, np.ndarray) else value for value in arguments]
    assert list_kernels(ph.fuse(function), *tensors) == ["fuse(<lambda>)"]


def test_integer_steps_run_before_one_kernel(backend):
    fused = ph.fuse(lambda t, x: ph.tanh(ph.where(t - 1 > 2**40, x, 0)) * 2)
    assert list_kernels(fused, ph.tensor(LARGE), ONES) == ["sub", "greater", "fuse(<lambda>)"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ph.sum(x) / 2,
        lambda x: ph.sqrt(ph.sum(x) + 5),
        lambda x: x / ph.sqrt(ph.sum(x) + 12),
        lambda x: ph.mul(x, ph.mean(x > 0) * 2),
        lambda x: ph.where(ph.sum(x) * 2 > 1, 3, 4),
    ],
)
def test_an_operator_on_a_0d_array_gives_a_numpy_scalar(function):
    assert_like_plain(function, ONES)
    out = np.empty_like(function(ONES))
    assert ph.fuse(function)(ONES, out=out) is out
    np.testing.assert_array_equal(out, function(ONES))


@pytest.mark.parametrize("function", [operator.mul, operator.truediv, operator.gt])
@pytest.mark.interop
def test_operators_on_torch_tensors_follow_torch(function):
    torch = pytest.importorskip("torch")
    integers, floats = torch.tensor([1, 2**24 + 1]), torch.tensor([0.5, 2.0**24])
    for other in floats, 0.5, 2, torch.tensor(4.0, dtype=torch.float64):
        assert_like_plain(function, integers, other)
        assert_like_plain(function, floats, other)
    fused = ph.fuse(lambda x: ph.relu(function(floats, x)) * 2.0)
    assert list_kernels(fused, floats) == ["fuse(<lambda>)"]


@pytest.mark.parametrize(
    ("function", "arguments", "error"),
    [
        (lambda u: u + 300, [UINT8], OverflowError),
        (lambda u: ph.add(u, 300), [UINT8], ph.ParameterError),
        (lambda m: -m, [MASK], TypeError),
        (lambda x, n: ph.mul(x, n), [ONES, 10**5000], ph.ParameterError),
        (lambda x: x & x, [ph.ones(2)], ph.DTypeError),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_the_plain_function_refuses_is_refused(function, arguments, error):
    for call in function, ph.fuse(function):
        with pytest.raises(error):
            call(*arguments)


def test_bitwise_operators_on_integers():
    assert_like_plain(lambda a, b: (a & b) | ~a, INT8, INT8[::-1])


def test_out_is_checked_when_the_last_step_is_not_a_kernel():
    fused, out = ph.fuse(lambda i: i + 1), np.zeros(4, "int8")
    assert fused(INT8, out=out).tolist() == [-128, -127, 101, 1]
    with pytest.raises(ph.DTypeError, match="`out`"):
        fused(INT8, out=np.zeros(4))
    with pytest.raises(ph.ShapeError, match="`out`"):
        fused(INT8, out=np.zeros((2, 4), "int8"))
