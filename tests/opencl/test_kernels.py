"""What the conformance suite does not cover: fused ops, compilation, caches and missing float64."""

import weakref

import numpy as np
import pytest
from scipy.special import softmax

import phloem as ph
from phloem.plugin import registered
from tests.core.toys import Plugin

pytestmark = pytest.mark.usefixtures("device")


def draw_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def masked_softmax(bias, x, scale, keep):
    return ph.softmax(ph.where(keep, bias + x * scale, -np.inf))


def sum_many_inputs(*arguments):
    arrays, numbers = arguments[:16], arguments[16:]
    total = arrays[0]
    for array, scale, shift in zip(arrays, numbers[:16], numbers[16:], strict=True):
        total = total + (array * scale + shift)
    return total


FUSED = {
    "elementwise": (lambda b, x, s: ph.gelu(b + x) * s, [draw_normal(7), draw_normal(5, 7), 0.5]),
    "boolean": (lambda x, y: x * x > y, [draw_normal(5, 1), draw_normal(7)]),
    "masked": (
        masked_softmax,
        [draw_normal(70), draw_normal(3, 5, 70), 0.125, draw_normal(5, 70) > -1],
    ),
    "one per row": (
        masked_softmax,
        [draw_normal(5, 1), draw_normal(70), 2.0, draw_normal(3, 1, 70) > -1],
    ),
    "reduction": (
        lambda a, b: ph.sum(ph.abs(a - b), axis=0),
        [draw_normal(90, 1), draw_normal(90, 40)],
    ),
    "widest": (sum_many_inputs, [*draw_normal(16, 9), *np.linspace(0.1, 1, 32).tolist()]),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_function_is_one_kernel(launches, name):
    function, arguments = FUSED[name]
    with ph.use("opencl"):
        actual = ph.fuse(function)(*arguments)
    assert len(launches) == 1
    with ph.use("native"):
        expected = function(*arguments)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=3e-5)


@pytest.mark.parametrize("shape", [(50, 33), (2, 100_003)], ids=["whole rows", "split rows"])
def test_every_pass_rounds_an_expression_alike(shape):
    """If one pass fused the multiply-add, a row's maximum would be thousands away from itself."""
    x, bias = draw_normal(*shape) * 1e12, draw_normal(shape[1]) * 1e11
    with ph.use("opencl"):
        actual = ph.fuse(masked_softmax)(bias, x, 0.3, np.ones(shape, bool))
    logits = bias + x * np.float32(0.3)
    np.testing.assert_array_equal(actual, logits == logits.max(-1, keepdims=True))


def test_a_fused_gradient():
    fused = ph.fuse(lambda x, scale: ph.logsumexp(ph.tanh(x) * scale))
    actual = {}
    for backend in "native", "opencl":
        with ph.use(backend):
            actual[backend] = ph.value_and_grad(fused)(draw_normal(5, 7), 3.0)[1]
    np.testing.assert_allclose(actual["opencl"], actual["native"], rtol=3e-5)


def test_shapes_strides_and_numbers_share_a_program(compiled_sources):
    def run_softmaxes(x, number):
        t = ph.tensor(x, location="opencl")
        ph.softmax(t * number), ph.softmax(t.T[::2] * number, axis=0)

    run_softmaxes(draw_normal(2, 3), 1.0)
    compiled_sources.clear()
    run_softmaxes(draw_normal(300, 2, 1001), 2.0)
    assert compiled_sources == []


@pytest.fixture
def no_float64(device, monkeypatch):
    """Takes float64 away from every device, and from their compilers."""
    from phloem_opencl.discovery import list_devices
    from phloem_opencl.program import Program

    for listed in list_devices():
        monkeypatch.setattr(listed, "has_float64", False)
    source = Program.build_source
    monkeypatch.setattr(
        Program, "build_source", lambda self: f"#define double absent\n{source(self)}"
    )
    with registered(Plugin()):  # a new registry, which has cached no kernel
        yield


def test_without_float64_it_is_stored_but_computed_on_the_host(no_float64):
    x = np.array([[1 + 2**-40, -2.0]])
    t = ph.tensor(x, location="opencl")
    assert t.T.reshape(2)[::-1].numpy().tolist() == [-2, 1 + 2**-40]
    with ph.use("opencl"), pytest.raises(ph.BackendError, match="has no relu for float64"):
        ph.relu(t)
    t.drop("host")
    with pytest.warns(ph.TransferWarning):
        assert ph.relu(t).numpy().tolist() == [[1 + 2**-40, 0]]
    narrow = ph.zeros((2, 1), "float32", "opencl")
    narrow[...] = t.T
    assert narrow.numpy().tolist() == [[1], [-2]]


def test_without_float64_the_other_floats_compile(no_float64):
    x = ph.tensor(np.ones((1, 1, 4)), "bfloat16", "opencl")
    with ph.use("opencl"):
        assert ph.argmax(ph.log_softmax(ph.avg_pool(x, 2))).item() == 0


def apply_softmaxes(x, count, scale=8.0):
    for _ in range(count):
        x = ph.softmax(x) * scale
    return x


@pytest.mark.parametrize("shape", [(3, 50), (1, 20_000)], ids=["whole rows", "segments"])
def test_a_chain_with_too_many_passes_to_unroll(shape):
    x, scale = draw_normal(*shape) / 4, shape[1] / 2  # so that rows do not become uniform
    with ph.use("opencl"):
        actual = ph.fuse(lambda x, scale: apply_softmaxes(x, 5, scale))(x, scale)
    expected = x.astype("float64")
    for _ in range(5):
        expected = softmax(expected, -1) * scale
    np.testing.assert_allclose(actual, expected, rtol=3e-5)


def test_the_source_is_linear_in_the_fused_steps(device, monkeypatch):
    def raise_source(source):
        raise LookupError(source)

    def count_source_lines(count):
        with ph.use("opencl"), pytest.raises(LookupError) as raised:
            ph.fuse(lambda x: apply_softmaxes(x, count))(draw_normal(3, 5))
        return raised.value.args[0].count("\n")

    monkeypatch.setattr(device.runtime, "compile_source", raise_source)
    short, medium, long = map(count_source_lines, (10, 20, 30))
    assert long - medium == medium - short


def test_a_formula_owns_its_programs(device, monkeypatch):
    """`Op.clear_caches` is what the eviction of a fused expression calls."""

    class Kernels(dict):
        pass

    def compile_and_watch(source):
        kernels = Kernels(compile_source(source))
        references.append(weakref.ref(kernels))
        return kernels

    references, compile_source = [], device.runtime.compile_source
    monkeypatch.setattr(device.runtime, "compile_source", compile_and_watch)
    ph.neg.op.clear_caches()
    with ph.use("opencl"):
        ph.neg(draw_normal(3))
    assert [reference() is None for reference in references] == [False]
    ph.neg.op.clear_caches()
    assert [reference() is None for reference in references] == [True]


def test_the_caches_stay_within_their_budgets(monkeypatch, compiled_sources):
    from phloem_opencl.launch import GEOMETRY_BUDGET
    from phloem_opencl.program import PROGRAM_BUDGET

    monkeypatch.setattr(GEOMETRY_BUDGET, "max_bytes", 50_000)
    monkeypatch.setattr(PROGRAM_BUDGET, "max_bytes", 1)
    ph.neg.op.clear_caches(), ph.abs.op.clear_caches()
    with ph.use("opencl"):
        for x in map(draw_normal, range(1, 30)):
            np.testing.assert_array_equal(ph.neg(x), -x)
        assert 0 < GEOMETRY_BUDGET.used_bytes <= 50_000
        np.testing.assert_array_equal(ph.neg(ph.abs(x)), -abs(x))
    assert len(compiled_sources) == 3  # `abs` evicted `neg`, which was compiled again


def test_a_pooled_loss_and_its_gradient_stay_on_the_device(device):
    def compute_loss(x):
        return ph.cross_entropy(ph.max_pool(x, 2), targets)

    values = np.array([[[1, 2], [2, 2]]], np.float32)
    x, targets = ph.tensor(values, location=device.name), np.array([[0]])
    with ph.trace() as log:
        loss, gradient = ph.value_and_grad(compute_loss)(x)
    assert {call.backend for call in log.calls} == {"opencl"}
    assert "max_pool_grad" in [call.op for call in log.calls]
    assert all(transfer[0] == "host" for transfer in log.transfers)
    assert loss.item() == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient.numpy(), [[[0, -0.5], [0.5, 0]]], rtol=1e-6)
