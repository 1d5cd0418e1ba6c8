"""The limit that memory bandwidth sets: a copy that moves as many bytes as the case must.

It is the faster of the C library's copy and phloem's threaded one, into an existing array.
"""

from functools import cache, partial
from importlib import import_module
from timeit import Timer
from typing import Any

import numpy as np

import phloem as ph
from phloem.bench.case import Case, Implementation, PreparedCall, UnsupportedCaseError
from phloem.bench.implementations import PHLOEM
from phloem.bench.timing import time_round
from phloem.formula import Node, walk
from phloem.plugin import Op

_GRADIENTS_THAT_READ_X = (ph.max_pool_grad.op, ph.lrn_grad.op, ph.cross_entropy_grad.op)


def _has_equal_branches(node: Node) -> bool:
    return node.primitive == "where" and len({*node.arguments[1:]}) == 1


def select_read_operands(op: Op, operands: list[Any]) -> list[Any]:
    """Return the operands whose values `op` reads. Many gradients take `x` only for its shape."""
    if op.variadic:
        return operands[0]
    if op.structured:
        needs_only_shape = op.name.endswith("_grad") and op not in _GRADIENTS_THAT_READ_X
        return operands[needs_only_shape and op.operands[0] != "dy" :]
    formula = op.formula(np.dtype("float32"))
    used_nodes = walk([formula.result], _has_equal_branches)
    pairs = zip(formula.inputs, operands, strict=False)
    return [operand for node, operand in pairs if node in used_nodes or not node.varies]


def count_moved_bytes(case: Case) -> int:
    """Return the bytes of the result, and of the operands that it depends on."""
    call = import_module(case.workload).prepare_case(case, PHLOEM).call
    if not isinstance(call, partial):  # not a single op
        raise UnsupportedCaseError
    operands = list(call.args)
    if case.family != "fused":
        operands = select_read_operands(call.func.op, operands)
    result = call()
    results = map(np.asarray, result if isinstance(result, tuple) else [result])
    return sum(array.nbytes for array in (*operands, *results))


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    source = np.ones(max(count_moved_bytes(case) // 8, 1), np.float32)
    target = np.zeros_like(source)
    copies = partial(np.copyto, target, source), partial(ph.contiguous, source, out=target)

    @cache  # deferred to the first round, when the other processes are suspended
    def select_timer() -> Timer:
        return min(map(Timer, copies), key=lambda timer: time_round(timer.timeit, 2e-3))

    return PreparedCall(copies[1], time_batch=lambda count: select_timer().timeit(count))


def verify_result(case: Case, result: np.ndarray) -> None:
    np.testing.assert_array_equal(result[[0, -1]], 1)
