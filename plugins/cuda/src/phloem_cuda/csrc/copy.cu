// A strided copy that casts from SOURCE to TARGET. Offsets are in bytes.
//
// ALIGNED    whether every element's address is a multiple of its size
// WIDTH      the elements in a vector
// ITEMS      the vectors per thread
// BROADCAST  whether one source element fills a whole vector
#include <cast.cuh>
#include <loop_nest.cuh>

struct Arguments {
    const char *source;
    char *target;
    void *workspace;
};

struct Geometry {
    LoopNest<2, RANK> vectors;
    offset_t tail;  // the elements after the last whole vector, if RANK is 1
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel_main(Arguments arguments, Geometry geometry) {
    const auto &loops = geometry.vectors;
    offset_t first = offset_t(blockIdx.x) * (THREADS * ITEMS) + threadIdx.x;

    RawVector<SOURCE, BROADCAST ? 1 : WIDTH, ALIGNED> items[ITEMS] = {};
    UNROLL for (int item = 0; item < ITEMS; item++) {
        offset_t index = first + item * THREADS;
        if (index < loops.count) items[item].load(arguments.source + loops.get_offsets(index).at[0]);
    }
    UNROLL for (int item = 0; item < ITEMS; item++) {
        offset_t index = first + item * THREADS;
        RawVector<TARGET, WIDTH, ALIGNED> converted;
        converted.convert_from(items[item]);
        if (index < loops.count) converted.store(arguments.target + loops.get_offsets(index).at[1]);
    }

    if (RANK == 1 && WIDTH > 1 && first < geometry.tail) {
        auto [source_offset, target_offset] = loops.get_offsets(loops.count).at;
        RawVector<SOURCE, 1> value;
        RawVector<TARGET, 1> converted;
        value.load(arguments.source + source_offset + (BROADCAST ? 0 : first * sizeof(SOURCE)));
        converted.convert_from(value);
        converted.store(arguments.target + target_offset + first * sizeof(TARGET));
    }
}
