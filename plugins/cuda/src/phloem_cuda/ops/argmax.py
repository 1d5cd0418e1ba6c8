"""`argmax`, as a row formula whose result is stored as int64."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from phloem.formula import Value, row_index, row_maximum, row_minimum, where
from phloem.plugin import Accuracy, Axis, Call, Kernel, Shape, declare
from phloem_cuda.runtime.kernel import FormulaKernel

MAX_FLOAT32_LENGTH = 2**24
"""Indices in a longer row are not exact in float32."""


def _find_first_maximum(x: Value, axis: Axis = None) -> Value:
    index = row_index(x)
    nan_index = where(x == x, math.inf, index)  # a NaN is the maximum, but does not equal it
    return row_minimum(where(x == row_maximum(x), index, nan_index))


_FIRST_MAXIMUM = declare(_find_first_maximum, Accuracy.ROUNDED)(_find_first_maximum).op


def prepare_argmax(call: Call) -> Kernel:
    """The kernel of `argmax`."""
    length = math.prod(cast(Shape, call.shapes[0])[axis] for axis in call.options["axis"])
    dtype = call.dtype if length <= MAX_FLOAT32_LENGTH else np.dtype("float64")
    stored_dtypes = {0: call.dtype, 1: call.result_dtype}
    return FormulaKernel(replace(call, op=_FIRST_MAXIMUM, dtype=dtype, stored_dtypes=stored_dtypes))
