"""Calls of any shape on moderate values, with their answers.

A large array is drawn from a small table of elements or rows, so that its answer is cheap.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from phloem._base.dtypes import FLOAT64, DType, compute_dtype
from phloem._base.errors import PhloemError
from phloem._base.shapes import Shape
from phloem._schema.op import Accuracy, Op
from phloem._schema.shape_rules import Axis
from phloem.conformance import _inputs as inputs
from phloem.conformance._formats import Array, round_to_dtype, to_float64
from phloem.conformance._oracle import Oracle
from phloem.conformance._trial import Problem, Trial
from phloem.formula import Role, walk

ROUNDS = (0, 1)
"""A backend may take a shortcut on a call that it has seen, so each is made again on new data."""
_TABLE_SIZE = 36
_ROWS = 5


def list_variants(op: Op) -> list[dict[str, Any]]:
    """The scalars and options to test: the defaults, the op's samples and each of its choices."""
    chosen = [{name: value} for name, values in op.choices.items() for value in values]
    required = {name: 1.5 for name in op.scalars if name not in op.defaults}
    variants, skipped = {}, ("axis", "keepdims", *op.operands)
    for arguments in ({}, *op.samples, *chosen):
        merged = {**op.defaults, **required, **arguments}
        variant = {name: merged[name] for name in merged if name not in skipped}
        variants[repr(variant)] = variant
    return list(variants.values())


def get_parameters(op: Op, round_index: int) -> dict[str, Any]:
    """The parameters for one of `ROUNDS`: the same options each time, and other scalars."""
    first = list_variants(op)[0]
    return {**first, **{name: first[name] + round_index / 2 for name in op.scalars}}


def has_channel_operands(op: Op) -> bool:
    return Role.PER_CHANNEL in op.roles


def uses_row_product(op: Op) -> bool:
    """Whether `op` takes a row's product, which ordinary rows would overflow."""
    return any(node.primitive == "row_product" for node in walk([op.formula(FLOAT64).result]))


def as_operand(role: Role, values: Array, dtype: DType) -> Array:
    """`values` in the dtype of an operand with that `role`."""
    return np.asarray(values > 0) if role is Role.CONDITION else round_to_dtype(values, dtype)


def takes_result(op: Op) -> bool:
    """Whether `op` is a gradient whose first operand is its forward op's result."""
    return op.forward is not None and op.operands[0] == "y"


def make_first_operand(oracle: Oracle, x: Array, moderate: bool = True) -> Array:
    """What the op takes when its forward op, if it has one, is given the elements or row `x`."""
    op, x = oracle.op, as_operand(oracle.op.roles[0], x, oracle.dtype)
    if op.forward is None or not takes_result(op):
        return x
    forward = Oracle(op.forward, oracle.dtype, oracle.parameters)
    y = forward.evaluate_elements([x]) if op.elementwise else forward.evaluate_row([x], moderate)
    return round_to_dtype(y["value"], oracle.dtype)


def draw_moderate_values(random: np.random.Generator, shape: int | Shape) -> Array:
    """Values from 1/4 to 3 in size, most of them positive."""
    return np.asarray(random.uniform(0.25, 3, shape) * random.choice([-1, 1, 1], shape))


@lru_cache(maxsize=1024)
def _make_value_table(
    op: Op, dtype: DType, round_index: int, numbers: tuple[bool, ...]
) -> tuple[Any, Array]:
    """A few values for each operand, and the answer for each way to combine them."""
    random = np.random.default_rng(round_index)
    oracle = Oracle(op, dtype, get_parameters(op, round_index))
    count = max(3, round(_TABLE_SIZE ** (1 / len(numbers))))
    compares = op.result_dtype(dtype, op.defaults) != dtype
    operand_values: list[Array] = []
    for number, role in zip(numbers, op.roles, strict=True):
        values = np.abs(draw_moderate_values(random, count)) * np.resize([1, -1, 1], count)
        if role is Role.PER_CHANNEL:  # it may be a variance
            values = np.abs(values[:2])
        if compares and operand_values:
            values[:2] = operand_values[0][:2]
        wide = number and not compares
        operand_values.append(as_operand(role, values, compute_dtype(dtype) if wide else dtype))
    if not numbers[0]:
        operand_values[0] = make_first_operand(oracle, operand_values[0])
    return operand_values, oracle.evaluate_elements(np.ix_(*map(to_float64, operand_values)))


def make_elementwise_problem(
    trial: Trial, round_index: int, shapes: Sequence[Shape | None], repeated: bool = False
) -> Problem:
    """Operands of `shapes`, where None is a Python number and the last serves for any others.

    A condition takes the last shape that there is, and an operand that lies along the channels
    takes only whether it is a number. If `repeated`, operands do not vary along their first axis.
    """
    op = trial.op
    shapes = _expand_shapes(op, shapes)
    operand_values, answers = _make_value_table(
        op, trial.dtype, round_index, tuple(shape is None for shape in shapes)
    )
    indices = [
        _draw_indices(trial, len(values), shape or (), repeated)
        for values, shape in zip(operand_values, shapes, strict=True)
    ]
    operands = tuple(
        float(values[selection]) if shape is None else np.asarray(values[selection])
        for values, selection, shape in zip(operand_values, indices, shapes, strict=True)
    )
    for index, role in enumerate(op.roles):
        if role is Role.PER_CHANNEL:
            indices[index] = np.expand_dims(
                indices[index].ravel(), [*range(1, indices[0].ndim - 1)]
            )
    return Problem(operands, get_parameters(op, round_index), np.asarray(answers[tuple(indices)]))


def _expand_shapes(op: Op, requested: Sequence[Shape | None]) -> list[Shape | None]:
    shapes: list[Shape | None] = []
    for index, role in enumerate(op.roles):
        shape = requested[min(index - op.roles[:index].count(Role.CONDITION), len(requested) - 1)]
        if role is Role.CONDITION:
            shape = next(candidate for candidate in reversed(requested) if candidate is not None)
        elif has_channel_operands(op) and shape is not None:
            shape = shape if len(shape) > 1 else (1, 2, *shape)
            shape = shape[1:2] if role is Role.PER_CHANNEL else shape
        shapes.append(shape)
    return shapes


def _draw_indices(trial: Trial, count: int, shape: Shape, repeated: bool) -> Array:
    indices = trial.random.integers(count, size=shape)
    return np.broadcast_to(indices[:1], shape) if repeated and shape else indices


def draw_moderate_row(trial: Trial, length: int, index: int) -> Array:
    """A row that lies well above 0, or well below it if `index` is odd.

    Two in three have their extremes at the ends, where a kernel has its special cases.
    """
    if uses_row_product(trial.op):
        return inputs.draw_factors(trial.random, length)
    row = trial.random.uniform(-2, 2, length)
    if length > 2 and index % 3:
        row[[0, -1]] = (2.5, -2.5) if index % 3 == 1 else (-2.5, 2.5)
    return row + (-30 if index % 2 else 4)


def make_row_operands(trial: Trial, oracle: Oracle, x: Array, moderate: bool = True) -> list[Array]:
    """One row of each operand, given the row `x` of the forward op's input."""
    others = (() if name in trial.op.per_row else x.shape for name in trial.op.operands[1:])
    return [
        make_first_operand(oracle, x, moderate),
        *(
            round_to_dtype(draw_moderate_values(trial.random, shape), trial.dtype)
            for shape in others
        ),
    ]


class Rows:
    """How an array of `shape` divides into rows."""

    def __init__(self, shape: Shape, axis: Axis, keepdims: bool = False) -> None:
        all_axes = range(len(shape))
        self.shape, self.axis, self.keepdims = shape, axis, keepdims
        self._axes = (
            [*all_axes] if axis is None else sorted(all_axes[a] for a in np.atleast_1d(axis))
        )
        self.kept = tuple(shape[a] for a in all_axes if a not in self._axes)
        self.length = math.prod(shape[a] for a in self._axes)

    def is_valid_for(self, op: Op) -> bool:
        """Whether `op` works on such rows. With no `axis`, it does on the last."""
        if "axis" not in op.options and self._axes != [len(self.shape) - 1]:
            return False
        op = op.forward or op
        shapes = [None if name in op.absent else self.shape for name in op.operands]
        arguments = {**list_variants(op)[0], "axis": self.axis, "keepdims": self.keepdims}
        try:
            op.rule(op, shapes, {name: arguments[name] for name in op.options})
        except PhloemError:
            return False
        return True

    def make_problem(
        self,
        oracle: Oracle,
        row_table: Sequence[Sequence[Array]],
        indices: Array,
        moderate: bool = True,
    ) -> Problem:
        """The call whose rows are those of `row_table` at `indices`, of shape `kept`.

        An optional operand is one row for all, which is that of the first entry of `row_table`.
        """
        op = oracle.op
        shared = {i: row_table[0][i] for i, name in enumerate(op.operands) if name in op.absent}
        row_table = [[shared.get(i, operand) for i, operand in enumerate(row)] for row in row_table]
        answers = [oracle.evaluate_row(operands, moderate) for operands in row_table]
        operands = tuple(
            shared[i] if i in shared else self._arrange_rows(rows, indices)
            for i, rows in enumerate(zip(*row_table, strict=True))
        )
        row_options = {"axis": self.axis, "keepdims": self.keepdims}
        parameters = {
            **oracle.parameters,
            **{n: row_options[n] for n in row_options if n in op.options},
        }
        return Problem(operands, parameters, self._arrange_rows(answers, indices), moderate)

    def _arrange_rows(self, rows: Sequence[Array], indices: Array) -> Array:
        picked = np.asarray(np.take(np.array(rows), indices, axis=0))
        if not rows[0].ndim:
            return np.expand_dims(picked, self._axes) if self.keepdims else picked
        picked = picked.reshape(self.kept + tuple(self.shape[a] for a in self._axes))
        return np.moveaxis(picked, range(len(self.kept), picked.ndim), self._axes)


def make_row_problem(trial: Trial, round_index: int, rows: Rows, repeated: bool = False) -> Problem:
    """Moderate rows. If `repeated`, they do not vary along the first axis, which must be kept."""
    op = trial.op
    oracle = Oracle(op, trial.dtype, get_parameters(op, round_index))
    total = math.prod(rows.kept)
    count = min(_ROWS, max(total, 1))
    xs = [draw_moderate_row(trial, rows.length, index + round_index) for index in range(count)]
    # Small whole numbers have an exact sum, from which not one of a long row can go missing.
    whole = round_index and "i" in op.keeps and not uses_row_product(op)
    row_table = [make_row_operands(trial, oracle, np.round(x) if whole else x) for x in xs]
    indices = _draw_indices(trial, count, rows.kept, repeated)
    if total == count and not repeated:
        indices = np.arange(total).reshape(rows.kept)
    if repeated:
        for index in (op.operands.index(name) for name in op.absent):
            row_table[0][index][...] = row_table[0][index][:1]
    problem = rows.make_problem(oracle, row_table, indices)
    return problem._replace(accuracy=Accuracy.ROUNDED) if whole else problem


def make_formula_problem(
    trial: Trial, round_index: int, shape: Shape, axis: int, repeated: bool = False
) -> Problem:
    """A call on operands of one shape, for a formula of either kind."""
    if trial.op.elementwise:
        return make_elementwise_problem(trial, round_index, [shape], repeated)
    return make_row_problem(trial, round_index, Rows(shape, axis), repeated)
