"""The four float formats: their limits, their spacing, and rounding to them."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phloem._base.dtypes import DType, compute_dtype

Array: TypeAlias = NDArray[Any]

_PRECISION_AND_MAX_EXPONENT = {
    "float16": (11, 15),
    "bfloat16": (8, 127),
    "float32": (24, 127),
    "float64": (53, 1023),
}


@dataclass(frozen=True)
class Format:
    """A binary format with `digits` significant bits, and exponents from `1 - top` to `top`."""

    digits: int
    top: int

    @property
    def epsilon(self) -> float:
        return math.ldexp(1, 1 - self.digits)

    @property
    def largest(self) -> float:
        return math.ldexp(2 - self.epsilon, self.top)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.top)

    @property
    def step(self) -> float:
        """The distance between subnormal numbers."""
        return self.smallest_normal * self.epsilon

    def ulp(self, values: Array) -> Array:
        """The distance between this format's numbers at each of the float64 `values`."""
        powers = (values.view(np.int64) & (0x7FF << 52)).view(np.float64)
        spacing: Array = np.clip(powers, self.smallest_normal, 2.0**self.top) * self.epsilon
        return spacing


@cache
def get_format(dtype: DType) -> Format:
    return Format(*_PRECISION_AND_MAX_EXPONENT[dtype.name])


@np.errstate(all="ignore")
def round_to_dtype(values: ArrayLike, dtype: DType) -> Array:
    """`values` in the dtype that `dtype` is computed in, and from there in `dtype`."""
    return np.asarray(values, np.float64).astype(compute_dtype(dtype)).astype(dtype)


@np.errstate(all="ignore")
def to_float64(values: ArrayLike) -> Array:
    """`values` in float64, with no warning about a signalling NaN."""
    return np.asarray(values, np.float64)


@np.errstate(all="ignore")
def round_once(values: ArrayLike, dtype: DType) -> Array:
    """`values` as float64 with the digits of `dtype`. Unlike `rounded`, it rounds only once."""
    values = to_float64(values)
    spacing = get_format(dtype).ulp(values)
    return np.asarray(np.rint(values / spacing) * spacing)


def wrap_to_dtype(values: ArrayLike, dtype: DType) -> Array:
    """Whole numbers of any size in an integer or boolean dtype, wrapping as NumPy does."""
    numbers = np.array(values, object)
    words = np.array([int(n) % 2**64 for n in numbers.flat], np.uint64)
    return words.astype(dtype).reshape(numbers.shape)
