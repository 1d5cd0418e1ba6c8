// Everything that needs inline PTX. The other sources are C++ that a host compiler also accepts.
#pragma once

#define FUNCTION __device__ __forceinline__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

// 16-bit floats are passed as their bits. Conversions round to nearest, ties to even.

FUNCTION float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

FUNCTION unsigned short to_float16(double value) {
    unsigned short bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
}

FUNCTION unsigned to_float16_pair(float low, float high) {
    unsigned bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
    bits = to_float16(low) | unsigned(to_float16(high)) << 16;
#endif
    return bits;
}

FUNCTION unsigned to_bfloat16_pair(float low, float high) {
    unsigned bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
    auto round_to_even = [](float value) {
        unsigned word = __float_as_uint(value);
        return value == value ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fff;
    };
    bits = round_to_even(low) | round_to_even(high) << 16;
#endif
    return bits;
}

// Within 2 ULP, but a subnormal result is flushed to zero.
FUNCTION float approximate_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within 2^-22: absolute from 0.5 to 2, and relative elsewhere. A subnormal counts as zero.
FUNCTION float approximate_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within 2 ULP over the whole range.
FUNCTION float approximate_quotient(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// The larger and the smaller, or NaN if either is.
template <class T> FUNCTION T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FUNCTION T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
FUNCTION float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

FUNCTION float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

FUNCTION void *get_shared_memory() {
    extern __shared__ __align__(16) char bytes[];
    return bytes;
}

// A cluster's blocks run together and can write each other's shared memory. They need sm_90.

FUNCTION void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
FUNCTION void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
FUNCTION void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

template <class T> FUNCTION T *map_shared_to_block(T *shared, int block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
    return shared;
}
