"""Fit the polynomials in `phloem.ops._special` and `phloem_simd.codegen.math`.

Prints each one's coefficients, lowest power first, and its worst weighted error after the
coefficients are rounded. Run as `python scripts/fit_polynomials.py [NAME ...]`.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

Real = Any
mp.mp.dps = 60


class Target(NamedTuple):
    """Minimise `weight * (polynomial - function)` over `interval`."""

    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[float, float]
    degree: int


def list_targets(single: bool) -> dict[str, Target]:
    def select_by_precision(for_single: Any, for_double: Any) -> Any:
        return for_single if single else for_double

    def mills_ratio(s: Real) -> Real:
        a = 4 * (1 + s) / (1 - s)
        return mp.ncdf(-a) * mp.exp(a * a / 2) * (a + 4)

    def sine_quotient(z: Real) -> Real:
        return (mp.sinc(mp.sqrt(z)) - 1) / z

    def tangent_quotient(z: Real) -> Real:
        return (mp.tan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    softplus = Target(lambda e: (mp.log1p(e) - e) / e**2, lambda e: e**2 / mp.log1p(e), (0, 1), 7)
    return select_by_precision({"softplus": softplus}, {}) | {
        "erf": Target(
            lambda a: -mp.log(mp.erfc(a)) / a - 1,
            lambda a: a * mp.erfc(a) / mp.erf(a),
            (0, select_by_precision(4, 6)),
            select_by_precision(7, 20),
        ),
        "mills": Target(
            mills_ratio,
            lambda s: 1 / mills_ratio(s),
            (-1, select_by_precision(0.67, 0.88)),
            select_by_precision(7, 20),
        ),
        "exp": Target(
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.exp(r),
            (-0.35, 0.35),
            select_by_precision(4, 9),
        ),
        "expm1": Target(
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r**2 / mp.expm1(r)),
            (-0.35, 0.35),
            select_by_precision(4, 10),
        ),
        "log": select_by_precision(
            Target(
                lambda f: (mp.log1p(f) - f) / f**2,
                lambda f: abs(f**2 / mp.log1p(f)),
                (-0.25, 0.5),
                7,
            ),
            Target(lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z, abs, (0, 0.04), 7),
        ),
        "sin": Target(
            sine_quotient,
            lambda z: z / mp.sinc(mp.sqrt(z)),
            (0, 0.79**2),
            select_by_precision(2, 5),
        ),
        "cos": Target(
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, abs, (0, 0.79**2), select_by_precision(3, 6)
        ),
        "tan": Target(
            tangent_quotient,
            lambda z: z / (1 + z * tangent_quotient(z)),
            (0, 0.79**2),
            select_by_precision(5, 14),
        ),
    }


def fit_minimax(target: Target, fixed: list[Real]) -> list[Real]:
    """The coefficients that follow `fixed`, by Lawson's reweighted least squares."""
    points, values, weights = sample_function(target)
    powers = range(len(fixed), target.degree + 1)
    rows = [np.array([w * x**k for k in powers]) for x, w in zip(points, weights, strict=True)]
    basis = np.array(rows)
    goal = weights * (values - np.array([mp.polyval(fixed[::-1], x) for x in points]))
    emphasis = np.array([mp.mpf(1)] * len(points))
    for _ in range(12):
        stressed = basis.T * emphasis
        normal = mp.matrix((stressed @ basis).tolist())
        solution = list(mp.lu_solve(normal, mp.matrix((stressed @ goal).tolist())))
        emphasis *= abs(basis @ np.array(solution) - goal)
        emphasis /= emphasis.sum()
    return solution


def sample_function(target: Target) -> tuple[Any, Any, Any]:
    low, high = map(mp.mpf, target.interval)
    count = 8 * target.degree + 40
    angles = [mp.pi * (i + 0.5) / count for i in range(count)]
    points = [(low + high) / 2 + (high - low) / 2 * mp.cos(angle) for angle in angles]
    return (
        np.array(points),
        np.array([target.function(x) for x in points]),
        np.array([target.weight(x) for x in points]),
    )


def fit_polynomial(target: Target, dtype: Any) -> tuple[list[Any], float]:
    """Round the leading coefficients one at a time, so that later ones absorb the rounding."""
    fixed: list[Real] = []
    for _ in range(min(3, target.degree)):
        fixed.append(mp.mpf(float(dtype(float(fit_minimax(target, fixed)[0])))))
    rounded = [dtype(float(c)) for c in fixed + fit_minimax(target, fixed)]
    exact = [mp.mpf(float(c)) for c in reversed(rounded)]
    errors = (
        abs(w * (mp.polyval(exact, x) - y))
        for x, y, w in zip(*sample_function(target), strict=True)
    )
    return rounded, float(max(errors))


if __name__ == "__main__":
    for dtype in (np.float32, np.float64):
        for name, target in list_targets(dtype is np.float32).items():
            if name in sys.argv[1:] or not sys.argv[1:]:
                coefficients, error = fit_polynomial(target, dtype)
                print(f"{name} {dtype.__name__}: error {error:.1e}")
                print(f"    ({', '.join(map(str, coefficients))})", flush=True)
