"""The casts that NumPy leaves undefined, or that ml_dtypes may round twice."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phloem._base.dtypes import FLOAT32, FLOAT64, DType, is_float, to_native_order
from phloem._base.float_mode import use_ieee_mode

BlockCast: TypeAlias = Callable[[NDArray[Any], NDArray[Any]], None]
_BLOCK_SIZE = 1 << 15
_SURPLUS_BITS = 11
"""A 64-bit integer has this many more bits than float64's significand."""


@use_ieee_mode
def cast_into(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Broadcast and cast `source` into `target`.

    A float saturates at an integer type's limits, and NaN gives 0. Every cast rounds once.
    """
    block_cast = find_block_cast(source.dtype, target.dtype)
    if block_cast is None:
        np.copyto(target, source, casting="unsafe")
        return
    source_dtype = to_native_order(source.dtype)
    with np.nditer(
        [source, target],
        ["buffered", "copy_if_overlap", "external_loop", "zerosize_ok"],
        [["readonly"], ["writeonly"]],
        [FLOAT32 if source_dtype.itemsize == 2 else source_dtype, None],
        casting="unsafe",
        buffersize=_BLOCK_SIZE,
    ) as blocks:
        for source_block, target_block in blocks:
            block_cast(source_block, target_block)


@cache
def find_block_cast(source: DType, target: DType) -> BlockCast | None:
    """The function that casts a 1-d block, or None if one `numpy.copyto` is exact."""
    if is_float(source) and target.kind in "iu":
        return _saturate_block
    if target.name == "bfloat16" and source.itemsize >= 4 and source.name != "float32":
        return None if _is_rounded_once(source, target) else _round_block_to_bfloat16
    return None


def _is_rounded_once(source: DType, bfloat16: DType) -> bool:
    """Whether the installed ml_dtypes rounds up a value that a wider float would make a tie."""
    exponent = 62 if source.kind in "iu" and source.itemsize == 8 else 30
    above_tie = (1 << exponent) + (1 << (exponent - 8)) + 1
    return float(np.array([above_tie], source).astype(bfloat16)[0]) > above_tie


def _saturate_block(source: NDArray[Any], target: NDArray[Any]) -> None:
    limits = np.iinfo(target.dtype)
    start, stop = float(limits.min), float(limits.max + 1)  # powers of two, so exact
    np.copyto(target, source, casting="unsafe")
    if not (start <= source.min() and source.max() < stop):
        target[source < start] = limits.min
        target[source >= stop] = limits.max
        target[np.isnan(source)] = 0


def _round_block_to_bfloat16(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Each step before the last rounds to odd, which keeps the last from seeing a false tie."""
    if source.dtype.kind in "iu":
        if source.itemsize == 8:
            low_bits = source & ((1 << _SURPLUS_BITS) - 1)
            is_inexact = (low_bits != 0) & (np.abs(source.astype(FLOAT64)) >= 2.0**53)
            source = np.where(is_inexact, (source - low_bits) | (1 << _SURPLUS_BITS), source)
        source = source.astype(FLOAT64)
    nearest = source.astype(FLOAT32)
    bits = nearest.view(np.uint32)
    is_inexact = nearest != source
    bits -= np.abs(nearest) > np.abs(source)  # now truncated towards zero
    bits |= is_inexact
    np.copyto(target, nearest, casting="unsafe")
