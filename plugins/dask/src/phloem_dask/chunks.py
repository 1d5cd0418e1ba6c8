"""Building graphs: a function on each chunk, and a tree that reduces chunks to one."""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import dask.array
import numpy as np
from dask.tokenize import tokenize

import phloem as ph
from phloem.plugin import Array, DeclinedError, DType, Op, Shape
from phloem_dask.labels import WHOLE, Labels, label_axes

da: Any = dask.array  # which is only partly typed
_FAN_IN = 8
_SPILL_THRESHOLD = 0.6
"""The fraction of its memory limit at which a worker starts to spill, by default."""


class Task:
    """Calls an op or a function on a worker. An op pickles as its name, with no compiled code."""

    def __init__(self, function: Op | Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.function = function
        self.lazy_indices = [position for position, value in enumerate(arguments) if is_lazy(value)]
        self.arguments = [None if is_lazy(value) else value for value in arguments]
        # Dask hashes a namespace's pickle, or picks a random token if the op does not pickle.
        # Query planning needs even that token to be stable.
        self._token = tokenize(SimpleNamespace(**vars(self)))

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self, *chunks: Any) -> Any:
        arguments = list(self.arguments)
        for position, chunk in zip(self.lazy_indices, chunks, strict=True):
            while type(chunk) is list:  # one level for each axis that the result lacks
                (chunk,) = chunk
            arguments[position] = np.asarray(chunk) if np.isscalar(chunk) else chunk
        function = self.function.function if isinstance(self.function, Op) else self.function
        try:
            result = function(*arguments)
        except DeclinedError as error:
            if error.reasons.keys() != {"dask"}:
                raise
            with ph.use("auto"):  # a selection of `dask` alone says nothing about chunks
                result = function(*arguments)
        if _is_near_memory_limit():
            ph.empty_cache()  # or spilling a result would free nothing, as it is kept for reuse
        return result


def _is_near_memory_limit() -> bool:
    """Whether this is a worker of `distributed` that is near its memory limit."""
    try:
        worker = sys.modules["distributed"].get_worker()
    except (KeyError, AttributeError, ValueError):  # none, or another thread is importing it
        return False
    limit = worker.memory_manager.memory_limit
    return bool(limit and worker.monitor.get_process_memory() > _SPILL_THRESHOLD * limit)


def is_lazy(value: object) -> bool:
    """Return whether `value` is a Dask array."""
    return isinstance(value, da.Array)


def embed_array(array: Any, split_axes: Sequence[int] = ()) -> Array:
    """Copy `array` to one chunk, or to two unequal ones along each axis in `split_axes`."""
    chunks = [
        (n // 3 + 1, n - n // 3 - 1) if axis in split_axes and n > 1 else (n,)
        for axis, n in enumerate(array.shape)
    ]
    return da.from_array(np.array(array), chunks)


def cast_array(array: Any, dtype: DType) -> Any:
    """Convert a lazy array to `dtype`. Numbers are returned unchanged."""
    if not is_lazy(array) or array.dtype == dtype:
        return array
    labels = label_axes(array.ndim)
    return map_chunks(ph.cast.op, [array, dtype], [labels], labels, dtype)


def remove_empty_chunks(array: Any) -> Any:
    """Drop chunks of size 0, which filtering leaves and on which some ops are undefined."""
    if not is_lazy(array) or all(map(all, array.chunks)):
        return array
    if not array.size:
        return da.empty_like(array, chunks=tuple((length,) for length in array.shape))
    return array.rechunk([tuple(filter(None, sizes)) for sizes in array.chunks], method="tasks")


def squeeze_axes(array: Array, axes: Sequence[int]) -> Array:
    """Remove `axes`, which have length 1. With query planning a Dask array has no `squeeze`."""
    return array[tuple(0 if axis in axes else slice(None) for axis in range(array.ndim))]


def map_chunks(
    function: Op | Callable[..., Any],
    arguments: Sequence[Any],
    labels: Sequence[Labels],
    result: Labels,
    dtype: DType,
    shape: Shape = (),
    reduced_labels: Sequence[int] = (),
) -> Array:
    """Apply `function(*arguments)` to each set of corresponding chunks.

    `labels` describes the leading arguments, which include every lazy one. `shape` gives the
    lengths of the result's `WHOLE` axes. Each call gives one element along `reduced_labels`.
    """
    task = Task(function, arguments)
    indexed: list[Any] = []
    whole_names = []
    for position in task.lazy_indices:
        names = _name_labels(labels[position], position)
        indexed += arguments[position], tuple(names)
        whole_names += [n for n, old in zip(names, labels[position], strict=True) if old is WHOLE]
    # Dask's blockwise fusion loses blocks if a consumer broadcasts along one of `new_axes`, so a
    # whole axis of the result is declared as a resized whole axis of an operand, where possible.
    index, new_axes = _name_labels(result, "result"), {}
    chunk_sizes = dict.fromkeys(map(str, reduced_labels), 1)
    for axis in (axis for axis, label in enumerate(result) if label is WHOLE):
        if whole_names:
            index[axis] = whole_names.pop(0)
            chunk_sizes[index[axis]] = shape[axis]
        else:
            new_axes[index[axis]] = shape[axis]
    return da.blockwise(
        task,
        tuple(index),
        *indexed,
        token=function.name if isinstance(function, Op) else function.__name__.lstrip("_"),
        new_axes=new_axes,
        adjust_chunks=chunk_sizes,
        meta=da.utils.meta_from_array(indexed[0], len(result), dtype),
    )


def _name_labels(labels: Labels, owner: object) -> list[str]:
    """Return `blockwise` indices, in which each `WHOLE` axis is distinct."""
    return [f"{owner}:{i}" if label is WHOLE else str(label) for i, label in enumerate(labels)]


def get_split_labels(arguments: Sequence[Any], labels: Sequence[Labels]) -> set[int | None]:
    """Return the labels along which some argument has several chunks."""
    return {
        label
        for array, array_labels in zip(arguments, labels, strict=False)
        if is_lazy(array)
        for label, count in zip(array_labels, array.numblocks, strict=True)
        if count > 1
    }


def create_index_array(array: Array, axis: int) -> Array:
    """Return the indices along `axis`, chunked like `array`."""
    return da.arange(array.shape[axis], chunks=(array.chunks[axis],), dtype=np.int64)


def reduce_chunks(
    function: Op | Callable[..., Any], arguments: Sequence[Any], axes: Sequence[int], dtype: DType
) -> Array:
    """Apply `function`, which reduces `axes` to length 1, to chunks that broadcast together."""
    labels = label_broadcast(arguments)
    return map_chunks(function, arguments, labels, max(labels, key=len), dtype, reduced_labels=axes)


def label_broadcast(arguments: Sequence[Any]) -> list[Labels]:
    """Label the arguments' axes by NumPy's broadcasting rule."""
    ranks = [value.ndim if is_lazy(value) else 0 for value in arguments]
    return [tuple(range(max(ranks) - rank, max(ranks))) for rank in ranks]


def reduce_tree(reduction: Callable[..., Any], array: Array, axes: Sequence[int]) -> Array:
    """Reduce `axes` to length 1, with an associative `reduction` such as `ph.max`.

    `array` has one element in each chunk along them, as from `reduce_chunks`.
    """
    for axis in axes:
        while (count := array.numblocks[axis]) > 1:
            groups = tuple(min(_FAN_IN, count - start) for start in range(0, count, _FAN_IN))
            grouped = array.rechunk({axis: groups}, method="tasks")
            array = reduce_chunks(reduction, [grouped, axis, True], [axis], array.dtype)
    return array
