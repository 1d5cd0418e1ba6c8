"""Graph builders. Most ops apply the same op to each chunk."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

import phloem as ph
from phloem import philox
from phloem.plugin import Array, Call, Decline, Kernel, KernelTable, Op, Role, Shape, compute_dtype
from phloem_dask import rows
from phloem_dask.chunks import (
    cast_array,
    create_index_array,
    da,
    get_split_labels,
    is_lazy,
    map_chunks,
    reduce_tree,
    remove_empty_chunks,
    squeeze_axes,
)
from phloem_dask.labels import LABELLERS, WHOLE, Labels, Signature, label_formula, label_rows


def prepare_kernel(call: Call) -> Kernel:
    """Return a function that adds the tasks of `call` to its operands' graphs."""
    build = _BUILDERS.get(call.op, _build_structured) if call.op.structured else _build_formula
    return lambda *arguments: build(call, [remove_empty_chunks(value) for value in arguments])


def _build_formula(call: Call, arguments: Sequence[Any]) -> Any:
    op, axes = call.op, call.options.get("axis", ())
    if not get_split_labels(arguments, label_formula(call, ()).operands).isdisjoint(axes):
        return rows.reduce_across_chunks(call, arguments)
    labels, space = label_formula(call, axes)
    result_labels = [label_rows(call, space) if r else space for r in op.reduced_outputs]
    return _map_outputs(call, op, arguments, Signature(labels, space), call.space, result_labels)


def _map_outputs(
    call: Call,
    function: Any,
    arguments: Sequence[Any],
    signature: Signature,
    shape: Shape,
    result_labels: Sequence[Labels],
) -> Any:
    """Apply `function` to each chunk of a space of `shape`, and return each output of `call`."""
    labels, space = signature
    outputs = list(zip(result_labels, call.result_dtypes, call.result_shapes, strict=True))
    if len(outputs) == 1:
        return map_chunks(function, arguments, labels, *outputs[0])
    # Each chunk of this array is a tuple of results, so one task computes all the outputs.
    tuples = map_chunks(function, arguments, labels, space, call.result_dtype, shape)
    return tuple(map_chunks(getitem, [tuples, i], [space], *out) for i, out in enumerate(outputs))


def _build_structured(call: Call, arguments: Sequence[Any], function: Any = None) -> Array:
    """Apply `function`, or the op, to each chunk, and sum over the labels that the result lacks."""
    function, signature = function or call.op, LABELLERS[call.op](call)
    _check_whole(call, arguments, signature)
    labels, result = signature
    dtype, shape = call.result_dtype, call.result_shape
    summed = sorted(
        label for label in get_split_labels(arguments, labels) - {*result} if label is not None
    )
    if not summed:
        result_labels = [result] * len(call.op.outputs)
        return _map_outputs(call, function, arguments, signature, shape, result_labels)
    count, leading_axes = len(summed), tuple(range(len(summed)))
    accumulator_dtype = compute_dtype(dtype) if dtype.kind not in "biu" else np.dtype(np.uint64)
    terms = map_chunks(
        _compute_term,
        [*_widen_operands(call, arguments), function, count, accumulator_dtype],
        labels,
        (*summed, *result),
        accumulator_dtype,
        (*[1] * count, *shape),
        reduced_labels=summed,
    )
    return cast_array(squeeze_axes(reduce_tree(ph.sum, terms, leading_axes), leading_axes), dtype)


def _compute_term(*task_arguments: Any) -> Any:
    *arguments, op, count, dtype = task_arguments
    return ph.cast(op.function(*arguments), dtype)[(None,) * count]


def _widen_operands(call: Call, arguments: Sequence[Any]) -> list[Any]:
    """Cast 16-bit floats to float32, so that a result computed in stages is rounded once."""
    dtype = compute_dtype(call.dtype)
    values = [index for index, role in enumerate(call.op.roles) if role is Role.VALUES]
    return [cast_array(value, dtype) if i in values else value for i, value in enumerate(arguments)]


def _check_whole(call: Call, arguments: Sequence[Any], signature: Signature) -> None:
    for name, array, labels in zip(call.op.operands, arguments, signature.operands, strict=False):
        counts = enumerate(array.numblocks if is_lazy(array) else ())
        if split := {axis: -1 for axis, count in counts if count > 1 and labels[axis] is WHOLE}:
            raise Decline(
                f"`{name}` is in several chunks along axes {list(split)}, which {call.op.name} "
                f"needs whole: pass {name}.rechunk({split}), if such chunks fit in memory"
            )


def _build_argmax(call: Call, arguments: Sequence[Any]) -> Array:
    if any(arguments[0].numblocks[axis] > 1 for axis in call.options["axis"]):
        return rows.reduce_across_chunks(call, arguments)
    return _build_structured(call, arguments)


def _build_concat(call: Call, arguments: Sequence[Any]) -> Array:
    return da.concatenate(arguments[:-1], call.options["axis"])


def _compute_conv_grad_data(w: Any, dy: Any, x_shape: Sequence[int], *options: Any) -> Any:
    return ph.conv_grad_data(w, dy, (len(dy), *x_shape[1:]), *options)


def _compute_max_pool_grad(dy: Any, indices: Any, x_shape: Sequence[int], *options: Any) -> Any:
    return ph.max_pool_grad_from_indices(dy, indices, (*dy.shape[:2], *x_shape[2:]), *options)


def _build_dropout(call: Call, arguments: Sequence[Any]) -> Array:
    x, p, seed = arguments
    if math.prod(x.numblocks) == 1:
        return _build_structured(call, arguments)
    (labels,), _ = signature = LABELLERS[call.op](call)
    _check_whole(call, arguments, signature)
    task_arguments = [x, create_index_array(x, 0), p, seed]
    return map_chunks(_compute_dropout, task_arguments, [labels, (0,)], labels, x.dtype, x.shape)


def _compute_dropout(x: Any, batch: Any, p: float, seed: int) -> Any:
    """Apply to one chunk of a batch its slice of the whole array's mask."""
    start = int(batch[0]) * math.prod(x.shape[1:])
    kept = philox.words(seed, start, start + x.size) >= philox.threshold(p)
    return ph.div(ph.where(kept.reshape(x.shape), x, 0), 1 - p or 1)


def _build_loss(call: Call, arguments: Sequence[Any]) -> Array:
    """A mean is built as a sum, divided by the count of targets in all chunks."""
    if call.options["reduction"] != "mean":
        return _build_structured(call, arguments)
    _check_whole(call, arguments, LABELLERS[call.op](call))
    logits, targets, *rest, ignored, _ = _widen_operands(call, arguments)
    op: Op = call.op
    with ph.use("dask"):
        count = ph.sum(ph.not_equal(targets, ignored))
        if op.forward:
            scaled_dy = ph.cast(ph.div(rest[0], count), logits.dtype)
            result = op.function(logits, targets, scaled_dy, ignored, "sum")
        else:
            result = ph.div(op.function(logits, targets, ignored, "sum"), count)
    return cast_array(result, call.result_dtype)


_BUILDERS: KernelTable[Callable[[Call, Sequence[Any]], Array]] = KernelTable(
    {
        ph.argmax: _build_argmax,
        ph.concat: _build_concat,
        ph.conv_grad_data: partial(_build_structured, function=_compute_conv_grad_data),
        ph.max_pool_grad_from_indices: partial(_build_structured, function=_compute_max_pool_grad),
        (ph.cross_entropy, ph.cross_entropy_grad): _build_loss,
        (ph.dropout, ph.dropout_grad): _build_dropout,
    }
)
