"""Fused functions that return several arrays, or use a reduction's result."""

import math
from functools import partial

import numpy as np
import pytest

import phloem as ph
from phloem.formula import Value, row_mean
from phloem.plugin import Accuracy, Backend, declare, registered
from phloem_native.primitives import PRIMITIVES

from ..toys import Plugin
from .chains import draw_arguments, tuple_functions
from .checks import (
    assert_like_plain,
    assert_same_results,
    compute_finite_differences,
    draw_normal,
    list_kernels,
)


class Version1Backend(Backend):
    """Evaluates a formula in NumPy. It knows of one output, and of one dtype for all values."""

    def supports(self, op, dtype):
        return not op.structured and dtype.kind == "f"

    def prepare(self, call):
        axes = call.options.get("axis", ())
        primitives = PRIMITIVES | {
            "row_max": partial(np.max, axis=axes, keepdims=True),
            "row_maximum": partial(np.max, axis=axes, keepdims=True),
            "row_sum": partial(np.sum, axis=axes, keepdims=True),
            "row_length": lambda _: math.prod(call.space[axis] for axis in axes),
        }

        def evaluate_formula(*arguments):
            *inputs, out = arguments
            assert {value.dtype for value in inputs if np.ndim(value)} == {call.dtype}
            out[...] = call.formula.evaluate(primitives, inputs).reshape(out.shape)

        return evaluate_formula


@tuple_functions
def test_all_outputs_come_from_one_kernel(backend, function):
    arguments = draw_arguments()
    assert_like_plain(function, *arguments, tolerance=1e-5)
    assert_like_plain(function, *map(ph.tensor, arguments), tolerance=1e-5)
    assert len(list_kernels(ph.fuse(function), *arguments)) == 1


@tuple_functions
def test_out_takes_a_tuple(backend, function):
    fused, arguments = ph.fuse(function), draw_arguments()
    expected = function(*arguments)
    for form in fused, fused.plain:
        out = tuple(map(np.zeros_like, expected))
        assert form(*arguments, out=out) is out
        assert_same_results(out, expected, 1e-5)
    assert ph.explain(fused, *arguments, out=out).backend == backend
    for invalid in out[0], (*out, out[0]):
        with pytest.raises(ph.DTypeError, match="`out` must be a tuple"):
            fused(*arguments, out=invalid)


@tuple_functions
def test_a_backend_of_api_version_1(function):
    arguments = draw_arguments()
    with registered(Plugin(Version1Backend("old"))), ph.use("old"), ph.trace() as log:
        actual = ph.fuse(function)(*arguments)
    assert_same_results(actual, function(*arguments), 1e-5)
    assert [call.backend for call in log.calls] == ["old"] * len(actual)


@tuple_functions
@pytest.mark.parametrize("used", [slice(None), slice(1), slice(-1, None)], ids=str)
def test_gradients_match_finite_differences(function, used):
    def compute_loss(call, arrays):
        outputs = call(*arrays)[used]
        return sum(ph.sum(ph.sin(output * 1.0)) for output in outputs)

    fused, arrays = ph.fuse(function), [draw_normal(2, 3, dtype=float) for _ in range(3)]
    with ph.use("native"):
        gradients = ph.value_and_grad(lambda arrays: compute_loss(fused, arrays))(arrays)[1]
        expected = compute_finite_differences(lambda *p: compute_loss(function, p), arrays)
    for pair in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=1e-6)


@pytest.mark.parametrize("wrap", [np.array, ph.tensor])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b, a - b),
        lambda a, b: (b, a),
        lambda a, b: (b * 1, a * 1) if type(a) else None,
        lambda a, b: (ph.softmax(b, 0), ph.softmax(a, 1)),
    ],
)
def test_outputs_may_overwrite_the_operands(backend, function, wrap):
    arrays = [draw_normal(3, 20), draw_normal(3, 20)]
    operands = tuple(map(wrap, arrays))
    ph.fuse(function)(*operands, out=operands)
    assert_same_results(operands, tuple(map(wrap, function(*arrays))), 1e-5)


def test_outputs_of_different_shapes_dtypes_and_kinds():
    def compute_result(x, b, i):
        y = x * b
        return y, b * 2, i + 1, ph.sum(y, -1), y

    x, b, i = draw_normal(3, 4), draw_normal(4, dtype=float), np.array([127], "int8")
    assert_like_plain(compute_result, ph.tensor(x), b, i, tolerance=1e-12)
    fused = ph.fuse(lambda a, b: (a + b, b * 2))
    for b in draw_normal(3, 4), draw_normal(1, 4), draw_normal(3, 4):
        assert_same_results(fused(x, b), (x + b, b * 2))


@pytest.mark.parametrize("shape", [(3, 1), (3,)], ids=str)
def test_an_output_with_one_value_for_each_row_and_no_reduction(backend, shape):
    def compute_result(x, b):
        return ph.softmax(x), b * 2

    assert_like_plain(compute_result, draw_normal(3, 4), draw_normal(*shape), tolerance=1e-6)


def test_no_output_is_written_unless_all_can_be():
    out = np.zeros(2), np.zeros(3)
    with pytest.raises(ph.ShapeError):
        ph.fuse(lambda x, y: (x + 1, y + 1))(np.ones(2), np.ones(1), out=out)
    assert out[0].tolist() == [0, 0]


def check_centering(op, shapes, options):
    return (shapes[0], shapes[0][:-1]), {"axis": (len(shapes[0]) - 1,)}


@declare(
    lambda m, x: (x - x.mean(), x.mean()),
    Accuracy.CONDITIONED,
    rule=check_centering,
    outputs=("y", "mean"),
)
def center(x: Value) -> tuple[Value, Value]:
    return x - row_mean(x), row_mean(x)


def test_an_op_with_two_outputs_is_a_step(backend):
    def compute_result(x):
        y, mean = center(x * 2)
        return ph.relu(y), mean + 1

    x = draw_normal(3, 20)
    expected = np.maximum(2 * x - 2 * x.mean(-1)[:, None], 0), 2 * x.mean(-1) + 1
    assert_same_results(ph.fuse(compute_result)(x), expected, 1e-5)
    assert len(list_kernels(ph.fuse(compute_result), x)) == 1
