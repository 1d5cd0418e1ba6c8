"""A fused function is traced again when, and only when, something that it reads has changed."""

import builtins
import functools
import itertools
from types import SimpleNamespace

import numpy as np

import phloem as ph

from .checks import assert_like_plain, list_kernels


def test_a_new_number_is_not_traced_or_compiled_again():
    fused, x = ph.fuse(lambda x, a: ph.leaky_relu(x * a, a)), np.array([-1.0, 2.0])
    assert [fused(x, a).tolist() for a in (1.0, 2.0, 3.0)] == [[-1, 2], [-4, 4], [-9, 6]]
    assert len(fused._cache.entries) == 1
    above = ph.fuse(lambda x, a: x > a)
    assert [above(x, a).tolist() for a in (-2.0, 0.0)] == [[True, True], [False, True]]
    assert len(above._cache.entries) == 1
    resolve = fused._cache.resolve_call
    assert resolve((x, 0.5), {})[0] is resolve((x, 7), {})[0]


def test_python_may_use_a_number_or_a_shape():
    fused = ph.fuse(lambda x, n: x * (n + 1) if n > 0 else x / x.shape[0])
    calls = [([1.0], 1), ([1.0], 2), ([1.0], 0), ([1.0, 1.0], 0)]
    assert [fused(*call)[0] for call in calls] == [2, 3, 1, 0.5]


def test_python_gets_the_bool_itself():
    fused = ph.fuse(lambda x, flag: x * 2 if flag is True else ph.where(flag, x, -x))
    assert [fused([1.0], flag)[0] for flag in (True, False, True)] == [2, -1, 2]


def test_a_new_shape_is_not_traced_again():
    fused = ph.fuse(lambda x: x / ph.sum(x, -1, keepdims=True))
    assert [fused(np.ones((2, n)))[0, 0] for n in (2, 4, 8)] == [0.5, 0.25, 0.125]
    assert len(fused._cache.entries) == 1


def test_python_may_use_the_shape_and_dtype_of_a_result():
    fused = ph.fuse(lambda a, b: (a + b) / (a + b).shape[0] * (a + b).dtype.itemsize)
    calls = [(np.ones(1), np.ones(2)), (np.ones(1), np.ones(4)), (np.ones(4, "f4"), 1.0)]
    assert [fused(*call)[0] for call in calls] == [8, 4, 2]


def test_constants_that_compare_equal_are_different_arguments():
    fused = ph.fuse(lambda x, pair: x / pair[0] + 1 / (x * pair[1]))
    for pair in (1, 0.0), (1, -0.0), (np.float64(1), 1), (1.0, True):
        with np.errstate(divide="ignore"):
            expected = fused.__wrapped__(np.ones(1, "f4"), pair)
        np.testing.assert_array_equal(fused(np.ones(1, "f4"), pair), expected, strict=True)


FACTOR = 2.0


def scale_by_factor(x):
    return x * FACTOR


def test_changed_captures_are_seen(monkeypatch):
    x, number, array = np.ones(1), 2.0, np.full(1, 2.0)
    table, settings = {"a": 2.0}, SimpleNamespace(a=2.0)
    functions = [
        ph.fuse(function)
        for function in (
            lambda x: x * number,
            lambda x: x * (number + 0.0),
            lambda x: x * array,
            lambda x: x * float(array[0]),
            lambda x: x * table["a"],
            lambda x: x * settings.a,
            lambda x: scale_by_factor(x) + 0,
            functools.partial(lambda table, x: x * table["a"], table),
        )
    ]
    assert [function(x)[0] for function in functions * 3] == [2] * 24
    number = array[0] = table["a"] = settings.a = 3.0
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert [function(x)[0] for function in functions] == [3] * 8


def test_changes_to_functions_are_seen(monkeypatch):
    def scale_by_keyword(x, *, a=2.0):
        return x * a

    def scale_by_replaced_default(x, *, a=2.0):
        return x * a

    def scale_by_reloaded_code(x):
        return x * 2

    def make_reader(holder):
        holder.a = 2.0
        return lambda x: (lambda alias: x * alias.a)(holder)

    @functools.wraps(ph.relu)
    def scale_in_wrapper(x):
        return x * FACTOR

    holders, ufunc = [lambda x: x, ph.fuse(lambda x: x)], np.frompyfunc(scale_by_factor, 1, 1)
    functions = [
        scale_by_keyword,
        scale_by_replaced_default,
        scale_by_reloaded_code,
        *map(make_reader, holders),
    ]
    functions += [lambda x: scale_in_wrapper(x), lambda x: x * ufunc(1.0), lambda x: x * round(2.2)]
    functions = list(map(ph.fuse, functions))
    assert [function([1.0])[0] for function in functions * 2] == [2] * 16
    scale_by_keyword.__kwdefaults__["a"] = holders[0].a = holders[1].a = 3.0
    scale_by_replaced_default.__kwdefaults__ = {"a": 3.0}
    scale_by_reloaded_code.__code__ = (lambda x: x * 3).__code__  # as IPython's %autoreload does
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert [function([1.0])[0] for function in functions[:-1]] == [3] * 7
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "round", lambda value: 3)
        assert functions[-1]([1.0])[0] == 3


def test_a_capture_may_change_its_type():
    factor = 2
    fused, x = ph.fuse(lambda x: x * factor), np.array([100], "int8")
    for factor in 2, 2.0, np.int16(2), np.float32(2), np.array([2], "uint8"), True, 2:
        np.testing.assert_array_equal(fused(x), x * factor, strict=True)


def test_a_function_with_state_runs_once_for_each_call():
    counter, count = itertools.count(1), 0

    def count_calls(x, n):
        nonlocal count
        count += 1
        return x * count * (n + 1)

    for function in count_calls, lambda x, n: x * next(counter) * (n + 1):
        fused = ph.fuse(function)
        assert [fused(np.ones(1), 1.0)[0] for _ in range(3)] == [2, 4, 6]


def test_a_captured_array_is_read_when_the_function_reads_it():
    buffer = np.zeros(1)

    def refill_buffer(x):
        buffer[...] = 1
        y = x * buffer
        buffer[...] = 2
        return y + buffer

    def extend_list(x):
        factors = [1.0]
        y = x * factors
        factors.append(3.0)
        return y + factors

    assert_like_plain(refill_buffer, np.ones(1))
    assert_like_plain(extend_list, np.ones(1))


def test_a_method_that_reads_its_object_is_one_kernel():
    class Layer:
        weight = np.full(2, 3.0)

        def apply_activation(self, x):
            return ph.relu(x) if self.weight is not None else x

        @ph.fuse
        def apply_layer(self, x):
            return self.apply_activation(x * self.weight + np.ones(2))

    assert Layer().apply_layer(np.array([-1.0, 1.0])).tolist() == [0, 4]
    assert list_kernels(Layer().apply_layer, np.ones(2)) == ["fuse(apply_layer)"]
