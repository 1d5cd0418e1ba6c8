// Any elementwise formula. Consecutive work-items write consecutive output elements.
#include "operands.cl"

#define COMPUTE_ELEMENT(offsets) { \
    real in[INPUTS], results[OUTPUTS]; \
    Row row; \
    Element element; \
    READ_INPUTS(offsets, 0) \
    READ_INPUTS(offsets, 1) \
    start_row(&row, in, 1); \
    run_pass(0, &row, in, &element, results); \
    WRITE_OUTPUTS(offsets, 0) /* an output may depend on numbers alone */ \
    WRITE_OUTPUTS(offsets, 1) \
}

// For one loop in which every stride is 1.
KERNEL map_contiguous(OPERANDS LoopNest loop_nest, long count) {
    long index = get_global_id(0);
    if (index >= count) return;
    Offsets offsets;
    UNROLL for (int i = 0; i < STRIDE_COUNT; i++) offsets.of[i] = index;
    COMPUTE_ELEMENT(offsets)
}

KERNEL map_strided(OPERANDS LoopNest loop_nest, long count) {
    long index = get_global_id(0);
    if (index >= count) return;
    Offsets offsets = compute_offsets(get_zero_offsets(), loop_nest, index);
    COMPUTE_ELEMENT(offsets)
}
