// Local response normalisation of a C-contiguous (outer, channels, inner) array, or its gradient:
//
//     y[c] = x[c] * s[c]^-beta,  where s[c] = k + alpha / size * (the sum of x^2 in c's window)
//     dx[c] = dy[c] * s[c]^-beta - 2 * beta * alpha / size * x[c] * (the sum of
//             dy[j] * x[j] * s[j]^(-beta - 1) over the j whose window contains c)
//
// SIZE   the window's length, or 0 if it does not fit in registers
// CHUNK  the channels per thread
// WIDTH  the elements in a vector, along `inner`
#include <loop_nest.cuh>
#include <unary_arguments.cuh>

struct Geometry {
    double alpha, beta, k;
    Grid<3> chunks;
    offset_t channels, inner, size;
};

// Computes one result in float64, for any window and any values. `base` is the offset of channel 0.
struct SlowPath {
    const Arguments &arguments;
    const Geometry &geometry;
    offset_t base;
    offset_t before = (geometry.size - 1) / 2, after = geometry.size / 2, last = geometry.channels - 1;
    double factor = geometry.alpha / geometry.size;
    static constexpr bool MAY_OVERFLOW = sizeof(real) == 8;  // whether a square can exceed float64's range

    FUNCTION double load_channel(const element *array, offset_t j) const {
        return load_element(array + (base + j * geometry.inner));
    }

    // s[j] * gain^4
    FUNCTION double compute_scale(offset_t j, double gain) const {
        double squares = 0, weight = gain * sqrt(fabs(factor));
        NO_UNROLL for (offset_t i = max(j - before, offset_t(0)); i <= min(j + after, last); i++) {
            double term = load_channel(arguments.x, i) * gain * weight;
            squares += term * term;
        }
        return geometry.k * (gain * gain) * (gain * gain) + copysign(squares, factor);
    }

    // The fourth root of s[j], with its sign. It is in range even where s[j] is not.
    FUNCTION double compute_root(offset_t j) const {
        double scale = compute_scale(j, 1), gain = 1;
        if (MAY_OVERFLOW && (fabs(scale) > 0x1p900 || fabs(scale) < 0x1p-900)) {
            scale = compute_scale(j, gain = fabs(scale) > 1 ? 0x1p-300 : 0x1p300);
        }
        return copysign(sqrt(sqrt(fabs(scale))) / gain, scale);
    }

    // value * s^-beta. Every intermediate product lies between `value` and the result.
    FUNCTION double apply_scale(double value, double root) const {
        double step = pow(root, -geometry.beta), magnitude = fabs(step);
        return value * magnitude * magnitude * magnitude * step;
    }

    FUNCTION double compute_gradient(offset_t c, double gain) const {
        double sum = 0, weight = -2 * geometry.beta * factor;
        NO_UNROLL for (offset_t j = max(c - after, offset_t(0)); j <= min(c + before, last); j++) {
            double root = compute_root(j), direct = apply_scale(load_channel(arguments.dy, j) * gain, root);
            double cross = load_channel(arguments.x, j) / root / fabs(root) * weight * direct;
            sum += load_channel(arguments.x, c) / root / root * cross + (j == c ? direct : 0);
        }
        return sum / gain;
    }

    FUNCTION double compute_result(offset_t c) const {
        if (!GRADIENT) return apply_scale(load_channel(arguments.x, c), compute_root(c));
        // `dy` is scaled up, unless that overflows, so that a subnormal result is rounded only once.
        NO_UNROLL for (double gain = MAY_OVERFLOW ? 0x1p60 : 1;; gain = 1) {
            double gradient = compute_gradient(c, gain);
            if (gain == 1 || fabs(gradient) < INFINITY) return gradient;
        }
    }
};

// Computes a whole chunk in registers. Returns false if a scale is too far from 1 for direct powers.
FUNCTION bool try_fast_path(const Arguments &arguments, const Geometry &geometry, offset_t base, offset_t first) {
    constexpr int WINDOW = SIZE ? SIZE : 1, BEFORE = (WINDOW - 1) / 2, HALO = GRADIENT ? WINDOW / 2 : 0;
    constexpr int SCALES = GRADIENT ? CHUNK + WINDOW - 1 : CHUNK, INPUTS = SCALES + WINDOW - 1;
    auto load_channel = [&](const element *array, offset_t c) {
        Vector<element, WIDTH> vector = {};
        if (is_in_bounds(c, geometry.channels)) vector = load_vector<WIDTH>(array + (base + c * geometry.inner));
        return vector;
    };
    Vector<element, WIDTH> x[INPUTS], dy[SCALES];
    UNROLL for (int i = 0; i < INPUTS; i++) x[i] = load_channel(arguments.x, first - HALO - BEFORE + i);
    UNROLL for (int j = 0; j < GRADIENT * SCALES; j++) dy[j] = load_channel(arguments.dy, first - HALO + j);

    real factor = real(geometry.alpha) / WINDOW, beta = geometry.beta, k = geometry.k;
    real limit = 8 * sizeof(real) / (1 + fabs(beta)), direct[SCALES][WIDTH], cross[SCALES][WIDTH];
    bool in_range = true;
    UNROLL for (int j = 0; j < SCALES; j++) {
        UNROLL for (int lane = 0; lane < WIDTH; lane++) {
            real squares = 0, centre = x[j + BEFORE].get(lane), power, inverse;
            UNROLL for (int i = j; i < j + WINDOW; i++) squares = fma(x[i].get(lane), x[i].get(lane), squares);
            real scale = fma(factor, squares, k);
            float log_scale = approximate_log2(scale);
            in_range &= fabs(log_scale) <= limit;
            if constexpr (sizeof(real) == 4) {
                power = approximate_exp2(-beta * log_scale), inverse = approximate_exp2(-log_scale);
            } else {
                power = pow(scale, -beta), inverse = 1 / scale;
            }
            direct[j][lane] = (GRADIENT ? dy[j].get(lane) : centre) * power;
            cross[j][lane] = direct[j][lane] * (centre * inverse);
        }
        int c = GRADIENT ? j - (WINDOW - 1) : j;  // the channel whose terms are now all computed
        if (c < 0) continue;
        real results[WIDTH];
        UNROLL for (int lane = 0; lane < WIDTH; lane++) {
            results[lane] = direct[c + HALO][lane];
            if (!GRADIENT) continue;
            real cross_sum = 0, weight = -2 * beta * factor * x[c + HALO + BEFORE].get(lane);
            UNROLL for (int i = c; i <= j; i++) cross_sum += cross[i][lane];
            results[lane] = fma(weight, cross_sum, results[lane]);
        }
        if (first + c < geometry.channels) {
            store_vector<WIDTH>(arguments.out + (base + (first + c) * geometry.inner), results);
        }
    }
    return in_range;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) kernel_main(Arguments arguments, Geometry geometry) {
    if (get_thread_index() >= geometry.chunks.count) return;
    auto [outer, chunk, vector] = geometry.chunks.unravel_index(get_thread_index()).at;
    offset_t base = outer * geometry.channels * geometry.inner + vector * WIDTH, first = chunk * CHUNK;
    if (SIZE && try_fast_path(arguments, geometry, base, first)) return;
    NO_UNROLL for (int i = 0; i < CHUNK * WIDTH; i++) {
        offset_t c = first + i / WIDTH, lane_base = base + i % WIDTH;
        if (c >= geometry.channels) break;
        store_element(arguments.out + (lane_base + c * geometry.inner),
                      SlowPath{arguments, geometry, lane_base}.compute_result(c));
    }
}
