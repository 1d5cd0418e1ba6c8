// Windows that slide along three axes. Each work-item computes one output element, in the output's
// memory order, so a gradient is gathered and needs no atomics.
//
// ELEMENT      the dtype of the arrays
// IS_MAX_POOL  whether a window gives its maximum, or else its mean
#include "loop_nest.cl"
#include "sum.cl"

// Indices into Offsets: the element's index on each axis, its source planes' offsets, and its offset.
enum { DEPTH, HEIGHT, WIDTH, SOURCE, ARGMAX, OUT };

typedef STORED(ELEMENT) element;

typedef struct {
    long source_stride, argmax_stride;
    int length, size, stride, dilation, before, outputs;
    int low, high;  // the positions that count in a mean's divisor
} Axis;

typedef struct {
    Axis depth, height, width;
} Axes;

typedef struct {
    int first, stop;
} Range;

// Each i below `count` for which low <= start + i * step < high, where start < high.
INLINE Range clip_range(int start, int step, int count, int low, int high) {
    int first = start < low ? (low - start - 1) / step + 1 : 0;
    Range range = {first, min(count, (high - start - 1) / step + 1)};
    return range;
}

INLINE int get_window_start(Axis axis, int window) { return window * axis.stride - axis.before; }

// The positions, in steps of the dilation, at which a window reads the input.
INLINE Range get_input_range(Axis axis, int window) {
    int start = get_window_start(axis, window);
    Range taps = clip_range(start, axis.dilation, axis.size, 0, axis.length);
    Range range = {start + taps.first * axis.dilation, start + (taps.stop - 1) * axis.dilation + 1};
    return range;
}

INLINE long count_taps(Axis axis, int window) {
    int start = get_window_start(axis, window);
    Range taps = clip_range(start, axis.dilation, axis.size, axis.low, axis.high);
    return taps.stop - taps.first;
}

INLINE real get_divisor(Axes axes, int d, int h, int w) {
    return (real)count_taps(axes.depth, d) * count_taps(axes.height, h) * count_taps(axes.width, w);
}

// The windows whose extent contains `position`. With dilation, some may have no tap on it.
INLINE Range get_covering_windows(Axis axis, int position) {
    int extent = (axis.size - 1) * axis.dilation;
    return clip_range(-axis.before, axis.stride, axis.outputs, position - extent, position + 1);
}

INLINE bool has_tap(Axis axis, int window, int position) {
    return axis.dilation == 1 || (position - get_window_start(axis, window)) % axis.dilation == 0;
}

INLINE long get_source_offset(Axes axes, int d, int h, int w) {
    return d * axes.depth.source_stride + h * axes.height.source_stride + w * axes.width.source_stride;
}

INLINE long get_flat_index(Axes axes, int d, int h, int w) {
    return ((long)d * axes.height.length + h) * axes.width.length + w;
}

#define DOWNSCALE 0x1p-40f

typedef struct {
    real maximum;
    long argmax;               // the `get_flat_index` of the first maximum, or of the first NaN
    KahanSum sum, scaled_sum;  // scaled_sum is used if sum overflows
} Reduction;

INLINE Reduction reduce_window(global const element *plane, Axes axes, Offsets offsets) {
    Range depths = get_input_range(axes.depth, offsets.of[DEPTH]);
    Range heights = get_input_range(axes.height, offsets.of[HEIGHT]);
    Range widths = get_input_range(axes.width, offsets.of[WIDTH]);
    long first_index = get_flat_index(axes, depths.first, heights.first, widths.first);
    Reduction reduction = {-INFINITY, first_index, {0, 0}, {0, 0}};
    for (int d = depths.first; d < depths.stop; d += axes.depth.dilation)
    for (int h = heights.first; h < heights.stop; h += axes.height.dilation)
    for (int w = widths.first; w < widths.stop; w += axes.width.dilation) {
        real value = LOAD(ELEMENT, plane + get_source_offset(axes, d, h, w));
#if IS_MAX_POOL
        if (reduction.maximum == reduction.maximum && !(value <= reduction.maximum)) {
            reduction.maximum = value;
            reduction.argmax = get_flat_index(axes, d, h, w);
        }
#else
        add_term(&reduction.sum, value);
        add_term(&reduction.scaled_sum, value * DOWNSCALE);
#endif
    }
    return reduction;
}

KERNEL pool_forward(
    global const element *x, long x_offset, global element *out, long out_offset,
    LoopNest loop_nest, long count, Axes axes
) {
    if (get_global_id(0) >= count) return;
    Offsets offsets = compute_offsets(get_zero_offsets(), loop_nest, get_global_id(0));
    Reduction reduction = reduce_window(x + (x_offset + offsets.of[SOURCE]), axes, offsets);
#if IS_MAX_POOL
    real value = reduction.maximum;
#else
    real divisor = get_divisor(axes, offsets.of[DEPTH], offsets.of[HEIGHT], offsets.of[WIDTH]);
    real sum = reduction.sum.total, scaled_sum = reduction.scaled_sum.total;
    real value = fabs(sum) < INFINITY ? sum / divisor : scaled_sum / (divisor * DOWNSCALE);
#endif
    STORE(ELEMENT, out + (out_offset + offsets.of[OUT]), value);
}

#if IS_MAX_POOL
KERNEL find_argmax(
    global const element *x, long x_offset, global long *out, long out_offset,
    LoopNest loop_nest, long count, Axes axes
) {
    if (get_global_id(0) >= count) return;
    Offsets offsets = compute_offsets(get_zero_offsets(), loop_nest, get_global_id(0));
    Reduction reduction = reduce_window(x + (x_offset + offsets.of[SOURCE]), axes, offsets);
    out[out_offset + offsets.of[OUT]] = reduction.argmax;
}
#endif

KERNEL gather_gradient(
    global const element *dy, long dy_offset, global const long *argmax, long argmax_offset,
    global element *out, long out_offset, LoopNest loop_nest, long count, Axes axes
) {
    if (get_global_id(0) >= count) return;
    Offsets offsets = compute_offsets(get_zero_offsets(), loop_nest, get_global_id(0));
    int z = offsets.of[DEPTH], y = offsets.of[HEIGHT], x = offsets.of[WIDTH];
    Range depths = get_covering_windows(axes.depth, z);
    Range heights = get_covering_windows(axes.height, y);
    Range widths = get_covering_windows(axes.width, x);
    dy += dy_offset + offsets.of[SOURCE];
    argmax += argmax_offset + offsets.of[ARGMAX];
    KahanSum sum = {0, 0};
    for (int d = depths.first; d < depths.stop; d++)
    for (int h = heights.first; h < heights.stop; h++)
    for (int w = widths.first; w < widths.stop; w++) {
        real gradient = LOAD(ELEMENT, dy + get_source_offset(axes, d, h, w));
#if IS_MAX_POOL
        long window = d * axes.depth.argmax_stride + h * axes.height.argmax_stride
            + w * axes.width.argmax_stride;
        if (argmax[window] == get_flat_index(axes, z, y, x)) add_term(&sum, gradient);
#else
        if (has_tap(axes.depth, d, z) && has_tap(axes.height, h, y) && has_tap(axes.width, w, x)) {
            add_term(&sum, gradient / get_divisor(axes, d, h, w));
        }
#endif
    }
    STORE(ELEMENT, out + (out_offset + offsets.of[OUT]), sum.total);
}
