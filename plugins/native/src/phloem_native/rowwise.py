"""Ops on rows: the formula, evaluated on a block of whole rows at a time."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import phloem as ph
from phloem.formula import Formula, Node, evaluate
from phloem.plugin import Call, Kernel, KernelTable, Role, Shape, is_float, reduced_shape
from phloem_native.blocks import BLOCK_SIZE, iterate_blocks
from phloem_native.primitives import (
    PRIMITIVES,
    convert_scalar,
    evaluate_results,
    get_working_dtype,
)

_MAX_SEGMENT_LENGTH = 4 * BLOCK_SIZE
"""A longer row is evaluated in segments, one pass at a time."""
_INTEGER_REDUCTIONS = KernelTable({ph.sum: "row_sum", ph.prod: "row_product"})
"""On integers these wrap around, and need none of their formulas' guards against overflow."""


class _Segment(NamedTuple):
    """Consecutive elements of each row in a block."""

    selector: tuple[Any, ...]
    """An index into an array whose row axes are last."""
    start: int
    stop: int


def prepare_kernel(call: Call) -> Kernel:
    """Return the kernel of a formula on rows."""
    return _RowKernel(call).run_blocks


class _RowKernel:
    def __init__(self, call: Call) -> None:
        op, axes = call.op, call.options["axis"]
        self._call, self._dtype = call, get_working_dtype(call)
        self._outer_shape = reduced_shape(call.space, axes, False)
        self._row_shape = tuple(call.space[axis] for axis in axes)
        length = math.prod(self._row_shape)
        self._formula = op.formula(self._dtype, call.options)
        self._primitives: dict[str, Any] = dict(
            PRIMITIVES, row_length=lambda _: self._dtype.type(length)
        )
        if is_float(call.dtype):
            self._primitives["constant"] = float  # or `where(a < b, 1, 0)` would give integers
        elif op in _INTEGER_REDUCTIONS:
            inputs = self._formula.inputs
            self._formula = Formula(inputs, Node(_INTEGER_REDUCTIONS[op], inputs, depth=1))
        elif (dtype := call.result_dtype).kind == "u":  # abs() of the minimum integer wraps around
            self._primitives["abs"] = lambda x: np.abs(x).astype(dtype)

    def run_blocks(self, *arguments: Any) -> None:
        call, formula, op = self._call, self._formula, self._call.op
        scalars, arrays = {}, {}
        for i, (node, value) in enumerate(zip(formula.inputs, arguments, strict=False)):
            if type(value) is np.ndarray:
                arrays[node] = self._move_row_axes_last(value, op.roles[i])
            else:
                scalars[node] = convert_scalar(call, value, self._dtype)
        outputs = [
            self._move_row_axes_last(out, Role.VALUES if node.varies else Role.PER_ROW)
            for node, out in zip(formula.results, arguments[-len(op.outputs) :], strict=True)
        ]
        segments = _split_row(self._row_shape, len(self._outer_shape))
        for index in iterate_blocks(self._outer_shape, math.prod(self._row_shape)):
            targets = [out[index] for out in outputs]
            row_count = math.prod(targets[0].shape[: len(self._outer_shape)])
            blocks = {node: array[index] for node, array in arrays.items()}
            load_inputs = partial(self._load_inputs, scalars, blocks, row_count)
            self._run_block(load_inputs, segments, targets, row_count)

    def _run_block(
        self,
        load_inputs: Callable[[_Segment], dict[Node, Any]],
        segments: Sequence[_Segment],
        targets: Sequence[Any],
        row_count: int,
    ) -> None:
        formula, totals = self._formula, {}
        if len(segments) > 1:
            totals = _reduce_segments(formula, self._primitives, load_inputs, segments)
        for segment in segments[-1:] if self._call.op.reduces else segments:
            results = evaluate_results(formula, self._primitives, load_inputs(segment) | totals)
            for node, result, target in zip(formula.results, results, targets, strict=True):
                if node.varies:
                    target = target[segment.selector]
                elif segment is not segments[-1]:
                    continue  # the target may be an operand that later segments read
                if np.size(result) != target.size:  # it does not depend on any array operand
                    result = np.broadcast_to(result, (row_count, target.size // row_count))
                target[...] = np.asarray(result).reshape(target.shape)

    def _load_inputs(
        self,
        scalars: Mapping[Node, Any],
        blocks: Mapping[Node, Any],
        row_count: int,
        segment: _Segment,
    ) -> dict[Node, Any]:
        """Return each input's value on `segment`, as a scalar or a matrix of `row_count` rows."""
        values = dict(scalars)
        for node, block in blocks.items():
            part = block[segment.selector] if node.varies else block
            part = np.ascontiguousarray(part, self._dtype)
            values[node] = part.reshape(row_count, part.size // row_count)
        if row_index := self._formula.row_index:
            values[row_index] = np.arange(segment.start, segment.stop).astype(self._dtype)[None]
        return values

    def _move_row_axes_last(self, array: Any, role: Role) -> Any:
        """Return a broadcast view whose leading axes select a row."""
        shape, axes = self._call.space, self._call.options["axis"]
        if role is Role.PER_CHANNEL:
            array = array.reshape(-1, *[1] * (len(shape) - 2))
        if role is not Role.PER_ROW:
            array = array if array.shape == shape else np.broadcast_to(array, shape)
            return np.moveaxis(array, axes, range(-len(axes), 0))
        keepdims = self._call.options.get("keepdims", False)
        if array.shape != reduced_shape(shape, axes, keepdims):
            array = np.broadcast_to(array, reduced_shape(shape, axes, keepdims))
        return array.squeeze(axes) if keepdims else array


def _split_row(row_shape: Shape, outer_rank: int) -> list[_Segment]:
    if math.prod(row_shape) <= _MAX_SEGMENT_LENGTH:
        return [_Segment((...,), 0, math.prod(row_shape))]
    row = np.broadcast_to(False, (1,) * outer_rank + row_shape)  # a long row is a block by itself
    selectors = list(iterate_blocks(row.shape, 1, _MAX_SEGMENT_LENGTH))
    bounds = itertools.pairwise(itertools.accumulate((row[s].size for s in selectors), initial=0))
    return [_Segment(selector, *pair) for selector, pair in zip(selectors, bounds, strict=True)]


def _reduce_segments(
    formula: Formula,
    primitives: Mapping[str, Any],
    load_inputs: Callable[[_Segment], dict[Node, Any]],
    segments: Sequence[_Segment],
) -> dict[Node, Any]:
    """Compute each reduction of one long row from its partial results on `segments`."""
    totals: dict[Node, Any] = {}
    for group in formula.passes:
        partials = [evaluate(group, primitives, load_inputs(s) | totals) for s in segments]
        for node, node_partials in zip(group, zip(*partials, strict=True), strict=True):
            totals[node] = primitives[node.primitive](np.hstack(node_partials))
    return totals
