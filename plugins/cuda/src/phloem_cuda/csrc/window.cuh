// Windows that slide over the last three axes of a C-contiguous four-dimensional array.
//
// MAX            whether a window's result is its maximum, or else its mean
// STATIC_WINDOW  whether WINDOW, STRIDE, DILATION and BEFORE list each axis's value, as in
//                "1, 3, 3", so that the loops unroll
// TAP_INDEX      an integer type that can index a window's taps
#pragma once
#include <loop_nest.cuh>
#include <unary_arguments.cuh>

#if STATIC_WINDOW
#define UNROLL_TAPS UNROLL
using sum_t = real;
#else
#define UNROLL_TAPS NO_UNROLL
using sum_t = double;  // since a window may be of any size
#endif

FUNCTION constexpr int select_axis(int axis, int depth, int height, int width) {
    return axis == 0 ? depth : axis == 1 ? height : width;
}

// a / b rounded up, for any a and a positive b.
FUNCTION offset_t ceil_div(offset_t a, offset_t b) { return a > 0 ? (a + b - 1) / b : a / b; }

struct Axis {
    offset_t inputs, outputs, window, stride, dilation, before;
    offset_t low, high;  // taps at indices in [low, high) count in a mean's divisor

    FUNCTION offset_t get_start(offset_t output) const { return output * stride - before; }
    FUNCTION offset_t get_span() const { return (window - 1) * dilation; }  // from the first tap to the last

    // Whether a window has a tap at `distance` from its start.
    FUNCTION bool has_tap(offset_t distance) const {
        return distance >= 0 && distance <= get_span() && distance % dilation == 0;
    }

    // This axis's factor of a mean's divisor.
    FUNCTION offset_t count_taps(offset_t output) const {
        offset_t begin = max(low - get_start(output), offset_t(0));
        offset_t end = max(high - get_start(output), offset_t(0));
        return min(window, (end + dilation - 1) / dilation) - (begin + dilation - 1) / dilation;
    }
};

// For each window, the tap of its first maximum.
FUNCTION TAP_INDEX *get_argmax_buffer(const Arguments &arguments) {
    return static_cast<TAP_INDEX *>(arguments.workspace);
}

struct Geometry {
    Grid<4> strips;  // of outputs
    Grid<4> tiles;   // of inputs
    Axis axes[3];

    FUNCTION Axis get_axis(int a) const {
        Axis axis = axes[a];
#if STATIC_WINDOW
        axis.window = select_axis(a, WINDOW), axis.stride = select_axis(a, STRIDE);
        axis.dilation = select_axis(a, DILATION), axis.before = select_axis(a, BEFORE);
#endif
        return axis;
    }
};
