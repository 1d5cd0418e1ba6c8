"""exp, log and the functions built from them."""

import math

from phloem_simd.codegen.ir import F64, I64, Value, Variable
from phloem_simd.codegen.math.floats import (
    evaluate_polynomial,
    ldexp,
    muladd,
    round_product,
    select_by_precision,
    split_exponent,
)

# (exp(r) - 1 - r) / r² for |r| < 0.35. Relative error of exp: 3.4e-9 and 4.2e-18.
_EXP = (
    (
        0.49999994, 0.16666515, 0.041668236, 0.0083693825, 0.0013824767,
    ),
    (
        0.5000000000000012, 0.16666666666666405, 0.04166666666651582, 0.00833333333349618,
        0.0013888888947641692, 0.00019841269510243844, 2.4801488714487893e-05,
        2.7557576331768536e-06, 2.763188573430011e-07, 2.5005396636001294e-08,
    ),
)  # fmt: skip

# The same function, fitted for expm1: 1.5e-8 and 3.1e-19.
_EXPM1 = (
    (
        0.49999997, 0.16666539, 0.041667484, 0.008367148, 0.0013867221,
    ),
    (
        0.5, 0.16666666666666677, 0.041666666666666574, 0.008333333333321176,
        0.0013888888888943776, 0.00019841269887740088, 2.4801587198555847e-05,
        2.755724220684696e-06, 2.755738421600835e-07, 2.5109846787892923e-08,
        2.088061656697604e-09,
    ),
)  # fmt: skip

# float32: (log(1 + f) - f) / f² for f in [-1/4, 1/2]. float64: (2 atanh(s) / s - 2) / s², in
# s² up to 0.04. Errors: 2.8e-8 and 2.8e-19.
_LOG = (
    (
        -0.5000006, 0.3333355, -0.24993493, 0.19977108, -0.16822134, 0.14983036, -0.12069606,
        0.054168016,
    ),
    (
        0.666666666666666, 0.4000000000005644, 0.2857142855591511, 0.2222222428461299,
        0.18181666666599947, 0.1539108426855562, 0.13174087456523806, 0.13839617024989845,
    ),
)  # fmt: skip

# log(2) in two parts. The first is short, so that its product with an exponent is exact.
_LOG_2 = ((0.693359375, -2.1219444005469057e-4), (0.6931471803691238, 1.9082149292705877e-10))
_MAX_SQUARING_EXPONENT = 32
EXP_SCALE_EXPONENTS = (90, 900)


def _reduce_argument(x: Value) -> tuple[Value, Value]:
    """`n` and `r` with x = n log(2) + r, for an integer `n` and |r| <= log(2) / 2."""
    n, _ = round_product(x, 1 / math.log(2))
    high, low = select_by_precision(x, *_LOG_2)
    return n, muladd(n, -low, muladd(n, -high, x))


def exp(x: Value) -> Value:
    """e**x."""
    n, r = _reduce_argument(
        x.max(select_by_precision(x, -105, -746)).min(select_by_precision(x, 89, 710))
    )
    return ldexp(evaluate_polynomial(r, (1, 1, *select_by_precision(x, *_EXP))), n)


def exp_nonpositive(x: Value, scale_exponent: int = 0) -> Value:
    """exp(x) * 2**scale_exponent for x <= 0, where scaling takes one multiplication, not two."""
    n, r = _reduce_argument(
        x.max(select_by_precision(x, -105, -746) - scale_exponent * math.log(2))
    )
    headroom = select_by_precision(
        x, 32, 64
    )  # keeps the power of two normal where the result is not
    coefficients = [c * 2.0**-headroom for c in (1, 1, *select_by_precision(x, *_EXP))]
    return ldexp(
        evaluate_polynomial(r, coefficients), n, normal=True, offset=scale_exponent + headroom
    )


def scaled_exp(x: Value) -> Value:
    """exp(x) for x <= 0, scaled by `EXP_SCALE_EXPONENTS` so that tiny results stay normal."""
    return exp_nonpositive(x, select_by_precision(x, *EXP_SCALE_EXPONENTS))


def _expm1_parts(x: Value) -> tuple[Value, Value]:
    n, r = _reduce_argument(x)
    return n, muladd(r * r, evaluate_polynomial(r, select_by_precision(x, *_EXPM1)), r)


def expm1(x: Value) -> Value:
    """e**x - 1, accurate near 0."""
    n, small = _expm1_parts(x.max(-40).min(select_by_precision(x, 89, 710)))
    clamped = n.min(select_by_precision(x, 127, 1023))  # `n` may exceed this by 1
    power = ldexp(x.constant_like(1), clamped, normal=True)
    return (muladd(power, small, power - 1) * (n - clamped + 1)).call_intrinsic("copysign", x)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    n, small = _expm1_parts(abs(x).min(20) * 2)
    power = ldexp(x.constant_like(1), n, normal=True)
    return (muladd(power, small, power - 1) / muladd(power, small, power + 1)).call_intrinsic(
        "copysign", x
    )


def _log_near_one(f: Value) -> Value:
    """log(1 + f) for f in [-1/4, 1/2]."""
    if f.type(0) != F64:
        return muladd(f * f, evaluate_polynomial(f, _LOG[0]), f)
    s = f / (f + 2)
    return muladd(s, muladd(s * s, evaluate_polynomial(s * s, _LOG[1]), -f), f)


def log(x: Value) -> Value:
    """The natural logarithm."""
    mantissa, exponent = split_exponent(x)
    return muladd(exponent, math.log(2), _log_near_one(mantissa - 1))


def log1p(x: Value) -> Value:
    """log(1 + x), accurate near 0."""
    rounded = x + 1
    mantissa, exponent = split_exponent(rounded)
    rounding_error = (rounded < 2.0**24).select(x - (rounded - 1), 0)
    correction = ldexp(rounding_error, -exponent.max(-1).min(24), normal=True)
    return muladd(exponent, math.log(2), _log_near_one((mantissa - 1) + correction))


def pow(x: Value, exponents: Value) -> Value:
    """x**exponents. All lanes have the same exponent, so its special cases are branches."""
    code, y = x.code, exponents.get_lane(0)
    is_integer = _is_integer(y)
    is_small, is_root = is_integer & (abs(y) <= _MAX_SQUARING_EXPONENT), abs(y) == 0.5
    result = Variable(x.constant_like(1))
    with code.if_then(is_small):
        base, remaining = Variable(x), Variable(abs(y).convert_to(I64))
        with code.if_then(y < 0):
            base.value = 1 / x
        with code.loop_forever() as break_if:
            with code.if_then((remaining.value & 1) == 1):
                result.value *= base.value
            remaining.value >>= 1
            break_if(remaining.value == 0)
            base.value *= base.value
    with code.if_then(is_root):
        result.value = (x == -math.inf).select(math.inf, x + 0).call_intrinsic("sqrt")
        with code.if_then(y < 0):
            result.value = 1 / result.value
    with code.if_then(~is_small & ~is_root):
        magnitude = (abs(x) == 1).select(
            (y == y).select(x.constant_like(1), abs(x) + y), exp(y * log(abs(x)))
        )
        magnitude = (x == 1).select(1, magnitude)
        signed = (is_integer & ~_is_integer(y * 0.5)).select(
            magnitude.call_intrinsic("copysign", x), magnitude
        )
        result.value = ((x < 0) & (x > -math.inf) & ~is_integer).select(math.nan, signed)
    return result.value


def _is_integer(y: Value) -> Value:
    magnitude = abs(y).min(2.0**60)
    return (magnitude == magnitude).select(magnitude, 0.5).convert_to(I64).convert_to(
        y.type
    ) == magnitude
