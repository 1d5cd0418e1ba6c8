"""Blocked iteration, which bounds the size of temporaries whatever the operands' size."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from phloem.plugin import Shape

BLOCK_SIZE = 8192
"""Elements evaluated at a time, so that a formula's temporaries stay in the CPU cache."""


def iterate_blocks(
    shape: Shape, item_size: int, block_size: int = BLOCK_SIZE
) -> Iterator[tuple[Any, ...]]:
    """Yield basic indices that partition `shape` in C order and keep all its axes.

    Each item of `shape` represents `item_size` elements, and each index selects about
    `block_size` elements, or one item if that is larger.
    """
    max_items = max(1, block_size // max(item_size, 1))
    first_whole_axis = next(a for a in range(len(shape) + 1) if math.prod(shape[a:]) <= max_items)
    if first_whole_axis == 0:
        yield (...,)
        return
    split_axis, step = first_whole_axis - 1, max_items // math.prod(shape[first_whole_axis:])
    for outer_index in itertools.product(*map(range, shape[:split_axis])):
        for start in range(0, shape[split_axis], step):
            yield (*(slice(i, i + 1) for i in outer_index), slice(start, start + step))
