"""Calls with lists of operands, indices, conditions or absent operands, and views."""

import inspect
import re

import numpy as np
import pytest

import phloem as ph
from phloem import ops

from .toys import list_transfers, make_tensor_on

X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda: ph.sum(X.astype("int8")), "int64"),
        (lambda: ph.prod(X.astype("uint8")), "uint64"),
        (lambda: ph.sum(X > 1), "int64"),
        (lambda: ph.max(X.astype("int8")), "int8"),
        (lambda: ph.mean(X.astype("int8")), "float64"),
        (lambda: ph.argmax(X), "int64"),
        (lambda: ph.less(X.astype("float16"), X), "bool"),
        (lambda: ph.where(X.astype("float64"), X.astype("float16"), 0), "float16"),
        (lambda: ph.where(X > 1, 1, 0), "int64"),
        (lambda: ph.embedding(X.astype("float16"), np.array([1], "uint8")), "float16"),
        (lambda: ph.concat([X.astype("float16"), X.astype("int32")], 0), "float16"),
        (lambda: ph.conv(X[None].astype("int32"), [[[1], [2]]]), "int64"),
        (lambda: ph.conv(X[None].astype("int32"), [[[1], [2]]], 0.5), "float64"),
        (lambda: ph.layer_norm(X.astype("float16"), X[0]), "float32"),
        (lambda: ph.cross_entropy(X.astype("float16"), [0, 1]), "float16"),
        (lambda: ph.cast(X, np.uint8), "uint8"),
    ],
)
def test_result_dtypes(call, dtype):
    assert call().dtype == dtype


def test_integers_stay_exact():
    big = np.array([2**62 + 1, 2**62, -(2**63)])
    assert (ph.max(big), ph.min(big), ph.sum(big[:1])) == (big[0], big[2], big[0])
    assert ph.equal(big, 2**62).tolist() == [False, True, False]
    assert ph.where([True, False, True], big, 0).tolist() == [big[0], 0, big[2]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_an_array_equals_the_number_that_it_was_made_from(dtype):
    t = ph.full(3, 0.1, dtype)
    for _ in range(3):
        assert (t == 0.1).numpy().all() and not (t < 0.1).numpy().any()


def test_tensor_operators():
    t = ph.tensor(X)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        assert np.array_equal(getattr(t, f"__{name}__")(2), getattr(X, f"__{name}__")(2))
    assert type(X.T @ t) is type(t @ X.T) is type(X[0] < t) is ph.Tensor
    alias = t
    t @= np.eye(3, dtype="float32")[::-1]
    assert alias.numpy().tolist() == X[:, ::-1].tolist()
    assert t != None and t in {t}  # noqa: E711


@pytest.mark.parametrize("wrap", [np.array, ph.tensor])
def test_views_share_memory(wrap):
    x = wrap(np.zeros((4, 6)))
    ph.reshape(x, -1)[1] = 1
    ph.transpose(x)[2, 0] = 2
    ph.nd_strided(x, (3, 5))[1, 1] = 3
    ph.unpad(x, (1, 0))[0, 0] = 4
    assert {i: v for i, v in enumerate(np.array(x).flat) if v} == {1: 1, 2: 2, 23: 3, 6: 4}
    assert type(ph.unpad(x, (2, 3))) is type(x) and ph.unpad(x, (2, 3)).shape == (0, 0)


def test_gradients_of_views():
    assert ph.reshape_grad(X, X.ravel(), -1).tolist() == X.tolist()
    assert ph.transpose_grad(X[None], X.T[..., None], (2, 1, 0)).tolist() == X[None].tolist()
    assert ph.transpose_grad(np.ones((2, 3, 4)), np.ones((4, 2, 3)), (2, 0, 1)).shape == (2, 3, 4)


def test_sum_nd_strided_adds_into_dst_unless_given_out():
    dst, out = np.ones(3), np.empty(3)
    assert ph.sum_nd_strided([1.0, 2.0], dst, 2, out=out) is out
    assert (dst.tolist(), out.tolist()) == ([1, 1, 1], [2, 1, 3])
    t = ph.tensor(dst)
    assert ph.sum_nd_strided([1.0, 2.0], t, 2) is t and t.numpy().tolist() == [2, 1, 3]
    assert ph.sum_nd_strided([1.0, 2.0], [1.0] * 3, 2).tolist() == [2, 1, 3]


def test_a_kernel_that_cannot_work_in_place_never_does():
    image = np.random.default_rng(0).normal(size=(2, 40, 3)).astype("float32")
    expected = np.empty_like(image)
    for _ in range(3):
        ph.lrn(image, 5, 1.0, out=expected)
    with pytest.raises(ph.LocationError, match="lrn cannot work in place"):
        ph.lrn.plain(image, 5, 1.0, out=image)
    assert np.array_equal(ph.lrn.pointwise(image, 5, 1.0), expected)


def test_a_channels_last_input_gives_a_channels_last_result():
    image = np.ones((2, 6, 6, 4), "float32").transpose(0, 3, 1, 2)
    for result in (ph.max_pool(image, 2), ph.conv(image, np.ones((3, 4, 1, 1), "float32"))):
        assert result.transpose(0, 2, 3, 1).flags.c_contiguous
    assert ph.contiguous(image).flags.c_contiguous


def test_differently_nested_options_get_separate_plans():
    image = np.ones((1, 1, 4, 4))
    paddings = [(1, 0), [(1, 0), (0, 0)], [1, (0, 1)], [(0, 0), 1]]
    shapes = [ph.max_pool(image, 2, 1, padding).shape[2:] for padding in paddings * 2]
    assert shapes == [(5, 3), (4, 3), (5, 4), (3, 5)] * 2


def test_indices_are_checked_on_the_host(toy):
    table, indices = make_tensor_on("toy:0"), ph.tensor([1, 0], location="toy:0")
    with ph.use("native"), ph.trace() as log:
        predicted = list_transfers(ph.explain(ph.embedding, table, indices))
        ph.embedding(table, indices)
    assert predicted == list_transfers(log) == [("toy:0", "host")] * 2


def test_a_result_serves_as_an_index_and_in_a_format():
    x = np.array([1.0, 4.0, 2.0])
    t = ph.tensor(x)
    assert f"{t[ph.argmax(x)]:.2f} {t[ph.argmax(t)]:.0f}" == "4.00 4"


def test_native_avg_pool_does_not_overflow():
    with ph.use("native"):
        assert ph.avg_pool([[[1.7e308] * 2]], 2) == 1.7e308


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("length", [2, 300_000])
def test_absmax_of_signed_integers_is_unsigned(bits, length):
    x = np.full((2, length), 5, f"int{bits}")
    x[0, 0], x[1, -1] = -(2 ** (bits - 1)), -7
    result = ph.absmax(x, 1)
    assert (result.dtype, result.tolist()) == (f"uint{bits}", [2 ** (bits - 1), 7])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_the_definition_of_cast_saturates(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([np.nan, -np.inf, -1e30, low - 1.0, -0.9, 99.9, high + 1.0, 1e30, np.inf])
    assert ph.cast.op.exact(x, dtype).tolist() == [0, low, low, low, 0, 99, high, high, high]


def test_every_public_op_documents_its_parameters_result_and_errors():
    for name in ops.__all__:
        function = getattr(ph, name)
        docstring = inspect.getdoc(function)
        documented = re.findall(r"^(\w+) : ", docstring, re.MULTILINE)
        assert documented == list(inspect.signature(function).parameters), name
        assert "\nReturns\n---" in docstring and "\nRaises\n---" in docstring, name
