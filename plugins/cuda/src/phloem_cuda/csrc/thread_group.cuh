// The group of threads that shares a row, and its all-reduce, whose order is deterministic.
//
// ACROSS_ROWS  whether adjacent threads, and the lanes of a vector, handle adjacent rows. If not,
//              they handle adjacent elements of one row.
// CLUSTER      the blocks that share a row through distributed shared memory. A group has at least
//              as many threads in each block.
// ROUND_TERMS  the reductions that one round of communication through shared memory handles
#pragma once
#include <formula_operands.cuh>

constexpr int ROWS = ACROSS_ROWS ? WIDTH : 1;  // per thread

// The reductions of pass P, for each of a thread's rows.
template <int P> struct Accumulators {
    real values[ROWS][TERMS];
    int begin = 0, end = TERMS;  // the terms that the methods apply to

    FUNCTION Accumulators() { reset_values(); }

    template <class Visit> FUNCTION void visit_all(Visit visit) {
        UNROLL for (int row = 0; row < ROWS; row++) {
            UNROLL for (int term = 0; term < TERMS; term++) {
                if (term >= begin && term < end && term < term_count(P)) visit(values[row][term], row, term);
            }
        }
    }

    FUNCTION void reset_values() {
        visit_all([&](real &value, int, int term) { value = identity(P, term); });
    }

    // In memory, consecutive accumulators are `stride` values apart.
    FUNCTION void store(real *address, offset_t stride) {
        visit_all([&](real &value, int row, int term) { address[((term - begin) * ROWS + row) * stride] = value; });
    }

    FUNCTION void combine_with(const real *address, offset_t stride) {
        visit_all([&](real &value, int row, int term) {
            value = combine(P, term, value, address[((term - begin) * ROWS + row) * stride]);
        });
    }
};

// A block has `group_count` groups of `size` threads. blockDim.x is a power of two or a multiple of 32.
struct ThreadGroup {
    int rank = ACROSS_ROWS ? threadIdx.y : threadIdx.x;
    int size = ACROSS_ROWS ? blockDim.y : blockDim.x;
    int index = ACROSS_ROWS ? threadIdx.x : threadIdx.y;
    int group_count = ACROSS_ROWS ? blockDim.x : blockDim.y;
    int size_in_warp = ACROSS_ROWS ? max(32 >> (__ffs(group_count) - 1), 1) : min(size, 32);
    int round = 0;

    // Gives every thread of the group, in all of the cluster's blocks, the combined accumulators.
    template <int P> FUNCTION void all_reduce(Accumulators<P> &accumulators) {
        reduce_in_warp(accumulators);
        UNROLL for (int begin = 0; begin < TERMS; begin += ROUND_TERMS) {
            accumulators.begin = begin, accumulators.end = begin + ROUND_TERMS;
            if (begin < term_count(P)) reduce_across_warps(accumulators);
        }
        accumulators.begin = 0, accumulators.end = TERMS;
    }

    template <int P> FUNCTION void reduce_in_warp(Accumulators<P> &accumulators) const {
        UNROLL for (int distance = 16; distance > 0; distance /= 2) {
            if (ACROSS_ROWS ? distance < group_count : distance >= size) continue;
            accumulators.visit_all([&](real &value, int, int term) {
                value = combine(P, term, value, __shfl_xor_sync(~0u, value, distance));
            });
        }
    }

    // Rounds alternate between two buffers. A round's barrier separates the previous round's reads
    // from the next round's writes, so one barrier per round is enough.
    template <int P> FUNCTION void reduce_across_warps(Accumulators<P> &accumulators) {
        int shift = __ffs(size_in_warp) - 1, warps = size > size_in_warp ? size >> shift : 0;
        int slot_size = ROUND_TERMS * ROWS * group_count;
        real *buffer = static_cast<real *>(get_shared_memory()) + index;
        if (round % 2) buffer += (warps + (CLUSTER > 1 ? CLUSTER : 0)) * slot_size;
        if (size > size_in_warp) {
            if (!(rank & (size_in_warp - 1))) {
                accumulators.store(buffer + (rank >> shift) * group_count, warps * group_count);
            }
            __syncthreads();
            reduce_buffer(accumulators, buffer, warps);
        }
        if constexpr (CLUSTER > 1) {
            buffer += warps * slot_size;
            if (round == 0) cluster_wait();  // pairs with `cluster_arrive_relaxed`
            if (rank < CLUSTER) {
                real *remote = map_shared_to_block(buffer, rank);
                accumulators.store(remote + blockIdx.x % CLUSTER * group_count, CLUSTER * group_count);
            }
            cluster_arrive();
            cluster_wait();
            reduce_buffer(accumulators, buffer, CLUSTER);
        }
        round++;
    }

    template <int P> FUNCTION void reduce_buffer(Accumulators<P> &accumulators, const real *buffer, int count) const {
        accumulators.reset_values();
        NO_UNROLL for (int i = rank & (size_in_warp - 1); i < count; i += size_in_warp) {
            accumulators.combine_with(buffer + i * group_count, count * group_count);
        }
        reduce_in_warp(accumulators);
    }
};
