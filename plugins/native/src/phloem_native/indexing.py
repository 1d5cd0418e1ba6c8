"""Ops that take or give indices. Core has already checked that index operands are in range."""

import math
from typing import Any

import numpy as np

from phloem.plugin import Call, compute_dtype
from phloem_native.blocks import BLOCK_SIZE, iterate_blocks


def compute_argmax(call: Call, x: Any, out: Any) -> None:
    """Find each row's first maximum, along one axis or through the flattened array."""
    axes = call.options["axis"]
    widened = x.astype(compute_dtype(x.dtype), copy=False)
    out[...] = widened.argmax(axes[0] if len(axes) == 1 else None).reshape(out.shape)


def compute_embedding(call: Call, table: Any, indices: Any, out: Any) -> None:
    """Gather the rows of `table`, a block of `indices` at a time."""
    for block in iterate_blocks(indices.shape, math.prod(table.shape[1:]), 8 * BLOCK_SIZE):
        out[block] = table[indices[block]]


def _scatter_add(accumulators: Any, destinations: Any, terms: Any) -> None:
    """Apply `np.add.at` by blocks, since one long sequential sum would lose accuracy."""
    row_size = math.prod(accumulators.shape[1:])
    row_shape = [row_size] * (accumulators.ndim > 1)  # np.add.at crashes at a high rank
    for block in iterate_blocks(destinations.shape, 1 + row_size // 256, BLOCK_SIZE // 4):
        rows, inverse = np.unique(destinations[block], return_inverse=True)
        partial_sums = np.zeros((len(rows), *accumulators.shape[1:]))
        flat_terms = terms[block].astype(np.float64).reshape(inverse.size, *row_shape)
        np.add.at(partial_sums.reshape(len(rows), *row_shape), inverse.ravel(), flat_terms)
        accumulators[rows] += partial_sums


def compute_embedding_grad(call: Call, table: Any, dy: Any, indices: Any, out: Any) -> None:
    """Accumulate `dy` in float64 for the rows that `indices` select, and zero the others."""
    rows, destinations = np.unique(indices, return_inverse=True)
    accumulators = np.zeros((len(rows), *table.shape[1:]))
    _scatter_add(accumulators, destinations.reshape(indices.shape), dy)
    out[...] = 0
    out[rows] = accumulators


def _take_along_axis(x: Any, indices: Any, axis: int) -> Any:
    """`np.take_along_axis`, extended from its limit of 63 axes to NumPy's 64."""
    pairs = enumerate(zip(x.shape, indices.shape, strict=True))
    unit_axes = tuple(i for i, lengths in pairs if lengths == (1, 1) and i != axis)
    axis -= sum(i < axis for i in unit_axes)
    result = np.take_along_axis(x.squeeze(unit_axes), indices.squeeze(unit_axes), axis)
    return np.expand_dims(result, unit_axes)


def compute_take_along_axis(call: Call, x: Any, indices: Any, out: Any) -> None:
    """Gather the elements of `x` that `indices` select along the option `axis`."""
    out[...] = _take_along_axis(x, indices, call.options["axis"])


def compute_take_along_axis_grad(call: Call, x: Any, dy: Any, indices: Any, out: Any) -> None:
    """Accumulate `dy` in float64 at the flat index of each element's source."""
    flat_indices = np.arange(x.size).reshape(x.shape)
    destinations = _take_along_axis(flat_indices, indices, call.options["axis"])
    accumulators = np.zeros(x.size)
    _scatter_add(accumulators, destinations, dy)
    out[...] = accumulators.reshape(x.shape)
