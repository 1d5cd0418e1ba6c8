"""Operations on the exponents and mantissas of floats. AVX-512 has instructions for them."""

import math
from collections.abc import Sequence
from typing import TypeVar

from phloem_simd.codegen.ir import I32, Type, Value, ValueLike
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import concat_vectors, split_vector

T = TypeVar("T")
_CURRENT_ROUNDING = 4


def select_by_precision(x: Value, single: T, double: T) -> T:
    """`double` if `x` is float64, and otherwise `single`."""
    return double if x.type.bits == 64 else single


def muladd(a: Value, b: ValueLike, c: ValueLike) -> Value:
    """a * b + c. Fused everywhere or nowhere, so that every lane and loop agrees."""
    return a.call_intrinsic("fma", b, c) if get_isa().fma else a * b + c


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the lowest power first."""
    total = x.constant_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def round_product(x: Value, factor: float) -> tuple[Value, Value]:
    """x * factor rounded to an integer: as a float, and as an integer with the same low bits."""
    shifter = 1.5 * 2.0 ** select_by_precision(x, 23, 52)  # adding it rounds off the fraction
    shifted = muladd(x, factor, shifter)
    return shifted - shifter, shifted.to_bits()


def ldexp(x: Value, n: Value, normal: bool = False, offset: int = 0) -> Value:
    """x * 2**(n + offset), for an integer power within twice the exponent range.

    With `normal`, the power of two must itself be a normal number.
    """
    if get_isa().name == "avx512":
        return _call_avx512("scalef", x, n + offset if offset else n)
    fraction, bias = select_by_precision(x, (23, 127), (52, 1023))
    shifter = 1.5 * 2.0**fraction
    if normal:
        return x * ((n + (shifter + bias + offset)).to_bits() << fraction).bitcast_to(x.type)
    biased = (n + (shifter + 2 * bias + offset)).to_bits()
    half = biased >> 1
    return (
        x * (half << fraction).bitcast_to(x.type) * ((biased - half) << fraction).bitcast_to(x.type)
    )


def split_exponent(x: Value) -> tuple[Value, Value]:
    """`m` in [3/4, 3/2) and `n` with x = m * 2**n.

    For 0 and inf, `n` is infinite and `m` finite. For a negative `x` or NaN, one of them is NaN.
    """
    if get_isa().name == "avx512":
        mantissa = _call_avx512("getmant", x, option=0b1111)
        return mantissa, _call_avx512("getexp", x) - _call_avx512("getexp", mantissa)
    fraction, bias = select_by_precision(x, (23, 127), (52, 1023))
    subnormal = x < 2.0 ** (1 - bias)
    bits = subnormal.select(x * 2.0**fraction, x).to_bits() + (1 << (fraction - 1))
    mantissa = ((bits & ((1 << fraction) - 1)) + x.constant_like(0.75).to_bits()).bitcast_to(x.type)
    magic = x.constant_like(2.0**fraction)
    exponent = (bits >> fraction | magic.to_bits()).bitcast_to(x.type) - (magic + bias)
    exponent = subnormal.select(exponent - fraction, exponent)
    special = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return mantissa, ((x > 0) & (x < math.inf)).select(exponent, special)


def _call_avx512(name: str, *vectors: Value, option: int | None = None) -> Value:
    code, lanes = vectors[0].code, 512 // vectors[0].type.bits
    function = f"llvm.x86.avx512.mask.{name}.{select_by_precision(vectors[0], 'ps', 'pd')}.512"
    options = [] if option is None else [code.make_constant(I32, option)]
    mask_and_rounding = (
        code.make_constant(Type(f"i{lanes}"), -1),
        code.make_constant(I32, _CURRENT_ROUNDING),
    )
    registers = zip(*(split_vector(vector, lanes) for vector in vectors), strict=True)
    return concat_vectors(
        [
            code.emit_call(
                function, arguments[0].type, *arguments, *options, arguments[0], *mask_and_rounding
            )
            for arguments in registers
        ]
    )
