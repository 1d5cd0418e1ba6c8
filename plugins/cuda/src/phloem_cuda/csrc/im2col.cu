// im2col, which copies each window of a convolution into a column of a matrix, and its adjoint.
//
// The images are C-contiguous. The matrices are (groups, blocks, channels * taps, columns): the
// windows of all images fill the blocks in order, and columns past the last window are zeros.
// A launch covers a range of the groups, of the channels in each group, and of the windows.
//
// COL2IM  whether it sums matrices of `real`s, with one block, into images
// WIDTH   the columns in a vector
#include <element.cuh>
#include <loop_nest.cuh>

struct Arguments {
    void *images, *matrices;
    int64 first_plane, first_window;
    void *workspace;
};

struct Geometry {
    Grid<4> vectors;     // groups, blocks, channels, and the vectors in a matrix row
    Grid<4> windows;     // images, and the outputs along each axis
    Grid<6> inputs;      // images, groups, channels, and the inputs along each axis
    Grid<2> strides[3];  // for division by each axis's stride
    offset_t planes, channels, columns;  // the channels of an image and of a group; a row's length
    struct Axis {
        offset_t inputs, window, outputs, stride, dilation, before;
    } axes[3];

    FUNCTION offset_t count_taps() const { return axes[0].window * axes[1].window * axes[2].window; }

    FUNCTION offset_t get_offset(offset_t plane, offset_t z, offset_t y, offset_t x) const {
        return ((plane * axes[0].inputs + z) * axes[1].inputs + y) * axes[2].inputs + x;
    }
};

// A thread handles WIDTH adjacent windows in one channel, and stores a vector for each tap.
FUNCTION void run_im2col(const Arguments &arguments, const Geometry &geometry, offset_t thread) {
    auto [group, block, channel, vector] = geometry.vectors.unravel_index(thread).at;
    const auto &[depth, height, width] = geometry.axes;
    offset_t plane = arguments.first_plane + group * geometry.channels + channel;
    offset_t starts[WIDTH], origins[WIDTH][3];
    UNROLL for (int lane = 0; lane < WIDTH; lane++) {
        offset_t window = arguments.first_window + block * geometry.columns + vector * WIDTH + lane;
        auto output = geometry.windows.unravel_index(min(window, geometry.windows.count - 1));
        offset_t *origin = origins[lane];
        UNROLL for (int a = 0; a < 3; a++) {
            origin[a] = output.at[a + 1] * geometry.axes[a].stride - geometry.axes[a].before;
        }
        starts[lane] = geometry.get_offset(output.at[0] * geometry.planes + plane, origin[0], origin[1], origin[2]);
        if (window >= geometry.windows.count) origin[0] = depth.inputs;
    }

    const element *images = static_cast<const element *>(arguments.images);
    element *target = static_cast<element *>(arguments.matrices) + vector * WIDTH;
    target += (thread - vector) * WIDTH * geometry.count_taps();
    for (offset_t i = 0, z = 0; i < depth.window; i++, z += depth.dilation)
    for (offset_t j = 0, y = 0; j < height.window; j++, y += height.dilation)
    NO_UNROLL for (offset_t k = 0, x = 0; k < width.window; k++, x += width.dilation) {
        Vector<element, 1> loaded[WIDTH] = {};
        UNROLL for (int lane = 0; lane < WIDTH; lane++) {
            const offset_t *origin = origins[lane];
            bool row_in_bounds = is_in_bounds(origin[0] + z, depth.inputs) & is_in_bounds(origin[1] + y, height.inputs);
            if (row_in_bounds & is_in_bounds(origin[2] + x, width.inputs)) {
                loaded[lane] = load_vector<1>(images + (starts[lane] + geometry.get_offset(0, z, y, x)));
            }
        }
        real values[WIDTH];
        UNROLL for (int lane = 0; lane < WIDTH; lane++) values[lane] = loaded[lane].get(0);
        store_vector<WIDTH>(target, values);
        target += geometry.columns;
    }
}

// The window along axis `a` whose `tap` reads `input`, or -1 if there is none.
FUNCTION offset_t find_window(const Geometry &geometry, int a, offset_t input, offset_t tap) {
    const auto &axis = geometry.axes[a];
    offset_t distance = input + axis.before - tap * axis.dilation;
    auto [window, remainder] = geometry.strides[a].unravel_index(max(distance, offset_t(0))).at;
    return distance >= 0 && remainder == 0 && window < axis.outputs ? window : -1;
}

// A thread sums the matrix entries that correspond to one input element.
FUNCTION void run_col2im(const Arguments &arguments, const Geometry &geometry, offset_t thread) {
    auto [image, group, channel, z, y, x] = geometry.inputs.unravel_index(thread).at;
    const auto &[depth, height, width] = geometry.axes;
    offset_t first_row = (group * geometry.vectors.loop[1].length + channel) * geometry.count_taps();
    const real *rows = static_cast<const real *>(arguments.matrices) + first_row * geometry.columns;
    double sum = 0;
    for (offset_t i = 0; i < depth.window; i++) {
        offset_t d = find_window(geometry, 0, z, i);
        for (offset_t j = 0; d >= 0 && j < height.window; j++) {
            offset_t h = find_window(geometry, 1, y, j);
            if (h < 0) continue;
            offset_t start = ((image * depth.outputs + d) * height.outputs + h) * width.outputs;
            start += (i * height.window + j) * width.window * geometry.columns;
            _Pragma("unroll 3") for (offset_t k = 0; k < width.window; k++) {
                offset_t w = find_window(geometry, 2, x, k);
                sum += w < 0 ? 0 : rows[start + k * geometry.columns + w];
            }
        }
    }
    offset_t plane = image * geometry.planes + arguments.first_plane + group * geometry.channels + channel;
    store_element(static_cast<element *>(arguments.images) + geometry.get_offset(plane, z, y, x), sum);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) kernel_main(Arguments arguments, Geometry geometry) {
    offset_t thread = get_thread_index();
    if constexpr (COL2IM) {
        if (thread < geometry.inputs.count) run_col2im(arguments, geometry, thread);
    } else if (thread < geometry.vectors.count) {
        run_im2col(arguments, geometry, thread);
    }
}
