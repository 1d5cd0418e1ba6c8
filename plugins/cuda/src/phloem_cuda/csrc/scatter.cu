// A deterministic scatter-add of the rows of `dy` into rows of `out`. Both are C-contiguous.
//
// Atomic additions of floats would depend on their order. So a row of `out` with few sources adds
// them in the order of `dy`. A contended row accumulates each sum in fixed point, scaled by its
// largest term, where addition is exact. There is a launch for each PASS:
//
//     0  builds a linked list of each row's sources, and gives each contended row a workspace slot
//     1  finds the exponent of the largest term of each sum in a slot
//     2  adds those terms
//     3  writes all of `out`
//
// MAX_LISTED  the maximum number of sources of a row that is not contended
// LIMBS       the integers that hold a sum
// WIDTH       the elements in a vector
#include <element.cuh>
#include <indices.cuh>

struct SourceList {
    unsigned_t count, head, slot;  // sources and slots are numbered from 1 here
};

struct Arguments {
    const element *dy;
    const int64 *indices;
    element *out;
    uint64 *limbs;      // these four start as zeros
    int *exponents;
    SourceList *lists;  // one for each row of `out`, and then one that counts the slots
    unsigned_t *next;   // for each listed source, the next in its list
    void *workspace;
};

struct Geometry {
    Grid<2> workers;            // the rows of `dy`, and the threads that share each
    Grid<2> vectors;            // the rows of `out`, and their vectors
    LoopNest<2, RANK> sources;  // for each row of `dy`: its index, and the row that index 0 selects
    offset_t length, stride, rows;  // of the indexed axis, and of all of `out`, in rows
    offset_t width, sum_count;      // the elements in a row, and in all of the slots
    offset_t bits;                  // the bits of a limb that one term may use
};

constexpr int NOT_FINITE = 2047, POSITIVE = 1, NEGATIVE = 2;  // NaN counts as both infinities

struct Scatter : Arguments, Geometry {
    FUNCTION SourceList &get_list(offset_t source) const {
        auto [offset, base] = sources.get_offsets(source).at;
        return lists[base + normalize_index(indices[offset], length) * stride];
    }

    FUNCTION int get_shift(offset_t sum) const { return bits - (exponents[sum] - 1022); }

    FUNCTION void insert_source(offset_t source) const {
        SourceList &list = get_list(source);
        unsigned_t rank = atomicAdd(&list.count, 1);
        if (rank < MAX_LISTED) next[source] = atomicExch(&list.head, source + 1);
        if (rank == MAX_LISTED) list.slot = atomicAdd(&lists[rows].count, 1) + 1;
    }

    FUNCTION void add_term(offset_t sum, double term) const {
        int exponent = __double_as_longlong(term) >> 52 & NOT_FINITE;
        if (PASS == 1) {
            atomicMax(exponents + sum, exponent);
        } else if (exponents[sum] == NOT_FINITE) {
            if (exponent == NOT_FINITE) atomicOr(limbs + sum, (term < 0 ? 0 : POSITIVE) | (term > 0 ? 0 : NEGATIVE));
        } else {
            term = scalbn(term, get_shift(sum));
            UNROLL for (int limb = 0; limb < LIMBS; limb++) {
                int64 integer_part = term;
                if (integer_part) atomicAdd(limbs + (limb * sum_count + sum), integer_part);
                term = (term - integer_part) * double(int64(1) << bits);
            }
        }
    }

    FUNCTION double read_sum(offset_t sum) const {
        if (exponents[sum] == NOT_FINITE) {
            return limbs[sum] == POSITIVE ? INFINITY : limbs[sum] == NEGATIVE ? -INFINITY : NAN;
        }
        double value = 0;
        UNROLL for (int limb = 0; limb < LIMBS; limb++) {
            value += scalbn(double(int64(limbs[limb * sum_count + sum])), -limb * int(bits));
        }
        return scalbn(value, -get_shift(sum));
    }

    // The smallest source in `list` that is greater than `previous`.
    FUNCTION unsigned_t find_successor(const SourceList &list, unsigned_t previous) const {
        unsigned_t successor = ~unsigned_t(0), source = list.head;
        NO_UNROLL for (unsigned_t i = 0; i < list.count; i++) {
            if (i) source = next[source - 1];
            if (source > previous) successor = min(successor, source);
        }
        return successor;
    }

    FUNCTION void store_result(offset_t thread) const {
        auto [row, vector] = vectors.unravel_index(thread).at;
        const SourceList list = lists[row];
        double sums[WIDTH] = {};
        if (list.slot) {
            offset_t sum = (list.slot - 1) * width + vector * WIDTH;
            UNROLL for (int lane = 0; lane < WIDTH; lane++) sums[lane] = read_sum(sum + lane);
        } else {
            NO_UNROLL for (unsigned_t i = 0, source = 0; i < list.count; i++) {
                source = find_successor(list, source);
                auto terms = load_vector<WIDTH>(dy + (offset_t(source - 1) * width + vector * WIDTH));
                UNROLL for (int lane = 0; lane < WIDTH; lane++) sums[lane] += terms.get(lane);
            }
        }
        real results[WIDTH];
        UNROLL for (int lane = 0; lane < WIDTH; lane++) results[lane] = sums[lane];
        store_vector<WIDTH>(out + thread * WIDTH, results);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel_main(Arguments arguments, Geometry geometry) {
    const Scatter scatter = {arguments, geometry};
    offset_t thread = get_thread_index();
    if constexpr (PASS == 0) {
        if (thread < geometry.sources.count) scatter.insert_source(thread);
    } else if constexpr (PASS == 3) {
        if (thread < geometry.vectors.count) scatter.store_result(thread);
    } else if (thread < geometry.workers.count) {
        auto [source, first] = geometry.workers.unravel_index(thread).at;
        offset_t slot = scatter.get_list(source).slot, width = geometry.width;
        for (offset_t column = first; slot && column < width; column += geometry.workers.loop[0].length) {
            scatter.add_term((slot - 1) * width + column, load_element(arguments.dy + (source * width + column)));
        }
    }
}
