"""The driver calls that keep the plugin's work in order. hardware/ tests the effect."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import phloem as ph
from phloem.plugin import Location
from phloem_cuda.runtime.gpu import get_gpus


@pytest.fixture
def t(driver):
    """A Tensor last written on the null stream, with an empty log."""
    t = ph.relu(ph.tensor([1.0], "float32", "cuda"))
    driver.log.clear()
    return t


def test_one_stream_needs_no_waits(driver, t):
    ph.relu(ph.relu(t))
    assert driver.log == [("launch", 0)] * 2


def test_another_stream_waits_once_and_the_host_only_for_a_value(driver, t):
    with driver.use_stream(7):
        u = ph.relu(ph.relu(t))
    assert driver.log == [("wait", 7, 0), ("launch", 7), ("launch", 7)]
    u.numpy()
    assert driver.log[3:] == [("wait", 0, 7), ("copy", 0), ("synchronize", 0)]


def test_a_new_thread_gets_a_context_and_waits_too(driver, t):
    with driver.use_stream(7):
        u = ph.relu(t)
    with ThreadPoolExecutor() as pool:
        pool.submit(ph.relu, u).result()
    assert driver.log[2:] == [("wait", 0, 7), ("launch", 0)]


@pytest.mark.parametrize(
    "expose", [lambda t: t.read("cuda"), lambda t: t.write("cuda").__enter__()]
)
def test_an_array_is_ready_on_the_stream_that_asked_for_it(driver, t, expose):
    with driver.use_stream(7):
        expose(t)
    assert driver.log == [("wait", 7, 0)]


def test_the_per_thread_stream_is_replaced_by_the_legacy_one(driver, t):
    with driver.use_stream(cupy.cuda.runtime.streamPerThread):
        ph.relu(t)
    assert driver.log == [("launch", 0)]


def test_a_graph_being_captured_neither_waits_nor_is_waited_for(driver, t):
    driver.capturing.add(7)
    with driver.use_stream(7):
        ph.relu(t)
    ph.relu(t)
    assert driver.log == [("launch", 7), ("launch", 0)]


@pytest.mark.parametrize("pinned", [False, True])
def test_an_upload_waits_only_for_pinned_memory(driver, pinned):
    x = np.ones(3)
    driver.pinned.update([x.ctypes.data] * pinned)
    ph.tensor(x, location="cuda")
    assert (("synchronize", 0) in driver.log) == pinned


def test_an_external_stream_may_be_destroyed_after_its_last_call(driver, t):
    with driver.use_stream(7, external=True):
        ph.relu(ph.relu(t))
    driver.destroyed.add(7)
    ph.relu(t)
    assert driver.log == [("wait", 7, 0), *[("launch", 7)] * 2, ("wait", 0, 7), ("launch", 0)]


def test_a_new_stream_that_reuses_a_destroyed_streams_handle_still_waits(driver, t):
    for _ in range(2):
        with driver.use_stream(7, external=True):
            ph.relu(t)
    assert driver.log[2:] == [("wait", 7, 7), ("launch", 7)]


USES = {
    "the shortcut": ph.relu,
    "the dispatcher": ph.neg,
    "a staged kernel": lambda t: ph.concat([t, t]),
    "a copy": ph.tensor,
    "an output": lambda t: ph.neg(ph.ones(1, location="cuda"), out=t),
}


@pytest.mark.parametrize("use", USES)
def test_memory_that_another_stream_uses_is_freed_only_when_that_has_finished(driver, t, use):
    operand = ph.relu(t)
    address = operand.read("cuda").data.ptr
    driver.busy.add(7)
    with driver.use_stream(7):
        USES[use](operand)
        del operand
        ph.relu(ph.ones(1, location="cuda"))
        assert address in driver.allocations
        owner = weakref.ref(driver.allocations[address])
        driver.busy.clear()
        ph.relu(t)
    assert owner() is None


def test_memory_that_only_its_own_stream_uses_is_freed_at_once(driver, t):
    driver.busy.add(7)
    with driver.use_stream(7):
        operand = ph.relu(t)
        address = operand.read("cuda").data.ptr
        result = ph.relu(operand)
        del operand
    assert address not in driver.allocations
    assert result.item() == 1


def test_a_full_gpu_waits_for_the_memory_that_other_streams_use(driver, t):
    driver.busy.add(7)
    with driver.use_stream(7):
        ph.relu(t)
    driver.max_allocation = 0
    with pytest.raises(ph.AllocationError):
        ph.relu(t)
    assert ("synchronize", 7) in driver.log


def test_a_captured_graph_keeps_its_workspace_and_its_kernels(driver):
    driver.dry_run = True
    x = ph.zeros(300_000, location="cuda")  # so long a row that its kernels need a workspace
    ph.softmax(x, out=x)
    allocations, modules = set(driver.allocations), set(driver.modules)
    driver.capturing.add(7)
    with driver.use_stream(7):
        ph.softmax(x, out=x)
    driver.capturing.clear()
    ph.softmax.op.clear_caches()
    gc.collect()
    get_gpus()[0].modules.unload_unreferenced()
    assert len(set(driver.allocations) - allocations) == 1
    assert set(driver.modules) == modules


@pytest.mark.parametrize("transfer", [lambda t: ph.add(t, np.ones(1, "float32")), ph.Tensor.numpy])
def test_a_transfer_during_a_capture_is_refused(driver, t, transfer):
    driver.capturing.add(7)
    with driver.use_stream(7), pytest.raises(ph.BackendError, match="is being captured"):
        transfer(t)
    assert not driver.log
    assert t.item() == 1


def test_a_dlpack_export_runs_on_the_tensors_device(driver, monkeypatch):
    devices = []
    monkeypatch.setattr(Location, "to_dlpack", lambda *_: devices.append(driver.getDevice()))
    ph.zeros(1, location="cuda:1").__dlpack__(stream=5)
    assert (devices, driver.getDevice()) == ([1], 0)
