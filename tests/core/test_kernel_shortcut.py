"""Ops with a list of operands or with checked scalars are repeated without being planned again."""

import numpy as np
import pytest

import phloem as ph
from phloem._dispatch.dispatcher import Route

X = np.arange(1.0, 13).reshape(3, 4)


@pytest.fixture(autouse=True, params=["auto", "native"])
def _backend(request):
    with ph.use(request.param):
        yield


@pytest.mark.parametrize("wrap", [np.array, ph.tensor])
def test_a_repeated_call_takes_new_values_without_the_dispatcher(wrap, monkeypatch):
    expected_dropout = ph.dropout(X, 0.25, 2**63, out=np.empty_like(X))
    ph.concat([wrap(X), X], 1), ph.dropout(wrap(X), 0.5, 1)
    monkeypatch.delattr(Route, "dispatch_call")
    results = ph.concat((wrap(-X), X), 1), ph.dropout(wrap(X), 0.25, 2**63)
    for result, expected in zip(results, (np.hstack([-X, X]), expected_dropout), strict=True):
        assert type(result) is type(wrap(X))
        np.testing.assert_array_equal(np.asarray(result), expected)


def test_every_call_is_still_checked():
    ph.concat([X, X], 1), ph.dropout(X, 0.5, 1)
    for call, message in [
        (lambda: ph.dropout(X, 1.5, 1), "^dropout: p must"),
        (lambda: ph.dropout(X, 0.5, -1), "^dropout: seed must"),
        (lambda: ph.concat([X, X], True), "^concat: axis must"),
        (lambda: ph.concat([X, X.T], 1), "^concat: "),
        (lambda: ph.concat([], 1), "^concat: .* is empty"),
        (lambda: ph.concat(np.stack([X, X]), 1), "^concat: .* must be a list"),
    ]:
        with pytest.raises(ph.PhloemError, match=message):
            call()


def test_layouts_dtypes_and_out_are_part_of_a_call():
    for x in (X, X, np.asfortranarray(X), X.astype(">f8"), X.astype("f4"), X[::-1]) * 2:
        np.testing.assert_array_equal(ph.concat([x, X]), np.concatenate([x, X]))
        np.testing.assert_array_equal(ph.dropout(x, 0.0, 1), x)
    out = np.zeros((6, 4))
    assert ph.concat([X, X], out=out) is out


def test_a_tracked_operand_in_a_list_reaches_the_tape():
    ph.concat([X, X])
    for _ in range(2):
        gradient = ph.value_and_grad(lambda x: ph.sum(ph.concat([x, x])))(X)[1]
        np.testing.assert_array_equal(gradient, np.full_like(X, 2))
