"""A function that looks at what its arguments are takes the branch that it takes unfused."""

import collections.abc
import enum
import functools
import numbers
import operator
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import phloem as ph

from .checks import assert_like_plain, assert_same_results, list_kernels

X, TENSOR = np.array([1.0, 2.0]), ph.tensor([3.0, 4.0])
EPSILON = 1e-5


class Mode(enum.IntEnum):
    ADD = 1
    SCALE = 2


class Meters(float):
    def __rmul__(self, other):
        return other * 100


class Subclass(np.ndarray):
    pass


class Helper:
    def is_float(self, value):
        return type(value) is float


def match_value(value):
    match value:
        case np.ndarray() | ph.Tensor() | list():
            return 2
        case Mode.SCALE:
            return 3
        case float():
            return 4
    return 5


def match_sequence(value):
    match value:
        case [_, _]:
            return True
    return False


def has_length(value):
    try:
        return len(value) > 0
    except TypeError:
        return False


@functools.singledispatch
def dispatch_on_type(value):
    return 2


dispatch_on_type.register(np.ndarray, lambda value: 3)
dispatch_on_type.register(float, lambda value: 4)
HELPER, TABLE, get_class = Helper(), {"check": lambda value: value is X}, type
PREDICATES = {
    "isinstance ndarray": lambda v: isinstance(v, np.ndarray),
    "isinstance Tensor": lambda v: isinstance(v, ph.Tensor),
    "isinstance list": lambda v: isinstance(v, list),
    "isinstance subclass": lambda v: isinstance(v, Subclass),
    "isinstance float": lambda v: isinstance(v, float),
    "isinstance Number": lambda v: isinstance(v, numbers.Integral),
    "isinstance Iterable": lambda v: isinstance(v, collections.abc.Iterable),
    "type": lambda v: type(v) in (float, np.ndarray),
    "type by an alias": lambda v: get_class(v) == np.ndarray,
    "type in a method": lambda v: HELPER.is_float(v),
    "__class__": lambda v: len(v.__class__.__name__),
    "isscalar": lambda v: np.isscalar(v),
    "is None": lambda v: v is None,
    "is a member": lambda v: v is Mode.SCALE,
    "is a number": lambda v: v is EPSILON,
    "is an array": lambda v: v is X,
    "is, through a dict": lambda v: TABLE["check"](v),
    "operator.is_": lambda v: operator.is_(v, X),
    "id": lambda v: id(v) == id(TENSOR),
    "hasattr shape": lambda v: hasattr(v, "shape"),
    "hasattr numpy": lambda v: hasattr(v, "numpy"),
    "hasattr __len__": lambda v: hasattr(v, "__len__"),
    "hasattr __array__": lambda v: hasattr(v, "__array__"),
    "hasattr __dlpack__": lambda v: hasattr(v, "__dlpack__"),
    "getattr ndim": lambda v: getattr(v, "ndim", 5),
    "getattr missing": lambda v: getattr(v, "missing", 5),
    "formatting": lambda v: len(f"{v}"),
    "callable": lambda v: callable(v),
    "match": match_value,
    "match sequence": match_sequence,
    "caught error": has_length,
    "singledispatch": dispatch_on_type,
}
VALUES = [
    X, X.copy(), X.view(Subclass), TENSOR, [1.0, 2.0], 2.0, EPSILON, float("1e-5"), 2, True, None,
    Mode.SCALE, Mode.ADD, np.float32(2), np.int64(2), Meters(2), "text", (1.0, 2.0),
]  # fmt: skip


@pytest.mark.parametrize("predicate", PREDICATES.values(), ids=PREDICATES)
def test_a_branch_on_an_argument(predicate):
    def compute_result(x, value):
        return x * float(predicate(value))

    fused, x = ph.fuse(compute_result), np.ones(2)
    with ph.use("native"):
        for value in VALUES:  # with no guard left by an earlier call
            assert (
                ph.fuse(compute_result)(x, value).tolist() == compute_result(x, value).tolist()
            ), value
        for value in [*VALUES, *VALUES[::-1]]:
            assert fused(x, value).tolist() == compute_result(x, value).tolist(), value


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x, b: ph.relu(x + b if isinstance(b, np.ndarray) else x), X),
        (lambda x, b: ph.relu(x + b if isinstance(x + b, ph.Tensor) else x), TENSOR),
        (lambda x, b: ph.relu(x + b if b is not None and hasattr(b, "shape") else x), X),
        (lambda x, mode: ph.relu(x * mode if mode is Mode.SCALE else x), Mode.SCALE),
        (lambda x, y: ph.relu(x + y if x is y else x), X),
    ],
)
def test_common_checks_keep_the_function_fused(function, value):
    assert_like_plain(function, X, value)
    assert list_kernels(ph.fuse(function), X, value) == ["fuse(<lambda>)"]


def test_the_same_object_passed_twice():
    fused = ph.fuse(lambda x, a, b: x + a if a is b else x - b)
    number = float("2")
    for a, b in [(X, X), (X, X.copy()), (number, number), (number, float("2"))] * 2:
        assert fused(X, a, b).tolist() == fused.__wrapped__(X, a, b).tolist()
    difference = ph.fuse(lambda a, b: a - b)
    assert [difference(X, b).tolist() for b in (X, X * 2)] == [[0, 0], [-1, -2]]


def test_a_tensor_as_the_key_of_a_dict():
    scales = {TENSOR: 3.0}
    assert_like_plain(lambda x: x * scales.get(x, 1.0), TENSOR)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_keep_their_own_operators():
    assert_like_plain(lambda a: a * a, np.matrix([[1.0, 2.0], [3.0, 4.0]]))
    assert_like_plain(lambda x, n: x * n, X.view(Subclass), 2.0)
    assert_like_plain(lambda x, n: ph.relu(x) * (2 * n), X.view(Subclass), Meters(2))
    assert ph.fuse(lambda x: x + 1)(np.ma.array(X, mask=[0, 1])).tolist() == [2, None]


@pytest.mark.interop
def test_isinstance_of_a_torch_tensor():
    torch = pytest.importorskip("torch")
    weight = torch.ones(2)
    fused = ph.fuse(lambda x: weight * x * 2 if isinstance(x, torch.Tensor) else x * 3)
    assert [fused(x).tolist() for x in (torch.ones(2), np.ones(2))] == [[2, 2], [3, 3]]


def test_an_array_like_with_no_operators():
    class Wrapper:
        def __init__(self, array):
            self.array = array

        def __array__(self, dtype=None, copy=None):
            return self.array

    fused = ph.fuse(lambda x: ph.relu(x) * 2)
    for array in X, np.array([100], "int8"), X:
        assert_same_results(fused(Wrapper(array)), ph.relu(array) * 2)


def test_a_function_that_runs_unfused_still_has_out_and_a_gradient():
    fused, out = ph.fuse(lambda x, n: x * x * n if type(n) is int else x), np.empty(2)
    assert fused(X, 3, out=out) is out
    assert out.tolist() == [3, 12]
    assert ph.value_and_grad(lambda x: ph.sum(fused(x, 3)))(X)[1].tolist() == [6, 12]
    with pytest.raises(ph.LocationError, match="runs unfused"):
        fused.plain(X, 3, out=out)
    with pytest.raises(ph.FusionError, match="pass arrays in place of lists"):
        fused([1.0], 3.0)


@pytest.mark.parametrize("has_profiler", [False, True])
def test_a_trace_function_is_left_in_place(has_profiler):
    def ignore_event(frame, event, argument):
        pass

    settings = SimpleNamespace(helper=HELPER)
    fused = ph.fuse(lambda x, n: x * 2 if settings.helper.is_float(x * n) is False else x)
    previous = sys.gettrace(), sys.getprofile()
    hooks = ignore_event, ignore_event if has_profiler else None
    sys.settrace(hooks[0])
    sys.setprofile(hooks[1])
    try:
        assert fused(X, 1.0).tolist() == [2, 4]
        assert (sys.gettrace(), sys.getprofile()) == hooks
    finally:
        sys.settrace(previous[0])
        sys.setprofile(previous[1])
