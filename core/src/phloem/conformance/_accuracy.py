"""What each accuracy class allows. No other module holds a tolerance."""

import numpy as np
from numpy.typing import ArrayLike

from phloem._base.dtypes import DType, compute_dtype, is_float
from phloem._schema.op import Accuracy
from phloem.conformance._formats import Array, get_format, round_to_dtype, to_float64

ULPS = 4
CANCELLED_ULPS = 2 * ULPS
"""What a gradient may lose of terms that cancel: each is a product of functions good to `ULPS`."""
_RELATIVE = {"float32": 3e-5, "float64": 1e-12}
_GROSS_TOLERANCE = 0.02

EXPECTED = np.dtype(
    [
        ("value", "f8"),  # the exact result, to the nearest float64
        ("residual", "f8"),  # what that rounding left out
        ("slack", "f8"),  # the error that cancellation excuses; infinite if any result will do
        ("signed", "?"),  # whether a zero must have the sign of `value`
    ],
    align=True,
)


def make_expected(value: ArrayLike, slack: ArrayLike = 0, signed: bool = False) -> Array:
    """An array of `EXPECTED` for values that are known as float64."""
    expected = np.zeros(np.shape(value), EXPECTED)
    expected["value"], expected["slack"], expected["signed"] = value, slack, signed
    return expected


def get_relative_tolerance(dtype: DType) -> float:
    return _RELATIVE[compute_dtype(dtype).name]


def get_cancellation_unit(dtype: DType) -> float:
    """The error that terms of size 1 excuse if they cancel."""
    return CANCELLED_ULPS * get_format(compute_dtype(dtype)).epsilon


def _find_unequal(actual: Array, expected: Array) -> Array:
    if expected.dtype != EXPECTED:
        return np.asarray(actual != expected)
    return np.asarray((actual != expected["value"]) & (expected["slack"] < np.inf))


@np.errstate(all="ignore")
def find_errors(actual: Array, expected: Array, accuracy: Accuracy) -> Array:
    """Where `got` is further from `expected` than `accuracy` allows."""
    if not is_float(actual.dtype):
        return _find_unequal(actual, expected)
    float_format, values, value = (
        get_format(actual.dtype),
        to_float64(actual),
        np.array(expected["value"]),
    )
    if accuracy is Accuracy.ROUNDED:
        right = values == to_float64(round_to_dtype(value, actual.dtype))
    else:
        if accuracy is Accuracy.ULP:
            allowed = (1 if actual.itemsize == 2 else ULPS) * float_format.ulp(value)
        else:
            step = get_format(compute_dtype(actual.dtype)).step
            allowed = get_relative_tolerance(actual.dtype) * np.abs(value) + step
            if actual.itemsize == 2:  # one more rounding
                allowed += (
                    float_format.ulp(np.array(np.abs(value) + allowed + expected["slack"])) / 2
                )
        allowed += expected["slack"]
        right = (np.abs(values - value - expected["residual"]) <= allowed) & np.isfinite(value)
        if right.all() and values.all():
            return np.asarray(~right)
        overflows = np.abs(value) + allowed >= float_format.largest + float_format.ulp(value) / 2
        right |= overflows & (values == np.copysign(np.inf, value))
        right &= (values != 0) | (
            np.abs(value) <= float_format.step + expected["slack"]
        )  # a flushed tail
    right &= ~(expected["signed"] & (values == 0) & (np.signbit(values) != np.signbit(value)))
    return np.asarray(~(right | np.isnan(values) & np.isnan(value) | np.isinf(expected["slack"])))


@np.errstate(all="ignore")
def find_gross_errors(actual: Array, expected: Array) -> Array:
    """Where a result of moderate inputs is off by more than any approximation would explain."""
    if not is_float(actual.dtype):
        return _find_unequal(actual, expected)
    sizes = np.abs(expected["value"])
    loose = expected.copy()
    loose["slack"] += _GROSS_TOLERANCE * np.max(sizes, initial=0, where=np.isfinite(sizes))
    loose["signed"] = False
    return find_errors(actual, loose, Accuracy.RELATIVE)


@np.errstate(all="ignore")
def measure_ulps(actual: Array, expected: Array) -> Array:
    """The error in units in the last place. It is infinite where either side is not finite."""
    value = np.array(expected["value"])
    error = np.abs(to_float64(actual) - value - expected["residual"]) / get_format(
        actual.dtype
    ).ulp(value)
    return np.where(np.isnan(error), np.inf, error)
