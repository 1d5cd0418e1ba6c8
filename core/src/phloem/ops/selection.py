"""Comparisons, which give booleans, and selection by a condition."""

import operator
from collections.abc import Callable
from math import nan
from typing import Any, cast

import numpy as np

from phloem import formula as f
from phloem._dispatch.backward_rules import derive_unguarded
from phloem._dispatch.op_definition import declare
from phloem._dispatch.typing import Declarer, Definer
from phloem._schema.op import Accuracy
from phloem.formula import Condition, Value

__all__ = ["where", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]


@cast(
    Definer,
    declare(
        lambda m, condition, a, b: a if condition else b,
        Accuracy.ROUNDED,
        keeps="biu",
        overwrites="a",
        known=[(([True, False], [1.0, nan], [nan, 2.0]), [1.0, 2.0])],
    ),
)
def where(condition: Condition, a: Value, b: Value) -> Value:
    """`a` where `condition` is true or not 0, and `b` elsewhere.

    Parameters
    ----------
    condition : array
        Selects between `a` and `b`. All three broadcast.
    a : array or number
        The values where `condition` is true.
    b : array or number
        The values where `condition` is false.

    >>> ph.where([True, False], [1.0, 2.0], 0)
    array([1., 0.])
    """
    return f.where(condition == 0, b, a)


derive_unguarded(
    where,
    condition=lambda dy: where(True, 0, dy),
    a=lambda dy, condition: where(condition, dy, 0),
    b=lambda dy, condition: where(condition, 0, dy),
)


def _declare_comparison(compare: Callable[[Any, Any], Any]) -> Declarer:
    """A formula's 1 and 0 are stored as True and False."""
    return declare(
        lambda m, a, b: compare(a, b),
        Accuracy.ROUNDED,
        keeps="biu",
        compares=True,
        result_dtype=lambda dtype, options: np.dtype(bool),
        known=[(([nan, 1.0, nan], [1.0, nan, nan]), [compare(nan, nan)] * 3)],
    )


@_declare_comparison(operator.lt)
def less(a: Value, b: Value) -> Value:
    """a < b.

    >>> ph.less([1.0, 2.0], 2)
    array([ True, False])
    """
    return f.where(a < b, 1, 0)


@_declare_comparison(operator.le)
def less_equal(a: Value, b: Value) -> Value:
    """a <= b."""
    return f.where(a <= b, 1, 0)


@_declare_comparison(operator.gt)
def greater(a: Value, b: Value) -> Value:
    """a > b."""
    return f.where(a > b, 1, 0)


@_declare_comparison(operator.ge)
def greater_equal(a: Value, b: Value) -> Value:
    """a >= b."""
    return f.where(a >= b, 1, 0)


@_declare_comparison(operator.eq)
def equal(a: Value, b: Value) -> Value:
    """a == b. NaN equals nothing."""
    return f.where(a == b, 1, 0)


@_declare_comparison(operator.ne)
def not_equal(a: Value, b: Value) -> Value:
    """a != b, which NaN always is."""
    return f.where(a == b, 0, 1)
