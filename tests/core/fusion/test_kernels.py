"""Fused kernels against the same expressions in NumPy and SciPy, in float64."""

import pickle

import numpy as np
import pytest
from scipy import special

import phloem as ph
from phloem.formula import Value, row_index, row_sum
from phloem.plugin import Accuracy, Axis, declare

from .chains import chains, repeat_steps
from .checks import RANDOM, assert_like_plain, draw_normal, list_kernels


@chains
@pytest.mark.parametrize("shapes", [((37, 5), (5,)), ((3, 1, 301), (4, 1))], ids=str)
def test_a_chain_is_one_kernel_with_the_right_values(backend, chain, reference, shapes):
    x, b = (draw_normal(*shape) for shape in shapes)
    fused, expected = ph.fuse(chain), reference(x.astype(float), b.astype(float))
    with ph.trace() as log:
        result = fused(x, b)
    assert [call.backend for call in log.calls] == [backend]
    assert (result.dtype, result.shape) == (chain(x, b).dtype, expected.shape)
    for actual in result, fused(x, b), fused(x, b), fused(b=b, x=ph.tensor(x)).numpy():
        np.testing.assert_allclose(actual, expected, rtol=3e-5, atol=2e-6)


@pytest.mark.parametrize(("shape", "axis"), [((70, 7), -1), ((3, 999), -1), ((9, 70), 0)], ids=str)
@pytest.mark.parametrize("whole", [True, False])
def test_a_boolean_mask_in_a_row_op(backend, shape, axis, whole):
    x, keep = draw_normal(*shape), RANDOM.random(shape if whole else shape[1:]) < 0.8
    masked = ph.fuse(lambda keep, x: ph.softmax(ph.where(keep, x, -30), axis=axis))
    expected = special.softmax(np.where(keep, x.astype(float), -30), axis)
    np.testing.assert_allclose(masked(keep, x), expected, rtol=3e-5)


def test_a_step_that_needs_only_a_shape(backend):
    x, w, dy = draw_normal(3, 4), draw_normal(3, 4), draw_normal(3)
    spread = ph.fuse(lambda x, dy: ph.mean_grad(ph.softmax(x), dy, axis=-1))
    np.testing.assert_array_equal(spread(x, dy), np.repeat(dy[:, None] / 4, 4, 1))
    assert ph.fuse(lambda x: ph.softmax(ph.neg_grad(x, 2)))(x).tolist() == [[0.25] * 4] * 3
    total = ph.fuse(lambda x, w: ph.sum(x + ph.softmax(w, axis=None)))
    assert ph.value_and_grad(total)(x, w)[1].tolist() == [[1] * 4] * 3


def test_a_costly_value_compared_with_its_maximum(backend):
    x, peak = draw_normal(5, 30), ph.fuse(lambda x, dy: ph.max_grad(ph.tanh(x / 4), dy, axis=-1))
    np.testing.assert_array_equal(peak(x, np.ones(5, "float32")), x == x.max(-1, keepdims=True))


def test_a_comparison_gives_booleans(backend):
    x = draw_normal(50)
    result = ph.fuse(lambda x, top: (x > 0) & (x * 2 < top))(x, 1.0)
    assert result.dtype == bool
    assert result.tolist() == ((x > 0) & (x * 2 < 1)).tolist()


def test_sixteen_bit_chains_round_once(backend):
    x = np.array([60000, 1], "float16")
    assert ph.fuse(lambda x: x * 4 / 8)(x).tolist() == [30000, 0.5]


def test_out_plain_and_pointwise(backend):
    fused, x, out = (
        ph.fuse(lambda x, b: ph.relu(x + b)),
        draw_normal(3, 9),
        np.empty((3, 9), "float32"),
    )
    expected = np.maximum(x + 1, 0)
    for form in fused, fused.plain:
        out[...] = 0
        assert form(x, 1, out=out) is out
        np.testing.assert_array_equal(out, expected)
    assert ph.explain(fused.pointwise, x, 1).backend == ph.explain(fused, x, 1).backend == backend
    assert fused.pointwise(x, 1) is x
    np.testing.assert_array_equal(x, expected)


def test_a_reduction_into_an_operand_that_every_row_reads(backend):
    fused, matrix = ph.fuse(lambda v, a: ph.sum(a * v, axis=-1)), draw_normal(300, 300, dtype=float)
    for _ in range(3):
        vector = draw_normal(300, dtype=float)
        expected = matrix @ vector
        np.testing.assert_allclose(fused(vector, matrix, out=vector), expected, atol=1e-11)


def test_an_op_may_be_fused_alone():
    assert ph.fuse(ph.leaky_relu)([-2.0], slope=0.5).tolist() == [-1]


def test_fused_functions_nest():
    inner = ph.fuse(lambda x, a: x * a)
    outer = ph.fuse(lambda x, a: inner(x, a) + inner(x, 2))
    with ph.trace() as log:
        assert outer([1.0], 5).tolist() == [7]
    assert len(log.calls) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else -x, "cannot branch"),
        (lambda x: ph.matmul(x, x), "supports elementwise and row ops; call `matmul` outside it"),
        (lambda x: x @ x, "call `matmul` outside it"),
        (lambda x: np.cumsum(x), "use operators and phloem's ops"),
        (lambda x: np.exp(x), "does not support `numpy.exp`"),
        (lambda x: 2**x, "an array as an exponent: use `ph.exp"),
        (lambda x: 2 % x, "does not support the operators"),
        (lambda x: x[0], "does not support indexing"),
        (lambda x: x.T, "does not support `.T`"),
        (lambda x: ph.relu(x, out=x), "does not support `out=`"),
        (lambda x: ph.scale(x, x), "`alpha` of `scale` must be a number"),
        (lambda x: [x, x], "must return an array, or a tuple of arrays"),
        (lambda x: (x, 1.0), "must return an array, or a tuple of arrays"),
        (lambda x: repeat_steps(x, 10**9), "at most 256 ops"),
        (lambda x: sum(x * np.ones(2) for _ in range(16)), "at most 16 arrays"),
        (lambda x: (x + 1,) * 17, "returns at most 16 arrays"),
    ],
)
def test_what_cannot_be_fused_says_so(function, message):
    with pytest.raises(ph.FusionError, match=message):
        ph.fuse(function)(np.ones((2, 2)))


def test_shapes_that_do_not_fit_raise_on_the_first_call_and_on_later_ones():
    fused = ph.fuse(lambda a, b: a + b)
    for _ in range(2):
        with pytest.raises(ph.ShapeError, match=r"fuse.*add: shapes \(2,\) and \(3,\)"):
            fused(np.ones(2), np.ones(3))
        assert fused(np.ones(2), np.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ph.softmax(ph.softmax(x), axis=0),
        lambda x: x - ph.max(x, -1),  # broadcasting pairs each column with a row's maximum
        lambda x: ph.softmax(x) > 0.3,
        lambda x: ph.sum(ph.max_grad(x, [1.0, 2.0, 3.0], 1), 1, keepdims=True) * ph.sum(x, 1),
        lambda x: ph.layer_norm(x, ph.sum(x, 0)),
        lambda x: ph.batch_norm(x, ph.mean(x, 0), ph.mean(x * x, 0)),
    ],
)
def test_steps_that_need_several_kernels(function):
    x = draw_normal(3, 3, dtype=float)
    assert_like_plain(function, x, tolerance=1e-12)
    fused, out = ph.fuse(function), np.empty_like(function(x))
    assert len(list_kernels(fused, x)) == 2
    assert fused(x, out=out) is out
    np.testing.assert_allclose(out, function(x), 1e-12)
    assert ph.explain(fused, x).op == "fuse(<lambda>)"
    with pytest.raises(ph.LocationError, match="plain would have to allocate"):
        fused.plain(x, out=out)


@pytest.mark.parametrize("form", ["managed", "pointwise", "list"])
def test_later_shapes_may_need_several_kernels(form):
    def compute_result(x, b):
        return x + ph.softmax(b)

    fused = ph.fuse(compute_result)
    for shape in (2, 3), (3,), (2, 3), (2, 1), (1, 3), (2, 3):
        x, b = draw_normal(2, 3, dtype=float), draw_normal(*shape, dtype=float)
        expected, call = compute_result(x, b), fused.pointwise if form == "pointwise" else fused
        np.testing.assert_allclose(call(x, b.tolist() if form == "list" else b), expected, 1e-12)
    assert len(list_kernels(fused, x, b)) == 1


def test_a_per_row_operand_and_a_computed_one(backend):
    def compute_result(x, weights):
        return ph.sum_grad(x, ph.sum(x, -1) * weights, -1) + x

    arguments = draw_normal(4, 4), draw_normal(4)
    assert_like_plain(compute_result, *arguments, tolerance=1e-5)
    assert len(list_kernels(ph.fuse(compute_result), *arguments)) == 1


@declare(lambda m, x: (x * np.arange(len(x))).sum(), Accuracy.CONDITIONED)
def first_moment(x: Value, axis: Axis = -1, keepdims: bool = False) -> Value:
    return row_sum(x * row_index(x))


def test_a_step_that_reads_the_row_index(backend):
    fused = ph.fuse(lambda b, x: first_moment(b + x))
    assert fused(np.ones(1), np.arange(6.0).reshape(2, 3)).tolist() == [8, 17]


@pytest.mark.parametrize("x", [np.ones((2, 0)), np.ones((0, 2)), np.ones((2, 2), ">f4")], ids=repr)
def test_empty_and_byte_swapped_arrays(backend, x):
    assert_like_plain(lambda x: (x - ph.sum(x, -1, keepdims=True), ph.sum(x, -1) + 1), x)


@pytest.mark.full
def test_a_call_under_torch_compile():
    torch, fused = pytest.importorskip("torch"), ph.fuse(lambda x: ph.relu(x) * 2)
    compiled = torch.compile(lambda x: fused(x) + 1, backend="eager")
    for _ in range(2):
        assert compiled(torch.tensor([-1.0, 1.0])).tolist() == [1, 3]


def test_the_longest_chain_and_its_gradient(backend):
    fused = ph.fuse(lambda x: ph.sum(repeat_steps(x, 127)))
    value, gradient = ph.value_and_grad(fused)(np.zeros(3))
    assert (float(value), gradient.tolist()) == (6, [0.5**127] * 3)


def test_no_name_becomes_code(backend):
    def compute_result(**arrays):
        return sum(arrays.values())

    compute_result.__name__ = name = 'x): raise SystemExit #\n"*/%0 = '
    arrays = dict.fromkeys([name, "class", "_route", "y", "0"], np.ones(1))
    assert ph.fuse(compute_result)(**arrays).tolist() == [5]
    assert ph.explain(ph.fuse(compute_result), **arrays).backend == backend


@ph.fuse
def halved(x):
    return x / 2


def test_fused_functions_and_their_ops_pickle():
    assert pickle.loads(pickle.dumps(halved)) is halved
    op = halved._cache.resolve_call((np.ones(1),), {})[0].op
    assert pickle.loads(pickle.dumps(op)) is op
