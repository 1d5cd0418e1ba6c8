// The gradient of pooling. A thread gathers for a tile of inputs from the windows that overlap it,
// so each result is written once, and summed in a fixed order.
//
// TILE   the tile's extent along each axis: a multiple of the stride if STATIC_WINDOW, otherwise 1
// WIDTH  the elements in a vector
#include <window.cuh>

constexpr int TILE_D = select_axis(0, TILE), TILE_H = select_axis(1, TILE), TILE_W = select_axis(2, TILE);
constexpr int TILE_SIZE = TILE_D * TILE_H * TILE_W;

// A correctly rounded division branches, which would serialize the loads.
FUNCTION real divide_gradient(real dy, offset_t count) {
    if constexpr (sizeof(real) == 4) return approximate_quotient(dy, count);
    return dy / count;
}

// The windows `base + first` to `base + last`, which overlap a tile along one axis. If
// STATIC_WINDOW, all but `base` are compile-time constants.
struct WindowRange : Axis {
    offset_t base, origin, first, last;

    FUNCTION WindowRange(Axis axis, offset_t tile, int extent) : Axis(axis) {
        base = STATIC_WINDOW ? tile * (extent / stride) : 0;
        origin = STATIC_WINDOW ? before : before + tile;
        first = ceil_div(origin - get_span(), stride);
        last = (origin + extent - 1) / stride;
        if (!STATIC_WINDOW) first = max(first, offset_t(0)), last = min(last, outputs - 1);
    }

    FUNCTION bool is_valid(offset_t window) const { return is_in_bounds(base + window, outputs); }
    FUNCTION offset_t clamp_window(offset_t window) const { return clamp_index(base + window, outputs); }
    // From the start of `window` to the tile's input `index`.
    FUNCTION offset_t get_distance(offset_t window, int index) const { return origin + index - window * stride; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) kernel_main(Arguments arguments, Geometry geometry) {
    if (get_thread_index() >= geometry.tiles.count) return;
    auto [plane, d, h, w] = geometry.tiles.unravel_index(get_thread_index()).at;
    const WindowRange depth(geometry.get_axis(0), d, TILE_D), height(geometry.get_axis(1), h, TILE_H);
    const WindowRange width(geometry.get_axis(2), w, TILE_W);

    sum_t sums[TILE_SIZE] = {};
    UNROLL_TAPS for (offset_t i = depth.first; i <= depth.last; i++)
    UNROLL_TAPS for (offset_t j = height.first; j <= height.last; j++)
    UNROLL_TAPS for (offset_t k = width.first; k <= width.last; k++) {
        offset_t z = depth.clamp_window(i), y = height.clamp_window(j), x = width.clamp_window(k);
        offset_t offset = ((plane * depth.outputs + z) * height.outputs + y) * width.outputs + x;
        real term = load_element(arguments.dy + offset);
        offset_t argmax = MAX ? get_argmax_buffer(arguments)[offset] : 0;
        if (!MAX) term = divide_gradient(term, depth.count_taps(z) * height.count_taps(y) * width.count_taps(x));
        term = depth.is_valid(i) && height.is_valid(j) && width.is_valid(k) ? term : 0;
        UNROLL for (int index = 0; index < TILE_SIZE; index++) {
            offset_t a = depth.get_distance(i, index / (TILE_H * TILE_W));
            offset_t b = height.get_distance(j, index / TILE_W % TILE_H), c = width.get_distance(k, index % TILE_W);
            if (!(depth.has_tap(a) && height.has_tap(b) && width.has_tap(c))) continue;
            offset_t row = a / depth.dilation * height.window + b / height.dilation;
            if (!MAX || argmax == row * width.window + c / width.dilation) sums[index] += term;
        }
    }

    UNROLL for (int index = 0; index < TILE_SIZE; index += WIDTH) {
        offset_t z = d * TILE_D + index / (TILE_H * TILE_W), y = h * TILE_H + index / TILE_W % TILE_H;
        offset_t x = w * TILE_W + index % TILE_W;
        if (z >= depth.inputs || y >= height.inputs || x >= width.inputs) continue;
        real values[WIDTH];
        UNROLL for (int lane = 0; lane < WIDTH; lane++) values[lane] = sums[index + lane];
        offset_t offset = ((plane * depth.inputs + z) * height.inputs + y) * width.inputs + x;
        store_vector<WIDTH>(arguments.out + offset, values);
    }
}
