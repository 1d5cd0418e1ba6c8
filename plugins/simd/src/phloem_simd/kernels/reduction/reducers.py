"""How each reduction of the formula language combines two values."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from phloem_simd.codegen.ir import F64, Type, Value


class Reducer(NamedTuple):
    """A reduction's identity and binary operation."""

    identity: float
    combine: Callable[[Value, Value], Value]
    wide: bool = False
    """Whether even its partial results are kept in float64."""

    def get_accumulator_type(self, computed: Type) -> Type:
        """The type of partial totals, in a kernel that computes in `computed`."""
        return F64 if self.wide else computed


def propagating_max(total: Value, value: Value) -> Value:
    """The maximum, or NaN if either is. Only one instruction depends on `total`."""
    return (value == value).select(total.max(value), value)


def propagating_min(total: Value, value: Value) -> Value:
    """The minimum, or NaN if either is."""
    return (value == value).select(total.min(value), value)


def replaces_maximum(value: Value, best: Value) -> Value:
    """Whether a later `value` replaces `best` as the first maximum or the first NaN."""
    return ~(value <= best) & (best == best)


REDUCERS = {
    "row_max": Reducer(-math.inf, Value.max),
    "row_maximum": Reducer(-math.inf, propagating_max),
    "row_minimum": Reducer(math.inf, propagating_min),
    "row_sum": Reducer(0, operator.add),
    "row_product": Reducer(1, operator.mul, wide=True),
}
