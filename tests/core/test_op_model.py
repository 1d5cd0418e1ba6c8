"""Several outputs, a dtype for each operand, decompositions, the row index and bound launches."""

import pickle

import numpy as np
import pytest

import phloem as ph
from phloem import formula as f
from phloem.formula import Value
from phloem.plugin import (
    COPIES,
    HOST,
    Accuracy,
    Axis,
    Backend,
    Launch,
    Values,
    copying_kernel,
    declare,
    decompose,
    define,
    registered,
)
from tests.core.toys import Plugin

X = np.random.default_rng(0).normal(size=(3, 5)).astype("float32")
PRIMITIVES = {"constant": float, "add": np.add, "sub": np.subtract, "mul": np.multiply}


@declare(lambda m, a, b: (a + b, a - b), Accuracy.ROUNDED, outputs=("total", "difference"))
def butterfly(a: Value, b: Value) -> tuple[Value, Value]:
    return a + b, a - b


@declare(lambda m, x: (x - x.max(), x.max()), Accuracy.ROUNDED, outputs=("y", "row_max"))
def subtract_max(x: Value, axis: Axis = -1, keepdims: bool = False) -> tuple[Value, Value]:
    return x - f.row_max(x), f.row_max(x)


@declare(lambda m, x: (x * np.arange(len(x))).sum(), Accuracy.CONDITIONED)
def first_moment(x: Value, axis: Axis = -1, keepdims: bool = False) -> Value:
    return f.row_sum(x * f.row_index(x))


def check_same_shape(op, shapes, options):
    return shapes[0], options


@define(check_same_shape, Accuracy.CONDITIONED)
def residual(x: Values, w: Values):
    return x + np.maximum(x * w, 0)


@decompose(residual)
def _(x, w):
    return x + ph.relu(x * w)


@define(check_same_shape, Accuracy.ROUNDED)
def identity(x: Values):
    return x


decompose(identity)(lambda x: x)


class Version1Backend(Backend):
    """It claims every elementwise op, and knows nothing of several outputs or of mixed dtypes."""

    def supports(self, op, dtype):
        return op.elementwise

    def prepare(self, call):
        def evaluate_formula(*arguments):
            assert {np.asarray(value).dtype for value in arguments} == {call.dtype}
            arguments[-1][...] = call.formula.evaluate(PRIMITIVES, arguments[:-1])

        return evaluate_formula


@pytest.fixture(params=["native", "simd"])
def backend(request):
    with ph.use(request.param):
        yield request.param


@pytest.mark.parametrize("make_array", [np.array, ph.tensor])
def test_each_output_is_the_kind_of_array_that_went_in(backend, make_array):
    results = butterfly(make_array(X), X[0])
    assert [type(result) for result in results] == [type(make_array(X))] * 2
    np.testing.assert_array_equal(results, [X + X[0], X - X[0]])


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_outputs_may_be_per_element_and_per_row(backend, axis, keepdims):
    y, row_max = subtract_max(X, axis, keepdims)
    np.testing.assert_array_equal(y, X - X.max(axis, keepdims=True), strict=True)
    np.testing.assert_array_equal(row_max, X.max(axis, keepdims=keepdims), strict=True)


@pytest.mark.parametrize("make_array", [np.array, ph.tensor])
def test_out_takes_a_tuple_that_may_hold_the_operands(backend, make_array):
    a, b = make_array(X), make_array(2 * X)
    out = (b, a)
    assert butterfly(a, b, out=out) is out
    np.testing.assert_array_equal([b, a], [X + 2 * X, -X])


@pytest.mark.parametrize(
    ("make_out", "error", "message"),
    [
        (lambda a: a, ph.DTypeError, "`out` must be a tuple of 2 arrays, for total, difference"),
        (lambda a: (a, None), ph.DTypeError, r"`out\[1\]`: cannot write to the NoneType"),
        (lambda a: (a, a[0]), ph.ShapeError, r"pass `out\[1\]` in the result's shape"),
        (lambda a: (a, a[::-1]), ph.ParameterError, r"`out\[0\]` and `out\[1\]` share memory"),
    ],
)
def test_a_bad_out_changes_nothing(make_out, error, message):
    target = np.zeros_like(X)
    with pytest.raises(error, match=message):
        butterfly(X, X, out=make_out(target))
    assert not target.any()


def test_a_version_1_backend_computes_one_output_at_a_time():
    with registered(Plugin(Version1Backend("old"))), ph.use("old"), ph.trace() as log:
        np.testing.assert_array_equal(butterfly(X, X[0]), [X + X[0], X - X[0]])
        steps = ph.explain(butterfly, X, X[0]).steps
    assert steps == (("butterfly[0]", "old"), ("butterfly[1]", "old"))
    assert tuple((call.op, call.backend) for call in log.calls) == steps
    assert pickle.loads(pickle.dumps(butterfly.op.derived_ops[1])) is butterfly.op.derived_ops[1]


def test_core_converts_an_operand_unless_the_backend_reads_it_as_stored():
    class MixedBackend(Version1Backend):
        def supports_storage(self, op, name, dtype, stored):
            return name == "b"

        def prepare(self, call):
            assert call.dtypes == (np.float32, np.float16)
            return lambda a, b, out: np.add(a, b, out=out)

    half = X.astype("float16")
    with registered(Plugin(Version1Backend("old"), MixedBackend("mixed"))):
        for name, converted in ("old", [("b", X.nbytes)]), ("mixed", []):
            with ph.use(name):
                np.testing.assert_array_equal(ph.add(X, half), X + half, strict=True)
                conversions = ph.explain(ph.add, X, half).conversions
                assert [(item.name, item.nbytes) for item in conversions] == converted


def test_explain_lists_the_conversion_of_a_weight(backend):
    weight = ph.cast(X.T, "bfloat16")
    text = str(ph.explain(ph.matmul, X, weight))
    assert "copies `b` (60 bytes), which has dtype bfloat16 where the kernel takes float32" in text
    assert "copies nothing" not in text


def test_explain_lists_the_conversions_in_a_decomposition(backend):
    def check_linear_shapes(op, shapes, options):
        return (shapes[0][0], shapes[1][0]), options

    @define(check_linear_shapes, Accuracy.CONDITIONED)
    def linear(x: Values, weight: Values):
        return x @ weight.T

    @define(check_linear_shapes, Accuracy.CONDITIONED)
    def layer(x: Values, w: Values):
        return np.maximum(x @ w.T, 0)

    decompose(linear)(lambda x, weight: x @ weight.T)
    decompose(layer)(lambda x, w: ph.relu(linear(x, w)))
    weight = ph.cast(X, "bfloat16")
    for op, name in (linear, "weight"), (layer, "w"):
        conversions = ph.explain(op, X, weight).conversions
        assert [(item.name, item.nbytes) for item in conversions] == [(name, X.nbytes)]
        assert ph.explain(op, X, X).conversions == ()


def test_explain_lists_copies_for_strides_and_overlap():
    with registered(Plugin(Version1Backend("old"))), ph.use("old"):
        assert [item.name for item in ph.explain(ph.add, X.T, 1.0).conversions] == ["a"]
    assert [item.name for item in ph.explain(ph.neg, X[1:], out=X[:2]).conversions] == ["out"]


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X)], ids=["C", "F"])
def test_row_index_counts_in_c_order(backend, x, axis):
    indices = np.arange(x.size).reshape(x.shape) if axis is None else np.indices(x.shape)[axis]
    np.testing.assert_allclose(first_moment(x, axis), (x * indices).sum(axis), rtol=1e-5)


def test_row_index_is_exact_beyond_float32(backend):
    @declare(lambda m, x: x[-1], Accuracy.CONDITIONED)
    def get_last(x: Value, axis: Axis = -1) -> Value:
        return f.row_sum(f.where(f.row_index(x) == f.row_length(x) - 1, x, 0))

    assert get_last(np.broadcast_to(np.float32(3), 2**24 + 2)) == 3


def test_a_backend_without_the_row_index_gets_no_formula_that_needs_it():
    class GreedyBackend(Backend):
        def supports(self, op, dtype):
            return not op.structured

    with registered(Plugin(GreedyBackend("greedy"))), ph.use("greedy", "native"):
        assert ph.explain(first_moment, X).backend == "native"


@pytest.mark.parametrize("x", [X, X.T, X[::-1, ::2], ph.tensor(X)[1:].T, X.astype(">f4")])
def test_a_decomposition_runs_on_a_backend_with_no_kernel(backend, x):
    values = np.array(x)
    expected = values + np.maximum(values * 2, 0)
    with ph.trace() as log:
        result = residual(x, np.full(x.shape, 2, "float32"))
    assert type(result) is type(x)
    np.testing.assert_array_equal(result, expected)
    assert [(call.op, call.backend) for call in log.calls] == [
        (name, backend) for name in ("mul", "relu", "add")
    ]


def test_a_kernel_in_the_same_memory_comes_before_a_decomposition():
    fused = Backend("fused")
    fused.kernel(residual)(lambda x, w, out: np.copyto(out, residual.op.exact(x, w)))
    with registered(Plugin(fused)), ph.use("native", "fused"):
        assert (ph.explain(residual, X, X).backend, ph.explain(residual, X, X).steps) == (
            "fused",
            (),
        )


def test_a_decomposition_keeps_the_data_on_its_device(toy):
    @define(check_same_shape, Accuracy.ROUNDED)
    def double(x: Values):
        return 2 * x

    decompose(double)(lambda x: x + x)
    host = Backend("host_kernel", priority=99)
    host.kernel(double)(lambda x, out: np.multiply(x, 2, out=out))
    x = ph.tensor(X, location="toy:0")
    with registered(Plugin(host)), ph.use("auto"), ph.trace() as log:
        y = double(x)
    assert (y.locations, log.transfers) == (("toy:0",), [])
    np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_a_decomposition_that_cannot_run_names_the_missing_step():
    class NoRelu(Version1Backend):
        def supports(self, op, dtype):
            return op is not ph.relu.op and op.elementwise

    missing = pytest.raises(ph.BackendError, match=r"(?s)its decomposition.*has no relu")
    with registered(Plugin(NoRelu("old"))), ph.use("old"), missing:
        ph.explain(residual, X, X)


@pytest.mark.parametrize("make_array", [np.array, ph.tensor])
def test_a_decomposition_never_returns_its_operand(make_array):
    x = make_array(X)
    identity(x)[...] = 0
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("make_array", [np.array, ph.tensor])
def test_a_decomposition_may_return_a_reversed_view(make_array):
    @define(check_same_shape, Accuracy.ROUNDED)
    def negate_and_flip(x: Values):
        return -x[::-1]

    decompose(negate_and_flip)(lambda x: ph.neg(x)[::-1])
    result = np.asarray(negate_and_flip(make_array(X)))
    np.testing.assert_array_equal(result, -X[::-1])
    assert min(result.strides) > 0  # which PyTorch requires of a result


@pytest.mark.parametrize("allocate", [ph.empty, ph.zeros])
def test_a_decomposition_may_fill_a_tensor_and_then_read_it(allocate):
    @define(check_same_shape, Accuracy.CONDITIONED)
    def negate_cumsum(x: Values):
        return -np.cumsum(x, 0)

    @decompose(negate_cumsum)
    def _(x):
        totals = allocate(x.shape, x.dtype)
        totals[0] = x[0]
        for index in range(1, x.shape[0]):
            ph.add(totals[index - 1], x[index], out=totals[index])
        return ph.neg(totals)

    with ph.trace() as log:
        np.testing.assert_array_equal(negate_cumsum(X), -np.cumsum(X, 0))
    assert [call.op for call in log.calls] == ["add", "add", "neg"]
    assert [op for op, _ in ph.explain(negate_cumsum, X).steps] == ["add", "add", "neg"]
    gradient = ph.value_and_grad(lambda x: ph.sum(negate_cumsum(x)))(X)[1]
    assert gradient[:, 0].tolist() == [-3, -2, -1]


def test_planning_leaves_a_captured_workspace_usable():
    workspace = ph.zeros(X.shape)

    @define(check_same_shape, Accuracy.ROUNDED)
    def double(x: Values):
        return 2 * x

    decompose(double)(lambda x: ph.neg(ph.mul(x, -2.0, out=workspace)))
    np.testing.assert_array_equal(double(X), 2 * X)
    np.testing.assert_array_equal(workspace + 0.0, -2 * X)


def test_a_decomposition_may_not_read_values():
    @define(check_same_shape, Accuracy.ROUNDED)
    def branch(x: Values):
        return x

    decompose(branch)(lambda x: x if ph.sum(x).item() else -x)
    with pytest.raises(ph.DTypeError, match="a decomposition cannot read an array's values"):
        branch(X)


def test_a_failure_to_bind_leaves_a_tensor_as_it_was():
    class FailingBackend(Version1Backend):
        def bind(self, kernel, arguments) -> Launch:
            raise KeyboardInterrupt

    t = ph.tensor(X)
    with registered(Plugin(FailingBackend("old"))), ph.use("old"), pytest.raises(KeyboardInterrupt):
        t += 1.0
    np.testing.assert_array_equal(t, X)


def test_copying_kernel_declines_an_op_that_only_has_the_name_of_a_copy():
    @define(check_same_shape, Accuracy.ROUNDED)
    def contiguous(x: Values):
        return -x

    class CopyBackend(Backend):
        def supports(self, op, dtype):
            return op.name in COPIES

        def prepare(self, call):
            return copying_kernel(call, self, HOST.assign)

    with registered(Plugin(CopyBackend("copies", strided=True))), ph.use("copies"):
        np.testing.assert_array_equal(ph.contiguous(X.T), X.T)
        with pytest.raises(ph.BackendError, match="which is not phloem's"):
            contiguous(X)


def test_an_op_does_not_depend_on_the_name_of_its_file():
    def halve(x: Value) -> Value:
        return x * 0.5

    halve.__module__ = "my_package.selection"
    assert declare(lambda m, x: x / 2, Accuracy.ROUNDED)(halve)([3.0]) == 1.5


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("number", [256, -129, -1, 2**63, 2**64, -(2**63) - 1, 10**400])
def test_integers_compare_with_any_python_int(dtype, number):
    limits = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array(limits, dtype)
    assert ph.less(x, number).tolist() == [value < number for value in limits]
    assert ph.greater_equal(number, x).tolist() == [number >= value for value in limits]
    assert ph.equal(x, number).tolist() == [value == number for value in limits]
