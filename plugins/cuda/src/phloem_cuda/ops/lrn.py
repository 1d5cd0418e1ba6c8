"""Local response normalisation and its gradient: csrc/lrn.cu."""

import math
import struct
from collections.abc import Sequence

from phloem.plugin import Call, Kernel, ceil_div, compute_dtype
from phloem_cuda.codegen.plan import (
    LaunchPlan,
    count_iterations,
    exceeds_index32,
    get_element_macros,
    get_vector_width,
    make_flat_step,
    make_grid,
    pack_geometry,
)
from phloem_cuda.runtime.kernel import ContiguousKernel

MAX_REGISTER_WINDOW = 16
"""A longer window is not kept in registers, but read from memory for each result."""
CHUNK = 8
"""The channels per thread, unless they are contiguous in memory."""
REGISTER_BYTES = 256


def prepare_lrn(call: Call) -> Kernel:
    """The kernel of `lrn` or `lrn_grad`."""
    return ContiguousKernel(_plan_channels_first, call, _plan_channels_last)


def _plan_channels_first(call: Call, misalignments: Sequence[int]) -> LaunchPlan:
    return _plan_lrn(call, math.prod(call.result_shape[2:]), misalignments)


def _plan_channels_last(call: Call, misalignments: Sequence[int]) -> LaunchPlan:
    return _plan_lrn(call, 1, misalignments)


def _plan_lrn(call: Call, inner: int, misalignments: Sequence[int]) -> LaunchPlan:
    channels, size, gradient = call.result_shape[1], call.options["size"], len(call.shapes) == 2
    outer = math.prod(call.result_shape) // (channels * inner)
    in_registers = size <= MAX_REGISTER_WINDOW
    chunk, width = (
        (CHUNK if inner > 1 else 2, get_vector_width(call.dtype, inner, misalignments))
        if in_registers
        else (1, 1)
    )
    values = 2 * chunk + 3 * (size - 1) if gradient else chunk + size - 1
    while width > 1 and values * width * compute_dtype(call.dtype).itemsize > REGISTER_BYTES:
        width //= 2
    chunks = make_grid(outer, ceil_div(channels, chunk), inner // width)
    index64 = exceeds_index32(math.prod(call.result_shape), channels + size)
    macros = get_element_macros(call.dtype) | {
        "GRADIENT": gradient,
        "SIZE": size if in_registers else 0,
        "CHUNK": chunk,
        "WIDTH": width,
        "INDEX64": index64,
    }
    return LaunchPlan(
        (make_flat_step("lrn.cu", count_iterations(chunks), macros),),
        "Q" * (len(call.shapes) + 1),
        struct.pack("3d", *(call.options[name] for name in ("alpha", "beta", "k")))
        + pack_geometry([chunks], [channels, inner, size], index64),
    )
