// Index arrays. Core has checked their bounds, but another stream could have written them since.
#pragma once
#include <loop_nest.cuh>

// `index` clamped to [0, length). A negative index counts from the end.
FUNCTION offset_t normalize_index(int64 index, offset_t length) {
    return clamp_index(offset_t(index < 0 ? index + length : index), length);
}
