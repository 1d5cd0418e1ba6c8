"""Mixed dtypes, several outputs, the row index and bound launches."""

import numpy as np
import pytest

import phloem as ph
from phloem import formula as f
from phloem.formula import PerRow, Value
from phloem.plugin import Accuracy, Axis, Call, declare
from phloem_cuda import phloem_backends
from phloem_cuda.runtime.gpu import get_gpus
from tests.core.test_norm_residuals import check_gradients
from tests.formula_ops import add_index, compute_row_indices
from tests.impostors import define_impostor


def upload_integers(shape, dtype, location, seed=0):
    """Small integers, on which sums are exact, as a Tensor and in float64."""
    values = np.random.default_rng(seed).integers(0, 8, shape)
    return ph.tensor(values, dtype, location), values.astype("float64")


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype"),
    [("bfloat16", "float32"), ("float16", "int8"), ("uint16", "float64"), ("bool", "float32")],
)
def test_mixed_dtypes_take_one_launch(driver, gpu, a_dtype, b_dtype):
    (a, _), (b, b_values) = upload_integers(37, a_dtype, gpu), upload_integers(37, b_dtype, gpu, 1)
    expected = a.numpy().astype("float64") * b_values
    driver.log.clear()
    result = ph.mul(a, b)
    assert driver.log == [("launch", 0)]
    assert not ph.explain(ph.mul, a, b).conversions
    np.testing.assert_array_equal(result.numpy().astype("float64"), expected)


@pytest.mark.parametrize("length", [264, 1027])
def test_a_row_formula_reads_mixed_dtypes(gpu, length):
    x, x_values = upload_integers((5, length), "bfloat16", gpu)
    weight, weight_values = upload_integers(length, "float32", gpu, 1)
    assert not ph.explain(ph.rms_norm, x, weight).conversions
    expected = x_values / np.sqrt((x_values**2).mean(-1, keepdims=True) + 0.5) * weight_values
    np.testing.assert_allclose(ph.rms_norm(x, weight, eps=0.5).numpy(), expected, rtol=3e-5)


def _compute_exactly(*_):
    raise NotImplementedError("the tests compare with NumPy")


@declare(_compute_exactly, Accuracy.CONDITIONED, outputs=("y", "total"))
def shift_rows(x: Value, shift: PerRow, axis: Axis = -1):
    total = f.row_sum(x)
    return x - total + f.row_index(x) * shift, total + shift


@pytest.mark.parametrize(
    ("shape", "axis"), [((9, 1027), 1), ((40, 8), 0), ((2, 140_000), 1)], ids=str
)
def test_a_formula_writes_element_and_row_outputs_together(gpu, shape, axis):
    x, x_values = upload_integers(shape, "float32", gpu)
    shift, shift_values = upload_integers(shape[1 - axis], "float32", gpu, 1)
    with ph.trace() as log:
        y, total = shift_rows(x, shift, axis, out=(ph.empty(shape, "float32", gpu), shift))
    assert [(call.op, call.backend) for call in log.calls] == [("shift_rows", "cuda")]
    totals, steps = x_values.sum(axis), np.indices(shape)[axis] * np.expand_dims(shift_values, axis)
    np.testing.assert_array_equal(y.numpy(), x_values - np.expand_dims(totals, axis) + steps)
    np.testing.assert_array_equal(total.numpy(), totals + shift_values)


def test_the_row_index_is_in_c_order_whatever_the_layout(gpu):
    x = ph.zeros((4, 3, 5), location=gpu).transpose(2, 1, 0)
    np.testing.assert_array_equal(
        add_index(x, (0, 2)).numpy(), compute_row_indices(x.shape, (0, 2))
    )


def test_argmax_of_a_row_past_float32s_integers_works_in_float64(driver, gpu):
    driver.dry_run = True
    x = ph.zeros(1, "float16", gpu).read(gpu)
    ph.argmax(type(x)((2**24 + 1,), x.dtype, x.data, (0,)))
    assert {dict(variant.macros)["REAL"] for variant in driver.variants if variant.formula} == {
        "float64"
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float16", 1e-3)])
def test_a_norm_saves_its_statistics(gpu, dtype, tolerance):
    x = np.random.default_rng(1).normal(3, 2, (2, 3, 19)).astype(dtype)
    names = check_gradients(ph.layer_norm, "cuda", x, 1e-5, tolerance)
    assert "layer_norm_grad_from_statistics" in names


def test_an_elementwise_formula_writes_two_outputs(driver, gpu):
    @declare(_compute_exactly, Accuracy.ROUNDED, outputs=("total", "difference"))
    def butterfly(a: Value, b: Value):
        return a + b, a - b

    (a, a_values), (b, b_values) = (upload_integers(37, "float16", gpu, seed) for seed in (0, 1))
    driver.log.clear()
    results = butterfly(a, b)
    assert driver.log == [("launch", 0)]
    np.testing.assert_array_equal(results, [a_values + b_values, a_values - b_values])


@pytest.mark.parametrize("backend", ["cuda", "cudnn"])
@pytest.mark.parametrize("name", ["cast", "matmul", "max_pool", "contiguous"])
def test_an_op_does_not_get_the_kernel_of_its_namesake(gpu, backend, name):
    op = define_impostor(name).op
    assert op.name == name
    assert not get_backend(backend).supports(op, np.dtype("float32"))


def get_backend(name):
    return next(backend for backend in phloem_backends() if backend.name == name)


def test_a_bound_launch_is_atomic_and_repeats_with_no_allocation(driver, gpu):
    shape, backend = (300_000,), get_backend("cuda")  # so long a row that it needs a workspace
    x, out = (ph.zeros(shape, location=gpu).read(gpu) for _ in range(2))
    call = Call(ph.softmax.op, x.dtype, (shape,), {"axis": (0,)}, shape, get_gpus()[0])
    launch = backend.bind(backend.prepare(call), [x, (0,), out])
    assert launch.atomic
    driver.max_allocation = 0
    launch.run()
    get_gpus()[0].upload(np.full(1, 1000, "float32"), x[:1])
    launch.run()
    driver.max_allocation = 2**32
    assert ph.tensor(out[:2]).numpy().tolist() == [1, 0]


def test_a_kernel_that_writes_in_several_steps_is_not_atomic(driver, gpu):
    backend, x, out = get_backend("cuda"), *(ph.zeros(n, location=gpu).read(gpu) for n in (2, 4))
    call = Call(ph.concat.op, x.dtype, ((2,), (2,)), {"axis": 0}, (4,), get_gpus()[0])
    assert not backend.bind(backend.prepare(call), [x, x, 0, out]).atomic
