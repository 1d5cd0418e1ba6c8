"""Pickles hold the values alone, and old ones stay readable."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import phloem as ph
from phloem._tensor import restore
from phloem.plugin import FLOATS

from .toys import make_tensor_on

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, "bool"]
VALUES = [[0, 1, 2], [3, 100, 127]]


def test_a_stored_pickle_of_format_1():
    """The file holds `{dtype: ph.tensor(VALUES, dtype)}`, and must never be written again."""
    stored = pickle.loads(Path(__file__).with_name("format-1.pickle").read_bytes())
    assert list(stored) == DTYPES
    for dtype, tensor in stored.items():
        assert tensor.dtype.name == dtype
        assert np.array_equal(tensor, np.array(VALUES).astype(tensor.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index", [..., (0, 1), slice(0), (..., slice(None, None, -2))])
def test_round_trip(dtype, index):
    t = ph.tensor(VALUES, dtype).T[index]
    for protocol in (0, pickle.HIGHEST_PROTOCOL):
        loaded = pickle.loads(pickle.dumps(t, protocol))
        assert loaded.dtype == t.dtype
        assert np.array_equal(loaded, t)
        loaded[...] = 1


def test_a_view_on_a_device_loads_small_and_on_the_host(toy):
    stored = pickle.dumps(make_tensor_on("toy:0", np.arange(10_000))[5:7])
    assert len(stored) < 200
    assert pickle.loads(stored).locations == ("host",)
    assert pickle.loads(stored).numpy().tolist() == [5, 6]


def compute_triple(x):
    return 3 * x


def test_a_stored_pickle_of_a_fused_function():
    """Release 0.1.0 writes these opcodes for `ph.fuse(compute_triple)`."""
    stored = f"cphloem._fuse\nFused\n(c{__name__}\ncompute_triple\ntR.".encode()
    assert pickle.loads(stored)(np.array([2.0])).tolist() == [6]


def test_a_newer_format_says_so():
    with pytest.raises(ph.ParameterError, match="format 2: upgrade"):
        restore(2, "a layout", "that we", "do not", "know")
