"""A user's ops that have the names of built-in ops, but other meanings."""

import numpy as np

from phloem.formula import Value, row_maximum, row_sum
from phloem.plugin import Accuracy, Axis, Values, declare, define


def define_impostor(name):
    """Return a structured op called `name`, for which no backend has a kernel."""

    def negate_array(x: Values):
        return -x

    negate_array.__name__ = name
    return define(lambda op, shapes, options: (shapes[0], options), Accuracy.ROUNDED)(negate_array)


def declare_impostor(name):
    """Return a row op called `name`, which computes `compute_expected`."""

    def compute_formula(x: Value, axis: Axis = -1, keepdims: bool = False) -> Value:
        return row_maximum(x) + row_sum(x * x)

    compute_formula.__name__ = name
    return declare(lambda m, x: compute_expected(x), Accuracy.RELATIVE, keeps="i")(compute_formula)


def compute_expected(x):
    return np.max(x, -1) + np.sum(x * x, -1)
