"""Checks of the ops that have no formula, on the calls that their samples describe."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np

from phloem import ops
from phloem._base.dtypes import FLOATS, DType, compute_dtype, is_float
from phloem._base.shapes import Shape
from phloem._schema.op import Accuracy, Op
from phloem.conformance import _inputs as inputs
from phloem.conformance._arrangement import CHANNELS_LAST, OFFSET, Arrangement
from phloem.conformance._check import Check, on_structured
from phloem.conformance._formats import Array, get_format, to_float64
from phloem.conformance._problems import ROUNDS, draw_moderate_values
from phloem.conformance._sampling import (
    Sample,
    draw_sample,
    find_primal,
    is_multilinear,
    list_random_samples,
    list_samples,
)
from phloem.conformance._trial import Problem, Trial
from phloem.formula import Role

_GUARDED = Arrangement((OFFSET,), OFFSET)
_CHANNELS_LAST = Arrangement((CHANNELS_LAST,))
_MAX_DIFFERENCED_SIZE = 700  # elements, each of which costs two evaluations of a definition
_DIFFERENCE_STEP = 2.0**-14  # less than the distance between two of `_draw_distinct`


def _list_small_samples(op: Op) -> list[Sample]:
    return [sample for sample in list_samples(op) if not sample.is_large]


def _list_large_samples(op: Op) -> list[Sample]:
    return [sample for sample in list_samples(op) if sample.is_large]


def _select_for_dtype(trial: Trial, samples: Sequence[Sample]) -> Sequence[Sample]:
    """All of them in the full run. Otherwise each dtype gets a share, round-robin."""
    dtype_count = len(FLOATS)
    if trial.full or len(samples) < dtype_count:
        return samples
    dtype_index = (
        FLOATS.index(trial.dtype.name) if is_float(trial.dtype) else trial.dtype.num % dtype_count
    )
    return [
        sample
        for index, sample in enumerate(samples)
        if (index + index // dtype_count) % dtype_count == dtype_index
    ]


def _check_both_layouts(trial: Trial, problem: Problem) -> None:
    trial.check(problem)
    trial.check(problem, _CHANNELS_LAST)


def check_samples(trial: Trial, select_samples: Callable[[Op], list[Sample]]) -> None:
    if not list_samples(trial.op):
        trial.outcome.declines.append(f"the conformance suite: {trial.op.name} declares no samples")
    for sample in _select_for_dtype(trial, select_samples(trial.op)):
        _check_sample(trial, sample)


def _check_sample(trial: Trial, sample: Sample) -> None:
    first, second = (sample.make_problem(trial, round_index) for round_index in ROUNDS)
    trial.check(first)
    trial.check(second)
    trial.check(first, _GUARDED)
    trial.check(second, _CHANNELS_LAST)


def check_random_samples(trial: Trial) -> None:
    samples = list_random_samples(trial.op)
    for arguments in samples:
        for _ in range(math.ceil((48 if trial.full else 6) / len(samples))):
            _check_sample(trial, draw_sample(trial.op, arguments, trial.random))


def check_hard_values(trial: Trial, select_samples: Callable[[Op], list[Sample]]) -> None:
    """Ties, infinities, and neighbours of very different sizes."""
    random, float_format = trial.random, get_format(trial.dtype)

    def draw_ties(shape: Shape, is_data: bool) -> Array:
        return random.choice([-2.0, -1, -1, 1], shape)

    def draw_masked(shape: Shape, is_data: bool) -> Array:
        share = random.choice([0.05, 0.6]) * is_data
        return np.where(random.random(shape) < share, -inf, draw_moderate_values(random, shape))

    def draw_uneven(shape: Shape, is_data: bool) -> Array:
        reach = min(float_format.top // 4, 20) * is_data
        powers = random.choice([0, 0, 0, 4, -reach, reach], shape)
        return np.asarray(np.ldexp(draw_moderate_values(random, shape), powers))

    def draw_whole_range(shape: Shape, is_data: bool) -> Array:
        marks = inputs.list_critical_values(trial.dtype, ())
        pool = np.concatenate(
            [marks[marks != 0], [-0.0], inputs.draw_whole_range(random, 9, trial.dtype)]
        )
        return np.asarray(random.choice(pool, shape))

    draws = [
        draw_ties,
        draw_masked,
        draw_uneven,
        *[draw_whole_range] * (trial.op.accuracy is Accuracy.ROUNDED),
    ]
    for sample in _select_for_dtype(trial, select_samples(trial.op)):
        for draw in draws[: 1 if sample.is_large else None]:
            operands = sample.draw_operands(random, trial.dtype, draw)
            problem = sample.make_problem_from(trial, operands, moderate=False)
            if is_multilinear(trial.op):  # whether padding times infinity is NaN is left open
                problem.expected["slack"][np.isnan(problem.expected["value"])] = inf
            _check_both_layouts(trial, problem)


def _make_nan_problem(trial: Trial, sample: Sample, operands: list[Any]) -> Problem:
    """Accepts anything for a NaN that the definition got by multiplying padding."""
    problem = sample.make_problem_from(trial, operands, moderate=False)
    if is_multilinear(sample.op):
        zeros, others = (
            sample.evaluate([x if x is None else np.where(np.isnan(x), n, x) for x in operands])
            for n in (0.0, 7.0)
        )
        problem.expected["slack"][np.isnan(problem.expected["value"]) & (zeros == others)] = inf
    return problem


def check_nan_positions(trial: Trial) -> None:
    """At a few indices at a time. A NaN in a weight need only reach the results that it must."""
    samples = [sample for sample in _list_small_samples(trial.op) if sample.size > 1]
    for sample in samples if trial.full else _select_for_dtype(trial, samples[:3]):
        clean = sample.make_problem(trial, 0)
        for index, x in enumerate(clean.operands):
            if x is None or sample.slots[index][1] is not Role.VALUES:
                continue
            is_data = index in sample.find_data_operands()
            indices = trial.random.permutation(x.size)
            count = max(1, min(x.size // 32, clean.expected.size // 4, 12))
            for start in range(0, min(x.size, count * (24 if is_data else 2)), count):
                operands = [*clean.operands[:index], x.copy(), *clean.operands[index + 1 :]]
                operands[index].flat[indices[start : start + count]] = nan
                problem = _make_nan_problem(trial, sample, operands)
                if not is_data:
                    problem.expected["slack"][~np.isnan(problem.expected["value"])] = inf
                _check_both_layouts(trial, problem)


_PRODUCTS = (ops.matmul.op, ops.conv.op, ops.conv_grad_data.op, ops.conv_grad_filter.op)


def check_long_sums(trial: Trial) -> None:
    """Equal terms, whose rounding errors all have the same sign."""
    for sample in filter(lambda item: item.is_long, list_samples(trial.op)):
        ones = sample.draw_operands(trial.random, trial.dtype, lambda shape, _: np.ones(shape))
        problem = sample.make_problem_from(trial, ones)
        trial.check(problem)
        # The definition's own sums would be biased too, so they are of ones where that scales.
        index = sample.find_data_operands()[-1]
        doubled, operands = (
            [*ones[:index], np.full_like(ones[index], level), *ones[index + 1 :]]
            for level in (2, 0.1)
        )
        value = sample.evaluate(ones)
        if value.any() and np.array_equal(sample.evaluate(doubled), 2 * value):  # 0 proves nothing
            term_counts, value = value, value * float(operands[index].flat[0])
            expected = sample.make_expected(value, abs(value), trial.dtype)
            if trial.library_products and trial.op in _PRODUCTS and is_float(trial.dtype):
                unit_roundoff = np.finfo(compute_dtype(trial.dtype)).eps / 2
                expected["slack"] += term_counts * unit_roundoff * abs(value)
            _check_both_layouts(trial, Problem(tuple(operands), sample.parameters, expected))


def check_number_operands(trial: Trial) -> None:
    """Each operand that has a default, as that default and as another number."""
    op = trial.op
    for sample in _list_small_samples(op)[:3]:
        for name in set(op.operands) & op.defaults.keys():
            for number in op.defaults[name], -0.625, 2.0:
                operands = list(sample.make_problem(trial, 0).operands)
                operands[op.operands.index(name)] = number
                trial.check(sample.make_problem_from(trial, operands))


def check_integers(trial: Trial) -> None:
    """Exact results that wrap as NumPy's do, also for integers that no float64 holds."""
    for sample in _select_for_dtype(trial, _list_small_samples(trial.op)):
        operands = sample.draw_operands(
            trial.random,
            trial.dtype,
            lambda s, _: inputs.draw_integers(trial.random, s, trial.dtype),
        )
        _check_both_layouts(trial, sample.make_problem_from(trial, operands))


def _draw_distinct(random: np.random.Generator, shape: Shape) -> Array:
    """Up to 1,024 numbers that every format tells apart."""
    sizes = np.outer(2.0 ** np.arange(-9, -5), np.arange(128, 256)).ravel()
    return random.permutation([*sizes, *-sizes])[: math.prod(shape)].reshape(shape)


def _find_view(op: Op) -> Any:
    """The view that `op` is the gradient of, if it is. Views are not ops."""
    function = getattr(ops, op.name.removesuffix("_grad"), None)
    return None if hasattr(function, "op") else function


def check_finite_differences(trial: Trial) -> None:
    """A gradient against its forward op's definition, which shares nothing with its own."""
    op, random = trial.op, trial.random
    samples = [
        sample for sample in _list_small_samples(op) if 1 < sample.size <= _MAX_DIFFERENCED_SIZE
    ]
    for sample in samples if trial.full else sorted(samples, key=lambda item: item.size)[:4]:
        operands = sample.draw_operands(
            random, trial.dtype, lambda shape, _: _draw_distinct(random, shape)
        )
        named = dict(zip(op.operands, operands, strict=True))
        forward = _bind_forward(sample, named)
        source = find_primal(op)
        x = named.get(source[1] if source else op.operands[0])
        x = to_float64(_draw_distinct(random, sample.result_shape) if x is None else x)
        slopes, dy = np.zeros(x.shape), to_float64(named["dy"])
        for index in np.ndindex(x.shape):
            low, high = x.copy(), x.copy()
            low[index], high[index] = x[index] - _DIFFERENCE_STEP, x[index] + _DIFFERENCE_STEP
            slopes[index] = np.sum((forward(high) - forward(low)) * dy) / (2 * _DIFFERENCE_STEP)
        expected = sample.make_expected(slopes, sample.compute_term_sizes(operands), trial.dtype)
        expected["slack"] += 1e-7 * np.abs(dy).max()  # the error of the differences themselves
        expected["slack"][np.isnan(slopes)], expected["signed"] = inf, False
        trial.check(
            Problem(tuple(operands), sample.parameters, expected, True, Accuracy.CONDITIONED)
        )


def _bind_forward(sample: Sample, named: dict[str, Any]) -> Callable[[Array], Array]:
    """The forward op as a function of one operand, with the others as they are `named`."""
    source = find_primal(sample.op)
    if source is None:
        return lambda x: _find_view(sample.op)(x, **sample.parameters)
    (op, variable), arguments = source, sample.arguments
    forward = Sample(op, arguments)
    return lambda x: forward.evaluate([x if n == variable else named.get(n) for n in op.operands])


def _make_filter(list_items: Callable[[Op], Iterable[object]]) -> Callable[[Op, DType], bool]:
    return lambda op, dtype: on_structured(op, dtype) and any(list_items(op))


CHECKS = [
    Check(
        "samples",
        partial(check_samples, select_samples=_list_small_samples),
        on_structured,
        "claims",
    ),
    Check("random samples", check_random_samples, _make_filter(list_random_samples)),
    Check(
        "large samples",
        partial(check_samples, select_samples=_list_large_samples),
        _make_filter(_list_large_samples),
        size="large",
    ),
    Check(
        "hard values",
        partial(check_hard_values, select_samples=_list_small_samples),
        _make_filter(_list_small_samples),
        "claims",
    ),
    Check(
        "ties in large samples",
        partial(check_hard_values, select_samples=_list_large_samples),
        _make_filter(lambda op: _list_large_samples(op) if Role.INDICES not in op.roles else ()),
        size="large",
    ),
    Check("NaN at each index", check_nan_positions, _make_filter(_list_small_samples)),
    Check(
        "equal terms",
        check_long_sums,
        _make_filter(lambda op: (s.is_long for s in list_samples(op))),
        size="large",
    ),
    Check(
        "numbers as operands",
        check_number_operands,
        _make_filter(lambda op: op.defaults.keys() & op.operands),
    ),
    Check(
        "samples of integers",
        check_integers,
        lambda op, dtype: op.structured and not is_float(dtype),
        "claims",
    ),
    Check(
        "finite differences of samples",
        check_finite_differences,
        _make_filter(
            lambda op: _list_small_samples(op) if find_primal(op) or _find_view(op) else ()
        ),
    ),
]
