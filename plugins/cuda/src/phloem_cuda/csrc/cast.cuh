// Conversions between any two dtypes, and vectors that are copied as raw bits.
#pragma once
#include <types.cuh>

template <class T> FUNCTION T widen(T value) { return value; }
FUNCTION float widen(float16 value) { return float16::unpack_half(value.bits, 0); }
FUNCTION float widen(bfloat16 value) { return bfloat16::unpack_half(value.bits, 0); }

template <class T> constexpr bool IS_FLOAT = IS_SAME<T, float> || IS_SAME<T, double>;

// As in types.cuh, for integers.
template <class Integer> FUNCTION float round_to_odd(Integer value) {
    if constexpr (sizeof(Integer) <= 2) {
        return value;
    } else {
        uint64 magnitude = value < 0 ? 0 - uint64(value) : uint64(value);
        // Bits that a double cannot hold become a sticky bit.
        if (magnitude >> 53 && magnitude & 0x7ff) magnitude = (magnitude & ~0x7ffull) | 0x800;
        return round_to_odd(value < 0 ? -double(magnitude) : double(magnitude));
    }
}

// Truncates toward zero, and clamps to the range of `Integer`. NaN gives 0.
template <class Integer, class Float> FUNCTION Integer saturate_float(Float value) {
    constexpr bool IS_SIGNED = Integer(-1) < 0;
    constexpr Integer HIGHEST = ~0ull >> (64 - 8 * sizeof(Integer) + IS_SIGNED), LOWEST = ~HIGHEST;
    constexpr Float ABOVE_HIGHEST = 2 * Float(HIGHEST / 2 + 1);
    if (value >= ABOVE_HIGHEST) return HIGHEST;
    return value > Float(LOWEST) ? Integer(value) : value == value ? LOWEST : 0;
}

template <class T, class Target> FUNCTION void cast(T value, Target &target) {
    constexpr bool IS_INTEGER = !IS_FLOAT<Target> && !IS_SAME<Target, bool>;
    if constexpr (IS_HALF<Target>) target.bits = Target::pack_pair(round_to_odd(value), 0);
    else if constexpr (IS_FLOAT<T> && IS_INTEGER) target = saturate_float<Target>(value);
    else target = Target(value);
}
FUNCTION void cast(double value, float16 &target) { target.bits = to_float16(value); }

template <int N> struct alignas(N) Bits { uint32 words[N / 4]; };
template <> struct Bits<2> { uint16 word; };
template <> struct Bits<1> { uint8 word; };

// N contiguous elements. If IS_ALIGNED, one instruction loads or stores them.
template <class T, int N, bool IS_ALIGNED = true> struct RawVector {
    using Storage = Bits<N * sizeof(T)>;
    Storage bits;

    FUNCTION void load(const void *address) {
        if constexpr (IS_ALIGNED) bits = *static_cast<const Storage *>(address);
        else memcpy(&bits, address, sizeof bits);
    }

    FUNCTION void store(void *address) const {
        if constexpr (IS_ALIGNED) *static_cast<Storage *>(address) = bits;
        else memcpy(address, &bits, sizeof bits);
    }

    // M is N, or 1 to broadcast one element.
    template <class Source, int M> FUNCTION void convert_from(const RawVector<Source, M, IS_ALIGNED> &source) {
        Source values[M];
        T converted[N];
        memcpy(values, &source.bits, sizeof values);
        UNROLL for (int lane = 0; lane < N; lane++) cast(widen(values[lane % M]), converted[lane]);
        memcpy(&bits, converted, sizeof converted);
    }
};
