// Any row formula whose rows fit in the registers of a block or a cluster. Each row is read once.
//
// THREADS  the maximum block size
#include <tile.cuh>

// By default ptxas limits registers to raise occupancy, which makes all but simple kernels spill.
#if INPUTS > 1 || OUTPUTS > 1 || PASSES > 2 || REDUCED > 1 || UNALIGNED_ROWS
#define BOUNDS THREADS, 1
#else
#define BOUNDS THREADS
#endif

extern "C" __global__ void __launch_bounds__(BOUNDS)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
kernel_main(Arguments arguments, Geometry geometry) {
    if constexpr (CLUSTER > 1) cluster_arrive_relaxed();
    ThreadRows rows(arguments, geometry, blockIdx.x / CLUSTER);
    Tile tile(rows, blockIdx.x % CLUSTER);
    visit_list(List<PASS_LIST>(), [&](auto pass) { rows.complete_pass(tile.reduce_pass(pass)); });
    tile.store_results();
    if (blockIdx.x % CLUSTER == 0) rows.store_results();
}
