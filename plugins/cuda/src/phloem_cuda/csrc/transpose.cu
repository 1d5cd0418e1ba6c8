// As copy.cu, for arrays that are contiguous along different axes. A block moves a square tile
// through shared memory, so that both its loads and its stores are coalesced.
//
// TILE  the side of a tile, in elements
#include <cast.cuh>
#include <loop_nest.cuh>

struct Arguments {
    const char *source;
    char *target;
    void *workspace;
};

struct Geometry {
    Grid<3> tiles;  // the batch, and the rows and the columns of the source
    LoopNest<2, RANK> batch;
    offset_t rows, columns, source_row_stride, target_column_stride;
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel_main(Arguments arguments, Geometry geometry) {
    constexpr int LINES = THREADS / TILE, ITEMS = TILE / LINES;
    auto tile = static_cast<RawVector<TARGET, 1>(*)[TILE + 1]>(get_shared_memory());
    auto [matrix, tile_row, tile_column] = geometry.tiles.unravel_index(blockIdx.x).at;
    auto [source_offset, target_offset] = geometry.batch.get_offsets(matrix).at;
    offset_t top = tile_row * TILE, left = tile_column * TILE;
    int lane = threadIdx.x % TILE, line = threadIdx.x / TILE;

    RawVector<SOURCE, 1> items[ITEMS];
    source_offset += min(left + lane, geometry.columns - 1) * offset_t(sizeof(SOURCE));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        offset_t row = min(top + line + item * LINES, geometry.rows - 1);
        items[item].load(arguments.source + (source_offset + row * geometry.source_row_stride));
    }
    UNROLL for (int item = 0; item < ITEMS; item++) tile[line + item * LINES][lane].convert_from(items[item]);
    __syncthreads();

    if (top + lane >= geometry.rows) return;
    target_offset += (top + lane) * offset_t(sizeof(TARGET));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        int column = line + item * LINES;
        if (left + column >= geometry.columns) break;
        tile[lane][column].store(arguments.target + (target_offset + (left + column) * geometry.target_column_stride));
    }
}
