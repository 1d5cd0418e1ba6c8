"""What `ph.fuse` keeps alive."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import phloem as ph
from phloem._graph.fused_op import COMPILED_OPS

STATE = {"factor": 2.0}


@pytest.fixture
def disabled_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: ph.tanh(x) * n,
        lambda x, n: x * (n + 1) / x.shape[0],
        lambda x, n: x * STATE["factor"],
        lambda x, n: (x + 1, ph.softmax(ph.softmax(x), 0)),
        lambda x, n: x * n if type(n) is float else x,
        lambda x, n: x * n if hasattr(x, "T") else x,
        lambda x, n: x[0],
        lambda x, n: x + np.ones(7),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, ph.tensor])
def test_arguments_are_freed_without_the_collector(backend, disabled_collector, function, wrap):
    fused, x = ph.fuse(function), wrap(np.ones((2, 3)))
    reference = weakref.ref(x)
    for _ in range(2):
        with contextlib.suppress(ph.FusionError, ph.ShapeError):
            fused(x, 2.0)
    del x
    assert reference() is None


def test_a_captured_array_is_freed_without_the_collector(disabled_collector):
    weight = np.ones(3)
    fused, reference = ph.fuse(lambda x: x * weight), weakref.ref(weight)
    fused(np.ones(3))
    weight = None
    assert reference() is None


def test_a_fused_function_is_freed_without_the_collector(disabled_collector):
    def compute_result(x):
        return x + 1

    reference = weakref.ref(compute_result)
    ph.fuse(compute_result)(np.ones(3))
    del compute_result
    assert reference() is None


def test_a_proxy_that_outlives_its_trace_holds_nothing(disabled_collector):
    leaked, x = [], np.ones(3)
    ph.fuse(lambda x: leaked.append(x) or x + 1)(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None
    with pytest.raises(ph.FusionError, match="left behind"):
        ph.relu(leaked[0])


def test_evicted_expressions_free_their_formulas_and_still_work(backend, monkeypatch):
    monkeypatch.setattr(COMPILED_OPS.budget, "max_bytes", 1 << 20)
    x, functions, formulas = np.ones(2), [], []
    for number in range(10):
        functions.append(ph.fuse(eval(f"lambda x: x + {number}.25")))
        assert functions[-1](x)[0] == number + 1.25
        op = functions[-1]._cache.resolve_call((x,), {})[0].op
        formulas.append(weakref.ref(op.formula(x.dtype)))
    gc.collect()
    assert 2 <= sum(formula() is not None for formula in formulas) <= 4
    assert [function(x)[0] for function in functions[:5]] == [1.25, 2.25, 3.25, 4.25, 5.25]
    ops = [function._cache.resolve_call((x,), {})[0].op for function in functions]
    assert sum(bool(op.routes) for op in ops) <= 4
