// Dropout of a C-contiguous array, with the random bits that `phloem.philox` defines.
//
// WIDTH  the elements in a vector
// CHUNK  the contiguous elements that a thread processes together: a multiple of 4 and of WIDTH
// ITEMS  the chunks per thread
#include <element.cuh>
#include <loop_nest.cuh>

struct Arguments {
    const element *x;
    uint64 seed, threshold;
    double scale;
    element *out;
    void *workspace;
};

struct Geometry {
    offset_t count;
};

FUNCTION void generate_philox(uint64 seed, uint64 counter, uint32 *words) {
    constexpr uint32 MULTIPLIER[] = {MULTIPLIERS}, STEP[] = {KEY_STEPS};
    uint32 a = counter, b = counter >> 32, c = 0, d = 0, low = seed, high = seed >> 32;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        uint64 first = uint64(a) * MULTIPLIER[0], second = uint64(c) * MULTIPLIER[1];
        a = uint32(second >> 32) ^ b ^ low, b = second;
        c = uint32(first >> 32) ^ d ^ high, d = first;
        low += STEP[0], high += STEP[1];
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel_main(Arguments arguments, Geometry geometry) {
    offset_t first = offset_t(blockIdx.x) * (THREADS * ITEMS) + threadIdx.x;
    Vector<element, WIDTH> items[ITEMS][CHUNK / WIDTH] = {};
    UNROLL for (int item = 0; item < ITEMS; item++) {
        UNROLL for (int i = 0; i < CHUNK; i += WIDTH) {
            offset_t offset = (first + item * THREADS) * CHUNK + i;
            if (offset < geometry.count) items[item][i / WIDTH] = load_vector<WIDTH>(arguments.x + offset);
        }
    }

    bool keeps_any = arguments.threshold >> 32 == 0;
    UNROLL for (int item = 0; item < ITEMS; item++) {
        offset_t start = (first + item * THREADS) * CHUNK;
        uint32 words[CHUNK];
        real results[CHUNK];
        UNROLL for (int i = 0; i < CHUNK; i += 4) generate_philox(arguments.seed, uint64(start + i) / 4, words + i);
        UNROLL for (int i = 0; i < CHUNK; i++) {
            real scaled = items[item][i / WIDTH].get(i % WIDTH) * real(arguments.scale);
            results[i] = keeps_any && words[i] >= uint32(arguments.threshold) ? scaled : 0;
        }
        UNROLL for (int i = 0; i < CHUNK; i += WIDTH) {
            if (start + i < geometry.count) store_vector<WIDTH>(arguments.out + start + i, results + i);
        }
    }
}
