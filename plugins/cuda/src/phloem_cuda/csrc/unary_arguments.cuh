// The arguments of an op with one operand, or of its gradient.
//
// GRADIENT  whether there is a `dy`
#pragma once
#include <element.cuh>

struct Arguments {
    const element *x;
#if GRADIENT
    const element *dy;
#else
    static constexpr const element *dy = nullptr;
#endif
    element *out;
    void *workspace;
};
