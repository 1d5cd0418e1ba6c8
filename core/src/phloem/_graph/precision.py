"""Which calls a kernel, which computes in float32 or float64, can make without changing a result.

A kernel may compute a float step more precisely than the plain function does, unless a comparison
depends on that step. It may compute an integer step if a float holds every possible value exactly.
"""

import math
import operator
from collections.abc import Callable
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from phloem import ops
from phloem._base.dtypes import FLOAT32, DType, compute_dtype, is_float
from phloem._graph.graph import Apply, Constant, find_ancestors
from phloem._graph.inference import Library, TypedGraph
from phloem._schema.op import Op
from phloem.formula import Role

Interval: TypeAlias = tuple[float, float]
_EXACT_IN_FLOAT32: Interval = (-(2**24), 2**24)

_INTEGER_FUNCTIONS: dict[Op, Callable[..., float]] = {
    ops.add.op: operator.add,
    ops.sub.op: operator.sub,
    ops.mul.op: operator.mul,
    ops.neg.op: operator.neg,
    ops.abs.op: abs,
    ops.minimum.op: min,
    ops.maximum.op: max,
    ops.relu.op: lambda x: max(x, 0),
    ops.logical_not.op: operator.not_,
    ops.where.op: lambda condition, a, b: a if condition else b,
}
"""Each takes its extreme values at the ends of its arguments' intervals, or where one is 0."""
_NON_ROUNDING_OPS = frozenset(_INTEGER_FUNCTIONS) - {ops.add.op, ops.sub.op, ops.mul.op}


class Precision(NamedTuple):
    """What a call needs of the kernel that makes it."""

    dtype: DType
    """The kernel must compute in this dtype or a wider one."""
    is_pinned: bool = False
    """Whether it must round exactly as the plain function does, as a comparison depends on it."""
    rounds_numbers: bool = False
    """Whether its number operands must first be rounded to its working dtype."""


def analyze_precision(graph: TypedGraph) -> dict[int, Precision]:
    """The requirements of each call that can be fused."""
    compared = _find_compared_nodes(graph)
    intervals: dict[int, Interval] = {}
    precisions = {}
    for index, call in graph.calls.items():
        if not can_fuse(graph, index):
            continue
        node, dtype = graph.get_call(index), compute_dtype(call.working_dtype)
        if not is_float(call.working_dtype):
            if interval := _bound_integer_call(graph, index, node, intervals):
                intervals[index], precisions[index] = interval, Precision(FLOAT32)
        elif graph.types[index].dtype.kind in "iu":
            continue  # it is the store to an integer array that truncates the formula's value
        elif index not in compared:
            precisions[index] = Precision(dtype)
        elif _is_exact(graph, node, call.working_dtype):
            precisions[index] = Precision(dtype, rounds_numbers=True)
        elif call.working_dtype == dtype and not _is_foreign_power(graph, index, node):
            precisions[index] = Precision(dtype, is_pinned=True)
    return precisions


def can_fuse(graph: TypedGraph, index: int) -> bool:
    """Whether a call is a formula whose rows, if it has any, are those of an array."""
    node = graph.get_call(index)
    return not node.op.structured and (node.op.elementwise or graph.types[node.inputs[0]].is_array)


def _find_compared_nodes(graph: TypedGraph) -> set[int]:
    """The comparisons and conditions, and all that they depend on."""
    roots = []
    for index, node in enumerate(graph.nodes):
        if isinstance(node, Apply):
            if graph.types[index].dtype.kind == "b" or node.op is ops.logical_not.op:
                roots.append(index)
            pairs = zip(node.inputs, node.op.roles, strict=False)
            roots += [operand for operand, role in pairs if role is Role.CONDITION]
    return find_ancestors(graph.nodes, roots)


def _is_exact(graph: TypedGraph, node: Apply, dtype: DType) -> bool:
    """Whether a call rounds nothing but its numbers when it works in `dtype`."""
    return (node.op.compares or node.op in _NON_ROUNDING_OPS) and all(
        np.can_cast(graph.types[operand].dtype, dtype)
        for operand, role in zip(node.inputs, node.op.roles, strict=True)
        if role is Role.VALUES and (graph.types[operand].is_array or operand in graph.calls)
    )


def _is_foreign_power(graph: TypedGraph, index: int, node: Apply) -> bool:
    """Whether this is another library's `**`, whose last bit may differ from `ph.pow`'s."""
    exponent = graph.nodes[node.inputs[-1]]
    is_square = isinstance(exponent, Constant) and exponent.number == 2
    return graph.calls[index].function is operator.pow and not is_square


def _bound_integer_call(
    graph: TypedGraph, index: int, node: Apply, intervals: dict[int, Interval]
) -> Interval | None:
    """The range of an integer call's result, or None if it could wrap around or be rounded."""
    if not (node.op.compares or node.op in _INTEGER_FUNCTIONS):
        return None
    operands = [
        (0, 1) if role is Role.CONDITION else intervals.get(operand) or _bound_node(graph, operand)
        for operand, role in zip(node.inputs, node.op.roles, strict=True)
    ]
    if not all(_contains_interval(_EXACT_IN_FLOAT32, interval) for interval in operands):
        return None
    if graph.types[index].dtype.kind == "b":
        return 0, 1
    candidates = [(low, high, min(max(0, low), high)) for low, high in operands]
    values = [_INTEGER_FUNCTIONS[node.op](*arguments) for arguments in product(*candidates)]
    result, limits = (min(values), max(values)), _bound_node(graph, index)
    fits = all(_contains_interval(limits, interval) for interval in (*operands, result))
    return result if fits and _contains_interval(_EXACT_IN_FLOAT32, result) else None


def _bound_node(graph: TypedGraph, index: int) -> Interval:
    """The range of a node's values, from its type alone."""
    node, value = graph.nodes[index], graph.types[index]
    if isinstance(node, Constant):
        return node.number, node.number
    if value.dtype.kind == "b":
        return 0, 1
    if value.library is Library.PYTHON or is_float(value.dtype):
        return -math.inf, math.inf
    return np.iinfo(value.dtype).min, np.iinfo(value.dtype).max


def _contains_interval(outer: Interval, inner: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
