"""The location: transfers, views, casts, lent arrays, and allocation failures."""

import re
from pathlib import Path

import cupy
import numpy as np
import pytest

import phloem as ph

CASTS = [
    ("float32", "float64"), ("float64", "float32"), ("float64", "float16"), ("float32", "bfloat16"),
    ("bfloat16", "float32"), ("float16", "bfloat16"), ("float16", "bool"), ("bool", "float16"),
    ("int64", "float64"), ("uint8", "int16"), ("int8", "int8"),
]  # fmt: skip
VALUES = [0, -0.0, 1, -2.5, 1 + 2**-11 + 2**-30, 3e-8, 1e-40, 5e-324, 70_000, np.inf, np.nan]


def test_the_manuals_example_runs(gpu):
    manual = (Path(__file__).parents[2] / "docs/cuda.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, names := {})
    assert names["u"].shape == (512, 1000)


def test_a_chain_uploads_once_and_stays_on_the_gpu(gpu):
    t = ph.tensor([-1.0, 0.0], "float32")
    with ph.use("cuda"), ph.trace() as log:
        u = ph.sigmoid(ph.relu(t))
    assert [(copy.source, copy.target) for copy in log.transfers] == [("host", gpu)]
    assert (t.locations, u.locations) == (("host", gpu), (gpu,))
    assert u.numpy().tolist() == [0.5, 0.5]


def test_a_cupy_array_gives_a_cupy_array_with_no_transfer(gpu):
    x = ph.tensor([-1.0, 2.0], "float32", gpu).read(gpu)
    with ph.trace() as log:
        y = ph.relu(x)
    assert type(y) is cupy.ndarray
    assert (log.transfers, log.calls[0].backend) == ([], "cuda")
    assert ph.tensor(y).numpy().tolist() == [0, 2]


@pytest.mark.parametrize(("source", "target"), CASTS)
def test_casts_are_numpys_and_keep_subnormals(gpu, source, target):
    values = VALUES if "float" in source else [0, 1, 100]
    host = ph.tensor(values, source)
    actual = ph.tensor(ph.tensor(host, location=gpu)[::-1], target).numpy()
    with np.errstate(invalid="ignore"):
        actual, expected = (
            array.astype("float64") for array in (actual, ph.tensor(host[::-1], target).numpy())
        )
    np.testing.assert_equal(actual.tolist(), expected.tolist())


def test_assignment_broadcasts_and_leaves_the_gaps(gpu):
    t, expected = ph.zeros((3, 8), location=gpu), np.zeros((3, 8))
    t[::-2, 1::3] = expected[::-2, 1::3] = np.array([1.0, 2.0, 3.0])
    assert t.locations == (gpu,)
    np.testing.assert_array_equal(t.numpy(), expected)


def test_a_misaligned_array_is_copied_first(gpu):
    values = np.array([-1, 2, 3], "float32")
    raw = ph.tensor(np.frombuffer(b"\0" + values.tobytes(), "uint8"), location=gpu).read(gpu)
    x = cupy.ndarray((3,), "float32", raw.data + 1)
    assert ph.tensor(ph.relu.pointwise(x)).numpy().tolist() == [0, 2, 3]


def test_integers_go_to_the_host_with_a_warning(gpu):
    with pytest.warns(ph.TransferWarning, match="cuda has no abs for int32"):
        assert ph.abs(ph.tensor([-3], "int32", gpu)).numpy().tolist() == [3]


def test_a_finished_blocks_variable_is_revoked(gpu):
    t = ph.ones(4, location=gpu)
    with t.write(gpu) as a:
        ph.neg.pointwise(a)
    t.sync("host")
    assert t.locations == ("host", gpu)
    for use in (
        lambda: a.__setitem__(..., 5),
        lambda: a.fill(5),
        lambda: a.__iadd__(5),
        lambda: a[1:],
        lambda: ph.neg.pointwise(a),
    ):
        with pytest.raises(ph.LocationError, match="block has ended"):
            use()
    assert cupy.ndarray.size.__get__(a) == 0
    assert t.numpy().tolist() == [-1] * 4


@pytest.mark.parametrize("derive", [lambda a: a[1:].T, lambda a: cupy.ndarray((4,), "f", a.data)])
def test_a_view_that_outlives_its_block_still_counts_as_a_writer(gpu, derive):
    t = ph.ones(4, location=gpu)
    with t.write(gpu) as a:
        view = derive(a)
    assert t.numpy()[-1] == 1
    ph.neg.pointwise(view)
    assert t.numpy()[-1] == -1
    del a, view
    t.sync("host")
    assert t.locations == ("host", gpu)


@pytest.mark.parametrize("shape", [(2**40,), (2**62, 4)])
def test_an_impossible_size_is_a_clear_error(gpu, shape):
    with pytest.raises(ph.AllocationError, match="cuda:0 cannot hold"):
        ph.empty(shape, location=gpu)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_full_gpu_leaves_every_tensor_valid(driver, gpu, in_place):
    t = ph.zeros(300_000, location=gpu)  # so long a row that its kernels need a workspace
    for _ in range(2):  # the second time by the shortcut
        before, driver.max_allocation = t.numpy(), 0
        with pytest.raises(ph.AllocationError, match="softmax: cuda:0 cannot hold"):
            ph.softmax(t, out=t if in_place else None)
        driver.max_allocation = 2**32
        t.drop("host")
        np.testing.assert_array_equal(t.numpy(), before)
        ph.softmax(t, out=t if in_place else None)
        t.drop("host")


def test_work_runs_on_the_operands_gpu_and_leaves_the_current_one(driver):
    t = ph.tensor([-1.0, 2.0], "float32", "cuda:1")
    for _ in range(2):
        u = ph.relu(t)
        assert (u.locations, u.read("cuda:1").data.device_id) == (("cuda:1",), 1)
        assert driver.getDevice() == 0
    assert ph.tensor(u, location="cuda:0").numpy().tolist() == [0, 2]
    driver.setDevice(1)
    assert ph.zeros(1, location="cuda").locations == ("cuda:1",)
