"""`value_and_grad` against finite differences, through every op, view and kind of write."""

import itertools
from functools import partial

import numpy as np
import pytest

import phloem as ph
from phloem import ops

IMAGE, ROWS = (2, 4, 5, 6), (3, 4)
MASK = np.array([True, False, False, True])
INDICES = np.array([[0, -1, 0], [2, 2, 1], [3, 0, 1]])


def assign_slices(x, v):
    y = x * x
    y[1:, ::2] = v
    y[0] += y[2]
    return y


def shift_rows(x):
    y = ph.sin(x)
    y[1:] = y[:-1]
    return y * x


def read_through_earlier_view(x):
    y = x + 1
    corner = y[:2, :2]
    y -= ph.sin(x)
    return corner * corner


def write_into_constant(x):
    buffer = ph.zeros((2, *x.shape), "float64")
    other_view = buffer.reshape(-1)
    ph.exp(x, out=buffer[1])
    buffer[0, 0] = x[1] * 3
    return other_view


def update_in_place(x):
    y = x * 2
    y += x
    return ph.tanh.pointwise(ph.relu.pointwise(y) - 0.5)


def overwrite_argument(x):
    x[0] = 0
    x -= 1
    return x * x


def make_case(name, function, *shapes):
    return pytest.param(function, shapes, id=name)


def is_unary_formula(op):
    return op.gradient and not op.structured and len(op.operands) == 1


def bind_required_scalars(op):
    required = {name: 1.5 for name in op.scalars if name not in op.defaults}
    return lambda x: op.function(x * x if op.name in ("log", "sqrt", "pow") else x, **required)


CASES = [
    *(
        make_case(op.name, bind_required_scalars(op), ROWS)
        for op in ops.declared()
        if is_unary_formula(op)
    ),
    *(
        make_case(
            f"{name}-{axis}", partial(getattr(ph, name), axis=axis, keepdims=axis == 1), (2, 3, 4)
        )
        for name in ("sum", "mean", "prod", "max", "absmax", "logsumexp")
        for axis in (1, (0, 2))
    ),
    *(
        make_case(f"{name}-{b}", getattr(ph, name), a, b)
        for name in ("add", "sub", "mul", "div", "minimum", "maximum")
        for a, b in [(ROWS, ROWS), ((3, 1), (2, 1, 4)), (ROWS, ())]
    ),
    *(
        make_case(f"matmul-{a}-{b}", ph.matmul, a, b)
        for a in [(3,), (2, 3), (4, 1, 2, 3)]
        for b in [(3,), (3, 5), (2, 3, 5)]
    ),
    make_case("operators", lambda a, b: 1 / (2 - a**2 * -b + abs(+a) / 3 + 9) @ b.T, ROWS, ROWS),
    make_case("numpy operands", lambda a: np.eye(3) @ a - MASK * a, ROWS),
    make_case("where", lambda a, b: ph.where(MASK, a, b) + ph.where(a > b, a, 0), ROWS, (4,)),
    make_case("max_pool", lambda x: ph.max_pool(x, 3, 2, 1, ceil_mode=True), IMAGE),
    make_case(
        "avg_pool", lambda x: ph.avg_pool(x, (2, 3), 1, "same", count_include_pad=False), IMAGE
    ),
    *(
        make_case(f"pool-{f.__name__}", lambda x, f=f: ph.pool(x, f, 3, 2, 1), IMAGE)
        for f in (np.max, np.min, np.mean)
    ),
    make_case("conv", lambda *a: ph.conv(*a, 2, [(1, 0), 2], (1, 2), 2), IMAGE, (6, 2, 2, 3), (6,)),
    make_case("lrn", lambda x: ph.lrn(x, 2, 0.7), IMAGE),
    make_case("layer_norm", ph.layer_norm, (2, 3, 4), (4,), (4,)),
    make_case("rms_norm", ph.rms_norm, ROWS, (4,)),
    make_case("norms alone", lambda x: ph.layer_norm(x) * ph.rms_norm(x), ROWS),
    make_case("batch_norm", lambda x, m, v, *a: ph.batch_norm(x, m, v * v, *a), IMAGE, *[(4,)] * 4),
    make_case("batch_norm alone", lambda x, m, v: ph.batch_norm(x, m, v * v), ROWS, (4,), (4,)),
    make_case("embedding", lambda t: ph.embedding(t, abs(INDICES)), (5, 2)),
    make_case("take_along_axis", lambda x: ph.take_along_axis(x, INDICES, 1), (1, 4)),
    make_case("argmax", lambda x: ph.take_along_axis(x, ph.argmax(x, 1, True), 1), ROWS),
    make_case("dropout", lambda x: ph.dropout(x, 0.4, 7), IMAGE),
    *(
        make_case(
            f"cross_entropy-{r}", lambda x, r=r: ph.cross_entropy(x, [3, -100, 0], -100, r), ROWS
        )
        for r in ("mean", "sum", "none")
    ),
    make_case("concat", lambda a, b: ph.concat([a, np.ones((3, 2)), b, a], 1), ROWS, (3, 1)),
    make_case(
        "copies", lambda x: ph.contiguous(x.T) * ph.cast(x, "float64").T * ph.tensor(x).T, ROWS
    ),
    make_case("sum_nd_strided", lambda s, d: ph.sum_nd_strided(s, d + 0, (2, 3)), (2, 2), ROWS),
    make_case("views", lambda x: ph.unpad(ph.nd_strided(x, (1, 2, 1, 1)), (0, 0, 1, 2)), IMAGE),
    make_case("reshapes", lambda x: ph.reshape(ph.transpose(x, (1, 3, 0, 2)), (4, -1)) ** 2, IMAGE),
    make_case("permuted results", lambda x: ph.exp(x.T).T * x + ph.sum(x.T * 2, 1), ROWS),
    make_case("indices", lambda x: x[0] * x[-1, ::-1] + x[1:, None, 2] + x[..., 0, 0], ROWS),
    make_case("rows one by one", lambda x: sum(row * row for row in x), ROWS),
    make_case("empty", lambda a, b: ph.sum(a[:0]) + ph.sum(ph.mean(a[:, :0], 0)) + b, ROWS, (2,)),
    make_case("assigned", assign_slices, ROWS, (2,)),
    *(
        make_case(function.__name__, function, ROWS)
        for function in (
            shift_rows,
            read_through_earlier_view,
            write_into_constant,
            update_in_place,
            overwrite_argument,
        )
    ),
]


@pytest.mark.parametrize(("function", "shapes"), CASES)
def test_gradients_match_finite_differences(function, shapes):
    random = np.random.default_rng(0)
    arrays = [np.array(random.uniform(0.3, 1.2, s) * random.choice([-1, 1], s)) for s in shapes]
    before = [array.copy() for array in arrays]
    weights = random.normal(size=function(*map(ph.tensor, arrays)).shape)

    def compute_loss(tensors):
        return ph.sum(function(*tensors) * weights)

    def evaluate_loss(index, change):
        perturbed = [array + change if i == index else array for i, array in enumerate(arrays)]
        return compute_loss([ph.tensor(array) for array in perturbed]).item()

    value, gradients = ph.value_and_grad(compute_loss)(arrays)
    assert value == evaluate_loss(0, 0)
    assert all(map(np.array_equal, arrays, before))
    for index, (shape, gradient) in enumerate(zip(shapes, gradients, strict=True)):
        assert (type(gradient), gradient.shape) == (np.ndarray, shape)
        for _ in range(3):
            step = random.normal(size=shape) * 1e-6
            change = (evaluate_loss(index, step) - evaluate_loss(index, -step)) / 2
            assert np.sum(gradient * step) == pytest.approx(change, rel=1e-6, abs=1e-13)


def test_every_op_with_a_float_result_has_a_rule_for_each_operand():
    ops_without_rules = {
        op.name
        for op in ops.declared()
        if "_grad" not in op.name
        and set(op.operands) - {*getattr(op.backward_rule, "operands", ()), "indices", "targets"}
    }
    comparisons = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
    assert ops_without_rules == {"argmax", *comparisons}


def test_ties_share_the_gradient():
    gradient = ph.value_and_grad(lambda x: ph.sum(ph.maximum(x, 1)) + ph.min(x))
    assert gradient([1.0, 1.0, 2.0])[1].tolist() == [1, 1, 1]


def differentiate_sum(function, argument):
    return ph.value_and_grad(lambda x: ph.sum(function(x)))(argument)[1]


@pytest.mark.parametrize("wrap", [lambda function: function, ph.fuse], ids=["plain", "fused"])
@pytest.mark.parametrize(
    ("branch", "slope"),
    [
        (ph.sqrt, 0.25),
        (lambda x: ph.sqrt(x) * ph.sqrt(x), 1),
        (lambda x: 1 / x, -1 / 16),
        (lambda x: x / ph.sqrt(x), 0.25),
        (lambda x: x * ph.log(x), np.log(4) + 1),
        (lambda x: ph.tanh(ph.log(x)), 16 / 17**2),
        (lambda x: x**-0.5, -1 / 16),
    ],
)
def test_the_unselected_branch_of_where_contributes_nothing(branch, slope, wrap):
    function = wrap(lambda x: ph.where(x > 0, branch(x), x))
    gradient = differentiate_sum(function, np.float32([-4, 0, 4]))
    assert gradient.tolist() == [1, 1, pytest.approx(slope, rel=1e-6)]


NON_FINITE = np.array([np.nan, np.inf, -np.inf, 0, -1, 1e300])


@pytest.mark.parametrize(
    "op",
    [op for op in ops.declared() if op.elementwise and op.backward_rule],
    ids=lambda op: op.name,
)
def test_a_zero_incoming_gradient_gives_zero_for_every_elementwise_op(op):
    columns = [grid.ravel() for grid in np.meshgrid(*[NON_FINITE] * len(op.operands))]
    scalars = {name: np.inf for name in op.scalars if name not in op.defaults}

    def discard_result(operands):
        return ph.where(False, op.function(operands[0][None], *operands[1:], **scalars), 0)

    assert not np.any(differentiate_sum(discard_result, columns))


@pytest.mark.parametrize("backend", ["native", "auto"])
def test_a_zero_incoming_gradient_gives_zero_in_the_gradient_ops(backend):
    with ph.use(backend):
        for function in (ph.sqrt_grad, ph.log_grad, ph.sigmoid_grad, ph.relu_grad, ph.sin_grad):
            assert not function(NON_FINITE, np.zeros(6)).any()
            assert np.isnan(function(1.0, [np.nan]))


BATCH_SHAPES = [(), (1,), (3,), (2, 1), (1, 3), (2, 3), (0, 1)]


@pytest.mark.parametrize(("m", "k", "n"), [(2, 5, 1), (1, 5, 4), (2, 2, 30), (30, 1, 2)])
def test_matmul_gradients_match_einsum_in_every_broadcast(m, k, n):
    random = np.random.default_rng(0)
    for a_batch, b_batch in itertools.product(BATCH_SHAPES, repeat=2):
        if {a_batch[:1], b_batch[:1]} == {(0,), (2,)}:
            continue  # they do not broadcast
        a, b = random.normal(size=(*a_batch, m, k)), random.normal(size=(*b_batch, k, n))
        dy = random.normal(size=(a @ b).shape)
        gradients = differentiate_sum(lambda p, dy=dy: (p[0] @ p[1]) * dy, (a, b))
        stacks = np.einsum("...mn,...kn->...mk", dy, b), np.einsum("...mk,...mn->...kn", a, dy)
        for operand, gradient, stack in zip((a, b), gradients, stacks, strict=True):
            stack = stack.sum(tuple(range(stack.ndim - operand.ndim)))
            axes = tuple(axis for axis, length in enumerate(operand.shape) if length == 1)
            np.testing.assert_allclose(gradient, stack.sum(axes, keepdims=True), atol=1e-12)
