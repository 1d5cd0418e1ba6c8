"""Ops on rows that span chunks. These read each chunk fewer times than `passes` would."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import phloem as ph
from phloem.plugin import Array, Call, Decline, KernelTable, Shape, compute_dtype, is_float
from phloem_dask import passes
from phloem_dask.chunks import (
    cast_array,
    create_index_array,
    map_chunks,
    reduce_chunks,
    reduce_tree,
    squeeze_axes,
)
from phloem_dask.labels import WHOLE, label_axes

_INTEGER_REDUCTIONS = frozenset(f.op for f in (ph.sum, ph.prod, ph.max, ph.min, ph.absmax))
_FLOAT64 = np.dtype("float64")


def reduce_across_chunks(call: Call, arguments: Sequence[Any]) -> Any:
    """Return the lazy results of a row op whose rows are split among chunks.

    Raises `Decline` for an integer formula, unless it is a built-in reduction.
    """
    op, axes = call.op, call.options["axis"]
    if op in _BUILDERS:
        results = [_BUILDERS[op](call, arguments[0], axes)]
    elif is_float(call.dtype):
        results = passes.reduce_across_chunks(call, arguments)
    elif op in _INTEGER_REDUCTIONS:
        results = [_build_associative(call, arguments[0], axes)]
    else:
        raise Decline(f"cannot reduce {call.dtype} across chunks: rechunk axes {axes} to -1")
    outputs = zip(map(cast_array, results, call.result_dtypes), call.result_shapes, strict=True)
    return op.pack_results(
        [y if y.shape == shape else squeeze_axes(y, axes) for y, shape in outputs]
    )


def _build_associative(call: Call, x: Array, axes: Shape) -> Array:
    """Build a reduction that can be applied again to its own partial results."""
    arguments = [cast_array(x, compute_dtype(call.dtype)), axes, True]
    partials = reduce_chunks(call.op, arguments, axes, compute_dtype(call.result_dtype))
    return reduce_tree(call.op.function, partials, axes)


def _subtract_max(x: Any, row_max: Any) -> Any:
    """x - row_max, defined as 0 where x equals an infinite row_max."""
    return ph.where(ph.equal(x, row_max), 0, ph.sub(x, row_max))


@ph.fuse
def _compute_log_sum(x: Any, row_max: Any, axes: Shape) -> Any:
    """logsumexp(x) - row_max. Adding a large row_max would lose digits."""
    return ph.logsumexp(_subtract_max(x, row_max), axes, True)


@ph.fuse
def _rebase_log_sums(chunk_maxima: Any, log_sums: Any, row_max: Any) -> Any:
    return _subtract_max(chunk_maxima, row_max) + log_sums


@ph.fuse
def _finish_softmax(x: Any, row_max: Any, scale: Any) -> Any:
    return ph.exp(x - row_max) * scale


@ph.fuse
def _finish_log_softmax(x: Any, row_max: Any, log_sum: Any) -> Any:
    return (x - row_max) - log_sum


def _build_softmax(call: Call, x: Array, axes: Shape, is_log: bool) -> Array:
    """Online softmax: each chunk is summed relative to its maximum, so one pass gives both."""
    x, labels = cast_array(x, compute_dtype(call.dtype)), label_axes(x.ndim)
    stacked = (WHOLE, *labels)
    summaries = map_chunks(_summarize_chunk, [x, axes], [labels], stacked, _FLOAT64, (2,), axes)
    summary = reduce_tree(_merge_summaries, summaries, [axis + 1 for axis in axes])
    return map_chunks(_normalize_chunk, [x, summary, is_log], [labels, stacked], labels, x.dtype)


def _summarize_chunk(x: Any, axes: Shape) -> Any:
    """Stack each row's maximum and its log_sum."""
    row_max = ph.max(x, axes, True)
    log_sum = _compute_log_sum(x, row_max, axes)
    return ph.cast(ph.concat([row_max[None], log_sum[None]], 0), _FLOAT64)


def _merge_summaries(summaries: Any, axis: int, keepdims: bool) -> Any:
    chunk_maxima, log_sums = summaries
    row_max = ph.max(chunk_maxima, axis - 1, keepdims)
    log_sum = ph.logsumexp(_rebase_log_sums(chunk_maxima, log_sums, row_max), axis - 1, keepdims)
    return ph.concat([row_max[None], log_sum[None]], 0)


def _normalize_chunk(x: Any, summary: Any, is_log: bool) -> Any:
    row_max, log_sum = summary
    log_sum = ph.add(log_sum, ph.sub(row_max, row_max))  # NaN if the maximum is infinite
    finish = _finish_log_softmax if is_log else _finish_softmax
    normalizer = log_sum if is_log else ph.exp(-log_sum)
    return finish(x, ph.cast(row_max, x.dtype.name), ph.cast(normalizer, x.dtype.name))


def _build_argmax(call: Call, x: Array, axes: Shape) -> Array:
    """Return the minimum index among the chunks that hold the row's maximum, or a NaN."""
    space, dtype = label_axes(x.ndim), call.result_dtype
    row_shape = tuple(x.shape[axis] for axis in axes)
    arguments = [x, axes, row_shape, *(create_index_array(x, axis) for axis in axes)]
    labels = [space, (), (), *((axis,) for axis in axes)]
    indices = map_chunks(_find_argmax, arguments, labels, space, dtype, reduced_labels=axes)
    chunk_maxima = reduce_chunks(ph.max.op, [x, axes, True], axes, x.dtype)
    row_max = reduce_tree(ph.max, chunk_maxima, axes)
    candidates = reduce_chunks(_mask_candidates, [indices, chunk_maxima, row_max], (), dtype)
    return reduce_tree(ph.min, candidates, axes)


def _find_argmax(x: Any, axes: Shape, row_shape: Shape, *axis_indices: Any) -> Any:
    """Return the index in the whole row of the chunk's maximum."""
    local_index = np.unravel_index(ph.argmax(x, axes, True), list(map(len, axis_indices)))
    return np.ravel_multi_index(list(map(np.take, axis_indices, local_index)), row_shape)


def _mask_candidates(indices: Any, chunk_maxima: Any, row_max: Any) -> Any:
    is_max = ph.equal(chunk_maxima, row_max) | ph.not_equal(chunk_maxima, chunk_maxima)
    return ph.where(is_max, indices, np.iinfo(np.int64).max)


_BUILDERS: KernelTable[Callable[[Call, Array, Shape], Array]] = KernelTable(
    {
        ph.argmax: _build_argmax,
        ph.softmax: partial(_build_softmax, is_log=False),
        ph.log_softmax: partial(_build_softmax, is_log=True),
        ph.logsumexp: _build_associative,
    }
)
