"""Large results are reused, but never while anything can still see them."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phloem as ph
from phloem._device import host_allocator
from phloem.plugin import HOST

X = np.ones(HOST.recycles_from // 4, np.float32)


@pytest.fixture(autouse=True)
def _empty_cache():
    ph.empty_cache()


def get_block_ref(array):
    return weakref.ref(array.base)


def test_a_dead_result_is_reused_until_the_cache_is_emptied():
    block = get_block_ref(ph.neg(X))
    assert ph.neg(X).base is block() is not None
    assert ph.neg(X).ctypes.data % 64 == 0
    ph.empty_cache()
    assert block() is None


@pytest.mark.parametrize(
    "holder",
    [
        lambda a: a,
        lambda a: a[::2][1:].view(np.int32).view(np.float32),
        memoryview,
        np.from_dlpack,
        lambda a: np.frombuffer(a, np.float32),
        np.ctypeslib.as_ctypes,
        lambda a: a.flat,
        lambda a: ph.neg(ph.tensor(X)).read(),
        lambda a: np.from_dlpack(ph.neg(ph.tensor(X))[1:]),
    ],
)
def test_memory_that_is_still_visible_is_not_reused(holder):
    reference = holder(ph.neg(X))
    later = [ph.relu(X) for _ in range(4)]
    assert reference[0] == -1 == -later[0][0]


def test_the_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(host_allocator, "CAPACITY", 3 * X.nbytes)
    results = [HOST.empty((size * X.size,), X.dtype) for size in (1, 1, 1, 1, 2, 4)]
    blocks = [get_block_ref(each) for each in results]
    del results
    assert [block() is not None for block in blocks] == [False, False, False, True, True, False]


def test_a_small_result_does_not_pin_a_large_block():
    block = get_block_ref(HOST.empty((4 * X.size,), X.dtype))
    assert ph.neg(X).base is not block()


def test_idle_blocks_are_freed_when_memory_runs_out(monkeypatch):
    idle, empty = get_block_ref(ph.neg(X)), np.empty

    def fail_while_idle(*arguments):
        if idle() is not None:
            raise MemoryError
        return empty(*arguments)

    monkeypatch.setattr(np, "empty", fail_while_idle)
    assert HOST.empty((4 * X.size,), X.dtype).size == 4 * X.size


def test_threads_never_get_the_same_block():
    def fill_arrays(value):
        for _ in range(200):
            array = HOST.empty(X.shape, X.dtype)
            array.fill(value)
            assert array.min() == array.max() == value

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill_arrays, range(4)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_allocates(python):
    program = """
        import os, signal, threading, numpy as np
        from phloem.plugin import HOST
        holder = threading.Thread(target=HOST._allocator._lock.acquire)
        holder.start(), holder.join()
        if not os.fork():
            signal.alarm(60)
            HOST.empty((1 << 20,), np.dtype("f4"))
            os._exit(0)
        print(os.wait()[1])
    """
    assert python(program) == "0\n"
