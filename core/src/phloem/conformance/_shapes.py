"""Checks that an op is right for any shape: lengths, axes, broadcasting and sheer size."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from phloem._base.dtypes import DType, is_float
from phloem._base.shapes import Shape
from phloem._dispatch.creation import empty, tensor
from phloem._schema.op import Accuracy, Op
from phloem._schema.shape_rules import Axis, elementwise_rule
from phloem.conformance._arrangement import OFFSET, Arrangement
from phloem.conformance._check import Check, Size, on_elements, on_formulas, on_rows
from phloem.conformance._formats import round_to_dtype, to_float64
from phloem.conformance._oracle import Oracle
from phloem.conformance._problems import (
    ROUNDS,
    Rows,
    get_parameters,
    has_channel_operands,
    make_elementwise_problem,
    make_first_operand,
    make_formula_problem,
    make_row_problem,
    uses_row_product,
)
from phloem.conformance._trial import Problem, Trial

_GUARDED = Arrangement((OFFSET,), OFFSET)
_LARGE = 50_000  # elements
_LONG: list[tuple[int, Size]] = [(500_000, "large"), (20_000_000, "huge")]

_BROADCASTS: list[Sequence[Shape | None]] = [
    [(5, 37), (37,)],
    [(37,), (5, 37)],
    [(5, 37), (5, 1)],
    [(5, 1), (1, 37)],
    [(70, 3), (3,)],
    [(2, 1, 5, 1), (3, 1, 19)],
    [(2, 1, 2, 1, 2, 1, 3), (3, 1, 2, 1, 2, 1)],
    [(5, 37), ()],
    [(), (5, 37)],
    [(5, 37), None],
    [None, (5, 37)],
    [(0, 1), (1, 4)],
    [(301, 1), (301, 499)],
    [(40_001, 3), (3,)],
    [(150_001,), None],
]

_AXES: list[tuple[Shape, Axis]] = [
    ((37,), 0),
    ((1, 1), -1),
    ((6, 1, 5), 1),
    ((5, 37), None),
    ((3, 4, 21), (1, 2)),
    ((3, 4, 21), (1, 0)),
    ((3, 4, 21), (0, -1)),
    ((3, 4, 21), ()),
    ((2, 3, 4, 5, 3), (1, 3)),
    ((2, 3, 4, 5, 3), (4, 0, 2)),
    ((37, 2), 0),
    ((3, 150, 3), 1),
    ((3, 7, 16), -2),
    ((2, 9, 131), 1),
    ((131, 10), -1),
    ((30_001, 3), -1),
    ((12_001, 10), -1),
    ((301, 499), -1),
    ((3, 50_021), -1),
    ((301, 499), None),
    ((301, 499), 0),
    ((40_001, 3), 0),
    ((3, 40_001), 0),
    ((41, 700, 5), 1),
    ((29, 61, 67), (0, 2)),
]

_CHANNELS = [(3, 37), (2, 19, 1, 1), (2, 3, 5, 7), (1, 70, 2, 3, 2), (5, 33, 29, 31), (3001, 67)]
_EMPTY: list[tuple[Shape, Axis]] = [((0,), 0), ((10, 0), -1), ((0, 10), -1), ((2, 0, 3), 1)]


def check_lengths(trial: Trial, lengths: Iterable[int]) -> None:
    """Each length, between guards: a vector's tail must stop where the data does."""
    for length in lengths:
        shape = (length,) if trial.op.elementwise else (2, length)
        for round_index in ROUNDS:
            trial.check(make_formula_problem(trial, round_index, shape, -1), _GUARDED)


def check_shapes(trial: Trial, shapes: Sequence[Shape | None]) -> None:
    for round_index in ROUNDS:
        trial.check(make_elementwise_problem(trial, round_index, shapes))


def check_axis(trial: Trial, shape: Shape, axis: Axis) -> None:
    with_keepdims = "keepdims" in trial.op.options and math.prod(shape) < _LARGE
    for keepdims in (False, True)[: 1 + with_keepdims]:
        for round_index in ROUNDS:
            trial.check(make_row_problem(trial, round_index, Rows(shape, axis, keepdims)))


def check_broadcast_per_row(trial: Trial) -> None:
    """An operand with a value for each row may be broadcast, or be a number."""
    op, rows = trial.op, Rows((3, 4, 21), -1)
    for round_index in ROUNDS:
        problem = make_row_problem(trial, round_index, rows)
        oracle = Oracle(op, trial.dtype, get_parameters(op, round_index))
        for shape in (4,), (3, 1), ():
            small = round_to_dtype(trial.random.uniform(1, 2, shape), trial.dtype)
            pairs = list(zip(op.operands, problem.operands, strict=True))
            spread = [np.broadcast_to(small, rows.kept) if n in op.per_row else x for n, x in pairs]
            row_table = [[operand[(*i, ...)] for operand in spread] for i in np.ndindex(rows.kept)]
            whole = rows.make_problem(
                oracle, row_table, np.arange(len(row_table)).reshape(rows.kept)
            )
            argument = small if shape else float(small)
            operands = tuple(argument if name in op.per_row else x for name, x in pairs)
            trial.check(whole._replace(operands=operands))


def check_optional_operands(trial: Trial) -> None:
    """Each choice of them left out, and given as numbers."""
    op, rows = trial.op, Rows((5, 37), -1)
    for count, round_index in itertools.product(range(1, len(op.absent) + 1), ROUNDS):
        for names in itertools.combinations(op.absent, count):
            oracle = Oracle(op, trial.dtype, get_parameters(op, round_index))
            operands = list(make_formula_problem(trial, round_index, rows.shape, -1).operands)
            arguments = operands.copy()
            for name in names:
                index, number = op.operands.index(name), [op.absent[name], -0.625][round_index]
                operands[index], arguments[index] = (
                    np.full(37, number),
                    number if round_index else None,
                )
            if op.elementwise:
                expected = oracle.evaluate_elements([operand[..., :7] for operand in operands])
                arguments = [array[..., :7] if np.ndim(array) else array for array in arguments]
            else:
                row_operands = zip(*np.broadcast_arrays(*map(to_float64, operands)), strict=True)
                expected = np.array(
                    [oracle.evaluate_row(row, moderate=True) for row in row_operands]
                )
            trial.check(Problem(tuple(arguments), oracle.parameters, expected))


def check_degenerate_shapes(trial: Trial) -> None:
    """Arrays with no axes, and with no elements."""
    for round_index in ROUNDS:
        if trial.op.elementwise:
            for shape in (), *(shape for shape, _ in _EMPTY):
                trial.check(make_elementwise_problem(trial, round_index, [shape]))
            continue
        for rows in Rows((), None), *(Rows(shape, axis) for shape, axis in _EMPTY):
            if rows.is_valid_for(trial.op):
                trial.check(make_row_problem(trial, round_index, rows))


def check_long_sums(trial: Trial, length: int, axis: int) -> None:
    """Rows of nearly equal terms, whose rounding errors all have the same sign."""
    op = trial.op
    for round_index in ROUNDS:
        oracle = Oracle(op, trial.dtype, get_parameters(op, round_index))
        x = np.full(length, 0.3 * round_index)
        x[length // 3] += 2.3 * round_index  # so the first turn's row is all zeros
        if op.reduces and op.accuracy is Accuracy.CONDITIONED:  # but those add up in any way
            x += 1 - round_index
        others = (np.full(() if name in op.per_row else length, 0.7) for name in op.operands[1:])
        row = [
            make_first_operand(oracle, x),
            *(round_to_dtype(item, trial.dtype) for item in others),
        ]
        for item in row[1:]:
            item.flat[0] = -1.3
        rows = Rows((2, length) if axis else (length, 2), axis)
        trial.check(rows.make_problem(oracle, [row], np.zeros(2, int)))


def check_beyond_int32(trial: Trial) -> None:
    """More than 2³¹ elements: one block over and over, and then another."""
    shape = (64, 1031)
    first, last = (make_formula_problem(trial, 0, shape, -1) for _ in range(2))
    x = empty((2**31 // math.prod(shape) + 3, *shape), trial.dtype, trial.memory)
    x[...], x[-1] = first.operands[0], last.operands[0]
    result = trial.call(first, lambda: trial.op.function(x, **first.parameters))
    if result is not None:
        for block, problem in (0, first), (len(x) // 2, first), (-2, first), (-1, last):
            trial.check_result(problem, tensor(result[block]))


def _is_broadcasting(op: Op, dtype: DType) -> bool:
    return (
        is_float(dtype)
        and getattr(op, "parent", op).rule is elementwise_rule
        and len(op.operands) > 1
    )


def _is_per_channel(op: Op, dtype: DType) -> bool:
    return is_float(dtype) and has_channel_operands(op)


def _make_row_filter(rows: Rows) -> Callable[[Op, DType], bool]:
    return lambda op, dtype: on_rows(op, dtype) and rows.is_valid_for(op)


def _make_sum_filter(axis: int) -> Callable[[Op, DType], bool]:
    return lambda op, dtype: (
        _make_row_filter(Rows((2, 2), axis))(op, dtype) and not uses_row_product(op)
    )


def _set_size(check: Check, elements: int) -> Check:
    return replace(check, size="large") if elements >= _LARGE else check


def _make_broadcast_check(shapes: Sequence[Shape | None]) -> Check:
    name = " with ".join("a number" if shape is None else str(shape) for shape in shapes)
    check = Check(f"broadcast {name}", partial(check_shapes, shapes=shapes), _is_broadcasting)
    return _set_size(check, math.prod(np.broadcast_shapes(*(shape or () for shape in shapes))))


def _make_axis_check(shape: Shape, axis: Axis) -> Check:
    run = partial(check_axis, shape=shape, axis=axis)
    return _set_size(
        Check(f"axis {axis} of {shape}", run, _make_row_filter(Rows(shape, axis))), math.prod(shape)
    )


def _make_channel_check(shape: Shape) -> Check:
    check = Check(f"channels of {shape}", partial(check_shapes, shapes=[shape]), _is_per_channel)
    return _set_size(check, math.prod(shape))


CHECKS = [
    Check("0-d and empty", check_degenerate_shapes, on_formulas, "ops"),
    Check(
        "short lengths", partial(check_lengths, lengths=range(1, 71)), on_formulas, on_buffers=True
    ),
    Check(
        "row lengths to 1,100",
        partial(check_lengths, lengths=range(71, 1101)),
        on_rows,
        size="large",
        on_buffers=True,
    ),
    Check("many elements", partial(check_shapes, shapes=[(300_007,)]), on_elements, size="large"),
    Check(
        "millions of elements",
        partial(check_shapes, shapes=[(20_000_003,)]),
        on_elements,
        size="huge",
    ),
    *map(_make_broadcast_check, _BROADCASTS),
    *map(_make_channel_check, _CHANNELS),
    Check(
        "operands left out",
        check_optional_operands,
        lambda op, dtype: on_formulas(op, dtype) and bool(op.absent),
        "ops",
    ),
    *(_make_axis_check(shape, axis) for shape, axis in _AXES),
    Check(
        "one value for all rows",
        check_broadcast_per_row,
        lambda op, dtype: is_float(dtype) and bool(op.per_row),
    ),
    Check(
        "sums of 65,536",
        partial(check_long_sums, length=65_536, axis=1),
        _make_sum_filter(1),
        "claims",
        "large",
    ),
    *(
        Check(
            f"sums of {length:,} on axis {axis}",
            partial(check_long_sums, length=length, axis=axis),
            _make_sum_filter(axis),
            size=size,
        )
        for length, size in _LONG
        for axis in (0, 1)
    ),
    Check(
        "more than 2**31 elements",
        check_beyond_int32,
        lambda op, dtype: on_formulas(op, dtype) and dtype.itemsize == 2 and len(op.operands) == 1,
        size="huge",
        on_buffers=True,
    ),
]
