"""Nothing is computed or gathered unasked, and what cannot be lazy is refused with a remedy."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest

import phloem as ph
from phloem.plugin import DeclinedError


def create_failing_array(shape, chunks, dtype="float32"):
    def fail_test():
        pytest.fail("a chunk was computed")

    chunks = da.core.normalize_chunks(chunks, shape)
    return da.map_blocks(fail_test, chunks=chunks, meta=np.empty((0,) * len(shape), dtype))


X = create_failing_array((4, 6), (2, 3))


@pytest.mark.parametrize(
    "call",
    [
        ph.gelu,
        ph.softmax,
        ph.logsumexp,
        ph.argmax,
        ph.layer_norm,
        ph.transpose,
        lambda x: ph.reshape(x, -1),
        lambda x: ph.unpad(x, 1),
        lambda x: ph.concat([x, np.ones((1, 6))], 0),
        lambda x: ph.matmul(x, np.ones((6, 2))),
        lambda x: ph.embedding(np.ones((9, 2)), x.astype(int)),
        ph.fuse(lambda x: ph.softmax(x * x.shape[-1])),
    ],
)
def test_a_call_only_builds_a_graph(call):
    assert isinstance(call(X), da.Array)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ph.relu(X, out=np.empty((4, 6), "float32")), "writing to `out` would compute"),
        (lambda: ph.relu(np.ones((4, 6), "float32"), out=X), "is lazy"),
        (lambda: ph.relu.pointwise(X), "is lazy"),
        (lambda: ph.relu.plain(X, out=X), "is lazy"),
        (lambda: ph.tensor(X), r"\.compute\(\)"),
        (lambda: ph.tensor(X, location="host"), r"\.compute\(\)"),
        (lambda: ph.zeros(3, location="dask"), "is lazy"),
        (lambda: ph.zeros(3).sync("dask"), "is lazy"),
        (lambda: ph.zeros((4, 6)).__setitem__(..., X), r"\.compute\(\)"),
        (lambda: ph.value_and_grad(ph.sum)(X), r"\.compute\(\)"),
        (lambda: ph.value_and_grad(lambda w: ph.sum(w + X))(np.ones(6)), "gradients cannot"),
        (lambda: ph.value_and_grad(lambda w: ph.sum(w * X))(np.ones(6)), r"\.compute\(\)"),
        (lambda: ph.nd_strided_grad(X, X, 1), r"(?s)\.compute\(\).*has no nd_strided_grad"),
        (lambda: ph.max_pool(X[None], 2), r"x\.rechunk\(\{2: -1\}\)"),
        (lambda: ph.use("native")(ph.relu)(X), r"use\('native', 'auto'\)"),
        (lambda: ph.relu(X[X > 0]), "compute_chunk_sizes"),
        (lambda: ph.relu(dask.delayed(np.ones)(3)), "is not a Dask array"),
        (lambda: ph.relu([X, X]), "a list holds a lazy array"),
        (lambda: ph.relu([[1.0], (X[0, 0],)]), "a list holds a lazy array"),
        (lambda: ph.fuse(lambda x: x * len(x.shape))([X]), "a list holds a lazy array"),
        (lambda: ph.relu(X.astype(complex)), "complex"),
        (lambda: ph.add(X, np.ones(5)), "broadcast"),
    ],
)
def test_errors_give_a_remedy(call, message):
    with pytest.raises(ph.PhloemError, match=message):
        call()


def test_host_arrays_never_become_lazy():
    with ph.use("dask"), pytest.raises(DeclinedError, match="only calls with an operand on dask"):
        ph.relu(np.ones(3))


@pytest.mark.parametrize("function", [ph.softmax, ph.logsumexp, ph.layer_norm, ph.mean, ph.argmax])
def test_no_task_holds_more_than_a_chunk(function, native_chunks):
    sizes = []
    with dask.callbacks.Callback(posttask=lambda key, value, *_: sizes.append(np.size(value))):
        function(da.ones((2, 1000), chunks=(2, 100))).persist(optimize_graph=False)
    assert max(sizes) == 200


def test_an_index_is_checked_when_it_is_computed(native_chunks):
    lazy = ph.embedding(np.ones((3, 2)), da.from_array(np.array([0, 1, 7]), 2))
    with pytest.raises(IndexError, match="holds 7"):
        lazy.compute()


def test_explain_and_trace():
    assert ph.explain(ph.add, X, np.ones(6, "float32")).transfers == (("host", "dask", 24),)
    with ph.trace() as log:
        ph.add(X, np.ones(6, "float32"))
    assert [call.backend for call in log.calls] == ["dask"]
    assert log.transfers == [("host", "dask", 24)]


def test_a_numpy_call_does_not_import_dask():
    program = "import sys, phloem as ph; ph.relu([1]); ph.relu(range(3)); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "phloem_dask" in modules
    assert "dask" not in modules
