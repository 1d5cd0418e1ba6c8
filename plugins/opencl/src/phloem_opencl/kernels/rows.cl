// Any formula on rows. Whole rows need one launch. Segmented rows need one for each pass, in which
// each segment stores its partial totals, and one for the results. `stage` is the launch's index.
//
// HAS_ELEMENT_OUTPUT  whether any output has a value for each element
// HAS_ROW_OUTPUT      whether any output has one value for each row
#include "operands.cl"
#include "sum.cl"
#include "partition.cl"

#define MAX_VALUES (TERMS > OUTPUTS ? TERMS : OUTPUTS)  // that `run_pass` stores
#define FOR_EACH_TERM UNROLL for (int term = 0; term < TERMS; term++) if (term < term_count(pass))

// Sets `out` to the element's terms in `pass`, or to its results if that is PASSES. Each pass reads
// the inputs again, so it recomputes the values of the earlier passes.
INLINE void evaluate_element(int pass, const Row *row, real *in, long index, real *out) {
#ifdef ROW_INDEX
    in[ROW_INDEX] = index;
#endif
    Element element;
    real earlier_terms[MAX_VALUES];
    UNROLL_PASSES for (int earlier = 0; earlier < PASSES; earlier++) {
        if (earlier < pass) run_pass(earlier, row, in, &element, earlier_terms);
    }
    run_pass(pass, row, in, &element, out);
}

INLINE void accumulate_terms(int pass, KahanSum *accumulators, const real *values) {
    FOR_EACH_TERM {
        if (is_sum(pass, term)) add_term(accumulators + term, values[term]);
        else accumulators[term].total = combine(pass, term, accumulators[term].total, values[term]);
    }
}

// Gives every thread of a row the combined totals of all its threads, in a deterministic order.
INLINE void all_reduce(
    int pass, Partition partition, Thread thread, local real *shared, const KahanSum *accumulators,
    real *totals
) {
    local real *local_slot = shared + get_local_id(0);
    FOR_EACH_TERM local_slot[term * GROUP_SIZE] = accumulators[term].total;
    barrier(CLK_LOCAL_MEM_FENCE);
    // PoCL duplicates all the code that follows a barrier which may be skipped, so with a `for` loop
    // its compile time is exponential in the number of passes.
    int distance = partition.threads_per_row / 2;
    do {
        if (thread.rank < distance) {
            local real *other = local_slot + distance * (int)partition.thread_stride;
            FOR_EACH_TERM {
                int i = term * GROUP_SIZE;
                local_slot[i] = combine(pass, term, local_slot[i], other[i]);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    } while (distance /= 2);
    FOR_EACH_TERM totals[term] = shared[term * GROUP_SIZE + thread.leader_id];
    barrier(CLK_LOCAL_MEM_FENCE);
}

#define PARTIAL_TOTAL(segment) \
    partials[get_partial_index(partition, thread, pass * TERMS + term, segment)]

KERNEL map_rows(
    OPERANDS global real *partials, LoopNest row_loops, LoopNest element_loops, Partition partition,
    long stage
) {
    local real shared[TERMS * GROUP_SIZE];
    const Thread thread = get_thread(partition);
    const Offsets start = compute_offsets(get_zero_offsets(), row_loops, thread.row);
    const bool is_whole_row = partition.segment_count == 1;
    const long step = partition.threads_per_row;
    real in[INPUTS] = {0};
    Row row;
    READ_INPUTS(start, 0)
    start_row(&row, in, partition.row_length);

    UNROLL_PASSES for (int pass = 0; pass < PASSES; pass++) {
        KahanSum accumulators[TERMS];
        real values[MAX_VALUES];
        FOR_EACH_TERM accumulators[term] = (KahanSum){identity(pass, term), 0};
        if (pass < stage) {
            for (long segment = thread.rank; segment < partition.segment_count; segment += step) {
                FOR_EACH_TERM values[term] = PARTIAL_TOTAL(segment);
                accumulate_terms(pass, accumulators, values);
            }
        } else if (is_whole_row || pass == stage) {
            for (long i = thread.first; i < thread.stop; i += step) {
                READ_INPUTS(compute_offsets(start, element_loops, i), 1)
                evaluate_element(pass, &row, in, i, values);
                accumulate_terms(pass, accumulators, values);
            }
        }
        all_reduce(pass, partition, thread, shared, accumulators, values);
        if (!is_whole_row && pass == stage && !thread.is_idle && !thread.rank) {
            FOR_EACH_TERM PARTIAL_TOTAL(thread.segment) = values[term];
        }
        finish_pass(pass, &row, values);
    }

    if (is_whole_row || stage == PASSES) {
        real results[MAX_VALUES];
#if HAS_ELEMENT_OUTPUT
        for (long i = thread.first; i < thread.stop; i += step) {
            const Offsets offsets = compute_offsets(start, element_loops, i);
            READ_INPUTS(offsets, 1)
            evaluate_element(PASSES, &row, in, i, results);
            WRITE_OUTPUTS(offsets, 1)
        }
#endif
#if HAS_ROW_OUTPUT
        if (!thread.is_idle && !thread.rank && !thread.segment) {
            Element unused = {0};
            run_pass(PASSES, &row, in, &unused, results);
            WRITE_OUTPUTS(start, 0)
        }
#endif
    }
}
