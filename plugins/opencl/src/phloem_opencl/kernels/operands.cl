// A formula's inputs and outputs. Each array has one of the strides of a loop.
//
// FOR_EACH_INPUT   applies ARRAY(input, stride index, dtype, varies along a row) or NUMBER(input)
// FOR_EACH_OUTPUT  applies ARRAY(output, stride index, dtype, varies along a row)
// OUTPUTS          the number of outputs
#include "loop_nest.cl"

#define ARRAY_PARAMETER(i, stride_index, dtype, varies) global const STORED(dtype) *data##i, long offset##i,
#define NUMBER_PARAMETER(i) real number##i,
#define OUTPUT_PARAMETER(i, stride_index, dtype, varies) global STORED(dtype) *out##i, long out_offset##i,
// A kernel's leading parameters, with a trailing comma.
#define OPERANDS FOR_EACH_INPUT(ARRAY_PARAMETER, NUMBER_PARAMETER) FOR_EACH_OUTPUT(OUTPUT_PARAMETER)

#define READ_ARRAY(i, stride_index, dtype, varies) \
    if (varies == varying) in[i] = LOAD(dtype, data##i + (offset##i + from.of[stride_index]));
#define READ_NUMBER(i) in[i] = number##i;
#define WRITE_ARRAY(i, stride_index, dtype, varies) \
    if (varies == varying) STORE(dtype, out##i + (out_offset##i + to.of[stride_index]), results[i]);

// Sets `in` from the numbers, and from the per-element arrays if `is_varying`, or else the per-row ones.
#define READ_INPUTS(offsets, is_varying) { \
    const Offsets from = offsets; \
    const int varying = is_varying; \
    FOR_EACH_INPUT(READ_ARRAY, READ_NUMBER) \
}

// Stores `results` in the per-element outputs if `is_varying`, or else in the per-row ones.
#define WRITE_OUTPUTS(offsets, is_varying) { \
    const Offsets to = offsets; \
    const int varying = is_varying; \
    FOR_EACH_OUTPUT(WRITE_ARRAY) \
}
