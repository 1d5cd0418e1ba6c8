"""Tensors on a real second memory."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phloem as ph
from phloem.plugin import FLOATS, HOST
from phloem_opencl import Devices
from tests.core.tensor_machine import drive
from tests.core.toys import list_transfers, read_values, write_values

pytestmark = pytest.mark.usefixtures("device")
UP, DOWN = ("host", "opencl:0"), ("opencl:0", "host")


def test_the_stateful_test():
    tally = drive(Devices(), examples=60)
    assert set(+tally) >= {"escaped", "failed allocation", "failed transfer", "failed write"}


@pytest.mark.full
def test_the_stateful_test_at_length_on_two_devices(python, request):
    program = """
    from phloem_opencl import Devices
    from tests.core.tensor_machine import drive
    print(len(Devices().locations()), drive(Devices(), examples=500, seed=1))
    """
    root = str(request.config.rootpath)
    if python(program, POCL_DEVICES="pthread pthread", PYTHONPATH=root).startswith("1 "):
        pytest.skip("passed, but there is only one device")


def test_ten_ops_make_one_upload():
    def apply_ops(x):
        for op in [ph.relu, ph.exp, ph.neg, ph.softmax, ph.tanh] * 2:
            x = op(x)
        return x

    x = np.linspace(-2, 2, 60, dtype="float32").reshape(6, 10)
    t = ph.tensor(x)
    with ph.trace() as log:
        with ph.use("opencl"):
            u = apply_ops(t)
        assert [call.backend for call in log.calls] == ["opencl"] * 10
        assert list_transfers(log) == [UP]
        assert (t.locations, u.locations) == (UP, ("opencl:0",))
        actual, _ = u.numpy(), u.numpy()
        assert list_transfers(log) == [UP, DOWN]
    np.testing.assert_allclose(actual, apply_ops(x), rtol=1e-5)


def test_auto_runs_where_the_data_is():
    x = np.ones(1 << 20, "float32")
    with ph.trace() as log:
        ph.relu(x), ph.relu(ph.tensor(x))
    assert not log.transfers
    assert "opencl" not in {call.backend for call in log.calls}
    assert ph.explain(ph.relu, ph.tensor(x, location="opencl")).backend == "opencl"


def test_too_large_an_array_is_refused_and_the_device_goes_on():
    t = ph.tensor([1.0, -1.0], "float32", "opencl")
    with pytest.raises(ph.AllocationError, match="opencl:0 cannot hold float32"):
        ph.zeros(1 << 40, location="opencl")
    assert ph.relu(t).numpy().tolist() == [1, 0]


def test_empty_cache_frees_the_pool(device):
    ph.zeros(1000, location="opencl")
    assert device.runtime.pool.held_blocks
    ph.empty_cache()
    assert not device.runtime.pool.held_blocks


def test_numpy_refuses_a_device_array():
    array = ph.ones(3, location="opencl").read("opencl")
    with pytest.raises(ph.DTypeError, match="NumPy cannot read an array on opencl:0"):
        np.asarray(array)
    assert ph.tensor(ph.neg(array)).numpy().tolist() == [-1] * 3


DTYPES = [*FLOATS, "bool", "int8", "uint8", "int32", "int64", "uint64"]
USUAL_CASTS = [("float64", "float16"), ("int64", "float32"), ("float32", "bool")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(*pair, marks=[] if pair in USUAL_CASTS else [pytest.mark.full])
        for pair in itertools.product(DTYPES, DTYPES)
    ],
)
def test_assign_casts_as_the_host_does(device, old, new):
    values = ph.cast([0, 0.4, 1, 1 + 2**-11 + 2**-30, 2.5, 100.7, 127], "float64")
    source, expected = (ph.zeros(7, dtype).numpy() for dtype in (old, new))
    HOST.assign(values, source)
    HOST.assign(source, expected)
    device_source, actual = (device.empty((7,), array.dtype) for array in (source, expected))
    write_values(device, device_source, source)
    device.assign(device_source, actual)
    assert read_values(device, actual).tobytes() == expected.tobytes()


def test_threads_share_kernels():
    def compute_sums(number):
        x = ph.full((3, 40_000), number, "float32", "opencl")
        return {ph.sum(x + 1).item() for _ in range(20)}

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(compute_sums, range(8))) == [{120_000 * (n + 1)} for n in range(8)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_raises_rather_than_hangs(python):
    program = """
    import os, signal, phloem as ph
    t = ph.relu(ph.ones(3, location="opencl"))
    if os.fork():
        print("status", os.wait()[1], t.numpy())
    else:
        signal.alarm(60)
        print(ph.relu([-1.0]))
        try:
            ph.relu(t)
        except ph.BackendError as error:
            print(error)
    """
    output = python(program)
    assert "[0.]" in output
    assert "use multiprocessing's 'spawn' method" in output
    assert "status 0 [1. 1. 1.]" in output


def test_an_array_of_exactly_the_maximum_buffer_size(python):
    program = """
    import phloem as ph
    limit = ph.ones(1, location="opencl").read("opencl").device.queue.device.max_mem_alloc_size
    tensor = ph.empty((limit // 4,), "float32", "opencl")
    tensor[-1:] = ph.ones(1, "float32", "opencl")
    print(tensor[-1].item())
    try:
        ph.zeros((limit + 1,), "uint8", "opencl")
    except ph.AllocationError as error:
        print(f"{limit:,}" in str(error))
    """
    assert python(program, POCL_MEMORY_LIMIT="1").split() == ["1.0", "True"]


@pytest.mark.parametrize(
    ("variables", "first_import"),
    [
        (["HOME", "XDG_CACHE_HOME"], "os"),
        pytest.param(["HOME", "XDG_CACHE_HOME"], "pyopencl", marks=pytest.mark.full),
        pytest.param(["POCL_CACHE_DIR"], "os", marks=pytest.mark.full),
    ],
)
def test_no_writable_cache_directory(python, tmp_path, variables, first_import):
    """A path below a regular file is not writable, even for root."""
    program = f"""
    import {first_import}, os, phloem as ph
    environment = dict(os.environ)
    print(ph.relu(ph.tensor([-1.0, 2.0], "float32", "opencl")).numpy(), os.environ == environment)
    """
    (tmp_path / "file").touch()
    overrides = dict.fromkeys(variables, str(tmp_path / "file" / "cache"))
    assert python(program, TMPDIR=str(tmp_path), **overrides) == "[0. 2.] True\n"
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
