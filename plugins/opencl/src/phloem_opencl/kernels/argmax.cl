// The index of each row's first maximum, or first NaN. Segmented rows need a second `stage`.
//
// ELEMENT  the dtype of x
#include "loop_nest.cl"
#include "partition.cl"

enum { X, INDEX, OUT };  // indices into Offsets

typedef struct {
    real value;
    long index;
} Candidate;

INLINE Candidate select_max(Candidate a, Candidate b) {
    bool is_tie = a.value == b.value || (a.value != a.value && b.value != b.value);
    bool keeps_a = is_tie ? a.index < b.index : a.value > b.value || a.value != a.value;
    Candidate best = {keeps_a ? a.value : b.value, keeps_a ? a.index : b.index};
    return best;
}

KERNEL compute_argmax(
    global const STORED(ELEMENT) *x, long x_offset, global long *out, long out_offset,
    global Candidate *partials, LoopNest row_loops, LoopNest element_loops, Partition partition,
    long stage
) {
    local Candidate shared[GROUP_SIZE];
    const Thread thread = get_thread(partition);
    const Offsets start = compute_offsets(get_zero_offsets(), row_loops, thread.row);
    const long step = partition.threads_per_row;
    Candidate best = {-INFINITY, LONG_MAX};
    if (stage) {
        for (long segment = thread.rank; segment < partition.segment_count; segment += step) {
            best = select_max(best, partials[get_partial_index(partition, thread, 0, segment)]);
        }
    } else {
        for (long i = thread.first; i < thread.stop; i += step) {
            Offsets offsets = compute_offsets(start, element_loops, i);
            Candidate next = {LOAD(ELEMENT, x + (x_offset + offsets.of[X])), offsets.of[INDEX]};
            best = select_max(best, next);
        }
    }

    local Candidate *local_slot = shared + get_local_id(0);
    *local_slot = best;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int distance = partition.threads_per_row / 2; distance > 0; distance /= 2) {
        if (thread.rank < distance) {
            *local_slot = select_max(*local_slot, local_slot[distance * partition.thread_stride]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (!thread.is_idle && !thread.rank) {
        if (stage || partition.segment_count == 1) out[out_offset + start.of[OUT]] = local_slot->index;
        else partials[get_partial_index(partition, thread, 0, thread.segment)] = *local_slot;
    }
}
