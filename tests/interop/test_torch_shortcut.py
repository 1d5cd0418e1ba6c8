"""simd's compiled shortcut takes PyTorch tensors itself, and misses on any that need a check."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import phloem as ph

from ..simd.test_shortcut import list_python_calls


@pytest.fixture(autouse=True)
def _use_simd():
    with ph.use("simd"):
        yield


def make_matrix(dtype=torch.float32):
    return torch.linspace(-3, 3, 12).reshape(3, 4).to(dtype)


def run_compiled(call):
    """The result of `call()`, which must run no Python function but the op's."""
    call(), call()
    results = []
    assert len(list_python_calls(lambda: results.append(call()))) == 2  # `call` and the op
    return results[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "index", [..., (slice(1, None), slice(None, None, 2)), (1, 2), (None, 1), (slice(1), None)]
)
def test_results_match_pytorch(dtype, index):
    x = make_matrix(dtype)[index]
    torch.testing.assert_close(run_compiled(lambda: ph.relu(x)), x.relu())
    torch.testing.assert_close(run_compiled(lambda: ph.sub(x, 2)), x - 2)


def test_layouts_mixed_operands_and_other_dtypes():
    x, row, indices = make_matrix(), np.ones(4, np.float32), torch.tensor([2, 0])
    transposed, expanded, condition = x.T, x[0].expand(3, 4), x > 0
    assert run_compiled(lambda: ph.neg(transposed)).stride() == (1, 4)
    for call, expected in [
        (lambda: ph.softmax(transposed, 0), transposed.softmax(0)),
        (lambda: ph.add(row, x), x + 1),
        (lambda: ph.mul(expanded, x), expanded * x),
        (lambda: ph.embedding(x, indices), x[indices]),
        (lambda: ph.greater(x, 0), condition),
        (lambda: ph.where(condition, x, 0.0), x.relu()),
    ]:
        torch.testing.assert_close(run_compiled(call), expected)
    indices[0] = 3
    with pytest.raises(ph.IndexingError):
        ph.embedding(x, indices)


def test_a_write_increments_the_version_of_out_alone():
    x, out = make_matrix(), torch.zeros(3, 4)
    assert run_compiled(lambda: ph.neg(x, out=out)) is out
    for call in lambda: ph.neg(x, out=out), lambda: ph.neg.pointwise(out):
        versions = x._version, out._version + 1
        call()
        assert (x._version, out._version) == versions
    torch.testing.assert_close(out, x)
    assert out.resize_(1000).shape == x.resize_(1000).shape


def test_inference_tensors_are_written():
    with torch.inference_mode():
        x = make_matrix()
        assert run_compiled(lambda: ph.abs.pointwise(x)).min() >= 0


def test_an_overlapping_out_is_detected():
    for shift in (70, 70, 70, 1, -1, 0):
        memory = torch.arange(300.0)
        expected = -memory[100:164]
        result = ph.neg(memory[100:164], out=memory[100 + shift : 164 + shift])
        torch.testing.assert_close(result, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_need_a_check_miss():
    x, out = make_matrix(), torch.zeros(3, 4)
    run_compiled(lambda: ph.neg(x)), run_compiled(lambda: ph.neg(x, out=out))
    torch.testing.assert_close(ph.neg(torch._neg_view(x)), x)
    with pytest.raises(ph.ParameterError, match="negated"):
        ph.neg(x, out=torch._neg_view(out))
    tracked = make_matrix().requires_grad_()
    for call in lambda: ph.neg(tracked), lambda: ph.neg(x, out=tracked):
        with pytest.raises(ph.ParameterError, match="requires a gradient"):
            call()
    with forward_ad.dual_level(), pytest.raises(ph.ParameterError, match="requires a gradient"):
        ph.neg(forward_ad.make_dual(x, x))
    for record in (
        lambda function: make_fx(function)(x),
        lambda function: make_fx(function, pre_dispatch=True)(x),
        lambda function: torch.jit.trace(function, x),
    ):
        with pytest.raises(ph.ParameterError, match="as a constant"):
            record(lambda value: ph.neg(value))
    freed = torch.ones(4, 4)
    views = freed[:3], freed[1:]
    freed.untyped_storage().resize_(0)
    for invalid in (*views, x.to("meta"), x.to_sparse(), x.to(torch.complex64)):
        with pytest.raises(ph.DTypeError):
            ph.neg(invalid)
    for transform in torch.func.functionalize, torch.vmap:
        with pytest.raises(ph.DTypeError):
            transform(lambda value: ph.neg(value))(x if transform is not torch.vmap else x[None])


def test_an_unaligned_tensor_and_one_with_many_axes_miss():
    aligned, deep = torch.ones(4), torch.ones((1,) * 11 + (2,))
    run_compiled(lambda: ph.neg(aligned))
    data = bytearray(b"\0" + aligned.numpy().tobytes())
    unaligned = torch.frombuffer(data, dtype=torch.float32, offset=1)
    assert len(list_python_calls(lambda: ph.neg(unaligned))) > 1
    for x in (unaligned, deep, deep, deep):
        assert ph.neg(x).flatten()[:2].tolist() == [-1, -1]


def test_repeated_calls_leak_nothing():
    x, out = make_matrix(), torch.zeros(3, 4)

    def measure_after(call_count):
        for _ in range(call_count):
            ph.neg(x), ph.neg(x, out=out)
        return tracemalloc.get_traced_memory()[0], sys.getrefcount(x), sys.getrefcount(out)

    measure_after(3)
    tracemalloc.start()
    try:
        before, after = measure_after(3), measure_after(1000)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 4000
    assert after[1:] == before[1:]
