"""Formula ops with several outputs or a row index, for the tests of backends."""

import numpy as np

from phloem.formula import PerRow, Value, row_index, row_maximum, row_minimum, row_sum, where
from phloem.plugin import Accuracy, Axis, declare


@declare(lambda m, a, b: (b, a), Accuracy.ROUNDED, outputs=("first", "second"))
def swap_pair(a: Value, b: Value) -> tuple[Value, Value]:
    return b, a


@declare(
    lambda m, x, shift: (x - x.max() + shift, x.max(), x.min() + shift),
    Accuracy.ROUNDED,
    outputs=("y", "high", "low"),
)
def shift_rows(
    x: Value, shift: PerRow, axis: Axis = -1, keepdims: bool = False
) -> tuple[Value, Value, Value]:
    return x - row_maximum(x) + shift, row_maximum(x), row_minimum(x) + shift


@declare(lambda m, x: x + np.arange(len(x)), Accuracy.ROUNDED)
def add_index(x: Value, axis: Axis = -1) -> Value:
    return x + row_index(x)


@declare(lambda m, x, index: x[int(index)], Accuracy.ROUNDED)
def select_element(x: Value, index: PerRow, axis: Axis = -1, keepdims: bool = False) -> Value:
    return row_sum(where(row_index(x) == index, x, 0))


def compute_row_indices(shape, axes):
    """Return each element's C-order index among those that differ from it only along `axes`."""
    row_shape = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return np.broadcast_to(np.arange(np.prod(row_shape)).reshape(row_shape), shape)
