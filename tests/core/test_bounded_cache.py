"""Core's caches stay within their budgets, evict gradually, and keep no argument alive."""

import weakref

import numpy as np
import pytest

import phloem as ph
from phloem._base.bounded_cache import ENTRY_BYTES
from phloem._dispatch import dispatcher
from phloem.plugin import BoundedCache, MemoryBudget


def test_caches_that_share_a_budget_stay_within_it_in_bytes():
    budget, evicted = MemoryBudget(100_000), []
    caches = [BoundedCache(budget, evicted.append) for _ in range(2)]
    for key in range(500):
        nbytes = 10 ** (key % 5)
        caches[key % 2].put(key, nbytes, nbytes)
        sizes = [size + ENTRY_BYTES for cache in caches for size in cache.values()]
        assert sum(sizes) == budget.used_bytes <= 100_000
        assert key in caches[key % 2]
    assert len(evicted) + len(sizes) == 500


def test_cycling_through_more_shapes_than_fit_keeps_most_plans(monkeypatch):
    budget, planned, make_plan = MemoryBudget(1 << 30), [], dispatcher.make_plan
    monkeypatch.setattr(dispatcher, "PLAN_BUDGET", budget)
    monkeypatch.setattr(dispatcher, "make_plan", lambda *a: planned.append(1) or make_plan(*a))
    monkeypatch.setitem(ph.neg.__globals__, "_routes", {})
    monkeypatch.setattr(ph.neg.op, "routes", {})
    with ph.use("native"):
        ph.neg(np.ones(1))
        budget.max_bytes = 200 * budget.used_bytes
        for _ in range(3):
            planned.clear()
            for length in range(1, 211):
                ph.neg(np.ones(length))
    assert 10 <= len(planned) < 50


@pytest.mark.parametrize("make_array", [np.array, ph.tensor])
def test_pool_keeps_no_reducer(make_array):
    x, references = make_array(np.arange(4.0).reshape(1, 1, 4)), []
    for _ in range(3):

        def reduce_window(window, axis):
            return window.sum(axis)

        assert np.array(ph.pool(x, reduce_window, 2)).tolist() == [[[1, 5]]]
        references.append(weakref.ref(reduce_window))
        del reduce_window
    assert [reference() for reference in references] == [None] * 3
