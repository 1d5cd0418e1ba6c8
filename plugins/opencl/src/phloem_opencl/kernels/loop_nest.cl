// A loop nest of any depth, innermost loop first. A length of 0 marks the outermost loop.
//
// STRIDE_COUNT  the number of arrays that the loops index
typedef struct {
    long length, strides[STRIDE_COUNT];
} Loop;

typedef constant Loop *LoopNest;

// An offset into each array.
typedef struct {
    long of[STRIDE_COUNT];
} Offsets;

INLINE Offsets get_zero_offsets(void) {
    Offsets offsets = {{0}};
    return offsets;
}

// A GPU divides 32-bit numbers several times faster.
INLINE long divide_index(long a, long b) { return (a | b) >> 32 ? a / b : (uint)a / (uint)b; }

INLINE Offsets advance_offsets(Offsets offsets, LoopNest loop, long steps) {
    UNROLL for (int stride_index = 0; stride_index < STRIDE_COUNT; stride_index++) {
        offsets.of[stride_index] += steps * loop->strides[stride_index];
    }
    return offsets;
}

// The offsets at iteration `index` of the loop nest, starting from `offsets`.
INLINE Offsets compute_offsets(Offsets offsets, LoopNest loop, long index) {
    for (; loop->length; loop++) {
        long outer = divide_index(index, loop->length);
        offsets = advance_offsets(offsets, loop, index - outer * loop->length);
        index = outer;
    }
    return advance_offsets(offsets, loop, index);
}
