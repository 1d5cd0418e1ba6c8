// The formula primitives that differ from CUDA's own functions.
//
// FAST_MATH    whether results are rounded to 16 bits, which hides a relative error of 1e-5
// PRECISE_EXP  whether the result is float32 within 4 ULP, most of which the formula's roundings use
#pragma once
#include <element.cuh>

// Within 1 ULP, where CUDA's expf is within 2: exp(x) = 2^n * exp(r), with |r| <= log(2) / 2.
FUNCTION float precise_exp(float x) {
    x = x < -104 ? -104 : x > 89 ? 89 : x;
    constexpr float ROUNDING_BIAS = 0x1.8p23f;  // adding it leaves an integer in the low bits
    float rounded = fma(x, 1.44269504f, ROUNDING_BIAS), n = rounded - ROUNDING_BIAS;
    float r = fma(n, -1.42860677e-6f, fma(n, -0.693145752f, x));
    constexpr float TAYLOR[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    float sum = TAYLOR[0];
    UNROLL for (int i = 1; i < 8; i++) sum = fma(sum, r, TAYLOR[i]);
    // 2^n may not be a normal number, so it is applied as two factors.
    uint32 exponent_sum = __float_as_uint(rounded) + 254, exponent = exponent_sum / 2;
    return sum * __uint_as_float(exponent << 23) * __uint_as_float((exponent_sum - exponent) << 23);
}

FUNCTION real compute_exp(real x) {
    if constexpr (PRECISE_EXP) return precise_exp(x);
    if constexpr (FAST_MATH) {
        float root = approximate_exp2(x * 0.72134752f);  // normal wherever its square is not 0
        return root * root;
    }
    return exp(x);
}

FUNCTION real compute_quotient(real a, real b) {
    if constexpr (FAST_MATH) return approximate_quotient(a, b);
    return a / b;
}

// All threads have the same exponent, so the branches do not diverge.
FUNCTION real compute_power(real x, real exponent) {
    if (exponent == 1) return x;
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    return pow(x, exponent);
}
