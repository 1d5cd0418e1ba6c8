// Any row formula, on rows of any length: one launch for each pass, and one for the results.
//
// Each of a row's blocks stores partial results in the workspace, and later launches combine them.
//
// PASS        this launch's pass, or PASSES for the results. It is `geometry.pass` if one kernel
//             serves all launches.
// MIN_BLOCKS  the blocks that must fit on a multiprocessor
#include <tile.cuh>

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) kernel_main(Arguments arguments, Geometry geometry) {
    const int current = PASS;
    const bool reads_tiles = current < PASSES || HAS_ELEMENT_OUTPUTS;
    offset_t splits = geometry.splits, blocks = reads_tiles ? gridDim.x / splits : gridDim.x;
    offset_t split = blockIdx.x / blocks;
    ThreadRows rows(arguments, geometry, blockIdx.x - split * blocks);

    offset_t row_count = geometry.rows.count, stride = splits * row_count;
    real *partials = arguments.workspace + (rows.is_valid ? rows.index : 0);
    double precise[ROWS][TERMS];  // keeps a sum accurate over any number of tiles
    visit_list(List<PASS_LIST>(), [&](auto pass) {
        Accumulators<decltype(pass)::INDEX> accumulators;
        if (pass.INDEX < current) {
            for (offset_t i = rows.group.rank; i < splits; i += rows.group.size) {
                accumulators.combine_with(partials + i * row_count, stride);
            }
            rows.complete_pass(accumulators);
            partials += term_count(pass.INDEX) * ROWS * stride;
        } else if (pass.INDEX == current) {
            accumulators.visit_all([&](real &value, int row, int term) { precise[row][term] = value; });
        }
    });

    offset_t tile_size = ITEMS * rows.group.size;
    offset_t tile_count = reads_tiles ? (geometry.reduced.count + tile_size - 1) / tile_size : 0;
    NO_UNROLL for (offset_t index = split; reads_tiles && index < tile_count; index += splits) {
        // Odd passes run in reverse, so that they start in the cache.
        Tile tile(rows, current % 2 ? tile_count - 1 - index : index);
        visit_list(List<PASS_LIST>(), [&](auto pass) {
            constexpr int P = decltype(pass)::INDEX;
            if (P > current) return;
            auto accumulators = tile.reduce_pass(pass);  // an earlier pass only fills the tile's state
            if (P < current) return;
            accumulators.visit_all([&](real &value, int row, int term) {
                double &running = precise[row][term];
                running = is_sum(P, term) ? running + value : combine(P, term, running, value);
            });
        });
        if (current == PASSES) tile.store_results();
    }

    visit_list(List<PASS_LIST>(), [&](auto pass) {
        if (pass.INDEX != current) return;
        Accumulators<decltype(pass)::INDEX> accumulators;
        accumulators.visit_all([&](real &value, int row, int term) { value = precise[row][term]; });
        rows.group.all_reduce(accumulators);
        if (rows.is_valid && rows.group.rank == 0) accumulators.store(partials + split * row_count, stride);
    });
    if (current == PASSES && split == 0) rows.store_results();
}
