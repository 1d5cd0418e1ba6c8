"""sin, cos and tan, for arguments of any size."""

import math
from functools import cache

from phloem_simd.codegen.ir import F64, I64, PTR, Function, Module, Type, Value, Variable
from phloem_simd.codegen.math.floats import (
    evaluate_polynomial,
    muladd,
    round_product,
    select_by_precision,
)
from phloem_simd.codegen.target import get_isa

# In z = r², for |r| < 0.79. (sin(r) / r - 1) / z: relative error 4.2e-9 and 4.1e-18.
_SIN = (
    (
        -0.16666654, 0.008332113, -0.00019509254,
    ),
    (
        -0.16666666666666627, 0.008333333333321213, -0.00019841269828880828,
        2.7557313377630994e-06, -2.505070964281269e-08, 1.5894014056473063e-10,
    ),
)  # fmt: skip

# (cos(r) - 1) / z: error 1.1e-10 and 5.1e-20.
_COS = (
    (
        -0.5, 0.041666646, -0.0013887306, 2.44316e-05,
    ),
    (
        -0.5, 0.041666666666666595, -0.0013888888888873292, 2.4801587288935306e-05,
        -2.755731418731816e-07, 2.0875699980678253e-09, -1.135840104375094e-11,
    ),
)  # fmt: skip

# (tan(r) / r - 1) / z: relative error 1.9e-8 and 1.1e-18.
_TAN = (
    (
        0.3333314, 0.1333922, 0.053376257, 0.024556125, 0.0029160646, 0.009507138,
    ),
    (
        0.33333333333333387, 0.133333333333244, 0.05396825397343918, 0.021869488384247973,
        0.008863238170565403, 0.0035920982561540847, 0.0014560643837538039,
        0.0005887697695459364, 0.00024409186350572465, 8.268023758334703e-05,
        6.883383159675805e-05, -2.7686695438672387e-05, 5.036070672792716e-05,
        -2.513332269903746e-05, 9.991346374516984e-06,
    ),
)  # fmt: skip

_FRACTION_BITS = 1280
_TWO_OVER_PI = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e0"
    "06492eea09d1921cfe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f4"
    "9c845f8bbdf9283b1ff897ffde05980fef2f118b5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d"
    "7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b6babf0cfbc209af4361d",
    16,
)


def sin(x: Value) -> Value:
    """The sine."""
    return _evaluate_sine(*_reduce_argument(abs(x)), x.to_bits())


def cos(x: Value) -> Value:
    """The cosine."""
    quadrant, r = _reduce_argument(abs(x))
    return _evaluate_sine(quadrant + 1, r, quadrant.constant_like(0))


def tan(x: Value) -> Value:
    """The tangent."""
    quadrant, r = _reduce_argument(abs(x))
    z = r * r
    tangent = muladd(r * z, evaluate_polynomial(z, select_by_precision(r, *_TAN)), r)
    return _flip_sign(((quadrant & 1) == 0).select(tangent, -1 / tangent), x.to_bits())


def _evaluate_sine(quadrant: Value, r: Value, sign: Value) -> Value:
    z = r * r
    odd = muladd(r * z, evaluate_polynomial(z, select_by_precision(r, *_SIN)), r)
    even = evaluate_polynomial(z, (1, *select_by_precision(r, *_COS)))
    return _flip_sign(((quadrant & 1) == 0).select(odd, even), sign ^ quadrant << (r.type.bits - 2))


def _flip_sign(x: Value, bits: Value) -> Value:
    """-x where the top bit of `bits` is set."""
    return (x.to_bits() ^ (bits & (1 << (x.type.bits - 1)))).bitcast_to(x.type)


@cache
def _split_half_pi(widths: tuple[int, ...]) -> list[float]:
    """Floats with `widths` significant bits whose sum approximates pi / 2."""
    remainder, pieces = (1 << (_FRACTION_BITS + 256)) // _TWO_OVER_PI, []
    for width in widths:
        shift = remainder.bit_length() - width
        leading = (remainder + (1 << (shift - 1))) >> shift
        pieces.append(math.ldexp(leading, shift - 256))
        remainder -= leading << shift
    return pieces


def _reduce_argument(a: Value) -> tuple[Value, Value]:
    """For a >= 0: the low bits of an integer `n`, and `r`, with a = n pi / 2 + r, |r| <= pi / 4."""
    code, kind, integer = a.code, a.type, a.to_bits().type
    widths: tuple[int, ...]
    if get_isa().fma:
        wide, limit, widths = (
            a,
            select_by_precision(a, 2.0**16, 2.0**36),
            (select_by_precision(a, 24, 53),) * 3,
        )
    else:  # each product must then be exact by itself
        wide, limit, widths = (
            a.convert_to(F64),
            2.0**20,
            select_by_precision(a, (33, 53), (33, 33, 33, 53)),
        )
    n, bits = round_product(wide, 2 / math.pi)
    for piece in _split_half_pi(widths):
        wide = muladd(n, -piece, wide)
    quadrant, r, large = (
        Variable(bits.convert_to(integer)),
        Variable(wide.convert_to(kind)),
        a > limit,
    )

    with code.if_then(large.reduce_any()):
        arguments, quadrants = (
            code.allocate_stack(F64, kind.lanes),
            code.allocate_stack(I64, kind.lanes),
        )
        arguments.store(a.convert_to(F64))
        exact_reduction = _define_exact_reduction(code.module).name
        with code.for_range(0, kind.lanes) as lane, code.if_then(arguments[lane] > limit):
            arguments[lane] = code.emit_call(
                exact_reduction, F64, arguments[lane], quadrants.offset_by(lane)
            )
        quadrant.value = large.select(
            quadrants.load(kind.lanes).convert_to(integer), quadrant.value
        )
        r.value = large.select(arguments.load(kind.lanes).convert_to(kind), r.value)
    return quadrant.value, r.value


def _define_exact_reduction(module: Module) -> Function:
    """`_reduce_argument` of one large float64, by Payne and Hanek's method.

    An exponent needs only 192 bits of 2 / pi: higher ones contribute multiples of 2 pi.
    """
    if "exact_quadrant" in module.functions:
        return module.functions["exact_quadrant"]
    code = module.define_function("exact_quadrant", F64, F64, PTR)
    a, quadrant = code.parameters[0], code.parameters[1].as_pointer(I64)
    i256 = Type("i256")
    table = code.define_table("two_over_pi", [_TWO_OVER_PI >> (64 * word) for word in range(24)])
    mantissa = (a.to_bits() & (2**52 - 1)) | 2**52
    lowest = _FRACTION_BITS - 190 - ((a.to_bits() >> 52) - 1075)
    digits = table.offset_by(lowest >> 6).as_pointer(i256).load() >> (lowest & 63).convert_to(i256)
    quarters = (
        digits * mantissa.convert_to(i256)
    ) << 64  # quarter turns, with 2 bits before the point
    quadrant.store(((quarters + (1 << 253)) >> 254).convert_to(I64))
    high, low = (quarters >> 190).convert_to(I64), (quarters >> 126).convert_to(I64)
    # Taking the low word as signed keeps a small negative fraction from cancelling.
    fraction = (high + (low >> 63)).convert_to(F64) + low.convert_to(F64) * 2.0**-64
    code.emit_return((a < math.inf).select(fraction * (math.pi / 2 * 2.0**-64), math.nan))
    return code
