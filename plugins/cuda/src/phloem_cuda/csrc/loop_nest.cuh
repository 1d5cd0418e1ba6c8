// Nested loops, flattened to one index. `pack_geometry` in codegen/plan.py fills these structs.
#pragma once
#include <types.cuh>

struct Extent {
    offset_t length, magic, shift;  // `magic` and `shift` divide by `length` with a multiplication

    // Returns index % length, and replaces `index` with index / length.
    FUNCTION offset_t divide_index(offset_t &index, bool is_outermost) const {
        offset_t quotient = is_outermost ? 0 : (multiply_high(index, magic) + index) >> shift;
        offset_t remainder = index - quotient * length;
        index = quotient;
        return remainder;
    }
};

template <int N> struct Offsets {
    offset_t at[N];
};

// Maps a flat index to a coordinate along each loop, the outermost first.
template <int DEPTH> struct Grid {
    offset_t count;
    Extent loop[DEPTH];  // the innermost first

    FUNCTION Offsets<DEPTH> unravel_index(offset_t index) const {
        Offsets<DEPTH> coordinates;
        UNROLL for (int level = 0; level < DEPTH; level++) {
            coordinates.at[DEPTH - 1 - level] = loop[level].divide_index(index, level == DEPTH - 1);
        }
        return coordinates;
    }
};

template <int ARRAYS> struct Loop : Extent {
    offset_t stride[ARRAYS];
};

// Maps a flat index to an offset into each of several arrays.
template <int ARRAYS, int DEPTH> struct LoopNest {
    offset_t count;
    Loop<ARRAYS> loop[DEPTH];  // the innermost first

    FUNCTION Offsets<ARRAYS> get_offsets(offset_t index, Offsets<ARRAYS> offsets = {}) const {
        UNROLL for (int level = 0; level < DEPTH; level++) {
            offset_t coordinate = loop[level].divide_index(index, level == DEPTH - 1);
            UNROLL for (int i = 0; i < ARRAYS; i++) offsets.at[i] += coordinate * loop[level].stride[i];
        }
        return offsets;
    }
};

FUNCTION offset_t get_thread_index() { return offset_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// The nearest valid index. A load from it needs no branch, so it is not serialized after other loads.
FUNCTION offset_t clamp_index(offset_t index, offset_t length) {
    return max(offset_t(0), min(index, length - 1));
}

FUNCTION bool is_in_bounds(offset_t index, offset_t length) { return index >= 0 && index < length; }
