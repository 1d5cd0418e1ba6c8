"""A Tensor as an array: creation, views, assignment and operators."""

import copy
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phloem as ph

from .toys import list_transfers, make_tensor_on

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_tensor_copies_and_numpy_copies():
    x = X.copy()
    t = ph.tensor(x)
    x[...] = t.numpy()[...] = -1
    assert np.array_equal(t, X)
    assert (t.shape, t.dtype, t.ndim, t.size, len(t)) == (X.shape, X.dtype, 3, 24, 2)
    assert not np.shares_memory(ph.tensor(t).read(), t.read())


@pytest.mark.parametrize(
    ("tensor", "dtype", "values"),
    [
        (ph.zeros(2), "float32", [0, 0]),
        (ph.ones([1, 2], "bfloat16"), "bfloat16", [[1, 1]]),
        (ph.full((2, 2), [1, 2], int), "int64", [[1, 2], [1, 2]]),
        (ph.full((), 10**30, "f8"), "float64", 1e30),
        (ph.full(1, 1e30, "f2"), "float16", [np.inf]),
        (ph.full(2, np.array([0.1, 0.2])), "float64", [0.1, 0.2]),
        (ph.full(2, np.array(2**60 + 1)), "int64", [2**60 + 1] * 2),
        (ph.full(2, ph.tensor([True])), "bool", [True, True]),
        (ph.full(1, np.array([0.5]), "float16"), "float16", [0.5]),
        (ph.full(1, np.float64(0.5)), "float32", [0.5]),
        (ph.full(1, [1]), "float32", [1]),
        (ph.empty((0, 3)), "float32", []),
        (ph.tensor(np.float16(2)), "float16", 2),
        (ph.tensor(True), "bool", True),
        (ph.tensor([], "u1"), "uint8", []),
        (ph.tensor(np.ones(2, ">i2")), "int16", [1, 1]),
    ],
)
def test_creation(tensor, dtype, values):
    assert (str(tensor.dtype), tensor.numpy().tolist()) == (dtype, values)


def test_a_copy_stays_where_the_data_is(toy):
    t = make_tensor_on("toy:1", X)
    with ph.trace() as log:
        copies = [ph.tensor(t), copy.copy(t), copy.deepcopy([t])[0], t.T.reshape(-1)]
        t[...] = 0
    assert list_transfers(log) == [("host", "toy:1")]
    for item in copies:
        assert item.locations == ("toy:1",)
        assert item.numpy().sum() == X.sum()


VIEWS = [
    lambda a: a[1],
    lambda a: a[-1, ::-2, None],
    lambda a: a[..., np.int8(1) :: 2**62],
    lambda a: a[:, 5:],
    lambda a: a[1, 2, 3, ...],
    lambda a: a.T[1:],
    lambda a: a.transpose(1, -1, 0),
    lambda a: a.transpose((0, 2, 1))[1],
    lambda a: a.reshape(-1, 6)[::2],
    lambda a: a[:, 1:].reshape((2, 8)),
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("location", ["host", "toy:0"])
def test_views_share_as_numpys_do(toy, view, location):
    t, x = make_tensor_on(location, X), X.copy()
    assert np.array_equal(view(t), view(x))
    view(t)[...] = view(x)[...] = -1
    assert np.array_equal(t, x)


def test_shape_and_dtype_cannot_be_set():
    for name, value in [("shape", (100,)), ("dtype", np.float64)]:
        with pytest.raises(AttributeError):
            setattr(ph.zeros(2), name, value)


def test_assignment_from_an_overlapping_view():
    t = ph.tensor([1, 2, 3, 4])
    t[1:] = t[:-1]
    t[:] = t[::-1]
    assert t.numpy().tolist() == [3, 2, 1, 1]


def test_augmented_assignment_to_a_part_runs_where_the_tensor_is(toy):
    t = make_tensor_on("toy:0")
    with ph.trace() as log:
        t[1] += 5.0
    assert (t.locations, log.transfers) == (("toy:0",), [])
    assert t.numpy().tolist() == [1, 3]


def test_an_empty_tensor_is_filled_piece_by_piece():
    t = ph.empty((2, 2))
    t[0] = 1
    t[1, :0] = 1
    ph.neg(t[0, :1], out=t[1, :1])
    assert (t.locations, t[0].locations, t[:, 0].numpy().tolist()) == ((), ("host",), [1, -1])
    with pytest.raises(ph.UnwrittenError, match="1 of this tensor's 4 elements"):
        t.numpy()
    t[1, 1] = 2
    assert t.numpy().tolist() == [[1, 1], [-1, 2]]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
@pytest.mark.parametrize("other", [2, np.float32(2), X + 2, ph.tensor(X + 2)], ids=type)
def test_arithmetic(name, other):
    apply, x, plain = getattr(operator, name), X + 1, np.asarray(other, np.float32)
    t = ph.tensor(x)
    for result, expected in [
        (apply(t, other), apply(x, plain)),
        (apply(other, t), apply(plain, x)),
    ]:
        assert type(result) is ph.Tensor
        assert np.array_equal(result, expected)
    assert getattr(operator, f"i{name}")(t, other) is t
    assert np.array_equal(t, apply(x, plain))


def test_other_operators():
    t = same = ph.tensor([-3.0])
    assert [float(item[0]) for item in (-t, abs(t), t**2)] == pytest.approx([3, 3, 9])
    t **= 1
    assert t is same
    assert (int(t), bool(t), t.item(), [float(item) for item in t]) == (-3, True, -3, [-3])
    assert {t: 1}[t] == 1
    assert operator.ne(t, None)


def test_an_array_is_updated_in_place_by_a_tensor():
    x = same = np.ones(2, np.float32)
    x += ph.ones(2)
    assert x is same
    assert x.tolist() == [2, 2]


def test_numpy_functions_read_a_tensor_but_only_arithmetic_writes_one():
    t, x = ph.tensor([1.0, 4.0]), np.ones(2)
    assert type(np.add(x, t)) is ph.Tensor
    assert (np.sqrt(t).tolist(), np.sum(t), (x == t).numpy().tolist()) == ([1, 2], 5, [True, False])
    assert np.sum(x, where=ph.tensor([True, False])) == 1
    for write in (lambda: np.sqrt(x, out=t), lambda: np.add.at(t, [0], 1)):
        with pytest.raises(ph.DTypeError, match="cannot write to a Tensor"):
            write()
    assert np.add(t, x, out=t).numpy().tolist() == [2, 5]


def test_repr_never_copies(toy):
    assert repr(ph.ones(1)) == "Tensor([1.], dtype=float32, locations=('host',))"
    assert (
        repr(make_tensor_on("toy:0")) == "Tensor(shape=(2,), dtype=float32, locations=('toy:0',))"
    )
    assert repr(ph.empty(2)) == "Tensor(shape=(2,), dtype=float32, locations=())"


ITEMS = st.one_of(
    st.sampled_from([None, ...]),
    st.integers(-4, 4),
    st.builds(slice, *[st.none() | st.integers(-5, 5)] * 3),
)


@settings(derandomize=True, database=None, max_examples=400, deadline=None)
@given(st.lists(ITEMS, max_size=5).map(tuple))
def test_indexing_is_numpys(index):
    x = np.arange(48).reshape(4, 3, 4)
    try:
        expected = x[::-1, :, 1:][index]
    except (IndexError, ValueError):
        with pytest.raises(ph.IndexingError):
            ph.tensor(x)[::-1, :, 1:][index]
    else:
        np.testing.assert_array_equal(
            ph.tensor(x)[::-1, :, 1:][index].numpy(), expected, strict=True
        )
