"""Whatever interrupts a write, a Tensor keeps its old or its new value, in every location."""

import copy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import phloem as ph
from phloem.plugin import Backend, registered

from .injection import interrupt_every_step, is_core_file
from .toys import Plugin, read_values, write_values

OLD = np.array([[1, 2], [3, 4]], np.float32)
NEW = -OLD
STORAGE_MODULES = (
    "storage",
    "uninitialized_mask",
    "write_context",
    "writes",
    "exit_guard",
    "signals",
)


def is_storage_file(filename):
    return is_core_file(filename) and Path(filename).stem in STORAGE_MODULES


def is_outside_toy_kernel(filename, is_traced):
    """Toy kernels and copies call core's helpers, which then count as part of the kernel."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("toys.py"):
        frame = frame.f_back
    return frame is None and is_traced(filename)


def make_tensor(state):
    """A Tensor of `OLD`, and the array that holds a lease on it if `state` has one."""
    tensor = ph.tensor(OLD, location="toy:0" if state == "device" else "host")
    if state == "both":
        tensor.sync("toy:0")
    return tensor, np.from_dlpack(tensor) if state == "leased" else None


def check_consistent(tensor, export, allowed):
    values = tensor.numpy()
    assert any(np.array_equal(values, expected) for expected in allowed), values
    device_array = tensor.read("toy:0")
    assert np.array_equal(read_values(device_array.location, device_array), values), "a stale copy"
    if export is not None:
        assert np.array_equal(export, values), "a stale export"
        export[...] = 9
        assert (tensor.read("toy:0").data == 9).all(), "the lease was lost"


def write_in_block(tensor, method):
    with getattr(tensor, method)() as array:
        array[...] = NEW


def overwrite_on_device(tensor):
    with tensor.overwrite("toy:0") as array:
        write_values(array.location, array, NEW)


WRITES = {
    "simd in place": ("simd", lambda t: t[:].__isub__(2 * OLD), ["host", "both", "leased"]),
    "native in place": ("native", lambda t: t.__imul__(-1), ["host", "device"]),
    "non-atomic out": ("quick", lambda t: ph.neg(OLD, out=t), ["host", "device"]),
    "non-atomic view": ("quick", lambda t: ph.neg.pointwise(t.T), ["both"]),
    "device in place": ("toy", ph.neg.pointwise, ["device", "leased"]),
    "staged out": ("native", lambda t: ph.matmul(t, -np.eye(2, dtype="f4"), out=t), ["host"]),
    "assignment": ("auto", lambda t: t.__setitem__(..., NEW), ["host", "both", "device", "leased"]),
    "write block": ("auto", partial(write_in_block, method="write"), ["both"]),
    "overwrite block": ("auto", partial(write_in_block, method="overwrite"), ["host", "device"]),
    "device block": ("auto", overwrite_on_device, ["host"]),
}
WRITE_CASES = [(name, state) for name, (_, _, states) in WRITES.items() for state in states]
GRANULARITIES = [
    pytest.param(is_storage_file, False, id="lines"),
    pytest.param(is_core_file, False, id="all lines", marks=pytest.mark.full),
    pytest.param(is_storage_file, True, id="opcodes", marks=pytest.mark.full),
]


def run_trials(action, state, allowed, is_traced, by_opcode):
    def prepare_trial():
        tensor, export = make_tensor(state)

        def check_result(was_interrupted):
            check_consistent(tensor, export, allowed if was_interrupted else allowed[-1:])
            assert signal.getsignal(signal.SIGINT) is handler

        return partial(action, tensor), check_result

    handler = signal.getsignal(signal.SIGINT)
    prepare_trial()[0]()  # compiles
    is_traced = partial(is_outside_toy_kernel, is_traced=is_traced)
    assert interrupt_every_step(prepare_trial, is_traced=is_traced, by_opcode=by_opcode) > 3


@pytest.mark.parametrize(("is_traced", "by_opcode"), GRANULARITIES)
@pytest.mark.parametrize(("name", "state"), WRITE_CASES)
def test_an_exception_at_each_step_of_a_write(toy, name, state, is_traced, by_opcode):
    backend, write, _ = WRITES[name]
    with ph.use(backend):
        run_trials(write, state, [OLD, NEW], is_traced, by_opcode)


READS = {
    "download": (ph.Tensor.numpy, "device"),
    "two hops": (lambda t: t.sync("toy:1"), "device"),
    "drop the only copy": (lambda t: t.drop("toy:0"), "device"),
    "drop a second copy": (lambda t: t.drop("host"), "both"),
    "export": (np.from_dlpack, "both"),
    "upload under a lease": (lambda t: t.sync("toy:0"), "leased"),
    "copy": (copy.copy, "device"),
}


@pytest.mark.parametrize(("is_traced", "by_opcode"), GRANULARITIES)
@pytest.mark.parametrize("name", READS)
def test_an_exception_at_each_step_of_a_transfer(toy, name, is_traced, by_opcode):
    run_trials(*READS[name], [OLD], is_traced, by_opcode)


def test_an_exception_at_each_step_of_ending_a_lease(toy):
    def prepare_trial():
        tensor, export = make_tensor("leased")
        tensor.sync("toy:0")
        export[...] = NEW
        return lambda: tensor.locations, lambda _: check_consistent(tensor, None, [NEW])

    assert interrupt_every_step(prepare_trial, is_traced=is_storage_file) > 20


def test_an_exception_at_each_step_of_a_saturating_assignment():
    def prepare_trial():
        tensor = ph.ones(2, "int8")

        def check_result(_):
            assert tensor.numpy().tolist() in ([1, 1], [127, 0])

        return partial(tensor.__setitem__, ..., np.array([1e9, np.nan])), check_result

    with np.errstate():  # which an exception inside NumPy's own block would leave changed
        assert interrupt_every_step(prepare_trial, by_opcode=False) > 20


def test_an_exception_at_each_step_of_filling_a_row():
    def prepare_trial():
        tensor = ph.empty((3, 2))
        tensor[0] = 1

        def check_result(_):
            assert tensor[0].numpy().tolist() == [1, 1] and not tensor[2].locations
            with suppress(ph.UnwrittenError):
                assert tensor[1].numpy().tolist() == [2, 2]
            tensor[1:] = 3
            assert tensor.numpy().sum() == 14

        return partial(tensor.__setitem__, 1, 2), check_result

    assert interrupt_every_step(prepare_trial, is_traced=is_storage_file, by_opcode=False) > 20


@pytest.mark.parametrize(
    "op", [ph.neg, ph.softmax, ph.contiguous, partial(ph.dropout, p=0.5, seed=1)]
)
def test_an_exception_inside_a_small_native_kernel(op):
    def prepare_trial():
        tensor = ph.ones((2, 2))

        def check_result(_):
            assert tensor.numpy().tolist() in ([[1, 1], [1, 1]], op(OLD).tolist())

        return partial(op, OLD, out=tensor), check_result

    with ph.use("native"):
        op(OLD, out=ph.ones((2, 2)))
        options = {"is_traced": lambda filename: "phloem_native" in filename, "by_opcode": False}
        assert interrupt_every_step(prepare_trial, **options) > 3


def use_kernel(kernel):
    backend = Backend("halting", priority=1000)
    backend.kernel(ph.neg)(kernel)
    return registered(Plugin(backend))


@pytest.fixture(params=["SIGINT", "SIGTERM"])
def signal_number(request):
    def raise_timeout(*_):
        raise TimeoutError

    number = getattr(signal, request.param)
    previous_handler = signal.signal(number, raise_timeout)
    yield number
    assert signal.signal(number, previous_handler) is raise_timeout


def test_a_signal_waits_until_the_only_copy_is_written(signal_number):
    def negate_by_rows(x, out):
        for index, row in enumerate(x):
            out[index] = -row
            signal.raise_signal(signal_number)

    tensor = ph.tensor(OLD)
    with use_kernel(negate_by_rows), pytest.raises(TimeoutError):
        ph.neg.pointwise(tensor)
    assert np.array_equal(tensor, NEW)


def test_a_signal_does_not_wait_if_no_value_is_at_risk(toy, signal_number):
    rows_written = []

    def negate_first_row(x, out):
        out[0] = -x[0]
        signal.raise_signal(signal_number)
        rows_written.append(1)

    tensor, _ = make_tensor("both")
    with use_kernel(negate_first_row), ph.use("halting"):
        for out in (None, tensor, ph.empty((2, 2))):
            with pytest.raises(TimeoutError):
                ph.neg(OLD, out=out)
    assert not rows_written
    check_consistent(tensor, None, [OLD])


@pytest.mark.parametrize(
    ("error_type", "raised_type"),
    [(KeyError, KeyError), (MemoryError, ph.AllocationError), (StopIteration, RuntimeError)],
)
def test_a_kernel_that_stops_halfway_invalidates_what_it_was_writing(error_type, raised_type):
    def write_one_element(x, out):
        out[0] = 0
        raise error_type

    tensor = ph.tensor(OLD)
    with use_kernel(write_one_element), pytest.raises(raised_type):
        ph.neg.pointwise(tensor[0])
    assert (tensor[0].locations, tensor[1].numpy().tolist()) == ((), [3, 4])


def test_native_restores_a_tensor_if_a_late_allocation_fails(monkeypatch):
    x, dy = np.ones((1, 64, 5, 5), np.float32), np.ones((1, 64, 3, 3), np.float32)
    tensor, zeros, calls = ph.full((64, 64, 3, 3), 7), np.zeros, []

    def fail_third_call(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise MemoryError
        return zeros(*arguments)

    with ph.use("native"):
        ph.conv_grad_filter(x, dy, tensor.shape)
        monkeypatch.setattr(np, "zeros", fail_third_call)
        with pytest.raises(ph.AllocationError, match="conv_grad_filter: "):
            ph.conv_grad_filter(x, dy, tensor.shape, out=tensor)
    assert (tensor.numpy() == 7).all()


def test_filling_by_rows_examines_each_element_a_bounded_number_of_times(monkeypatch):
    sizes, count_nonzero = [], np.count_nonzero
    monkeypatch.setattr(np, "count_nonzero", lambda a: sizes.append(a.size) or count_nonzero(a))
    tensor, row = ph.empty((100, 768)), np.ones(768, np.float32)
    for index in range(0, 100, 2):
        tensor[index] = row
        ph.neg(tensor[index], out=tensor[index + 1])
    assert 0 < sum(sizes) < 8 * tensor.size
    assert tensor.numpy().sum() == 0


def test_another_thread_overwrites_the_only_copy_without_touching_signals(toy):
    tensor, handler = ph.tensor(OLD), signal.getsignal(signal.SIGINT)
    handlers = []
    toy.quick.on_kernel = lambda *_: handlers.append(signal.getsignal(signal.SIGINT))
    with ph.use("quick"), ThreadPoolExecutor(1) as thread:
        thread.submit(copy_context().run, ph.neg.pointwise, tensor).result()
    assert np.array_equal(tensor, NEW) and handlers == [handler]
