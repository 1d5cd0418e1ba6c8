"""Checks of what an op computes: its accuracy over the whole range, and its pinned values."""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from phloem._base.dtypes import FLOAT32, FLOAT64, DType, is_float
from phloem._schema.op import FIXED_DTYPES, Accuracy, Kind, Op
from phloem.conformance import _inputs as inputs
from phloem.conformance._accuracy import ULPS, make_expected
from phloem.conformance._arithmetic import get_precise_math
from phloem.conformance._arrangement import TRANSPOSED, Arrangement
from phloem.conformance._check import Check, on_elements, on_formulas, on_rows
from phloem.conformance._formats import Array, get_format, round_to_dtype, to_float64, wrap_to_dtype
from phloem.conformance._oracle import Oracle
from phloem.conformance._problems import (
    ROUNDS,
    Rows,
    as_operand,
    draw_moderate_row,
    draw_moderate_values,
    get_parameters,
    has_channel_operands,
    list_variants,
    make_first_operand,
    make_row_operands,
    takes_result,
    uses_row_product,
)
from phloem.conformance._trial import Problem, Trial
from phloem.formula import Role

_VECTOR_TEST_LENGTH = 131  # some whole vectors of any width, and a remainder


def check_whole_range(trial: Trial) -> None:
    variants = list_variants(trial.op)
    count = math.ceil((200 if trial.full else 10) / len(variants))
    for parameters in variants:
        oracle = Oracle(trial.op, trial.dtype, parameters)
        operands = _draw_operands(trial, oracle, count)
        expected = oracle.evaluate_elements(operands)
        # A kernel may take one path for a vector of like values, and another for a mixed one.
        by_size = np.argsort(np.abs(to_float64(operands[0])))
        for order in by_size, trial.random.permutation(len(expected)):
            shuffled = tuple(operand[order] for operand in operands)
            problem = Problem(shuffled, parameters, expected[order], moderate=False)
            trial.check(_as_channels(trial.op, problem))


def _as_channels(op: Op, problem: Problem) -> Problem:
    """A problem on vectors, as one on a batch of one if the op needs channels."""
    if not has_channel_operands(op):
        return problem
    pairs = zip(op.roles, problem.operands, strict=True)
    operands = tuple(
        operand if role is Role.PER_CHANNEL else operand[None] for role, operand in pairs
    )
    return problem._replace(operands=operands, expected=problem.expected[None])


def _draw_operands(trial: Trial, oracle: Oracle, count: int) -> list[Array]:
    """The elements of each operand."""
    op, dtype, random = trial.op, trial.dtype, trial.random
    marks = inputs.list_critical_values(dtype, (oracle.parameters[name] for name in op.scalars))
    x = make_first_operand(
        oracle, np.concatenate([marks, inputs.draw_whole_range(random, count, dtype)])
    )
    others = len(op.operands) - 1
    blocks = [[x, *(draw_moderate_values(random, len(x)) for _ in range(others))]]
    if has_channel_operands(op):  # their statistics stay ordinary, and dy takes the whole range too
        blocks.append(
            [
                x if role is Role.VALUES else abs(draw_moderate_values(random, len(x)))
                for role in op.roles
            ]
        )
    elif Role.CONDITION in op.roles:
        blocks.append([random.permutation(marks) for _ in op.operands])
    elif op.forward:
        x = x[len(marks) :]
        blocks.append([x, *[inputs.draw_gradients(random, len(x), dtype)] * others])
        dy = inputs.list_extreme_values(dtype)
        for plain in make_first_operand(oracle, np.array([0.625, -1.75])):
            blocks.append([np.full(len(dy), plain), *[dy] * others])
    elif others:
        blocks.append([random.permutation(x) for _ in op.operands])
        blocks.append([x, *[to_float64(x) * random.uniform(0.95, 1, len(x))] * others])
        corners = itertools.product(inputs.list_extreme_values(dtype), repeat=2)
        a, b = np.transpose(list(corners))
        blocks.append([a, *[b] * others])
    return [
        np.concatenate([as_operand(role, operand, dtype) for operand in column])
        for role, column in zip(op.roles, zip(*blocks, strict=True), strict=True)
    ]


def check_all_inputs(trial: Trial) -> None:
    x = inputs.list_all_values(trial.dtype)
    for index, parameters in enumerate(list_variants(trial.op)[:2]):
        expected = _compute_all_answers(trial.op, trial.dtype, index)
        for step in 1, -1:
            trial.check(Problem((x[::step],), parameters, expected[::step], moderate=False))


@cache  # each takes seconds, and serves every backend
def _compute_all_answers(op: Op, dtype: DType, variant: int) -> Array:
    return Oracle(op, dtype, list_variants(op)[variant]).evaluate_elements(
        [inputs.list_all_values(dtype)]
    )


def check_hard_rows(trial: Trial) -> None:
    lengths = (2, 3, 7, 19, 70, 300) if trial.full else (2, 19)
    for parameters, length in itertools.product(list_variants(trial.op), lengths):
        oracle = Oracle(trial.op, trial.dtype, parameters)
        hard = inputs.draw_hard_rows(trial.random, length, trial.dtype)
        if uses_row_product(trial.op):
            hard = inputs.draw_hard_factors(trial.random, length)
        row_table = [make_row_operands(trial, oracle, x, moderate=False) for x in hard]
        if trial.op.forward:
            top = get_format(trial.dtype).top
            for scale in 2.0 ** (top - 11), 2.0 ** (11 - top):
                row_table += [
                    [
                        first,
                        *(
                            round_to_dtype(to_float64(operand) * scale, trial.dtype)
                            for operand in others
                        ),
                    ]
                    for first, *others in row_table[1:4]
                ]
        _check_both_axes(trial, oracle, row_table, moderate=False)


def check_nan_in_rows(trial: Trial) -> None:
    """A NaN at each position of each operand, between rows that it must not reach."""
    oracle = Oracle(trial.op, trial.dtype, get_parameters(trial.op, 0))
    for length in (3, 37, *[_VECTOR_TEST_LENGTH] * trial.full):
        clean = make_row_operands(trial, oracle, draw_moderate_row(trial, length, 0))
        row_table = [clean]
        for which, operand in enumerate(clean):
            for position in np.ndindex(
                0 if trial.op.operands[which] in trial.op.absent else operand.shape
            ):
                with_nan = [array.copy() for array in clean]
                with_nan[which][position] = math.nan
                row_table += [with_nan, clean][: 1 + (len(row_table) % 3 == 0)]
        _check_both_axes(trial, oracle, row_table, moderate=True)


def check_masked_rows(trial: Trial) -> None:
    """Long rows that are -inf up to, or from, some position, as under an attention mask."""
    oracle = Oracle(trial.op, trial.dtype, get_parameters(trial.op, 0))
    for length in 40, 5000:
        position, x = np.arange(length), draw_moderate_row(trial, length, 0)
        masks = [position < length - 6, position >= 6, position % 3 > 0, position < length // 2]
        row_table = [
            make_row_operands(trial, oracle, np.where(mask, -math.inf, x)) for mask in masks
        ]
        _check_both_axes(trial, oracle, row_table, moderate=True)


def _check_both_axes(
    trial: Trial, oracle: Oracle, row_table: list[list[Array]], moderate: bool
) -> None:
    count = len(row_table)
    rows = Rows((count, len(row_table[0][0])), -1)
    problem = rows.make_problem(oracle, row_table, np.arange(count), moderate)._replace(
        moderate=False
    )
    for round_index in ROUNDS:
        operands = [
            array if name in trial.op.absent else np.roll(array, round_index, axis=0)
            for name, array in zip(trial.op.operands, problem.operands, strict=True)
        ]
        expected = np.roll(problem.expected, round_index, axis=0)
        trial.check(problem._replace(operands=tuple(operands), expected=expected))
        if "axis" in trial.op.options:
            parameters = {**problem.parameters, "axis": 0}
            trial.check(
                Problem(tuple(operand.T for operand in operands), parameters, expected.T, False)
            )
        else:
            trial.check(problem, Arrangement((TRANSPOSED,)))


def check_known_values(trial: Trial) -> None:
    op = trial.op
    for arguments, result in _list_known_values(op, trial.dtype):
        count = len(op.operands)
        operands = tuple(
            operand
            if operand is None
            else np.array(operand, FIXED_DTYPES[role])
            if role in FIXED_DTYPES
            else round_to_dtype(operand, trial.dtype)
            for role, operand in zip(op.roles, arguments, strict=False)
        )
        parameters = dict(zip(op.scalars + op.options, arguments[count:], strict=False))
        signed = op.elementwise and op.accuracy is not Accuracy.CONDITIONED
        problem = Problem(
            operands, parameters, make_expected(result, signed=signed), moderate=False
        )
        for _ in ROUNDS:
            trial.check(problem)
        if op.elementwise and not has_channel_operands(op):
            *tiled, expected = (
                np.resize(
                    np.broadcast_to(np.asarray(operand), problem.expected.shape),
                    _VECTOR_TEST_LENGTH,
                )
                for operand in (*operands, problem.expected)
            )
            trial.check(problem._replace(operands=tuple(tiled), expected=expected))
        else:
            trial.check(problem, Arrangement((TRANSPOSED,)))


def _list_known_values(op: Op, dtype: DType) -> Iterator[Any]:
    """The known values whose operands `dtype` holds as well as float32 would."""
    for known in op.known:
        operands = [x for x in known.arguments[: len(op.operands)] if x is not None]
        representable = (
            np.array_equal(
                to_float64(round_to_dtype(x, dtype)), round_to_dtype(x, FLOAT32), equal_nan=True
            )
            and np.array_equal(np.isfinite(x), np.isfinite(round_to_dtype(x, FLOAT32)))
            for x in operands
        )
        if dtype == FLOAT64 or all(representable):
            yield known


def check_finite_differences(trial: Trial) -> None:
    """A gradient against its forward op's definition, which shares nothing with its own."""
    op, dtype = trial.op, trial.dtype
    assert op.forward is not None
    for parameters in list_variants(op):
        oracle, forward = Oracle(op, dtype, parameters), Oracle(op.forward, dtype, parameters)
        x = round_to_dtype(draw_moderate_values(trial.random, 6), dtype)
        others = [
            round_to_dtype(abs(draw_moderate_values(trial.random, 6)), dtype)
            for _ in op.operands[2:]
        ]
        if op.elementwise:
            defined = np.isfinite(forward.evaluate_elements([x, *others])["value"])
            x, *others = (item[defined] for item in (x, *others))
            dy = round_to_dtype(draw_moderate_values(trial.random, len(x)), dtype)
            slopes = np.array(
                [forward.differentiate(*item) for item in zip(x, dy, *others, strict=True)]
            )
        else:
            dy = make_row_operands(trial, oracle, x)[1]
            slopes = forward.differentiate(x, dy, *others)
        epsilon = get_format(dtype if takes_result(op) or dtype == FLOAT64 else FLOAT32).epsilon
        expected = make_expected(slopes, ULPS * epsilon * np.abs(to_float64(dy)).max(initial=0))
        problem = Problem((make_first_operand(oracle, x, False), dy, *others), parameters, expected)
        trial.check(_as_channels(op, problem))


def check_integers(trial: Trial) -> None:
    """Exact results that wrap as NumPy's do, also for integers that no float64 holds."""
    op = trial.op
    for parameters in list_variants(op):
        if not all(isinstance(parameters[name], int) for name in op.scalars):
            continue
        rest = [parameters[name] for name in op.scalars + op.options]
        for _ in ROUNDS:
            operands = [
                inputs.draw_integers(
                    trial.random, 3 * _VECTOR_TEST_LENGTH, FIXED_DTYPES.get(role, trial.dtype)
                )
                for role in op.roles
            ]
            points = zip(*(operand.tolist() for operand in operands), strict=True)
            exact = [op.exact(get_precise_math(160), *point, *rest) for point in points]
            expected = wrap_to_dtype(exact, trial.result_dtype(parameters))
            trial.check(Problem(tuple(operands), parameters, expected))


def check_integer_rows(trial: Trial) -> None:
    """As `integers`, for a reduction. Every other call has odd ones, whose product is not 0."""
    op = trial.op
    for shape, round_index in itertools.product([(9, 2), (3, _VECTOR_TEST_LENGTH)], ROUNDS):
        x = inputs.draw_integers(trial.random, shape, trial.dtype) | trial.dtype.type(round_index)
        for axis in 0, 1:
            exact = [op.exact(np, row) for row in np.moveaxis(x, axis, -1)]
            expected = wrap_to_dtype(exact, trial.result_dtype({}))
            trial.check(Problem((x,), {"axis": axis}, expected))


def check_mixed_dtypes(trial: Trial) -> None:
    """An integer first operand, which counts as a copy of it in the result's dtype."""
    for round_index in ROUNDS:
        parameters = get_parameters(trial.op, round_index)
        x = trial.random.integers(1, 9, 11, np.int16)
        others = [
            round_to_dtype(draw_moderate_values(trial.random, 11), trial.dtype)
            for _ in trial.op.operands[1:]
        ]
        expected = Oracle(trial.op, trial.dtype, parameters).evaluate_elements([x, *others])
        trial.check(Problem((x, *others), parameters, expected))


def _widens_integers(op: Op, dtype: DType) -> bool:
    if set(op.roles) != {Role.VALUES}:
        return False
    if len(op.operands) > 1:
        return op.elementwise and dtype in (FLOAT32, FLOAT64)
    return op.elementwise and dtype == FLOAT64 and "i" not in op.keeps


CHECKS = [
    Check("whole range", check_whole_range, on_elements, reach="claims"),
    Check("hard rows", check_hard_rows, on_rows, reach="claims"),
    Check("NaN at each position", check_nan_in_rows, on_rows, reach="claims"),
    Check("masked rows", check_masked_rows, on_rows, reach="claims"),
    Check(
        "known values",
        check_known_values,
        lambda op, dtype: is_float(dtype) and any(_list_known_values(op, dtype)),
        reach="claims",
    ),
    Check(
        "finite differences",
        check_finite_differences,
        lambda op, dtype: on_formulas(op, dtype) and op.forward is not None,
        reach="ops",
    ),
    Check(
        "integers",
        check_integers,
        lambda op, dtype: op.elementwise and not is_float(dtype),
        "claims",
    ),
    Check(
        "rows of integers",
        check_integer_rows,
        lambda op, dtype: op.kind is Kind.ROWS and not is_float(dtype),
        "claims",
    ),
    Check("integer input", check_mixed_dtypes, _widens_integers),
    Check(
        "every input",
        check_all_inputs,
        lambda op, dtype: on_elements(op, dtype) and dtype.itemsize == 2 and len(op.operands) == 1,
        size="exhaustive",
    ),
]
