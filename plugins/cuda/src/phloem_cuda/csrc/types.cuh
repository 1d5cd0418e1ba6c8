// The dtypes, by NumPy's names, and the index types.
//
// INDEX64  whether indices and offsets need 64 bits
#pragma once
#include <hardware.cuh>

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

// A float that rounds to the same 16-bit float as `value` does. Rounding to odd keeps the sticky
// bit that rounding to nearest twice would lose.
FUNCTION float round_to_odd(float value) { return value; }
FUNCTION float round_to_odd(double value) {
    float nearest = value;
    if (nearest == value || value != value) return nearest;
    return __uint_as_float((__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(value))) | 1);
}

// `pack_pair` rounds two values into one word, and `unpack_half` widens half 0 or 1 of such a word.
struct float16 {
    uint16 bits;
    static FUNCTION uint32 pack_pair(float low, float high) { return to_float16_pair(low, high); }
    static FUNCTION float unpack_half(uint32 word, int half) { return from_float16(word >> 16 * half); }
};

struct bfloat16 {
    uint16 bits;
    static FUNCTION uint32 pack_pair(float low, float high) { return to_bfloat16_pair(low, high); }
    static FUNCTION float unpack_half(uint32 word, int half) {
        return __uint_as_float(half ? word & 0xffff0000u : word << 16);
    }
};

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class T> constexpr bool IS_HALF = IS_SAME<T, float16> || IS_SAME<T, bfloat16>;

#if INDEX64
using offset_t = int64;
using unsigned_t = uint64;
FUNCTION uint64 multiply_high(uint64 a, uint64 b) { return __umul64hi(a, b); }
#else
using offset_t = int32;
using unsigned_t = uint32;
FUNCTION uint32 multiply_high(uint32 a, uint32 b) { return __umulhi(a, b); }
#endif
