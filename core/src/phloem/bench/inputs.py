"""Random inputs, which are the same in every process."""

import math
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from phloem.bench.case import Shape


def load_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype called `name`. Only bfloat16 imports ml_dtypes, which is slow to load."""
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def draw_normal(shape: Shape, seed: int, dtype: str) -> Any:
    """Return a new array of standard normal values."""
    size = math.prod(shape)
    block = _draw_block(1 << (size - 1).bit_length(), seed)
    return block[:size].reshape(shape).astype(load_dtype(dtype))


@lru_cache(maxsize=16)
def _draw_block(size: int, seed: int) -> Any:
    """Cached, because drawing a case's inputs would take longer than timing it."""
    return np.random.default_rng(seed).standard_normal(size, np.float32)
