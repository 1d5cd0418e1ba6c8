// A thread's rows, and the tile of them that it holds in registers.
//
// KEPT, REDUCED   the number of loops over the rows, and over the elements of one row
// WIDTH, ITEMS    the elements in a vector, and the vectors per thread
// UNALIGNED_ROWS  whether rows start or end off a vector boundary. The first threads of a group
//                 then handle one element each of the unaligned head and tail.
// PRIMARY         if so, the `Operand` whose address determines where the first vector starts
// PASS_LIST       a `Pass` for each pass that the kernel needs
#pragma once
#include <thread_group.cuh>

template <class... Items> FUNCTION constexpr bool is_empty(List<Items...>) { return !sizeof...(Items); }
constexpr bool HAS_ELEMENT_OUTPUTS = !is_empty(List<ELEMENT_OUTPUTS>());

using Primary = PRIMARY;

template <int P> struct Pass {
    static constexpr int INDEX = P;
};

struct Geometry {
    LoopNest<OPERANDS, KEPT> rows;        // over vectors of rows, if ACROSS_ROWS
    LoopNest<OPERANDS, REDUCED> reduced;  // over vectors of elements, if not
    offset_t length;                      // of a row, in elements
    offset_t splits;                      // the blocks that share a row
    offset_t pass;                        // of a launch of split_rows.cu
};

struct ThreadRows {
    const Arguments &arguments;
    const Geometry &geometry;
    ThreadGroup group;
    offset_t index;
    bool is_valid;
    OperandOffsets start;   // of the first whole vector
    offset_t vector_count;  // 0 in threads past the last row, which only take part in barriers
    offset_t head = 0, edge_count = 0;
    Row state[ROWS];

    FUNCTION ThreadRows(const Arguments &arguments, const Geometry &geometry, offset_t block)
        : arguments(arguments), geometry(geometry) {
        index = block * group.group_count + group.index;
        is_valid = index < geometry.rows.count;
        start = geometry.rows.get_offsets(is_valid ? index : 0);
        vector_count = is_valid ? geometry.reduced.count : 0;
        if (UNALIGNED_ROWS && is_valid) {
            auto *primary = arguments.get_array(Primary());
            head = -(reinterpret_cast<uint64>(primary) / sizeof(*primary) + start.at[Primary::INDEX]) % WIDTH;
            vector_count = (geometry.length - head) / WIDTH;
            edge_count = geometry.length - vector_count * WIDTH;
            start = advance_offsets(start, head);
        }
        UNROLL for (int row = 0; row < ROWS; row++) {
            real in[INPUTS];
            arguments.get_scalars(in);
            visit_list(List<ROW_INPUTS>(), [&](auto input) {
                in[input.INDEX] = load_vector<1>(arguments.get_array(input) + get_row_offset(input.INDEX, row)).get(0);
            });
            start_row(&state[row], in, geometry.length);
        }
    }

    // The offset of `row` in the per-row operand `i`.
    FUNCTION offset_t get_row_offset(int i, int row) const {
        return start.at[i] + row * (geometry.rows.loop[0].stride[i] / ROWS);
    }

    // Ends a pass, given this thread's partial results.
    template <int P> FUNCTION void complete_pass(Accumulators<P> accumulators) {
        group.all_reduce(accumulators);
        UNROLL for (int row = 0; row < ROWS; row++) {
            finish_pass(P, &state[row], accumulators.values[row]);
        }
    }

    // Stores the ROW_OUTPUTS. They depend on no element, so the compiler removes the dummy one.
    FUNCTION void store_results() const {
        if (!is_valid || group.rank != 0) return;
        UNROLL for (int row = 0; row < ROWS; row++) {
            real results[OUTPUTS];
            Element dummy = {};
            visit_list(List<ROW_OUTPUTS>(), [&](auto output) {
                Fragment<1>().evaluate_lane<PASSES>(arguments, 0, state[row], dummy, results);
                auto *address = arguments.get_array(output) + get_row_offset(output.INDEX, row);
                store_vector<1>(address, results + (output.INDEX - INPUTS));
            });
        }
    }
};

// ITEMS * group.size consecutive vectors of a row, striped across the group's threads.
struct Tile {
    const ThreadRows &rows;
    offset_t first;
    bool has_edge;
    Fragment<WIDTH> items[ITEMS];
    Fragment<1> edge;
    Element states[ITEMS][WIDTH], edge_state[1];

    FUNCTION Tile(const ThreadRows &rows, offset_t index) : rows(rows) {
        first = index * ITEMS * rows.group.size + rows.group.rank;
        has_edge = UNALIGNED_ROWS && first < rows.edge_count;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            if (has_item(item)) items[item].load(rows.arguments, get_offsets(item));
        }
        if (has_edge) edge.load(rows.arguments, get_edge_offsets());
    }

    FUNCTION offset_t get_index(int item) const { return first + item * rows.group.size; }
    FUNCTION bool has_item(int item) const { return get_index(item) < rows.vector_count; }

    FUNCTION OperandOffsets get_offsets(int item) const {
        if (!ACROSS_ROWS && REDUCED == 1 && WIDTH > 1) return advance_offsets(rows.start, get_index(item) * WIDTH);
        return rows.geometry.reduced.get_offsets(get_index(item), rows.start);
    }

    FUNCTION OperandOffsets get_edge_offsets() const {
        return advance_offsets(rows.start, first - rows.head + (first < rows.head ? 0 : rows.vector_count * WIDTH));
    }

    // `fragment` with the DEFERRED inputs too. The compiler removes the loads that a pass does not use.
    template <int N>
    FUNCTION Fragment<N> load_deferred(Fragment<N> fragment, bool is_valid, const OperandOffsets &offsets) const {
        if (is_valid) fragment.load(rows.arguments, offsets, true);
        return fragment;
    }

    // Passes must run in order, since each continues from `states`.
    template <int P> FUNCTION Accumulators<P> reduce_pass(Pass<P>) {
        Accumulators<P> accumulators;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            accumulate_terms(accumulators, items[item], states[item], has_item(item), get_offsets(item));
        }
        if constexpr (UNALIGNED_ROWS) accumulate_terms(accumulators, edge, edge_state, has_edge, get_edge_offsets());
        return accumulators;
    }

    // Terms are computed even if not `is_valid`, which needs no branch.
    template <int P, int N>
    FUNCTION void accumulate_terms(Accumulators<P> &accumulators, const Fragment<N> &preloaded, Element *state,
                                   bool is_valid, const OperandOffsets &offsets) const {
        Fragment<N> fragment = load_deferred(preloaded, is_valid, offsets);
        real terms[N][TERMS];
        UNROLL for (int lane = 0; lane < N; lane++) {
            fragment.template evaluate_lane<P>(rows.arguments, lane, rows.state[lane % ROWS], state[lane], terms[lane]);
        }
        accumulators.visit_all([&](real &value, int row, int term) {
            real partial = terms[row % N][term];
            UNROLL for (int lane = ROWS; lane < N; lane++) partial = combine(P, term, partial, terms[lane][term]);
            partial = combine(P, term, value, partial);
            value = is_valid ? partial : value;
        });
    }

    // Stores the ELEMENT_OUTPUTS.
    FUNCTION void store_results() {
        if constexpr (HAS_ELEMENT_OUTPUTS) {
            UNROLL for (int item = 0; item < ITEMS; item++) {
                if (has_item(item)) store_results(items[item], states[item], get_offsets(item));
            }
            if (has_edge) store_results(edge, edge_state, get_edge_offsets());
        }
    }

    template <int N>
    FUNCTION void store_results(const Fragment<N> &preloaded, Element *state, const OperandOffsets &offsets) const {
        load_deferred(preloaded, true, offsets).store_results(rows.arguments, rows.state, state, offsets);
    }
};
