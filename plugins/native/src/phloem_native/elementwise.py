"""Elementwise ops: the formula, evaluated a block at a time."""

from typing import Any

import numpy as np

from phloem.plugin import Call, Kernel, Role
from phloem_native.blocks import BLOCK_SIZE
from phloem_native.primitives import (
    PRIMITIVES,
    convert_scalar,
    evaluate_results,
    get_working_dtype,
)


def prepare_kernel(call: Call) -> Kernel:
    """Return the kernel of an elementwise formula. The iterator converts each block's dtype."""
    working_dtype = get_working_dtype(call)
    formula = call.op.formula(working_dtype, call.options)
    output_count = len(formula.results)
    roles = zip(formula.inputs, call.op.roles, strict=False)
    per_channel = {node for node, role in roles if role is Role.PER_CHANNEL}
    channel_shape = (-1, *[1] * (len(call.result_shape) - 2))

    def run_kernel(*arguments: Any) -> None:
        values, arrays = {}, {}
        for node, value in zip(formula.inputs, arguments, strict=False):
            if type(value) is np.ndarray:
                arrays[node] = value.reshape(channel_shape) if node in per_channel else value
            else:
                values[node] = convert_scalar(call, value, working_dtype)
        with (
            np.nditer(  # type: ignore[call-overload]
                [*arrays.values(), *arguments[-output_count:]],
                flags=["external_loop", "buffered"],
                op_flags=[["readonly"]] * len(arrays) + [["writeonly"]] * output_count,
                op_dtypes=[working_dtype] * (len(arrays) + output_count),
                casting="unsafe",
                buffersize=BLOCK_SIZE,
            ) as iterator
        ):
            for blocks in iterator:
                values.update(zip(arrays, blocks, strict=False))
                results = evaluate_results(formula, PRIMITIVES, values)
                for out, result in zip(blocks[-output_count:], results, strict=True):
                    out[...] = result

    return run_kernel
