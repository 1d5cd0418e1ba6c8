"""PyTorch's tensors on the emulated GPU. Its memory is the host's, so CPU tensors are used."""

import numpy as np
import pytest

import phloem as ph
from phloem_cuda.runtime import interop

pytestmark = pytest.mark.interop


@pytest.fixture
def torch(driver, gpu, monkeypatch):
    """PyTorch, whose tensors report that they are on the GPU."""
    import torch

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (2, 0))
    monkeypatch.setattr(interop, "_get_torch_stream", lambda _: 0)
    monkeypatch.setattr(interop, "_get_torch_device", lambda _: "cpu")
    return torch


@pytest.mark.parametrize("function", [lambda ops, x: ops.relu(x), lambda ops, x: ops.less(x, 0.5)])
def test_a_repeat_takes_the_shortcut_and_keeps_the_layout(torch, dispatched, function):
    for _ in range(2):
        x = torch.randn(6, 40).T
        expected = function(torch, x)
        torch.testing.assert_close(function(ph, x), expected, rtol=0, atol=0, check_stride=True)
    assert len(dispatched) == 1


def test_a_write_increments_the_version(torch):
    for _ in range(2):
        x = torch.randn(6, 40).T
        version, expected = x._version, x.relu()
        assert ph.relu(x, out=x) is x and x._version > version
        assert torch.equal(x, expected)


@pytest.mark.filterwarnings("ignore:`torch.jit.")  # deprecated, and used by `make_dual`
def test_a_tensor_with_other_semantics_misses_the_shortcut(torch):
    x = torch.randn(6, 40).T
    ph.relu(x)
    assert torch.equal(ph.relu(torch._neg_view(x)), (-x).relu())
    with pytest.raises(ph.ParameterError, match="requires a gradient"):
        ph.relu(x.clone().requires_grad_())
    with pytest.raises(ph.ParameterError, match="is tracing"):
        torch.jit.trace(lambda x: ph.relu(x), x)
    dual = torch.autograd.forward_ad
    with dual.dual_level(), pytest.raises(ph.ParameterError, match="requires a gradient"):
        ph.relu(dual.make_dual(x, x.clone()))


CALLS = {
    "a formula": lambda x: ph.relu(x.T),
    "a staged kernel": lambda x: ph.concat([x, x]),
    "a decomposition": lambda x: ph.cross_entropy(x, [0, 1, 2], reduction="none"),
    "beside a NumPy array": lambda x: ph.add(np.ones(4, "float32"), x),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_result_is_in_pytorchs_own_memory(torch, driver, call):
    """`record_stream` ignores any other."""
    x = torch.randn(3, 4)
    for _ in range(2):
        result = CALLS[call](x)
        assert result.untyped_storage().data_ptr() not in driver.allocations
        np.testing.assert_allclose(result.numpy(), CALLS[call](x.numpy()), rtol=1e-5)


@pytest.mark.parametrize("shape", [(), (0, 4)])
def test_a_scalar_or_empty_result(torch, shape):
    x = torch.full(shape, -1.0)
    assert torch.equal(ph.relu(x), torch.zeros(shape))


def test_a_first_call_copies_nothing(torch, driver):
    ph.relu(torch.randn(3, 4))
    assert driver.log == [("launch", 0)]


def test_another_stream_is_ordered_with_pytorchs_in_both_directions(torch, driver):
    x = torch.randn(3, 4)
    for _ in range(2):
        driver.log.clear()
        with driver.use_stream(7):
            ph.relu(x)
        launch = driver.log.index(("launch", 7))
        assert set(driver.log[:launch]) == {("wait", 7, 0)}
        assert set(driver.log[launch + 1 :]) == {("wait", 0, 7)}


def test_a_capture_on_pytorchs_stream_alone_is_refused(torch, driver, monkeypatch):
    x = torch.randn(3, 4)
    ph.relu(x)
    driver.log.clear()
    driver.capturing.add(7)
    monkeypatch.setattr(interop, "_get_torch_stream", lambda _: 7)
    for function in ph.relu, ph.neg:
        with pytest.raises(ph.PhloemError, match=r"Stream\.from_external"):
            function(x)
    with driver.use_stream(7, external=True):
        ph.relu(x)
    assert driver.log == [("launch", 7)]


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_with_no_memory_is_never_launched_on(torch, driver, start):
    x = torch.randn(12)[start : start + 8]
    ph.relu(x)
    x.untyped_storage().resize_(0)
    driver.log.clear()
    with pytest.raises(ph.PhloemError):
        ph.relu(x)
    assert not driver.log
