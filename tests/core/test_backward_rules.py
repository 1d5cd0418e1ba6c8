"""Backward rules: `vjp` and `derive`, residuals, several outputs and decompositions."""

import gc
import weakref
from collections.abc import Sequence

import numpy as np
import pytest

import phloem as ph
from phloem import formula as f
from phloem.formula import Value
from phloem.plugin import (
    Accuracy,
    Backend,
    Bounds,
    Indices,
    Values,
    declare,
    decompose,
    define,
    derive,
    gradient,
    registered,
    vjp,
)

from .toys import Plugin

X = np.array([-4.0, 0.0, 4.0])


@pytest.fixture(autouse=True)
def _use_native(_default_selection):
    with ph.use("native"):
        yield


def differentiate_sum(function, argument):
    return ph.value_and_grad(lambda x: ph.sum(function(x)))(argument)[1]


def trace_gradient(function, argument):
    """Return the gradient of the sum of `function`, and the names of the ops that ran."""
    with ph.trace() as log:
        result = differentiate_sum(function, argument)
    return result, [call.op for call in log.calls]


def declare_scaled_root():
    @declare(lambda m, a, b: a * m.sqrt(b), Accuracy.ULP)
    def scaled_root(a: Value, b: Value) -> Value:
        return a * f.sqrt(b)

    return scaled_root


def declare_sincos():
    @declare(lambda m, x: (m.sin(x), m.cos(x)), Accuracy.ULP, outputs=("sine", "cosine"))
    def sincos(x: Value):
        return f.sin(x), f.cos(x)

    return sincos


def declare_sine():
    """Return a sine whose rule saves the cosine as a residual."""

    @declare(lambda m, x: m.sin(x), Accuracy.ULP)
    def sine(x: Value) -> Value:
        return f.sin(x)

    vjp(sine, forward=declare_sincos())(lambda dy, cosine: {"x": dy * cosine})
    return sine


def test_one_call_of_the_rule_serves_all_operands_and_is_told_which():
    scaled_root, calls = declare_scaled_root(), []

    @vjp(scaled_root)
    def compute_gradients(wrt, dy, y, a, b):
        calls.append(wrt)
        return {"a": dy * ph.sqrt(b), "b": dy * y / (2 * b)}

    da, db = differentiate_sum(lambda p: scaled_root(*p), (np.array([[1.0], [3.0]]), X + 8))
    np.testing.assert_allclose(da, [[np.sqrt(X + 8).sum()]] * 2)
    np.testing.assert_allclose(db, 2 / np.sqrt(X + 8))
    assert differentiate_sum(lambda a: scaled_root(a, 9.0), X).tolist() == [3, 3, 3]
    assert calls == [{"a", "b"}, {"a"}]


def test_saves_narrows_what_must_stay_unchanged():
    scaled_root = declare_scaled_root()
    vjp(scaled_root, saves=lambda wrt: ["b"])(lambda dy, a, b: {"a": dy * ph.sqrt(b), "b": a})
    result = differentiate_sum(lambda a: scaled_root.pointwise(a, a * 0 + 9), X)
    assert result.tolist() == [3, 3, 3]


@pytest.mark.parametrize("wrap", [lambda function: function, ph.fuse], ids=["plain", "fused"])
@pytest.mark.parametrize("declaration", ["gradient", "derive", "vjp"])
def test_a_zero_incoming_gradient_gives_zero_in_a_plugins_rule(declaration, wrap):
    @declare(lambda m, x: m.sqrt(x), Accuracy.ROUNDED)
    def root(x: Value) -> Value:
        return f.sqrt(x)

    def root_grad(y: Value, dy: Value) -> Value:
        return dy / (2 * y)

    if declaration == "gradient":
        gradient(root, lambda m, y, dy: dy / (2 * y))(root_grad)
    elif declaration == "derive":
        derive(root, x=root_grad)
    else:
        vjp(root)(lambda dy, y: {"x": root_grad(y, dy)})
    function = wrap(lambda x: ph.where(x > 0, root(x), x))
    assert differentiate_sum(function, X).tolist() == [1, 1, 0.25]


def test_a_derived_rule_that_sums_by_itself_is_not_masked():
    scaled_root = declare_scaled_root()
    derive(scaled_root, a=lambda dy, b: ph.sum(dy * ph.sqrt(b)))
    assert differentiate_sum(lambda a: scaled_root(a, X * X) * [0, 1, 1], 2.0) == 4


def test_a_derived_rule_computes_in_the_dtype_of_the_result():
    scaled_root = declare_scaled_root()
    derive(scaled_root, a=lambda dy, b: dy * ph.sqrt(b))
    assert differentiate_sum(lambda a: scaled_root(a, np.float16([2])), 1.0) == 2**0.5


def test_a_derived_rule_for_a_list_gets_each_position():
    @define(lambda op, shapes, options: ((), options), Accuracy.CONDITIONED)
    def weighted_total(xs: Sequence[Values]):
        return sum(index * x.sum() for index, x in enumerate(xs))

    decompose(weighted_total)(lambda xs: sum(i * ph.sum(x) for i, x in enumerate(xs)))
    derive(weighted_total, xs=lambda dy, position, xs_shape: dy * np.full(xs_shape, position))
    result = differentiate_sum(lambda p: weighted_total([X, p[0], X, p[1]]), (X, X[:2]))
    assert [array.tolist() for array in result] == [[1, 1, 1], [3, 3]]


@pytest.mark.parametrize("use_out", [False, True])
def test_several_outputs_of_which_one_may_be_unused(use_out):
    sincos = declare_sincos()
    vjp(sincos)(lambda dy, sine, y: {"x": dy[0] * y[1] - dy[1] * sine})

    def call_sincos(x):
        out = (ph.empty(3, "float64"), ph.empty(3, "float64"))
        return sincos(x, out=out if use_out else None)

    np.testing.assert_allclose(differentiate_sum(lambda x: call_sincos(x)[1], X), -np.sin(X))
    np.testing.assert_allclose(
        differentiate_sum(lambda x: ph.mul(*call_sincos(x)), X), np.cos(2 * X)
    )


def test_a_residual_comes_from_the_forward_call():
    result, names = trace_gradient(declare_sine(), X)
    np.testing.assert_allclose(result, np.cos(X))
    assert names[0] == "sincos" and not {"sine", "sincos", "cos"} & {*names[1:]}


def test_a_rule_with_residuals_alone_also_serves_a_call_in_place():
    np.testing.assert_allclose(differentiate_sum(declare_sine().pointwise, X), np.cos(X))


def test_a_backend_with_a_kernel_for_the_op_alone_keeps_running_it():
    backend = Backend("norm_only")

    @backend.kernel(ph.rms_norm, ["float64"])
    def compute_rms_norm(x, weight, eps, out):
        out[...] = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight

    expected = ph.rms_norm_grad(X + 1, np.ones(3))
    with registered(Plugin(backend)), ph.use("norm_only", "native"), ph.trace() as log:
        np.testing.assert_allclose(differentiate_sum(ph.rms_norm, X + 1), expected)
    assert (log.calls[0].op, log.calls[0].backend) == ("rms_norm", "norm_only")


def declare_gather():
    """Return an op with a decomposition and no rule. Its second output is its operand."""

    def infer_shapes(op, shapes, options):
        return (shapes[1], shapes[0]), {"bounds": Bounds(range(shapes[0][0]))}

    @define(infer_shapes, Accuracy.ROUNDED, outputs=("squares", "copy"))
    def gather(x: Values, indices: Indices):
        return x[indices] ** 2, x

    decompose(gather)(lambda x, indices: (ph.take_along_axis(x * x, indices), x))
    return gather


def test_a_decomposition_gives_the_gradient_and_runs_once():
    gather = declare_gather()

    def overwrite_copy(x):
        squares, copy = gather(x, [2, 0, 2])
        copy[0] = 0
        return squares + copy

    result, names = trace_gradient(overwrite_copy, X)
    assert result.tolist() == [-8, 1, 17] and names.count("take_along_axis") == 1
    out = (ph.empty(1, "float64"), ph.empty(3, "float64"))
    assert differentiate_sum(lambda x: gather(x, [0], out=out)[0], X).tolist() == [-8, 0, 0]
    with pytest.raises(ph.IndexingError, match="gather: indices holds -1"):
        differentiate_sum(lambda x: gather(x, [-1])[0], X)


@pytest.mark.parametrize(
    ("pattern", "declare_rule"),
    [
        ("`function` must be an op", lambda op: vjp(len)),
        ("`forward` must be an op", lambda op: vjp(op, forward=len)),
        (r"`forward` must take \(a, b\)", lambda op: vjp(op, forward=declare_sincos())),
        ("takes `mean`, which nothing provides", lambda op: vjp(op)(lambda dy, mean: {})),
    ],
)
def test_an_invalid_rule_raises_when_it_is_declared(pattern, declare_rule):
    with pytest.raises(ph.DTypeError, match=pattern):
        declare_rule(declare_scaled_root())


@pytest.mark.parametrize("rule", [lambda dy: {"a": dy}, lambda dy: dy])
def test_a_rule_that_omits_a_needed_gradient_raises(rule):
    scaled_root = declare_scaled_root()
    vjp(scaled_root)(rule)
    with pytest.raises(ph.GradientError, match=r"scaled_root: .* a gradient for `b`"):
        differentiate_sum(lambda b: scaled_root(X, b), X)


def test_differentiating_an_op_does_not_keep_it_alive():
    scaled_root = declare_scaled_root()
    derive(scaled_root, a=lambda dy, b: dy * ph.sqrt(b))
    assert differentiate_sum(lambda a, op=scaled_root: op(a, 4.0), X).tolist() == [2, 2, 2]
    reference = weakref.ref(scaled_root.op)
    del scaled_root
    gc.collect()
    assert reference() is None
