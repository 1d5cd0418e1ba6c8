"""sin, cos and tan that stay accurate next to a multiple of π/2.

C libraries do argument reduction to about 110 fractional bits, and a float64 can lie within 2⁻⁶¹ of
such a multiple. The rare arguments that are that close are reduced again in integer arithmetic.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

_FRACTION_BITS = 1250  # the largest exponent, the 61 bits that can cancel, and a significand
_ROOT_THRESHOLD = 2.0**-40


@cache
def _compute_half_pi() -> int:
    """π/2 · 2**_FRACTION_BITS, by Machin's formula."""

    def compute_arccot(n: int) -> int:
        one, powers = 1 << _FRACTION_BITS, range(1, _FRACTION_BITS // 2, 2)
        return sum(one // (k * n**k) * (1 if k % 4 == 1 else -1) for k in powers)

    return 8 * compute_arccot(5) - 2 * compute_arccot(239)


def _reduce_argument(x: float) -> tuple[int, float]:
    """Return the nearest multiple of π/2 to `x`, modulo 4, and the remainder."""
    numerator, denominator = x.as_integer_ratio()
    scaled, half_pi = (numerator << _FRACTION_BITS) // denominator, _compute_half_pi()
    multiple = (scaled + half_pi // 2) // half_pi
    return multiple % 4, (scaled - multiple * half_pi) / (1 << _FRACTION_BITS)


def _add_exact_reduction(
    function: np.ufunc, approximate: Callable[[int, float], float]
) -> Callable[[Any], Any]:
    """Wrap `function` to use `approximate(quadrant, remainder)` near its roots and poles."""

    def apply_function(x: Any) -> Any:
        y = np.asarray(function(x))
        magnitude = np.abs(y)
        is_near_root = (magnitude < _ROOT_THRESHOLD) & (np.abs(x) > 1)
        for index in np.flatnonzero(is_near_root | (magnitude > 1 / _ROOT_THRESHOLD)):
            y.flat[index] = approximate(*_reduce_argument(float(np.ravel(x)[index])))
        return y

    return apply_function


sin = _add_exact_reduction(np.sin, lambda quadrant, angle: angle if quadrant == 0 else -angle)
cos = _add_exact_reduction(np.cos, lambda quadrant, angle: angle if quadrant == 3 else -angle)
tan = _add_exact_reduction(np.tan, lambda quadrant, angle: -1 / angle if quadrant % 2 else angle)
