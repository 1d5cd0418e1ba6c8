"""Bound launches are atomic, repeatable, and allocate nothing when they run."""

import sys
import tracemalloc

import numpy as np
import pytest

import phloem as ph
from phloem_simd.backend import Simd

pytestmark = pytest.mark.usefixtures("use_simd")
CALLS = {
    "elementwise": lambda x, out: ph.neg(x, out=out),
    "with scratch space": lambda x, out: ph.softmax(x, None, out=out),
    "several copies": lambda x, out: ph.concat([x[1:], x[:1]], out=out),
    "a fill and a copy": lambda x, out: ph.unpad_grad(x, x[1:-1, 1:-1], (1, 1), out=out),
    "a copy and a sum": lambda x, out: ph.sum_nd_strided(x[::2], x, (2, 1), out=out),
    "dropout": lambda x, out: ph.dropout(x, 0.5, 7, out=out),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_launch_reruns_on_new_values_without_python_or_allocation(name, monkeypatch):
    launches, bind = [], Simd.bind
    monkeypatch.setattr(Simd, "bind", lambda *args: launches.append(bind(*args)) or launches[-1])
    x, out = np.ones((302, 509), np.float32), np.empty((302, 509), np.float32)
    CALLS[name](x, out)
    (launch,) = launches

    x[...] = np.random.default_rng(0).standard_normal(x.shape)
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    launch.run()
    sys.setprofile(None)
    out[...] = np.nan
    tracemalloc.start()
    launch.run()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert launch.atomic
    assert "call" not in events
    assert peak_bytes < 256
    with ph.use("native"):
        np.testing.assert_allclose(out, CALLS[name](x, np.empty_like(x)), rtol=1e-5)
