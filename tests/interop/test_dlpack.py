"""Sharing Tensors with PyTorch, which writes through whatever it is given."""

import numpy as np
import pytest
import torch

import phloem as ph
from phloem.plugin import FLOATS, HOST, registered

from ..core.toys import Plugin, ToyBackend, ToyMemory, read_on_device


@pytest.fixture(autouse=True)
def _device():
    with registered(Plugin(ToyBackend("toy", memory="toy"), memories=[ToyMemory()])):
        yield


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int64", "bool"])
def test_both_ways(dtype):
    t = ph.tensor([[0, 1, 1], [1, 0, 0]], dtype)
    for shared in (torch.from_dlpack(t.T[1:]), torch.from_dlpack(t.T[1:].__dlpack__())):
        assert (shared.dtype, shared.tolist()) == (getattr(torch, dtype), [[1, 0], [1, 0]])
        assert shared.data_ptr() == t[:, 1:].read().ctypes.data
    back = ph.tensor(shared)
    shared.zero_()
    assert (back.dtype, back.numpy().tolist()) == (t.dtype, [[1, 0], [1, 0]])


def test_writes_through_an_export_are_never_stale():
    t = ph.ones(2)
    shared = torch.from_dlpack(t)
    assert read_on_device(t) == [1, 1]
    shared[0] = 5
    assert read_on_device(t) == [5, 1]
    with ph.use("toy"):
        ph.neg.pointwise(t)
    assert shared.tolist() == [-5, -1]
    del shared
    t.sync("toy:0")
    assert t.locations == ("host", "toy:0")


def test_a_blocks_variable_rebound_to_a_torch_tensor_is_never_stale():
    t = ph.ones(2)
    with t.write() as shared:
        shared = torch.from_numpy(shared)
    assert read_on_device(t) == [1, 1]
    shared[0] = 5
    assert read_on_device(t) == [5, 1]


def test_copies_are_independent():
    t = ph.tensor([1.0, 2.0])
    for copy, values in [
        (torch.from_dlpack(t, copy=True), [1, 2]),
        (torch.from_dlpack(t[::-1]), [2, 1]),
    ]:
        assert copy.tolist() == values
        copy.zero_()
    assert t.numpy().tolist() == [1, 2]


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_any_producer_goes_in():
    assert ph.relu(OnlyDLPack(torch.tensor([1.0, -2.0]))).tolist() == [1, 0]
    for refused in (torch.ones(1, dtype=torch.complex64), torch.ones(1, requires_grad=True)):
        with pytest.raises(ph.DTypeError, match=r"^relu: "):
            ph.relu(OnlyDLPack(refused))


def test_a_large_result_is_not_recycled_under_pytorch():
    x = np.ones(HOST.recycles_from, np.float32)
    results = [
        ph.neg(torch.from_numpy(x))[1:],
        torch.from_dlpack(ph.neg(x)),
        torch.from_dlpack(ph.neg(ph.tensor(x))),
    ]
    later = [ph.relu(x) for _ in range(6)]
    assert [result.max().item() for result in (*results, later[0])] == [-1, -1, -1, 1]
