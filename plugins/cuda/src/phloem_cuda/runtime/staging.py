"""Temporary copies of arrays whose layout or dtype a kernel or a library does not accept."""

import numpy as np

from phloem.plugin import Array, DType, Shape, inverse
from phloem_cuda.runtime.gpu import Gpu


def stage_input(gpu: Gpu, array: Array, dtype: DType, alignment: int = 1) -> Array:
    """`array` if it is C-contiguous with that `dtype` and `alignment`, or else such a copy."""
    if _is_compatible(array, dtype, alignment):
        return array
    copy = gpu.empty(array.shape, dtype)
    gpu.assign(array, copy)
    return copy


def stage_output(gpu: Gpu, out: Array, dtype: DType, alignment: int = 1) -> Array:
    """`out` if `stage_input` would return it, or else a new array to pass to `copy_back`."""
    return out if _is_compatible(out, dtype, alignment) else gpu.empty(out.shape, dtype)


def copy_back(gpu: Gpu, result: Array, out: Array) -> None:
    """Copy `result` to `out`, unless it is `out`."""
    if result is not out:
        gpu.assign(result, out)


def allocate_workspace(gpu: Gpu, nbytes: int) -> Array:
    """`nbytes` from the memory pool, which reuses them for the stream's next call."""
    return gpu.empty((nbytes,), np.dtype("uint8"))


def get_channels_last_axes(rank: int) -> tuple[int, ...]:
    """The permutation that moves axis 1 to the end."""
    return (0, *range(2, rank), 1)


def is_channels_last(array: Array) -> bool:
    """Whether `array` is not C-contiguous, but would be with axis 1 moved to the end."""
    return not array.flags.c_contiguous and bool(
        array.transpose(get_channels_last_axes(array.ndim)).flags.c_contiguous
    )


def allocate_like(gpu: Gpu, prototype: Array, shape: Shape, dtype: DType) -> Array:
    """A new array that is channels-last if `prototype` is, and otherwise C-contiguous."""
    if not is_channels_last(prototype):
        return gpu.empty(shape, dtype)
    axes = get_channels_last_axes(len(shape))
    return gpu.empty(tuple(shape[axis] for axis in axes), dtype).transpose(inverse(axes))


def _is_compatible(array: Array, dtype: DType, alignment: int) -> bool:
    return bool(
        array.flags.c_contiguous and array.dtype == dtype and not array.data.ptr % alignment
    )
