"""Conversion between any two dtypes, on vectors of their stored bits."""

from functools import cache, partial

import numpy as np

from phloem.plugin import DType, is_float
from phloem_simd.codegen.ir import F32, F64, I8, I32, Type, Value, Variable
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import Format, get_format


@cache
def get_raw_format(dtype: DType) -> Format:
    """The format that moves elements of `dtype` as integers of the same size."""
    integer = Type(f"i{8 * dtype.itemsize}")
    return Format(integer.scalar, integer, integer)


@cache
def get_storage_format(stored: DType, dtype: DType) -> Format:
    """The format of an array of `stored` in a kernel that works in the float type `dtype`.

    Loads and stores give the values that a cast to or from `dtype` would.
    """
    working = get_format(dtype)
    if stored == dtype:
        return working
    if stored.kind == "b":
        return Format("bool", I8, working.computed)
    return Format(
        stored.name,
        get_raw_format(stored).stored,
        working.computed,
        partial(_decode_as, stored=stored, dtype=dtype),
        partial(_encode_as, stored=stored, dtype=dtype),
    )


def _decode_as(bits: Value, stored: DType, dtype: DType) -> Value:
    return _decode_float(convert_bits(bits, stored, dtype), dtype)


def _encode_as(value: Value, stored: DType, dtype: DType) -> Value:
    return convert_bits(get_format(dtype).narrow_computed(value).to_bits(), dtype, stored)


def _decode_float(bits: Value, dtype: DType) -> Value:
    format = get_format(dtype)
    return format.widen_stored(bits.bitcast_to(format.stored(bits.type.lanes)))


def convert_bits(bits: Value, source: DType, target: DType) -> Value:
    """Convert a vector from the raw format of `source` to that of `target`.

    A float is rounded once. From float to integer the conversion saturates, and NaN gives 0.
    """
    if source == target:
        return bits
    signed = source.kind == "i"
    if is_float(source):
        value = _decode_float(bits, source)
    else:
        value = (bits != 0).convert_to(I8, signed=False) if source.kind == "b" else bits
    if target.kind == "b":
        return (value != 0).convert_to(I8, signed=False)
    if not is_float(target):
        integer = _truncate_saturating(value, target) if is_float(source) else value
        return integer.convert_to(get_raw_format(target).stored, signed)
    if not is_float(source) and source.itemsize < 4:
        value, signed = value.convert_to(I32, signed), True
    format = get_format(target)
    if format.size == 2 and source.itemsize >= 4 and source != np.float32:
        if not is_float(source) and source.itemsize == 8:
            value = _round_integer_to_odd(value, signed)
        return format.narrow_computed(_round_to_odd(value.convert_to(F64, signed)))
    return format.narrow_computed(value.convert_to(format.computed, signed)).to_bits()


def _round_to_odd(value: Value) -> Value:
    """A float32 whose last bit is a sticky bit, so that rounding it again is a single rounding."""
    nearest = value.convert_to(F32)
    toward_zero = nearest.to_bits() + (abs(nearest.convert_to(F64)) > abs(value)).convert_to(I32)
    sticky = (nearest.convert_to(F64) != value).convert_to(I32, signed=False)
    return (toward_zero | sticky).bitcast_to(nearest.type)


def _round_integer_to_odd(value: Value, signed: bool) -> Value:
    """Replace the low 11 bits of an integer that float64 would round by one sticky bit."""
    is_exact = (value + (2**53 if signed else 0)) >> (53 + signed) == 0
    return is_exact.select(value, (value | ((value & 0x7FF) + 0x7FF)) & ~0x7FF)


def _truncate_saturating(value: Value, target: DType) -> Value:
    """An integer of at least 32 bits. LLVM's saturating intrinsics would be scalar code on x86."""
    signed, limits = target.kind == "i", np.iinfo(target)
    if signed:
        value = (value == value).select(value, 0).max(limits.min)
    else:
        value = (value > 0).select(value, 0)
    if target.itemsize < 4 or (target == np.int32 and value.type.bits == 64):
        return value.min(limits.max).convert_to(I32)  # the float type holds the limit exactly
    integer = get_raw_format(target).stored

    def convert_any_value() -> Value:
        is_too_large = value >= float(limits.max + 1)
        return is_too_large.select(limits.max, value.convert_to(integer, signed))

    if target.itemsize == 4 or get_isa().name in ("avx512", "neon"):
        return convert_any_value()
    # Before AVX-512, only a conversion to 32 bits has a vector instruction.
    code, result = value.code, Variable(value.convert_to(I32).convert_to(integer))
    with code.if_then((abs(value) >= 2.0**31).reduce_any()):
        result.value = convert_any_value()
    return result.value
