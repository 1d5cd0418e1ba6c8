// Replaces the plugin's hardware.cuh and CUDA's built-ins, so that g++ compiles the kernels.
// It includes no C++ header, since those would take most of the compile time.
#pragma once
#include "threads.h"

#define FUNCTION inline
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(x, y, z)
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define memcpy __builtin_memcpy

#define OVERLOADS(name, ...)                                                      \
    template <class... T> FUNCTION float name(float x, T... rest) {               \
        return __builtin_##name##f(x, rest...);                                   \
    }                                                                             \
    template <class... T> FUNCTION double name(double x, T... rest) {             \
        return __builtin_##name(x, rest...);                                      \
    }
OVERLOADS(sqrt) OVERLOADS(exp) OVERLOADS(expm1) OVERLOADS(log) OVERLOADS(log1p)
OVERLOADS(tanh) OVERLOADS(pow) OVERLOADS(fabs) OVERLOADS(fma) OVERLOADS(copysign) OVERLOADS(scalbn)

// In double, the C library has an error of 8 ULP at the worst argument. CUDA's manual promises 2.
template <class T> FUNCTION T sin(T x) { return __builtin_sinl(x); }
template <class T> FUNCTION T cos(T x) { return __builtin_cosl(x); }
template <class T> FUNCTION T tan(T x) { return __builtin_tanl(x); }

// The C library's fmax gives NaN for a signalling NaN, which a GPU skips like any other.
template <class T> FUNCTION T fmax(T a, T b) { return a < b || a != a ? b : a; }
template <class T> FUNCTION T min(T a, T b) { return a < b ? a : b; }
template <class T> FUNCTION T max(T a, T b) { return a < b ? b : a; }
template <class T> FUNCTION T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FUNCTION T minimum(T a, T b) { return a < b || a != a ? a : b; }
FUNCTION int __ffs(int x) { return __builtin_ffs(x); }
FUNCTION unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
FUNCTION unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
FUNCTION float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
FUNCTION unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
FUNCTION long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

// Only one thread runs at a time.
template <class T> FUNCTION T exchange_value(T *address, T value) {
    T old = *address;
    *address = value;
    return old;
}
template <class T, class U> FUNCTION T atomicAdd(T *address, U x) { return exchange_value<T>(address, *address + x); }
template <class T, class U> FUNCTION T atomicOr(T *address, U x) { return exchange_value<T>(address, *address | x); }
template <class T> FUNCTION T atomicMax(T *address, T x) { return exchange_value(address, max(*address, x)); }
template <class T, class U> FUNCTION T atomicExch(T *address, U x) { return exchange_value<T>(address, x); }

FUNCTION float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
FUNCTION unsigned short to_float16(double value) {
    return __builtin_bit_cast(unsigned short, _Float16(value));
}
FUNCTION unsigned to_float16_pair(float low, float high) {
    return to_float16(low) | unsigned(to_float16(high)) << 16;
}
FUNCTION unsigned to_bfloat16(float value) {
    unsigned bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}
FUNCTION unsigned to_bfloat16_pair(float low, float high) {
    return to_bfloat16(low) | to_bfloat16(high) << 16;
}
FUNCTION float approximate_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
FUNCTION float approximate_log2(float x) { return __builtin_log2f(x < 0x1p-126f && x > 0 ? 0 : x); }
FUNCTION float approximate_quotient(float a, float b) { return a / b; }

template <class T> FUNCTION T __shfl_xor_sync(unsigned, T value, int distance) {
    return T(shuffle_xor(value, distance));
}
FUNCTION void *get_shared_memory() { return get_block_shared_memory(-1); }
FUNCTION void cluster_arrive_relaxed() { cluster_arrive(); }
template <class T> FUNCTION T *map_shared_to_block(T *shared, int block) {
    return (T *)(get_block_shared_memory(block) + ((char *)shared - get_block_shared_memory(-1)));
}
