"""Each error is ours and a builtin, names the op, the value and the fix, and harms nothing."""

import pickle
import re
from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import phloem as ph

X = np.arange(6, dtype=np.float32).reshape(2, 3)
HUGE = 10**5000


class Unreadable:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("it is on a GPU")


class Elsewhere:
    def __dlpack__(self, **_):
        raise AssertionError

    def __dlpack_device__(self):
        return 99, 0


def make_read_only(array):
    array.flags.writeable = False
    return array


def case(error, pattern, function, *arguments, **keywords):
    name = f"{function.__qualname__}-{re.sub(r'[^a-zA-Z0-9]+', ' ', pattern)[:40]}"
    return pytest.param(error, pattern, function, arguments, keywords, id=name)


CALLS = [
    case(ValueError, r"\(2, 3\) and \(2,\).*equal or 1", ph.add, X, X[:, 0]),
    case(ValueError, r"dy has shape \(3,\).*must match y: \(2, 3\)", ph.softmax_grad, X, X[0]),
    case(ValueError, r"dy has shape \(3,\).*per row: \(2,\)", ph.logsumexp_grad, X, X[0], 1),
    case(ValueError, "this list.*equal lengths", ph.relu, [[1.0], [1.0, 2.0]]),
    case(ValueError, r"axis 2 .*\(2, 3\): use -2 to 1", ph.softmax, X, 2),
    case(IndexError, "axis -3 ", ph.softmax, X, (0, -3)),
    case(IndexError, "axis .*int .*out of range", ph.softmax, X, HUGE),
    case(ValueError, r"\(1, -1\).*twice: name it once", ph.softmax, X, (1, -1)),
    case(TypeError, "an int or a tuple of ints, not 1.0", ph.softmax, X, 1.0),
    case(TypeError, "not 'last'", ph.softmax, X, "last"),
    case(TypeError, r"not \[\[0\]\]", ph.softmax, X, [[0]]),
    case(TypeError, r"not array\(\[0, 1\]\)", ph.softmax, X, np.arange(2)),
    case(TypeError, "True or False, not 'yes'", ph.logsumexp, X, 0, "yes"),
    case(ValueError, r"one of \('none', 'tanh'\), not 'fast'", ph.gelu, X, "fast"),
    case(ValueError, "one of .*, not True", ph.gelu, X, True),
    case(ValueError, "one of .*, not array", ph.gelu, X, X),
    case(TypeError, "slope must be a real number, not '1'", ph.leaky_relu, X, "1"),
    case(TypeError, "exponent must be a real number, not array", ph.pow, X, X),
    case(TypeError, "exponent must be a real number, not 1j", ph.pow, X, 1j),
    case(TypeError, "complex64 .*use float16", ph.relu, X.astype("c8")),
    case(TypeError, "object .*use float16", ph.relu, X.astype(object)),
    case(TypeError, "datetime64", ph.relu, np.zeros(1, "M8[s]")),
    case(TypeError, "timedelta64", ph.relu, np.timedelta64(1, "s")),
    case(TypeError, "masked.*filled", ph.relu, np.ma.array(X)),
    case(TypeError, "`x` must be an array, got None", ph.relu, None),
    case(TypeError, "'1.0' .*pass real numbers", ph.relu, "1.0"),
    case(TypeError, "1j .*pass real numbers", ph.add, X, 1j),
    case(TypeError, "Fraction.*pass real numbers", ph.add, X, Fraction(1, 2)),
    case(TypeError, "generator.*pass real numbers", ph.relu, (x for x in X)),
    case(TypeError, "at most 64 bits", ph.relu, [HUGE]),
    case(TypeError, "Unreadable.*it is on a GPU.*pass an array", ph.relu, Unreadable()),
    case(TypeError, r"device \(99, 0\): install", ph.relu, Elsewhere()),
    case(ValueError, "int .*does not fit in float32: use", ph.add, X, HUGE),
    case(ValueError, "9223372036854775808 does not fit in int64", ph.relu, 2**63),
    case(ValueError, "-1 does not fit in uint8", ph.add, X.astype("u1"), -1),
    case(ValueError, r"\(2, 3\) to shape \(3, 2\): pass", ph.relu, X, out=X.T.copy()),
    case(ValueError, r"\(3,\) to shape \(2, 3\): pass", ph.relu, X[0], out=X.copy()),
    case(ValueError, r"\(2, 3\) to shape \(3,\)", ph.add.pointwise, X[0].copy(), X),
    case(TypeError, "float32 to float64: pass", ph.relu, X, out=np.ones((2, 3))),
    case(TypeError, "float32 to float64: pass", ph.relu, X, out=ph.ones((2, 3), "f8")),
    case(TypeError, "float64 to int64", ph.exp.pointwise, np.arange(3)),
    case(TypeError, r"the list \[0.0\]: pass an array", ph.relu, [1.0], out=[0.0]),
    case(TypeError, r"the list \[1.0\]: pass an array", ph.relu.pointwise, [1.0]),
    case(TypeError, "the tuple .*: pass an array", ph.relu, X, out=(X.copy(),)),
    case(TypeError, "the float64 .*: pass an array", ph.relu, 1.0, out=np.float64(0)),
    case(TypeError, "masked", ph.relu, X, out=np.ma.array(X.copy())),
    case(ValueError, "read-only: pass a writable", ph.neg, X, out=make_read_only(X.copy())),
    case(ValueError, "read-only", ph.neg.pointwise, ph.ones(2).read()),
    case(ValueError, "overlaps itself.*copy", ph.neg, X, out=as_strided(X.copy(), (2, 3), (4, 4))),
    case(ValueError, "3 of this tensor's 3 .*never written.*ph.zeros", ph.add, X, ph.empty(3)),
]


def get_state(value):
    if isinstance(value, ph.Tensor):
        return value.locations and (value.locations, value.numpy().tobytes())
    return value.tobytes() if isinstance(value, np.ndarray) else None


@pytest.mark.parametrize(("error", "pattern", "function", "arguments", "keywords"), CALLS)
def test_ops(error, pattern, function, arguments, keywords):
    ph.softmax(X, 1), ph.relu(X, out=X.copy()), ph.neg(X, out=X.copy()), ph.add(X, 1)  # to cache
    before = [get_state(value) for value in (*arguments, *keywords.values())]
    with pytest.raises(error, match=f"(?s)^{function.op.name}: .*{pattern}") as caught:
        function(*arguments, **keywords)
    assert isinstance(caught.value, ph.PhloemError)
    assert len(str(caught.value)) < 400
    assert [get_state(value) for value in (*arguments, *keywords.values())] == before
    with pytest.raises(type(caught.value), match=re.escape(str(caught.value))):
        ph.explain(function, *arguments, **keywords)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_result_too_large_for_any_machine():
    column = np.broadcast_to(np.float32(1), (2**29, 1))
    with pytest.raises(MemoryError, match=r"add: .*\(536870912, 536870912\)") as caught:
        ph.add(column, column.T)
    assert isinstance(caught.value, ph.PhloemError)


T = ph.tensor(X)
METHODS = [
    case(TypeError, "ph.tensor", ph.Tensor, data=[1.0]),
    case(TypeError, "'cuda' is not a dtype", ph.tensor, X, "cuda"),
    case(TypeError, "not a dtype", ph.tensor, X, ("f4", -1)),
    case(TypeError, "complex64", ph.zeros, 2, "c8"),
    case(TypeError, "not 2.0", ph.zeros, 2.0),
    case(TypeError, "not None", ph.empty, None),
    case(ValueError, r"\(2, -1\).*negative", ph.empty, (2, -1)),
    case(ValueError, "at most 64", ph.empty, (1,) * 65),
    case(MemoryError, "cannot hold", ph.empty, 2**60),
    case(MemoryError, "cannot hold", ph.empty, (0, HUGE)),
    case(ValueError, "'gpu': use one of host", ph.zeros, 2, "f4", "gpu"),
    case(ValueError, "'host:1', only host", T.sync, "host:1"),
    case(ValueError, "called array", T.read, X),
    case(ValueError, "called None", T.drop, None),
    case(ValueError, "300 does not fit in uint8", ph.tensor, [1, 300], "u1"),
    case(ValueError, "nan does not fit in int32", ph.full, 2, np.nan, "i4"),
    case(ValueError, "equal lengths", ph.tensor, [[1], []]),
    case(ValueError, r"shape \(2,\) to shape \(3,\)", T.__setitem__, 0, [1, 2]),
    case(TypeError, "'a'", T.__setitem__, 0, "a"),
    case(IndexError, r"\(2, 3\).*index 2", T.__getitem__, 2),
    case(IndexError, "cannot index", T.__getitem__, HUGE),
    case(IndexError, "too many", T.__getitem__, (0, 0, 0)),
    case(IndexError, "step", T.__getitem__, slice(None, None, 0)),
    case(IndexError, "dimensions", T.__getitem__, (None,) * 63),
    case(TypeError, r"not by \[0\]: .*numpy", T.__getitem__, [0]),
    case(TypeError, "not by True", T.__getitem__, True),
    case(ValueError, r"\(2, 3\) to \(4,\)", T.reshape, 4),
    case(ValueError, "cannot reshape", T.reshape, HUGE),
    case(ValueError, "each axis", T.transpose, 0),
    case(ValueError, "not one number", T.__bool__),
    case(TypeError, "no length", T[0, 0].__iter__),
    case(ValueError, "only one: sync", T.drop, "host"),
    case(ValueError, "never written", ph.empty(2).numpy),
    case(ValueError, "never written", ph.empty(2).__dlpack__),
    case(BufferError, r"device \(99, 0\)", T.__dlpack__, dl_device=(99, 0)),
    case(BufferError, "device 'cpu'", T.__dlpack__, dl_device="cpu"),
    case(BufferError, "stream", T.__dlpack__, stream=5),
    case(BufferError, "negative strides", T[::-1].__dlpack__, copy=False),
]


@pytest.mark.parametrize(("error", "pattern", "function", "arguments", "keywords"), METHODS)
def test_tensors(error, pattern, function, arguments, keywords):
    with pytest.raises(error, match=pattern) as caught:
        function(*arguments, **keywords)
    assert isinstance(caught.value, ph.PhloemError)
    assert get_state(T) == (("host",), X.tobytes())
    assert T._storage.get_lease_location() is None
