"""The limits in docs/limits.md: what is at them works, and what is past them is refused."""

import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phloem as ph

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
INDICES = np.arange(24).reshape(X.shape) % 3
AT_ANY_RANK = {
    "add": lambda x, indices: ph.add(x, x[..., :1]),
    "softmax": lambda x, indices: ph.softmax(x, 1),
    "sum": lambda x, indices: ph.sum(x, (0, -1)),
    "argmax": lambda x, indices: ph.argmax(x, 1),
    "flat argmax": lambda x, indices: ph.argmax(x),
    "layer_norm": lambda x, indices: ph.layer_norm(x),
    "batch_norm": lambda x, indices: ph.batch_norm(x, X[0, :, 0], abs(X[0, :, 1])),
    "lrn_grad": lambda x, indices: ph.lrn_grad(x, x),
    "dropout": lambda x, indices: ph.dropout(x, 0.5, 0),
    "concat": lambda x, indices: ph.concat([x, x], 1),
    "contiguous": lambda x, indices: ph.contiguous(x.T),
    "matmul": lambda x, indices: ph.matmul(x, X[0].T),
    "take_along_axis": lambda x, indices: ph.take_along_axis(x, indices),
    "take_along_axis_grad": lambda x, indices: ph.take_along_axis_grad(x, x, indices, 1),
    "embedding": lambda x, indices: ph.embedding(X[0, 0], indices),
    "embedding_grad": lambda x, indices: ph.embedding_grad(X[0, 0], x, indices),
    "cross_entropy": lambda x, indices: ph.cross_entropy(x, indices[:, 0]),
    "cross_entropy_grad": lambda x, indices: ph.cross_entropy_grad(x, indices[:, 0]),
}


@pytest.mark.parametrize("name", AT_ANY_RANK)
def test_sixty_four_axes(backend, name):
    call, shape = AT_ANY_RANK[name], (2, 3, *[1] * 61, 4)
    actual = call(X.reshape(shape), INDICES.reshape(shape))
    np.testing.assert_allclose(actual.squeeze(), call(X, INDICES).squeeze(), 3e-5, 1e-6)


def test_a_result_of_sixty_five_axes_is_refused(backend):
    with pytest.raises(ph.ShapeError, match="64"):
        ph.embedding(X[0], np.zeros((1,) * 64, int))


@pytest.mark.parametrize("op", [ph.max_pool, ph.avg_pool])
def test_the_largest_window(backend, op):
    size = 2**31 - 1
    actual = op([[[1.0, 2.0]]], size, padding=[(size - 2, 0)])
    np.testing.assert_allclose(actual, [[[2 if op is ph.max_pool else 3 / size]]], 1e-12)
    np.testing.assert_array_equal(ph.lrn([[3.0, 4.0]], size, size, 0.5, 0).round(12), [[0.6, 0.8]])


def test_the_largest_fused_expression(backend):
    def run_chain(*arguments):
        arrays, numbers, y = arguments[:16], arguments[16:], arguments[0]
        for step in range(128):
            y = y * numbers[step % 32] + arrays[step % 16]
        return y

    random = np.random.default_rng(0)
    arguments = [*random.uniform(0, 1, (16, 70)), *random.uniform(0.9, 1, 32).tolist()]
    np.testing.assert_allclose(ph.fuse(run_chain)(*arguments), run_chain(*arguments), 1e-12)


def make_softmax_chain(count):
    def run_chain(x):
        for _ in range(count):
            x = ph.softmax(x * 4)
        return x

    return run_chain


def test_more_reductions_than_simd_has_stack_for_go_to_native():
    run_chain, x = make_softmax_chain(32), X.astype(np.float64)
    np.testing.assert_allclose(ph.fuse(run_chain)(x), run_chain(x), 1e-12)
    with ph.use("simd"), pytest.raises(ph.BackendError, match="at most 32 reductions"):
        ph.fuse(run_chain)(x)


@pytest.mark.full
def test_the_most_reductions_fit_a_stack_of_one_megabyte():
    run_chain, x, default_size = (
        make_softmax_chain(16),
        X.astype(np.float64),
        threading.stack_size(1 << 20),
    )
    try:
        with ThreadPoolExecutor(1) as thread:
            actual = thread.submit(ph.use("simd")(ph.fuse(run_chain)), x).result()
    finally:
        threading.stack_size(default_size)
    np.testing.assert_allclose(actual, run_chain(x), 1e-12)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_padding_far_beyond_the_input_needs_little_scratch_space(name, flip):
    """One axis shrinks from `n` to 1 while the other grows from 1 to `n`."""
    n, order = 2000, slice(None, None, -1 if flip else 1)
    x = np.arange(1.0, n + 1).reshape(1, 1, *(n, 1)[order])
    options = {"window": n, "stride": 1, "padding": [0, n - 1][order]}
    tracemalloc.start()
    try:
        y = getattr(ph, name)(x, **options)
        dx = getattr(ph, name + "_grad")(x, np.ones_like(y), **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < n * n * x.itemsize / 4
    assert y.shape[2:] == (1, n)[order]
    np.testing.assert_allclose(y, n if name == "max_pool" else x.sum() / n**2, 1e-12)
    np.testing.assert_allclose(dx, (x == n) * n if name == "max_pool" else 1 / n, 1e-12)


OVERSIZED_CALLS = """
import functools, resource
import numpy as np
import phloem as ph

x = np.ones((1, 1, 4), np.float32)
huge = np.broadcast_to(x[0, 0, 0], (1, 2**20, 2**20))
ph.relu(x)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
calls = [
    ("at most 64", lambda: ph.zeros((1,) * 65)),
    ("to 2147483647", lambda: ph.max_pool(x, 2**31)),
    ("to 2147483647", lambda: ph.avg_pool(x, 2, padding=10**30)),
    ("to 2147483647", lambda: ph.conv(x, x, dilation=2**31)),
    ("to 2147483647", lambda: ph.lrn(x, 2**31)),
    ("only padding", lambda: ph.max_pool(x, 2, padding=2**30)),
    ("three spatial", lambda: ph.max_pool(np.ones((1,) * 6), 1)),
    ("256 ops", lambda: ph.fuse(lambda y: functools.reduce(ph.add, range(10**9), y))(x)),
    ("16 arrays", lambda: ph.fuse(lambda *ys: sum(ys))(*[x + i for i in range(17)])),
    ("32 variable", lambda: ph.fuse(lambda y, *ns: sum(ns, y))(x, *map(float, range(33)))),
    ("cannot hold", lambda: ph.zeros((2**40, 2**40))),
    ("cannot hold", lambda: ph.tensor(huge)),
    ("cannot hold", lambda: ph.relu(huge)),
    ("cannot hold", lambda: ph.softmax(huge)),
    ("cannot hold", lambda: ph.concat([huge, huge])),
    ("cannot hold", lambda: ph.matmul(huge[0, :, :1], huge[0, :1])),
    ("cannot hold", lambda: ph.embedding(huge[0], np.zeros(2**10, int))),
    ("cannot hold", lambda: ph.max_pool(x, 2**30, 1, 2**30 - 1)),
    ("cannot hold", lambda: ph.avg_pool(x, 2**30, 1, 2**30 - 1)),
    ("cannot hold", lambda: ph.conv(x, x, padding=2**30)),
    ("cannot hold", lambda: ph.conv_grad_data(x, x[..., :1], (1, 1, 2**30), stride=2**30)),
]
for number, (message, call) in enumerate(calls):
    try:
        call()
    except ph.PhloemError as error:
        assert message in str(error), (number, error)
    else:
        raise AssertionError(number)
print(ph.sum(x))
"""
WORKSPACE_FAILURE = """
import resource
import numpy as np
import phloem as ph

a = np.broadcast_to(np.float16(1), (64, 2**23))
out = ph.full((64, 64), 7, "float16")
ph.matmul(a[:, :64], a[:, :64].T)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
try:
    ph.matmul(a, a.T, out=out)
except ph.AllocationError:
    print(np.unique(out.numpy()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through setrlimit and /proc")
def test_rejected_calls_need_little_memory_and_leave_the_process_working(backend, python):
    assert python(OVERSIZED_CALLS, PHLOEM_BACKEND=backend, PHLOEM_NUM_THREADS="2") == "4.0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through setrlimit and /proc")
def test_no_memory_for_natives_workspace_leaves_the_output_unchanged(python):
    assert python(WORKSPACE_FAILURE, PHLOEM_BACKEND="native") == "[7.]\n"
