"""The arrays of `write` and `overwrite` blocks."""

import sys
import weakref
from contextlib import ExitStack

import numpy as np
import pytest

import phloem as ph

from .toys import make_tensor_on, read_on_device

pytestmark = pytest.mark.usefixtures("toy")


def test_a_blocks_variable_stops_writing_and_costs_no_copies():
    t = ph.ones(2)
    with t.write() as array:
        array[0] = 2
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 3
    t.sync("toy:0")
    assert t.locations == ("host", "toy:0")


@pytest.mark.parametrize("escape", [memoryview, np.from_dlpack, np.ndarray.view, np.asarray])
@pytest.mark.parametrize("rebound", [False, True])
def test_what_escapes_a_block_is_never_stale(escape, rebound):
    t, kept = ph.ones(2), []
    with t.write() as array:
        kept.append(escape(array))
        if rebound:
            array = None
    assert read_on_device(t) == [1, 1]
    kept[0][0] = 5
    assert read_on_device(t) == [5, 1]
    del kept, array
    t.sync("toy:0")
    assert t.locations == ("host", "toy:0")


def test_a_block_that_has_no_variable():
    t = ph.ones(2)
    with ExitStack() as stack:
        view = memoryview(stack.enter_context(t.write()))
    assert read_on_device(t) == [1, 1]
    view[0] = 5
    assert read_on_device(t) == [5, 1]


def test_a_block_keeps_no_other_variable_alive():
    other = np.ones(1)
    reference = weakref.ref(other)
    with ph.ones(2).write() as _:
        pass
    del other
    assert reference() is None


def test_a_block_leaves_variables_alone_under_a_debugger():
    def trace_event(*_):
        return trace_event

    def run_block(value):
        with ph.ones(2).write() as array:
            pass
        return value, array.flags.writeable

    before = sys.gettrace()
    sys.settrace(trace_event)
    try:
        assert run_block(5) == (5, False)
    finally:
        sys.settrace(before)


def test_an_overwrite_block_cannot_read_what_was_not_copied_in():
    t = ph.ones(2)
    with t.overwrite("toy:0") as array:
        with pytest.raises(ph.UnwrittenError):
            ph.relu(t)
        array.data[...] = 3
    assert t.numpy().tolist() == [3, 3]


def test_a_block_that_raises():
    t = make_tensor_on("toy:0")
    for block, expected in [(t.overwrite, [1, -2]), (t.write, [9, -2])]:
        with pytest.raises(KeyError), block() as array:
            array[0] = 9
            raise KeyError
        assert t.numpy().tolist() == expected
    with pytest.raises(KeyError), t[:1].overwrite():
        raise KeyError
    assert (t[0].locations, t[1].item()) == ((), -2)


def test_a_failed_overwrite_does_not_trust_a_copy_that_it_changed():
    t = make_tensor_on("toy:0")
    t.sync("host")
    with pytest.raises(KeyError), t.overwrite() as array:
        array[0] = 9
        t.sync("toy:0")
        raise KeyError
    assert t.locations == ()


def test_an_op_elsewhere_keeps_what_a_block_has_written_so_far():
    t = ph.empty(2)
    with t.overwrite() as array:
        array[0] = 4
        ph.neg(make_tensor_on("toy:0")[1:], out=t[1:])
        assert array.tolist() == [4, 2]
    assert t.numpy().tolist() == [4, 2]


def test_a_write_block_does_not_hide_a_kernel_that_failed_inside_it(toy):
    t = ph.ones(2)
    toy.quick.on_kernel = lambda *_: 1 / 0
    with t.write(), ph.use("quick"), pytest.raises(ZeroDivisionError):
        ph.neg.pointwise(t[:1])
    assert (t[0].locations, t[1].item()) == ((), 1)


def test_a_block_that_a_failed_transfer_cut_off_says_so(toy, monkeypatch):
    t, source = ph.ones(2), make_tensor_on("toy:0")
    with pytest.raises(ph.LocationError, match="cut this block's array"), t.write():
        monkeypatch.setattr(toy.memory.devices[0], "download", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError, match="no longer share"):
            ph.neg(source, out=t)
    monkeypatch.undo()
    assert t.numpy().tolist() == [-1, 2]
