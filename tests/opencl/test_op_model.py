"""Several outputs, the row index, stored dtypes, decompositions and bound launches."""

import numpy as np
import pytest
from scipy.special import log_softmax

import phloem as ph
from tests.core.test_norm_residuals import check_gradients
from tests.formula_ops import add_index, compute_row_indices, shift_rows, swap_pair
from tests.impostors import define_impostor

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _select_opencl(device):
    with ph.use("opencl"):
        yield


def upload_array(array):
    return ph.tensor(array, location="opencl")


@pytest.mark.parametrize("name", ["cast", "concat", "argmax", "max_pool"])
def test_a_structured_op_does_not_get_the_kernel_of_its_namesake(name):
    with pytest.raises(ph.BackendError, match=f"opencl: has no {name}"):
        define_impostor(name)(np.ones((2, 2), "float32"))


def test_one_launch_writes_outputs_that_are_also_operands(launches):
    a, b = np.arange(1000, dtype="float32"), np.ones(1000, "float32")
    tensors = upload_array(a), upload_array(b)
    swap_pair(*tensors, out=tensors)
    assert launches == ["map_contiguous"]
    np.testing.assert_array_equal([tensor.numpy() for tensor in tensors], [b, a])


@pytest.mark.parametrize("length", [3, 1000, 200_000], ids=["thread", "work-group", "segments"])
def test_outputs_per_element_and_per_row_may_overwrite_operands(length):
    x, shift = RANDOM.standard_normal((2, length), "float32"), np.float32([10, 20])
    expected = x - x.max(1, keepdims=True) + shift[:, None], x.max(1), x.min(1) + shift
    out = upload_array(x), upload_array(shift), upload_array(shift)
    shift_rows(*out[:2], out=out)
    for tensor, values in zip(out, expected, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), values, strict=True)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(3, 2, 5), (3, 2, 40_000)], ids=["whole rows", "segments"])
def test_row_index_counts_in_c_order(shape, order):
    actual = add_index(np.zeros(shape, "float32", order), (0, 2))
    np.testing.assert_array_equal(actual, compute_row_indices(shape, (0, 2)))


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        (ph.add, ("float16", "int8")),
        (ph.softmax_grad, ("bfloat16", "float32")),
        (lambda x, dy: ph.cast_grad(x, dy, "float16"), ("float32", "float16")),
    ],
    ids=["elementwise", "rows", "copy"],
)
def test_mixed_dtypes_need_one_launch(launches, function, dtypes):
    arrays = [RANDOM.integers(-4, 4, (3, 5)).astype(dtype) for dtype in dtypes]
    actual = function(*map(upload_array, arrays)).numpy()
    assert len(launches) == 1
    with ph.use("native"):
        expected = function(*(array.astype(actual.dtype) for array in arrays))
        assert actual.dtype == function(*arrays).dtype
    np.testing.assert_array_equal(actual, expected)


def test_cross_entropy_and_its_gradient_stay_on_the_device():
    logits, targets = RANDOM.standard_normal((4, 7), "float32"), np.array([6, -100, 0, 3])
    tensor = upload_array(logits)
    tensor.drop("host")
    with ph.trace() as log:
        loss, gradient = ph.value_and_grad(lambda x: ph.cross_entropy(x, targets))(tensor)
    assert {call.backend for call in log.calls} == {"opencl"}
    assert [transfer for transfer in log.transfers if transfer[1] == "host"] == []
    assert loss.locations == gradient.locations == ("opencl:0",)
    log_probabilities, one_hot = log_softmax(logits.astype(float), 1), targets[:, None] == range(7)
    expected = (np.exp(log_probabilities) - one_hot) * (targets[:, None] >= 0) / 3
    np.testing.assert_allclose(loss.numpy(), -log_probabilities[one_hot].mean(), 3e-5)
    np.testing.assert_allclose(gradient.numpy(), expected, 3e-5)


def test_an_interrupted_compilation_leaves_the_target_readable(device, monkeypatch):
    def interrupt_compilation(source):
        raise KeyboardInterrupt

    tensor = upload_array(np.float32([1, 2]))
    tensor.drop("host")
    monkeypatch.setattr(device.runtime, "compile_source", interrupt_compilation)
    with pytest.raises(KeyboardInterrupt):
        ph.fuse(lambda x: x * 0.123 + 4.56)(tensor, out=tensor)
    assert tensor.numpy().tolist() == [1, 2]


@pytest.mark.parametrize("completed_launches", [0, 1, 2])
def test_an_interruption_between_launches_leaves_the_target_readable(
    device, monkeypatch, completed_launches
):
    x, launch_kernel = RANDOM.standard_normal(200_000, "float32"), device.runtime.launch_kernel
    remaining = iter(range(completed_launches))

    def launch_or_interrupt(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        launch_kernel(*arguments)

    tensor = upload_array(x)
    tensor.drop("host")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device.runtime, "launch_kernel", launch_or_interrupt)
        ph.softmax(tensor, out=tensor)
    np.testing.assert_array_equal(tensor.numpy(), x)


@pytest.mark.parametrize(
    ("norm", "dtype", "tolerance"),
    [
        (ph.layer_norm, "float16", 1e-3),
        pytest.param(ph.layer_norm, "float32", 2e-6, marks=pytest.mark.full),
        pytest.param(ph.rms_norm, "bfloat16", 8e-3, marks=pytest.mark.full),
    ],
)
def test_a_norm_saves_its_statistics(norm, dtype, tolerance):
    x = np.random.default_rng(1).normal(3, 2, (2, 3, 19)).astype(dtype)
    names = check_gradients(norm, "opencl", x, 1e-5, tolerance)
    assert f"{norm.__name__}_grad_from_statistics" in names


def test_empty_rows_have_per_row_outputs():
    x = np.ones((2, 0), "float16")
    gradients = ph.value_and_grad(lambda p: ph.sum(ph.layer_norm(*p)))((x, x[0]))[1]
    assert [gradient.shape for gradient in gradients] == [(2, 0), (0,)]
