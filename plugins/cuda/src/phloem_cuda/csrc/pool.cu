// Max or average pooling. If GRADIENT, it only stores each window's argmax, for pool_grad.cu.
//
// STRIP  the vertically adjacent outputs that share a thread and its loads
#include <window.cuh>

constexpr real OVERFLOW_SCALE = 0x1p-32;

// The state of one window. Taps arrive last to first, so that `argmax` is the first maximum or NaN.
struct WindowAccumulator {
    real max_value = -INFINITY;
    offset_t argmax = 0;
    sum_t sum = 0, scaled_sum = 0;  // `scaled_sum` is used if `sum` overflows

    FUNCTION void add_tap(real value, offset_t tap, bool in_bounds) {
        if (in_bounds && (value >= max_value || value != value)) max_value = value, argmax = tap;
        value = in_bounds ? value : 0;
        sum += value;
        scaled_sum = fma(sum_t(value), sum_t(OVERFLOW_SCALE), scaled_sum);
    }

    FUNCTION real get_mean(sum_t divisor) const {
        bool is_finite = fabs(sum) < sum_t(INFINITY);
        return (is_finite ? sum : scaled_sum) / (is_finite ? divisor : divisor * OVERFLOW_SCALE);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) kernel_main(Arguments arguments, Geometry geometry) {
    if (get_thread_index() >= geometry.strips.count) return;
    auto [plane, d, strip, w] = geometry.strips.unravel_index(get_thread_index()).at;
    const Axis depth = geometry.get_axis(0), height = geometry.get_axis(1), width = geometry.get_axis(2);
    offset_t h = strip * STRIP, last_row = (STRIP - 1) * height.stride + height.get_span();

    WindowAccumulator windows[STRIP];
    UNROLL_TAPS for (offset_t i = depth.window - 1; i >= 0; i--) {
        offset_t z = depth.get_start(d) + i * depth.dilation;
        offset_t layer = (plane * depth.inputs + clamp_index(z, depth.inputs)) * height.inputs;
        UNROLL_TAPS for (offset_t j = last_row; j >= 0; j -= STRIP > 1 ? 1 : height.dilation) {
            offset_t y = height.get_start(h) + j;
            offset_t row = (layer + clamp_index(y, height.inputs)) * width.inputs;
            bool row_in_bounds = is_in_bounds(z, depth.inputs) && is_in_bounds(y, height.inputs);
            UNROLL_TAPS for (offset_t k = width.window - 1; k >= 0; k--) {
                offset_t x = width.get_start(w) + k * width.dilation;
                real value = load_element(arguments.x + (row + clamp_index(x, width.inputs)));
                UNROLL for (int r = 0; r < STRIP; r++) {
                    offset_t distance = j - r * height.stride;
                    if (STRIP > 1 && !height.has_tap(distance)) continue;
                    offset_t tap = (i * height.window + distance / height.dilation) * width.window + k;
                    windows[r].add_tap(value, tap, row_in_bounds && is_in_bounds(x, width.inputs));
                }
            }
        }
    }

    UNROLL for (int r = 0; r < STRIP; r++) {
        if (h + r >= height.outputs) break;
        offset_t offset = ((plane * depth.outputs + d) * height.outputs + h + r) * width.outputs + w;
        offset_t divisor = depth.count_taps(d) * height.count_taps(h + r) * width.count_taps(w);
        if (GRADIENT) get_argmax_buffer(arguments)[offset] = windows[r].argmax;
        else store_element(arguments.out + offset, MAX ? windows[r].max_value : windows[r].get_mean(divisor));
    }
}
