"""The dispatch cache repeats a checked call, and must detect every way in which a call differs."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.special

import phloem as ph
from phloem.plugin import HOST, Backend, Decline, registered
from phloem_simd.codegen import compiler
from phloem_simd.runtime.dispatch_cache import CacheState
from phloem_simd.runtime.entry_points import get_entry_points

from ..core.toys import Plugin

pytestmark = pytest.mark.usefixtures("use_simd")


def list_python_calls(function):
    """The names of the Python functions that run during `function()`."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names[1:]


X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(2, 3, 4)
OUT = np.empty_like(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ph.relu(X),
        lambda: ph.relu(X.T),
        lambda: ph.sub(2, X),
        lambda: ph.add(X, X[0, 0]),
        lambda: ph.leaky_relu(X, np.float32(0.3)),
        lambda: ph.gelu(X, approximate="tanh"),
        lambda: ph.logsumexp(X, axis=(0, 2), keepdims=True),
        lambda: ph.softmax(X, out=OUT),
        lambda: ph.tanh.plain(X, out=OUT),
        lambda: ph.abs.pointwise(OUT),
    ],
)
def test_a_repeated_call_runs_no_python_but_the_op_itself(call):
    first = call().copy()
    assert len(list_python_calls(call)) == 1
    np.testing.assert_array_equal(call(), first)


def test_an_out_that_overlaps_is_noticed_at_every_offset():
    for shift in [70, *range(-66, 67), 0]:
        memory = np.arange(300, dtype=np.float32)
        expected = -memory[100:164]
        result = ph.neg(memory[100:164], out=memory[100 + shift : 164 + shift])
        np.testing.assert_array_equal(result, expected)


def test_an_out_that_starts_where_a_differently_laid_out_operand_does():
    square = np.arange(4096, dtype=np.float32).reshape(64, 64)
    ph.neg(square.T, out=np.empty_like(square))
    expected = -square.T
    np.testing.assert_array_equal(ph.neg(square.T, out=square), expected)


def test_flags_byte_order_and_types_are_part_of_a_call():
    x, out = np.ones(8, np.float32), np.zeros(8, np.float32)
    ph.neg(x, out=out)
    np.testing.assert_array_equal(ph.neg(x.astype(">f4"), out=out), -x)
    np.testing.assert_array_equal(ph.exp(x.view(np.int32) * 0), np.ones(8))
    with pytest.raises(TypeError, match="masked"):
        ph.neg(np.ma.array(x), out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ph.neg(x, out=out)


def test_options_are_compared_by_type_and_value():
    axes = [0]
    for axis in (0, 1, (0, 1), (0, 2), axes):
        expected = scipy.special.softmax(X, tuple(np.atleast_1d(axis)))
        np.testing.assert_allclose(ph.softmax(X, axis), expected, rtol=1e-5)
    axes[0] = 2
    np.testing.assert_allclose(ph.softmax(X, axes), scipy.special.softmax(X, 2), rtol=1e-5)
    for invalid in (1.0, True, (0, 1.0), X):
        with pytest.raises(TypeError, match="axis"):
            ph.softmax(X, invalid)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ph.softmax(X, [0, int("2")]),
        lambda: ph.softmax(X, tuple(range(2))),
        lambda: ph.gelu(X, "".join(["ta", "nh"])),
    ],
)
def test_options_that_are_new_objects_are_recognised(call):
    call()
    assert len(list_python_calls(call)) == 1


def test_a_signature_holds_the_values_of_options():
    get_signature = get_entry_points().make_get_signature(CacheState({}, 1, 1))
    literals = [
        "1000", "1001", "1000.0", "0.0", "-0.0", "1", "True", "None", "'same'", "'sane'", "'sam'",
        "(300, 400)", "(300, 401)", "((1, 2), (3, 4))", "((1, 2, 3), (4,))", "(1, 2, 3, 4)", "()",
    ]  # fmt: skip
    options = [[eval(text) for text in literals] for _ in range(2)]
    first, again = ([get_signature(X, option, None) for option in row] for row in options)
    assert first == again
    assert len({*first, None}) == len(literals) + 1
    for unsupported in (2**64, "\ud800", "long" * 100, [[[1]]], (1,) * 200):
        assert get_signature(X, unsupported, None) is None


def test_an_int_too_large_for_a_float_is_refused():
    ph.add(X, 1)
    np.testing.assert_array_equal(ph.add(X, 2**100), X + np.float32(2.0**100))
    with pytest.raises(ValueError, match="does not fit"):
        ph.add(X, 10**400)


def test_repeated_calls_leak_no_reference():
    x, out, large = X.copy(), OUT.copy(), np.ones(1 << 17, np.float32)

    def get_refcounts_after(calls):
        for _ in range(calls):
            ph.relu(x), ph.relu(x, out=out), ph.relu(large)
        return [sys.getrefcount(value) for value in (x, out, large, x.dtype)]

    assert get_refcounts_after(2) == get_refcounts_after(100)


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2)])
def test_out_allocates_nothing_that_grows(axis):
    def measure_peak_bytes(length):
        x = np.ones((length, 64, 256), np.float32)
        out = ph.gelu(ph.softmax(x, axis))
        ph.empty_cache()
        tracemalloc.start()
        ph.softmax(x, axis, out=out), ph.gelu(x, out=out)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(512) <= measure_peak_bytes(32) + 20_000 < 100_000


def test_kernels_are_compiled_per_layout_and_not_per_shape(monkeypatch):
    def run_lengths(lengths):
        for length in lengths:
            ph.gelu(ph.softmax(np.ones((12, length), np.float32)))

    run_lengths(range(1, 70))
    monkeypatch.setattr(
        compiler, "compile_module", lambda *_: pytest.fail("a new shape compiled a kernel")
    )
    run_lengths(range(70, 600))


@pytest.mark.parametrize("position", [0, 15, 16, 36])
@pytest.mark.parametrize("invalid", [5, -6, 2**62, -(2**63)])
def test_repeated_calls_check_their_indices(position, invalid):
    table, indices = np.arange(10.0).reshape(5, 2), np.arange(37) % 5
    logits = np.zeros((37, 5))
    for call in lambda: ph.embedding(table, indices), lambda: ph.cross_entropy(logits, indices):
        indices[position] = 4
        call(), call()
        assert len(list_python_calls(call)) == 1
        indices[position] = invalid
        with pytest.raises(ph.IndexingError, match=str(invalid)):
            call()


def test_a_repeated_loss_still_ignores_a_target():
    logits, targets = np.log([[0.5, 0.5], [0.1, 0.9]]), np.array([0, -100])
    assert [ph.cross_entropy(logits, targets) for _ in range(3)] == [pytest.approx(np.log(2))] * 3


@pytest.mark.parametrize("index", [..., 1, (slice(None), slice(None, None, -2)), (1, 2, 3)])
def test_tensors_and_their_views_skip_the_dispatcher(index):
    x, out = ph.tensor(X)[index], ph.zeros(X.shape, "float32")
    view, expected = out[index], np.zeros_like(X)
    expected[index] = -X[index]
    for call in lambda: ph.neg(x), lambda: ph.neg(x, out=view):
        call(), call()
        assert not {"run_shortcut", "dispatch_call"} & set(list_python_calls(call))
        np.testing.assert_array_equal(call().numpy(), expected[index])
    np.testing.assert_array_equal(out.numpy(), expected)
    assert ph.neg(x, out=view) is view


def test_views_of_one_tensor_that_overlap_are_detected():
    for shift in (70, 70, 70, 1, -1, 0):
        memory = ph.tensor(np.arange(300.0))
        result = ph.neg(memory[100:164], out=memory[100 + shift : 164 + shift])
        np.testing.assert_array_equal(result.numpy(), -np.arange(100.0, 164))


def test_repeated_calls_on_tensors_leak_no_reference():
    x = ph.tensor(X)
    view, buffer = x[1], x._storage.buffers[HOST]

    def get_refcounts_after(calls):
        for _ in range(calls):
            ph.relu(x), ph.relu(view), ph.relu.pointwise(view), ph.add(x, [1.0])
        return [sys.getrefcount(value) for value in (x, view, buffer, view._view_layout)]

    assert get_refcounts_after(3) == get_refcounts_after(100)


@pytest.mark.parametrize("wrap", [np.asarray, ph.tensor])
def test_an_op_with_several_outputs_has_a_shortcut(wrap):
    fused, x = ph.fuse(lambda x: (x * 2, ph.sum(x, -1), x + 1)), wrap(X.T)
    fused(x), fused(x)
    assert "execute_plan" not in list_python_calls(lambda: fused(x))
    for result, expected in zip(fused(x), (X.T * 2, X.T.sum(-1), X.T + 1), strict=True):
        assert type(result) is type(x)
        np.testing.assert_allclose(np.asarray(result), expected, atol=1e-6)


def test_a_norm_with_residuals_has_a_shortcut():
    gradient, x = ph.value_and_grad(lambda x: ph.sum(ph.layer_norm(x) * X)), ph.tensor(X)
    expected = gradient(x)[1].numpy()
    assert "execute_plan" not in list_python_calls(lambda: gradient(x))
    np.testing.assert_array_equal(gradient(x)[1].numpy(), expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_dense_calls_of_new_shapes_skip_the_dispatcher(dtype):
    values = (np.arange(13_000) % 101 - 50).astype(dtype)

    def check_shape(shape):
        size = np.prod(shape)
        x, padded = values[1 : 1 + size].reshape(shape), np.full(size + 128, 7, dtype)
        out = padded[64:-64].reshape(shape)
        results = []
        names = list_python_calls(
            lambda: results.extend([ph.sub(x, 2), ph.less(x, -x), ph.mul(x, x, out=out)])
        )
        for result, expected in zip(results, (x - 2, x < -x, x * x), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
            assert result.flags.c_contiguous
        assert {*padded[:64], *padded[-64:]} == {7}
        return names

    for length in (100, 1000, 5000, 9000):  # one of each class
        check_shape((length,))
    for shape in [
        (1,),
        (1, 3, 1),
        (511,),
        (2, 256),
        (4095,),
        (64, 64),
        (4097,),
        (2, 4096),
        (8193,),
    ]:
        assert check_shape(shape) == ["sub", "less", "mul"]


def test_calls_that_are_not_dense_do_not_take_a_dense_entry():
    x = np.arange(12.0).reshape(3, 4)
    ph.add(x, x), ph.add(x, x, out=np.empty((3, 4)))
    for other in (x[:1], x[:, :1].copy(), x[::-1], np.asfortranarray(x), x[None], x[0, 0, ...]):
        np.testing.assert_array_equal(ph.add(x, other), x + other, strict=True)
    with pytest.raises(ph.ShapeError, match=r"\(3, 4\) and \(4, 3\).*`a` and `b`"):
        ph.add(x, x.reshape(4, 3))
    with pytest.raises(ph.ShapeError, match="`out`"):
        ph.add(x, x, out=np.empty(12))
    assert ph.add(x[:0], x[:0]).shape == (0, 4)


@pytest.mark.parametrize("length", [2, 33, 300])
def test_a_dense_entry_detects_overlap_at_every_length(length):
    ph.neg(np.ones(9), out=np.ones(9))
    for shift in (-length, 1 - length, -1, 0, 1, length - 1, length):
        memory = np.arange(1000.0)
        x, out = memory[400 : 400 + length], memory[400 + shift : 400 + shift + length]
        names = list_python_calls(partial(ph.neg, x, out=out))
        assert ("dispatch_call" in names) == (0 < abs(shift) < length)
        np.testing.assert_array_equal(out, -np.arange(400.0, 400 + length))


def test_a_backend_that_declines_by_shape_is_asked_for_each_shape():
    class EvenLengths(Backend):
        def supports(self, op, dtype):
            return op is ph.neg.op

        def prepare(self, call):
            if call.result_shape[0] % 2:
                raise Decline("takes even lengths")
            return lambda x, out: out.fill(7)

    with registered(Plugin(EvenLengths("even"))), ph.use("even", "simd"):
        assert [ph.neg(np.ones(length))[0] for length in (3, 3, 4, 5)] == [-1, -1, 7, -1]


@pytest.mark.parametrize("position", [0, 15, 17])
@pytest.mark.parametrize("invalid", [4, 255])
def test_repeated_calls_check_uint8_indices(position, invalid):
    x = np.arange(72.0).reshape(1, 2, 6, 6)
    y, indices = ph.max_pool_with_indices(x, 2)
    call = partial(ph.max_pool_grad_from_indices, y, indices, x.shape, 2)
    expected = call()
    assert indices.dtype == np.uint8
    assert len(list_python_calls(lambda: call())) == 1
    np.testing.assert_array_equal(call(), expected)
    indices.flat[position] = invalid
    with pytest.raises(ph.IndexingError, match=str(invalid)):
        call()
