"""Dropout, which is its own gradient: csrc/dropout.cu."""

import math
from collections.abc import Sequence
from typing import Any

from phloem import philox
from phloem.plugin import Call, ceil_div
from phloem_cuda.codegen.plan import (
    BLOCK_THREADS,
    LaunchPlan,
    Macros,
    exceeds_index32,
    get_element_macros,
    get_vector_width,
    make_flat_step,
    pack_geometry,
)
from phloem_cuda.runtime.kernel import ContiguousKernel

ITEMS_PER_THREAD = 2


class DropoutKernel(ContiguousKernel):
    """The kernel of `dropout` or `dropout_grad`."""

    def __init__(self, call: Call) -> None:
        super().__init__(_plan_dropout, call)

    def select_values(self, arguments: Sequence[Any]) -> list[Any]:
        x, p, seed, out = arguments
        return [x, seed, philox.threshold(p), 1 / (1 - p or 1), out]


def _plan_dropout(call: Call, misalignments: Sequence[int]) -> LaunchPlan:
    size = math.prod(call.result_shape)
    width, index64 = get_vector_width(call.dtype, size, misalignments), exceeds_index32(size)
    chunk = max(width, 4)
    macros: Macros = {
        **get_element_macros(call.dtype),
        "MULTIPLIERS": ", ".join(map(hex, philox.MULTIPLIERS)),
        "KEY_STEPS": ", ".join(map(hex, philox.KEY_STEPS)),
        "ROUNDS": philox.ROUNDS,
        "WIDTH": width,
        "CHUNK": chunk,
        "ITEMS": ITEMS_PER_THREAD,
        "INDEX64": index64,
    }
    threads = ceil_div(size, chunk * ITEMS_PER_THREAD * BLOCK_THREADS) * BLOCK_THREADS
    step = make_flat_step("dropout.cu", threads, macros)
    return LaunchPlan((step,), "QQQdQ", pack_geometry([], [size], index64))
