"""Random programs give the plain function's result, apart from fewer roundings.

A running error analysis of the plain function bounds what fewer roundings can change. The bound is
0 for integers and booleans, so every comparison and every selection must agree.
"""

import random

import ml_dtypes
import numpy as np
import pytest

import phloem as ph

from .checks import to_numpy

FLOAT_DTYPES = ["float32", "float32", "float64", "float16", ml_dtypes.bfloat16]
DTYPES = [*FLOAT_DTYPES, "bool", "int8", "uint8", "int32", "int64", "uint64"]
FLOATS = [0.0, 0.1, 0.3, -0.1, 1.0, -2.5, 3.0, 2049.0, 1e-4]
INTEGERS = [0, 1, -1, 3, 100, 127, 255, 2**24 + 1, 1_700_000_001, 2**53 + 1]
SHAPES = [(3, 3), (3, 3), (3, 3), (3,), (3, 1), ()]


def bound_sum(values, errors):
    return sum(errors)


def bound_product(values, errors):
    return (values[0] + errors[0]) * errors[1] + values[1] * errors[0]


def bound_rows(axis, keepdims):
    return lambda values, errors: np.sum(errors[0] * 4, axis, keepdims=keepdims)


def bound_softmax(values, errors):
    return np.expm1(2 * np.max(errors[0], -1, keepdims=True)) + 1e-30 * errors[0]


STATEMENTS = {
    **dict.fromkeys(["{} + {}", "{} - {}", "ph.add({}, {})", "ph.sub({}, {})"], bound_sum),
    **dict.fromkeys(["ph.maximum({}, {})", "ph.minimum({}, {})"], bound_sum),
    **dict.fromkeys(["-{}", "abs({})", "ph.relu({})", "ph.neg({})", "{} / 4"], bound_sum),
    **dict.fromkeys(["{} * {}", "ph.mul({}, {})"], bound_product),
    "{} ** 2": lambda values, errors: bound_product(values * 2, errors * 2),
    **dict.fromkeys(["{} > {}", "{} == {}", "ph.less_equal({}, {})", "{} != {}"], None),
    **dict.fromkeys(["({} > 0) & ({} < 3)", "~({} >= 1)"], None),
    "ph.where({1}, {0}, {2})": lambda values, errors: errors[0] + errors[2],
    "ph.where({1} > {2}, {0}, 0)": lambda values, errors: errors[0],
    "ph.where({1} == {2}, 1, {0})": lambda values, errors: errors[0],
    "{0} if isinstance({1}, np.ndarray) else -{0}": lambda values, errors: errors[0],
    "{0} + 0 if {1} is {2} else -{0}": lambda values, errors: errors[0],
    "ph.max({}, -1, keepdims=True)": bound_rows(-1, True),
    "ph.max({}, -1)": bound_rows(-1, False),
    "ph.min({}, 0)": bound_rows(0, False),
}
INEXACT_STATEMENTS = {
    "ph.tanh({})": bound_sum,
    "ph.sum({}, -1, keepdims=True)": bound_rows(-1, True),
    "ph.mean({}, 0)": bound_rows(0, False),
    "ph.sum({})": bound_rows(None, False),
    "ph.softmax({})": bound_softmax,
}
"""Their last bit depends on a kernel's order of operations, so no comparison takes their result."""


def draw_array(generator):
    dtype, shape = np.dtype(generator.choice(DTYPES)), generator.choice(SHAPES)
    pool = FLOATS if dtype.kind in "fV" else INTEGERS
    array = np.array(generator.choices(pool, k=int(np.prod(shape)))).astype(dtype).reshape(shape)
    return ph.tensor(array) if generator.random() < 0.3 else array


def draw_argument(generator, earlier):
    kind = generator.random()
    if kind < 0.6:
        return draw_array(generator)
    if kind < 0.7:
        return generator.choice(earlier)
    if kind < 0.85:
        return generator.choice([*FLOATS, *INTEGERS, 10**30, True])
    scalar_type = np.dtype(generator.choice(["float16", "float32", "float64", "int16"])).type
    return scalar_type(generator.choice(FLOATS))


def get_magnitude(value):
    return abs(to_numpy(value).astype(float))


def bound_error(rule, operands, errors, result):
    """How far from `result` the same statement may be when nothing in it is rounded."""
    dtype = to_numpy(result).dtype
    if dtype.kind in "biu":
        return np.zeros(np.shape(to_numpy(result)))
    limits = ml_dtypes.finfo(dtype)
    epsilon, smallest, largest = 8 * float(limits.eps), float(limits.tiny), float(limits.max)
    magnitudes = [get_magnitude(operand) for operand in operands]
    converted = [
        np.where(magnitude > largest, np.inf, error + epsilon * magnitude + smallest)
        for magnitude, error in zip(magnitudes, errors, strict=True)
    ]
    return rule(magnitudes, converted) + epsilon * get_magnitude(result) + smallest


def draw_program(generator):
    """A function's source, its arguments, and a bound on the error of each result."""
    arguments = [draw_array(generator)]
    arguments += [draw_argument(generator, arguments) for _ in range(3)]
    values = {f"a{index}": value for index, value in enumerate(arguments)}
    lines, errors, inexact = [f"def program({', '.join(values)}):"], {}, set()
    traced = [name for name, value in values.items() if isinstance(value, np.ndarray | ph.Tensor)]
    statements, length = STATEMENTS | INEXACT_STATEMENTS, generator.randint(1, 7)
    while len(errors) < length:
        template, name = generator.choice(list(statements)), f"v{len(errors)}"
        operands = [generator.choice(traced[-2:])]
        for _ in range(max(template.count("{}"), 3 if "{1}" in template else 0) - 1):
            is_literal = generator.random() < 0.3 and " is " not in template
            literal = f"({generator.choice(FLOATS + INTEGERS)!r})"
            operands.append(literal if is_literal else generator.choice(list(values)))
        if template.count("{}") == 2 and generator.random() < 0.5:
            operands.reverse()
        compared = operands[1:] if "{1}" in template else [] if statements[template] else operands
        if not inexact.isdisjoint(compared):
            continue
        expression, scope = template.format(*operands), {"ph": ph, "np": np, **values}
        try:
            result = eval(expression, scope)
        except (TypeError, ValueError, OverflowError):
            continue
        values[name] = result
        errors[name] = bound_error(
            statements[template],
            [eval(operand, scope) for operand in operands],
            [errors.get(operand, 0.0) for operand in operands],
            result,
        )
        if template in INEXACT_STATEMENTS or not inexact.isdisjoint(operands):
            inexact.add(name)
        traced.append(name)
        lines.append(f"    {name} = {expression}")
    outputs = [name, *generator.sample(list(errors), generator.randint(0, min(2, length)))]
    lines.append(f"    return {', '.join(outputs)}")
    return "\n".join(lines), arguments, [errors[name] for name in outputs]


def check_program(seed):
    with ph.use("native"):
        source, arguments, bounds = draw_program(random.Random(seed))
        scope = {"ph": ph, "np": np}
        exec(source, scope)
        expected = scope["program"](*arguments)
    actual = ph.fuse(scope["program"])(*arguments)
    report = f"seed {seed}\n{source}\n{arguments}\n{actual!r}\n{expected!r}"
    assert type(actual) is type(expected), report
    results = zip(actual, expected, strict=True) if len(bounds) > 1 else [(actual, expected)]
    for (fused, plain), bound in zip(results, bounds, strict=True):
        assert type(fused) is type(plain), report
        fused, plain = to_numpy(fused), to_numpy(plain)
        assert (fused.dtype, fused.shape) == (plain.dtype, plain.shape), report
        is_close = abs(fused.astype(float) - plain.astype(float)) <= bound
        is_allowed = (fused == plain) | ((bound != 0) & (is_close | ~np.isfinite(bound)))
        assert np.all(is_allowed), report


@pytest.mark.parametrize(
    ("backend_name", "seeds"),
    [
        ("native", range(250)),
        ("simd", range(400, 420)),
        pytest.param("native", range(1000, 11_000), marks=pytest.mark.full),
        pytest.param("simd", range(11_000, 11_500), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_random_program_gives_the_plain_result(backend_name, seeds):
    with ph.use(backend_name, "auto"), np.errstate(all="ignore"):
        for seed in seeds:
            check_program(seed)


SMOOTH_STATEMENTS = [
    "{} + {}", "{} * {}", "{} / (2 + ph.tanh({}))", "ph.where({} > 0.1, {}, 0.5)", "ph.sin({})",
    "ph.softmax({})", "ph.softmax({}, 0)", "ph.layer_norm({}, eps=1.0)", "ph.sum({}, 0)",
    "ph.sum({}, -1, keepdims=True)", "ph.mean({}, -1)", "ph.logsumexp({}, -1, True)", "ph.mean({})",
]  # fmt: skip


def check_shapes_and_gradients(seed):
    """One function of float64 Tensors, called with several shapes of the same ranks."""
    generator, names, lines = random.Random(seed), ["a", "b", "c"], ["def program(a, b, c):"]
    for index in range(generator.randint(2, 6)):
        operands = generator.choice(names[-2:]), generator.choice(names)
        lines.append(f"    v{index} = {generator.choice(SMOOTH_STATEMENTS).format(*operands)}")
        names.append(f"v{index}")
    source = "\n".join([*lines, f"    return {names[-1]}, {generator.choice(names[3:])}"])
    scope = {"ph": ph}
    exec(source, scope)

    def differentiate(function, arrays):
        def compute_loss(arrays):
            return sum(ph.sum(ph.cos(output)) for output in function(*arrays))

        return ph.value_and_grad(compute_loss)(arrays)

    fused, ranks = ph.fuse(scope["program"]), [2, generator.choice([1, 2]), 2]
    for _ in range(4):
        shapes = [generator.choices([3, 3, 3, 1], k=rank) for rank in ranks]
        arrays = [np.random.default_rng([seed, i]).normal(size=s) for i, s in enumerate(shapes)]
        try:
            value, gradients = differentiate(scope["program"], arrays)
        except ph.ShapeError:  # possibly in a step whose result is unused, which fusion drops
            continue
        fused_value, fused_gradients = differentiate(fused, arrays)
        for pair in zip([fused_value, *fused_gradients], [value, *gradients], strict=True):
            np.testing.assert_allclose(
                *pair, 1e-9, 1e-9, err_msg=f"{source}\n{shapes}", strict=True
            )


@pytest.mark.parametrize(
    ("backend_name", "seeds"),
    [
        ("native", range(25)),
        pytest.param("native", range(100, 1000), marks=pytest.mark.full),
        pytest.param("simd", range(1000, 1040), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_random_program_gives_the_plain_gradients_for_any_shapes(backend_name, seeds):
    with ph.use(backend_name):
        for seed in seeds:
            check_shapes_and_gradients(seed)
