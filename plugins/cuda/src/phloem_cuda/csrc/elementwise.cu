// Any elementwise formula, on any strides.
//
// RANK     the number of loops
// WIDTH    the elements in a vector
// ITEMS    the vectors that a thread loads before it computes
// THREADS  the threads in a block
#include <formula_operands.cuh>

struct Geometry {
    LoopNest<OPERANDS, RANK> vectors;
    offset_t tail;  // the elements after the last whole vector, if RANK is 1
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel_main(Arguments arguments, Geometry geometry) {
    const auto &loops = geometry.vectors;
    offset_t first = offset_t(blockIdx.x) * (THREADS * ITEMS) + threadIdx.x;

    Fragment<WIDTH> items[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; item++) {
        offset_t index = first + item * THREADS;
        if (index < loops.count) items[item].load(arguments, loops.get_offsets(index));
    }

    Row row[1];
    real in[INPUTS];
    Element states[WIDTH];
    arguments.get_scalars(in);
    start_row(row, in, 1);

    UNROLL for (int item = 0; item < ITEMS; item++) {
        offset_t index = first + item * THREADS;
        if (index < loops.count) items[item].store_results(arguments, row, states, loops.get_offsets(index));
    }

    if (RANK == 1 && WIDTH > 1 && first < geometry.tail) {
        OperandOffsets offsets = advance_offsets(loops.get_offsets(loops.count), first);
        Fragment<1> last;
        last.load(arguments, offsets);
        last.store_results(arguments, row, states, offsets);
    }
}
