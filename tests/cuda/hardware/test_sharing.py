"""Order between real streams, threads and PyTorch. A slow kernel delays the first stream, so
work that fails to wait for it reads the old values."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import phloem as ph
from phloem_cuda.runtime import interop

N = 1 << 20


def stall_stream(stream):
    """Keep a CuPy or PyTorch stream busy for about 0.2 s."""
    if not isinstance(stream, torch.cuda.Stream):
        stream = (
            torch.cuda.ExternalStream(stream.ptr) if stream.ptr else torch.cuda.default_stream()
        )
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)


@pytest.fixture(params=["cuda", "cudnn"])
def backend(request):
    """Selected, and with its kernels loaded, since loading one may wait for the whole GPU."""
    with ph.use(request.param):
        x = torch.ones(N, device="cuda")
        torch.cuda._sleep(1)
        ph.add(ph.relu(x), x).add_(1).clone().fill_(1)
        torch.cuda.synchronize()
        yield request.param


@pytest.fixture
def pool():
    """A memory pool with no free blocks left over from other tests."""
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool


def create_streams():
    return cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)


def test_a_tensor_follows_its_work_to_another_stream_and_the_host_never_waits(backend):
    first, second = create_streams()
    t, u = ph.ones(N, location="cuda"), ph.zeros(N, location="cuda")
    with first:
        stall_stream(first)
        ph.add(t, t, out=t)
    with second:
        ph.add(t, t, out=u)
        assert not first.done
        assert (u.numpy() == 4).all()


def test_a_tensor_follows_its_work_to_another_thread(backend):
    first, second = create_streams()
    t = ph.ones(N, location="cuda")
    with first:
        stall_stream(first)
        ph.add(t, t, out=t)

    def read_tensor():
        with second:
            return t.read("cuda").get()

    with ThreadPoolExecutor() as pool:
        assert (pool.submit(read_tensor).result() == 2).all()


def test_the_per_thread_stream(backend):
    t = ph.ones(N, location="cuda")
    with cupy.cuda.Stream.ptds:
        stall_stream(cupy.cuda.Stream.ptds)
        ph.add(t, t, out=t)
    with create_streams()[0]:
        assert (t.numpy() == 2).all()


def test_eight_threads_on_separate_streams(backend):
    def add_repeatedly(start):
        with create_streams()[0], ph.use(backend):
            t, one = ph.full(1000, start, location="cuda"), ph.ones(1000, location="cuda")
            for _ in range(200):
                t = ph.add(t, one)
            return t

    with ThreadPoolExecutor(8) as pool:
        for start, t in enumerate(pool.map(add_repeatedly, range(8))):
            assert (t.numpy() == start + 200).all()


def test_work_waits_for_pytorchs_stream(backend):
    x, side = torch.ones(N, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall_stream(side)
        y = ph.relu(x.fill_(3))
        assert (y == 3).all()


@pytest.mark.parametrize("with_out", [False, True])
def test_pytorchs_stream_waits_for_work(backend, with_out):
    x, out = torch.full((N,), 5.0 + with_out, device="cuda"), torch.zeros(N, device="cuda")
    torch.cuda.synchronize()
    stream = create_streams()[0]
    with stream:
        stall_stream(stream)
        y = ph.add(x, x, out=out if with_out else None)
    assert (y.clone() == 2 * x).all()


def test_a_results_memory_is_not_reused_while_pytorch_reads_it(backend):
    side = torch.cuda.Stream()
    x = torch.ones(N + 4, device="cuda")  # a new shape, so that the first call is dispatched
    for _ in range(2):
        y = ph.relu(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall_stream(side)
            copy = y.clone()
        y.record_stream(side)
        del y
        ph.sub(x, x)
        torch.cuda.synchronize()
        assert (copy == 1).all()


def test_a_tensors_memory_is_not_reused_while_another_stream_reads_it(backend, pool):
    first, second = create_streams()
    cupy.empty(N, "float32").fill(7)
    with first:
        t = ph.ones(N, location="cuda")
    with second:
        stall_stream(second)
        u = ph.relu(t)
    del t
    with first:
        cupy.empty(N, "float32").fill(7)
    assert (u.numpy() == 1).all()


def test_an_external_stream_may_be_destroyed(backend):
    t, handle = ph.ones(N, location="cuda"), cupy.cuda.runtime.streamCreateWithFlags(1)
    with cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))) as s:
        stall_stream(s)
        ph.add(t, t, out=t)
    cupy.cuda.runtime.streamDestroy(handle)
    assert (ph.relu(t).numpy() == 2).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_pytorch_tensors_are_not_copied(dtype):
    x = torch.randn(6, 40, device="cuda", dtype=dtype)[:, 1::2].T
    with ph.trace() as log:
        y = ph.relu(x)
        assert torch.equal(y, x.relu())
        assert ph.relu.pointwise(x) is x
    assert torch.equal(x, y)
    assert not log.transfers
    assert {call.backend for call in log.calls} == {"cuda"}
    assert ph.softmax(x[:0]).shape == (0, 6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_repeat_on_pytorch_tensors_takes_the_shortcut(dtype, monkeypatch):
    x = torch.randn(6, 40, device="cuda", dtype=dtype).T
    out = torch.empty_like(x)
    for _ in range(2):
        version = out._version
        assert torch.equal(ph.less(x.normal_(), 0.5), x < 0.5)
        assert ph.relu(x).stride() == x.stride()
        assert ph.relu(x, out=out) is out
        assert torch.equal(out, x.relu())
        assert out._version > version
        monkeypatch.setattr(interop, "from_torch", None)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # from `make_dual`
def test_a_tensor_with_other_semantics_misses_the_shortcut():
    x = torch.randn(4, 4, device="cuda")
    ph.relu(x), ph.add(x, x)
    assert torch.equal(ph.relu(x.cpu()), x.relu().cpu())
    assert torch.equal(ph.relu(torch._neg_view(x)), (-x).relu())
    assert type(ph.add(x, ph.tensor(x)).read("cuda")) is cupy.ndarray
    assert type(ph.add(cupy.from_dlpack(x), x)) is torch.Tensor
    with pytest.raises(ph.ParameterError, match="requires a gradient"):
        ph.relu(x.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(ph.ParameterError, match="requires a gradient"):
        ph.relu(forward_ad.make_dual(x, x.clone()))
    with pytest.raises(ph.DTypeError, match="dense"):
        ph.relu(x.to_sparse())


def test_an_export_is_a_writer_until_it_is_collected():
    t = ph.zeros(4, location="cuda")
    exported = torch.from_dlpack(t)
    assert t.numpy()[0] == 0
    exported += 1
    assert t.numpy()[0] == 1
    del exported
    gc.collect()
    t.sync("host")
    assert t.locations == ("host", "cuda:0")
    cupy.asarray(t)[...] = 2
    assert t.numpy()[0] == 2


def test_pinned_memory_may_change_once_it_is_uploaded():
    pinned, stream = torch.ones(N).pin_memory(), create_streams()[0]
    with stream:
        ph.tensor(pinned, location="cuda")
        stall_stream(stream)
        t = ph.tensor(pinned, location="cuda")
        pinned.zero_()
        assert (t.numpy() == 1).all()


def test_calls_can_be_captured_in_a_graph():
    x, stream = cupy.zeros((4, 100), "float32"), create_streams()[0]
    out = ph.softmax(x)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        ph.softmax(x, out=out)
        graph = stream.end_capture()
        x[:, 0] = 1000
        graph.launch()
        assert (out.get()[:, 0] == 1).all()


def test_a_replay_does_not_overwrite_other_arrays_with_its_workspace(pool):
    x, stream = cupy.zeros(1 << 22, "float32"), create_streams()[0]
    out = ph.softmax(x)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        ph.softmax(x, out=out)
        graph = stream.end_capture()
        others = [cupy.full(1 << power, 7, "float32") for power in range(7, 14)]
        graph.launch()
        assert all((other.get() == 7).all() for other in others)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_pytorch_can_capture_calls_on_a_shared_stream():
    x, graph = torch.zeros(4, 100, device="cuda"), torch.cuda.CUDAGraph()
    ph.softmax(x)
    with torch.cuda.graph(graph):
        with pytest.raises(ph.PhloemError, match="from_external"):
            ph.softmax(x)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            y = ph.softmax(x)
    x[:, 0] = 1000
    graph.replay()
    assert (y[:, 0] == 1).all()


def test_a_full_gpu_is_a_clear_error(pool):
    t = ph.ones(1 << 26, location="cuda")
    ph.relu(t)
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + (1 << 20))
    try:
        with pytest.raises(ph.AllocationError, match="relu: cuda:0 cannot hold float32"):
            ph.relu(t)
    finally:
        pool.set_limit(0)
    np.testing.assert_array_equal(ph.relu(t)[-3:].numpy(), 1)
