"""Arrays that share a Tensor's memory: from `read`, and exports."""

import weakref

import numpy as np
import pytest

import phloem as ph

from .toys import list_transfers, make_tensor_on, read_on_device, read_values

pytestmark = pytest.mark.usefixtures("toy")


def test_read_and_asarray_share_but_refuse_writes():
    t = ph.ones(2)
    for array in (t.read(), np.asarray(t), np.array(t, copy=False)):
        assert np.shares_memory(array, t.read())
        assert not array.flags.writeable


def test_array_honours_copy():
    t = make_tensor_on("toy:0")
    with pytest.raises(ph.LocationError, match="copy=False"):
        np.array(t, copy=False)
    assert t.locations == ("toy:0",)
    for array in (np.array(t), np.asarray(t, np.float64)):
        array[...] = 0
    with pytest.raises(ph.ParameterError, match="copy=False"):
        np.array(t, np.float64, copy=False)
    assert t.numpy().tolist() == [1, -2]


def test_a_dlpack_export_is_a_writer_until_it_is_collected():
    t = ph.ones(2)
    export = np.from_dlpack(t)[:1]
    assert read_on_device(t) == [1, 1]
    export[0] = 5
    assert read_on_device(t) == [5, 1]
    with pytest.raises(ph.LocationError, match="still alive"), t.write("toy:0"):
        pass
    del export
    with ph.trace() as log:
        t.sync("toy:0"), t.sync("toy:0")
    assert list_transfers(log) == [("host", "toy:0")]


def test_a_dlpack_export_that_needs_a_copy():
    t = make_tensor_on("toy:0")
    with pytest.raises(ph.ExportError, match="is not on host"):
        t.__dlpack__(dl_device=(1, 0), copy=False)
    export = t.__dlpack__()
    assert t.__dlpack_device__() == (12, 0)
    np.from_dlpack(t, device="cpu")[...] = 0
    assert read_values(export.location, export).tolist() == t.numpy().tolist() == [1, -2]


def test_the_cuda_array_interface_is_a_permanent_writer(toy):
    toy.memory.devices[0].dlpack_device = (2, 0)
    t = ph.ones(2)
    assert not hasattr(t, "__cuda_array_interface__")
    assert not hasattr(ph.empty(2, location="toy:0"), "__cuda_array_interface__")
    t.sync("toy:0")
    address = t[1:].__cuda_array_interface__["data"][0]
    assert t.numpy().tolist() == [1, 1]
    array = t.read("toy:0").data[1:]
    assert array.ctypes.data == address
    array[...] = 5
    assert t.numpy().tolist() == [1, 5]


def test_drop_frees_the_buffer_and_saves_the_last_copy():
    t, blank = make_tensor_on("toy:0"), ph.empty(2, location="toy:0")
    buffer = weakref.ref(t.read("toy:0"))
    for tensor in (t, t, blank):
        tensor.drop("toy:0")
    blank.drop("host")
    assert (buffer(), t.locations, blank.locations) == (None, ("host",), ())
    assert t.numpy().tolist() == [1, -2]
