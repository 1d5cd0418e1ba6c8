// A gather along one axis, with any strides. Offsets are in bytes.
//
// BYTES  the size of one load: an element, or a vector of elements that share an index
// ITEMS  the loads per thread
#include <cast.cuh>
#include <indices.cuh>

struct Arguments {
    const char *source, *indices;
    char *target;
    void *workspace;
};

struct Geometry {
    LoopNest<3, RANK> vectors;
    offset_t length, stride;  // of the source's indexed axis
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel_main(Arguments arguments, Geometry geometry) {
    const auto &loops = geometry.vectors;
    offset_t first = offset_t(blockIdx.x) * (THREADS * ITEMS) + threadIdx.x;

    RawVector<uint8, BYTES> items[ITEMS];
    offset_t target_offsets[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; item++) {
        auto [base, index_offset, target_offset] = loops.get_offsets(min(first + item * THREADS, loops.count - 1)).at;
        int64 index = *reinterpret_cast<const int64 *>(arguments.indices + index_offset);
        items[item].load(arguments.source + (base + normalize_index(index, geometry.length) * geometry.stride));
        target_offsets[item] = target_offset;
    }
    UNROLL for (int item = 0; item < ITEMS; item++) {
        if (first + item * THREADS < loops.count) items[item].store(arguments.target + target_offsets[item]);
    }
}
