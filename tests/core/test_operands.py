"""What may go into an op, and the kind and dtype of what comes out."""

import array
import enum

import ml_dtypes
import numpy as np
import pytest

import phloem as ph

BF16 = ml_dtypes.bfloat16


def ones(dtype):
    return np.ones(2, dtype)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (ones("f2"), ones("f2"), "f2"),
        (ones(BF16), ones(BF16), BF16),
        (ones("f2"), ones("f4"), "f4"),
        (ones("f2"), ones(BF16), "f4"),
        (ones(BF16), ones("f8"), "f8"),
        (ones("f4"), np.ones((), "f8"), "f8"),
        (ones("f2"), ones("i8"), "f2"),
        (ones("f4"), ones("?"), "f4"),
        (ones("f4"), [1, 1], "f4"),
        (ones("f4"), [1.0, 1.0], "f8"),
        (ones("f4"), 1.0, "f4"),
        (ones("f2"), np.float64(1), "f2"),
        (ones(BF16), np.int64(1), BF16),
        (ones("f4"), BF16(1), "f4"),
        (ones("f4"), True, "f4"),
        (ones(">f4"), ones("<f4"), "f4"),
        (ones(">i2"), 1, "i2"),
        (ones("i1"), ones("u1"), "i2"),
        (ones("i8"), ones("u8"), "f8"),
        (ones("i1"), np.int64(1), "i1"),
        (ones("i1"), 1.0, "f8"),
        (ones("?"), 1, "i8"),
    ],
)
def test_the_float_arrays_decide_the_dtype(a, b, expected):
    for result in (ph.add(a, b), ph.add(b, a), ph.add(ph.tensor(a), b).numpy()):
        assert (result.dtype, result.tolist()) == (np.dtype(expected), [2, 2])


def test_integers_give_float64_unless_the_op_is_exact_on_them():
    assert ph.exp(ones("i1")).dtype == ph.div(ones("i1"), 2).dtype == np.float64
    assert ph.softmax(ones("?")).tolist() == [0.5, 0.5]
    assert ph.relu(np.array([2**62 + 1, -1])).tolist() == [2**62 + 1, 0]
    assert ph.logical_not(ones("?")).dtype == np.bool_


def test_integers_are_not_narrowed_before_the_arithmetic():
    assert ph.add(np.array([-60000], "f2"), np.array([70000])).tolist() == [10000]


class Weight(float, enum.Enum):
    HALF = 0.5


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (1, 2, np.int64(3)),
        (1, 2.5, np.float64(3.5)),
        (10**30, 1.0, np.float64(1e30)),
        (1.0, 10**30, np.float64(1e30)),
        (True, 1, np.int64(2)),
        (True, np.True_, np.True_),
        (np.float32(1), np.uint8(2), np.float64(3)),
        (1, Weight.HALF, np.float64(1.5)),
    ],
)
def test_numbers_give_a_numpy_scalar(a, b, expected):
    result = ph.add(a, b)
    assert (type(result), result) == (type(expected), expected)


def test_a_number_beyond_a_float_type_becomes_infinite_without_a_warning():
    assert ph.add(ones("f4"), 1e300).tolist() == [np.inf, np.inf]
    assert ph.logsumexp_grad(ones("f2"), 1e9).tolist() == [np.inf, np.inf]


class Wrapper:
    def __array__(self, dtype=None, copy=None):
        return np.array([[1.0, -2.0]])


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize(
    "x",
    [
        [[1, -2]],
        ((1.0, -2.0),),
        [np.array([1.0, -2.0])],
        [ph.tensor([1.0, -2.0])],
        [range(1, -3, -3)],
        memoryview(array.array("f", [1, -2])).cast("B").cast("f", (1, 2)),
        np.array([[1.0, -2.0]]).view(Subclass),
        Wrapper(),
    ],
    ids=lambda x: type(x).__name__,
)
def test_whatever_numpy_can_read_gives_an_ndarray(x):
    result = ph.relu(x)
    assert (type(result), result.tolist()) == (np.ndarray, [[1, 0]])


def test_out_is_returned_whatever_its_kind():
    for out in (np.zeros(2).view(Subclass), ph.empty(2, "f8"), np.zeros(2, ">f8")):
        assert ph.neg(ph.tensor([1.0, 2.0]), out=out) is out
        assert np.asarray(out).tolist() == [-1, -2]


def test_a_0d_array_stays_an_array_and_may_be_a_parameter():
    assert type(ph.relu(np.array(1.0))) is type(ph.logsumexp([1.0])) is np.ndarray
    assert ph.scale([1.0], np.array(2)).tolist() == [2]
    assert ph.softmax([[0.0], [0.0]], np.int8(0)).tolist() == [[0.5], [0.5]]


def test_64_dimensions():
    x = np.zeros((2, *[1] * 62, 2))
    assert np.array_equal(ph.add(x.T, x[0]), x)
    assert np.array_equal(ph.softmax(ph.tensor(x).T, axis=(0, 63)), x + 0.25)
    assert ph.logsumexp_grad(x, 1.0).shape == x.shape


@pytest.mark.parametrize("shift", [-1, 1])
def test_an_out_that_overlaps_an_operand_gets_the_clean_result(shift):
    x = np.arange(20_000.0)
    expected = -x[1:-1]
    assert np.array_equal(ph.neg(x[1:-1], out=x[1 + shift :][:19_998]), expected)


@pytest.mark.parametrize("step", [1, -2])
def test_a_large_operand_of_another_dtype(step):
    half = np.random.default_rng(0).normal(size=(300, 201)).astype("float16").T[::step]
    single = np.full(half.shape, 0.1, "float32")
    np.testing.assert_array_equal(ph.add(single, half), single + half)
    np.testing.assert_array_equal(ph.add(half, half > 0), half + (half > 0))
