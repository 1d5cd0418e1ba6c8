"""Dropout."""

from typing import Any

import numpy as np

from phloem import philox
from phloem.plugin import Call
from phloem_native.blocks import BLOCK_SIZE, iterate_blocks


def compute_dropout(call: Call, x: Any, p: float, seed: int, out: Any, mask: Any = None) -> None:
    """Fill `out`, and for `dropout_with_mask` also `mask`."""
    start = 0
    for block in iterate_blocks(x.shape, 1, 4 * BLOCK_SIZE):
        values = x[block].astype(np.float64)
        words = philox.words(seed, start, start + values.size).reshape(values.shape)
        is_kept = words >= philox.threshold(p)
        out[block] = np.where(is_kept, values / (1 - p), 0)
        if mask is not None:
            mask[block] = is_kept
        start += values.size
