"""Kernels touch no byte outside their arrays: each is adjacent to a guard page."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import phloem as ph
from tests.layers import make_layer_calls, make_normal_sampler

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
SHAPES = [(1, 1), (1, 67), (17, 3), (33, 7), (70, 13), (19, 47), (3, 1001), (130, 35), (2, 40001)]


def copy_between_guard_pages(values, at_end):
    page = mmap.PAGESIZE
    size = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (size - values.nbytes if at_end else 0)
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: ph.tanh(x, out=out),
        lambda x, out: ph.add(x[::-1, ::-1], x[:, :1], out=out),
        lambda x, out: ph.softmax(x, out=out),
        lambda x, out: ph.softmax(x, axis=0, out=out),
        lambda x, out: ph.logsumexp(x, axis=1, out=out.reshape(-1)[-len(x) :]),
        lambda x, out: ph.logsumexp_grad(x, x.reshape(-1)[-len(x) :], axis=1, out=out),
    ],
)
def test_no_out_of_bounds_access(call, dtype, at_end):
    for shape in SHAPES:
        x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
        with ph.use("simd"):
            expected = call(x, np.zeros_like(x))
            actual = call(
                copy_between_guard_pages(x, at_end),
                copy_between_guard_pages(np.zeros_like(x), at_end),
            )
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(d, marks=pytest.mark.full) for d in ("float16", "float64"))]
)
def test_no_out_of_bounds_access_in_layers(dtype, at_end):
    def add_guard_pages(make_array):
        return lambda *shape: copy_between_guard_pages(make_array(*shape), at_end)

    for size in (1, 3, 3), (2, 19, 7), (1, 5, 37):
        guarded = make_layer_calls(add_guard_pages(make_normal_sampler(dtype)), *size)
        for name, call in make_layer_calls(make_normal_sampler(dtype), *size).items():
            with ph.use("simd"):
                expected = np.asarray(call())
                actual = guarded[name](
                    out=copy_between_guard_pages(np.zeros_like(expected), at_end)
                )
            np.testing.assert_allclose(actual, expected, 1e-3, 1e-3, err_msg=name)
