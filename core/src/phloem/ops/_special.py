"""Functions that several formulas share, built from the primitives.

Each polynomial has float32 and float64 coefficients, from scripts/fit_polynomials.py.
"""

import math

from phloem.formula import (
    Term,
    Value,
    at_most,
    by_precision,
    copysign,
    exp,
    expm1,
    log1p,
    muladd,
    polynomial,
    where,
)

# -log(erfc(a)) / a - 1 on [0, 4] and [0, 6]. Relative error of erf 3.8e-8 and 2.5e-16.
_ERF = (
    (
        0.12837921, 0.6366164, 0.10281498, -0.01932327, 0.0002078063, 0.0012502999,
        -0.0003805092, 4.0643437e-05,
    ),
    (
        0.12837916709551228, 0.636619772367684, 0.1027726032959808, -0.019128446872875456,
        -0.00020919627293030976, 0.0016962178183045399, -0.000590180423168554,
        2.6063469145865657e-05, 6.403658631649829e-05, -2.8880077202722616e-05,
        2.2038561817622153e-06, 4.176354373270454e-06, -2.9236631150175435e-06,
        1.1670384189879517e-06, -3.305369312960693e-07, 6.969378021444031e-08,
        -1.0953053800390235e-08, 1.2501918116518714e-09, -9.79661809736569e-11,
        4.707181625624983e-12, -1.0429623811818317e-13,
    ),
)  # fmt: skip

# (a + 4) * compute_mills_ratio(a), in s = (a - 4) / (a + 4), to a = 20 and 60.
# Relative error 6.9e-7 and 3.1e-16.
_MILLS = (
    (
        0.75528497, -0.6078916, 0.38714153, -0.18660744, 0.06037305, -0.007166838, -0.003392216,
        0.0010745545,
    ),
    (
        0.7552851304157513, -0.6078966419718911, 0.3871374007422738, -0.1865218579597807,
        0.06039657488820626, -0.007540188962846704, -0.003479692318675879, 0.001630818405461428,
        0.00013334386590519869, -0.00023109456977547037, -1.905858807062733e-06,
        3.51432206499377e-05, 7.085670211237104e-07, -5.916714512930748e-06,
        -6.119856783104315e-07, 1.0169579513235662e-06, 2.466817622664346e-07,
        -1.5232963557704346e-07, -6.304982297474721e-08, 1.412613339670752e-08,
        8.253818477495126e-09,
    ),
)  # fmt: skip

# (log(1 + e) - e) / e² on [0, 1], for float32 alone. Relative error 3.4e-8.
_SOFTPLUS = (
    -0.49999648, 0.33321327, -0.24857178, 0.19153658, -0.13753727, 0.07920294, -0.030064477,
    0.00536443,
)  # fmt: skip


def split_exp(x: Value, scale: float = 1) -> tuple[Value, Value]:
    """Return two factors of scale * exp(x).

    Multiplying by the second one last avoids underflow in the intermediate product.
    """
    shift = by_precision(x, 87, 708)
    would_underflow = x < -shift
    return exp(where(would_underflow, x + shift, x)), where(
        would_underflow, scale * math.exp(-shift), scale
    )


def multiply_by_exp(factor: Term, x: Value) -> Value:
    """factor * exp(x), also where exp(x) alone would underflow."""
    power, power_scale = split_exp(x)
    return factor * power * power_scale


def multiply_by_sigmoid(factor: Term, x: Value) -> Value:
    """factor * sigmoid(x), also where sigmoid(x) alone would underflow."""
    power, power_scale = split_exp(-abs(x))
    return where(x < 0, factor * power * power_scale, factor) / muladd(power, power_scale, 1)


def compute_softplus_excess(x: Value) -> Value:
    """log(1 + exp(-|x|)). In float32, a fit to so short a range takes half the steps of log1p."""
    e = exp(-abs(x))
    return by_precision(x, muladd(e * e, polynomial(e, _SOFTPLUS), e), log1p(e))


def compute_erf(x: Value) -> Value:
    a = at_most(abs(x), by_precision(x, 4, 6))
    return copysign(expm1(muladd(-a, polynomial(a, by_precision(x, *_ERF)), -a)), x)


def clamp_gaussian_argument(x: Value) -> Value:
    """|x|, clamped to where the Gaussian tail times any finite factor underflows to 0."""
    return at_most(abs(x), by_precision(x, 20, 60))


def compute_mills_ratio(a: Value) -> Value:
    """P(X > a) * exp(a² / 2) for a standard normal X, with `a` from `clamp_gaussian_argument`."""
    t = 1 / (a + 4)
    return t * polynomial(muladd(t, -8, 1), by_precision(a, *_MILLS))


def compute_gated_grad(x: Value, dy: Value, weight: Value, exponent: Value) -> Value:
    """dy * f'(x) for an f with f(x) - f(-x) = x, given f'(-|x|) = weight * exp(exponent)."""
    power, power_scale = split_exp(exponent)
    tail = weight * power
    return where(x < 0, tail * dy * power_scale, muladd(-tail, power_scale, 1) * dy)


def compute_logistic_gate_grad(x: Value, dy: Value, z: Value, scaled_derivative: Value) -> Value:
    """dy times the derivative of x * sigmoid(g(x)), for an odd g.

    `z` is g(|x|), and `scaled_derivative` is |x| * g'(|x|).
    """
    power, power_scale = split_exp(-z)
    gate = 1 / muladd(power, power_scale, 1)
    return compute_gated_grad(x, dy, gate * muladd(-scaled_derivative, gate, 1), -z)
