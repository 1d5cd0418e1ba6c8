// A formula's arguments, and their loads and stores.
//
// Operands are numbered as the formula's inputs, and then its outputs. These list `Operand`s:
// SCALARS                          numbers
// ELEMENT_INPUTS, ELEMENT_OUTPUTS  arrays with a value for each element, and the row index
// ROW_INPUTS, ROW_OUTPUTS          arrays with one value for each row
// OUTPUTS is the number of outputs.
#pragma once
#include <loop_nest.cuh>

constexpr int OPERANDS = INPUTS + OUTPUTS;
using OperandOffsets = Offsets<OPERANDS>;

constexpr int BROADCAST = 1;  // one element fills a whole vector
constexpr int DEFERRED = 2;   // it is loaded where it is used, since it stays in the cache

struct RowIndex;  // the type of an operand with no memory, whose values are its offsets

template <int I, class T = void, int FLAGS = 0> struct Operand {
    using Type = T;
    static constexpr int INDEX = I;
    static constexpr bool IS_BROADCAST = FLAGS & BROADCAST, IS_DEFERRED = FLAGS & DEFERRED;
};

template <class... Items> struct List {};

// Calls `visit` with a value of each type in the list.
template <class... Items, class Visit> FUNCTION void visit_list(List<Items...>, Visit visit) {
    (visit(Items()), ...);
}

struct Arguments {
    union {
        void *array;
        double scalar;
    } at[OPERANDS];
    real *workspace;

    template <class O> FUNCTION typename O::Type *get_array(O) const {
        return static_cast<typename O::Type *>(at[O::INDEX].array);
    }

    FUNCTION void get_scalars(real *in) const {
        visit_list(List<SCALARS>(), [&](auto operand) { in[operand.INDEX] = at[operand.INDEX].scalar; });
    }
};

// N elements of one input. They stay unconverted until used, so that no load waits for another.
template <class O, int N, class T = typename O::Type> struct InputVector {
    static constexpr int LANES = O::IS_BROADCAST ? 1 : N;
    Vector<T, LANES> vector = {};

    FUNCTION void load(const Arguments &arguments, offset_t offset) {
        vector = load_vector<LANES>(arguments.get_array(O()) + offset);
    }
    FUNCTION real get(int lane) const { return vector.get(lane % LANES); }
};

template <class O, int N> struct InputVector<O, N, RowIndex> {
    real first = 0;

    FUNCTION void load(const Arguments &, offset_t offset) { first = offset; }
    FUNCTION real get(int lane) const { return O::IS_BROADCAST || !lane ? first : first + lane; }
};

// One vector of each of the ELEMENT_INPUTS, in registers.
template <int N, class = List<ELEMENT_INPUTS>> struct Fragment;
template <int N, class... O> struct Fragment<N, List<O...>> : InputVector<O, N>... {
    FUNCTION void load(const Arguments &arguments, const OperandOffsets &offsets, bool deferred = false) {
        ((O::IS_DEFERRED == deferred ? InputVector<O, N>::load(arguments, offsets.at[O::INDEX]) : void()), ...);
    }

    // Runs one pass on one lane. Pass PASSES gives the results.
    template <int P>
    FUNCTION void evaluate_lane(const Arguments &arguments, int lane, const Row &row, Element &state, real *out) const {
        real in[INPUTS];
        arguments.get_scalars(in);
        ((in[O::INDEX] = InputVector<O, N>::get(lane)), ...);
        run_pass(P, &row, in, &state, out);
    }

    // ROWS is 1 if the lanes belong to one row, and N if each belongs to a different row.
    template <int ROWS>
    FUNCTION void store_results(const Arguments &arguments, const Row (&rows)[ROWS], Element *states,
                                const OperandOffsets &offsets) const {
        real results[N][OUTPUTS];
        UNROLL for (int lane = 0; lane < N; lane++) {
            evaluate_lane<PASSES>(arguments, lane, rows[lane % ROWS], states[lane], results[lane]);
        }
        visit_list(List<ELEMENT_OUTPUTS>(), [&](auto output) {
            real values[N];
            UNROLL for (int lane = 0; lane < N; lane++) values[lane] = results[lane][output.INDEX - INPUTS];
            store_vector<N>(arguments.get_array(output) + offsets.at[output.INDEX], values);
        });
    }
};

// `offsets` plus `count` elements, for the operands whose vectors are contiguous.
FUNCTION OperandOffsets advance_offsets(OperandOffsets offsets, offset_t count) {
    auto advance = [&](auto operand) { offsets.at[operand.INDEX] += operand.IS_BROADCAST ? 0 : count; };
    visit_list(List<ELEMENT_INPUTS>(), advance);
    visit_list(List<ELEMENT_OUTPUTS>(), advance);
    return offsets;
}
