"""Matrix products, and convolution as one matrix product for each tap."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from phloem.plugin import Call, compute_dtype
from phloem_native.blocks import iterate_blocks
from phloem_native.primitives import get_working_dtype

_BATCH_BLOCK_SIZE = 1 << 17
"""The approximate number of elements in a block of images."""


def compute_matmul(call: Call, a: Any, b: Any, out: Any) -> None:
    """Multiply with NumPy, in float32 if the operands are 16-bit floats."""
    dtype = compute_dtype(call.dtype)
    if dtype == call.dtype:
        np.matmul(a, b, out=out)
    else:
        out[...] = a.astype(dtype) @ b.astype(dtype)


def _iterate_taps(call: Call) -> Iterator[tuple[tuple[Any, ...], ...]]:
    """Yield each tap's index in the filters, in the outputs that use it, and in their inputs."""
    axes = [
        [(tap, *window.of_tap(tap)) for tap in range(window.size) if window.readers(tap)]
        for window in call.options["windows"]
    ]
    for taps in itertools.product(*axes):
        yield tuple((..., *index) for index in zip(*taps, strict=True))


def _iterate_batches(x: Any, y: Any) -> Iterator[tuple[Any, ...]]:
    image_size = max(math.prod(x.shape[1:]), math.prod(y.shape[1:]))
    return iterate_blocks(x.shape[:1], image_size, _BATCH_BLOCK_SIZE)


def _reshape_to_matrices(call: Call, planes: Any) -> Any:
    """Reshape (N, channels, *spatial) to (N, groups, channels of a group, pixels)."""
    (batch_size, channels), groups = planes.shape[:2], call.options["groups"]
    dense = np.ascontiguousarray(planes, get_working_dtype(call))
    return dense.reshape(batch_size, groups, channels // groups, math.prod(planes.shape[2:]))


def _reshape_filters(call: Call, w: Any) -> Any:
    """Reshape one tap's (outputs, inputs) to (groups, outputs, inputs)."""
    return _reshape_to_matrices(call, w[None])[0]


def compute_conv(call: Call, x: Any, w: Any, bias: Any, out: Any) -> None:
    """Add to `bias` the product of each tap's filters with the inputs that it reads."""
    for batch in _iterate_batches(x, out):
        accumulator = np.empty(out[batch].shape, get_working_dtype(call))
        accumulator[...] = np.reshape(bias, (-1,) + (1,) * (x.ndim - 2))
        for tap, outputs, inputs in _iterate_taps(call):
            product = _reshape_filters(call, w[tap]) @ _reshape_to_matrices(call, x[batch][inputs])
            accumulator[outputs] += product.reshape(accumulator[outputs].shape)
        out[batch] = accumulator


def compute_conv_grad_data(call: Call, w: Any, dy: Any, out: Any) -> None:
    """Add the product of each tap's transposed filters with `dy` to the inputs that it read."""
    for batch in _iterate_batches(out, dy):
        accumulator = np.zeros(out[batch].shape, get_working_dtype(call))
        for tap, outputs, inputs in _iterate_taps(call):
            filters = _reshape_filters(call, w[tap])
            product = filters.mT @ _reshape_to_matrices(call, dy[batch][outputs])
            accumulator[inputs] += product.reshape(accumulator[inputs].shape)
        out[batch] = accumulator


def compute_conv_grad_filter(call: Call, x: Any, dy: Any, out: Any) -> None:
    """For each tap, multiply `dy` by the inputs that it read, and sum over the batch."""

    def merge_batch(planes: Any) -> Any:
        """Reshape to matrices, with the batch axis merged into the pixel axis."""
        return _reshape_to_matrices(call, planes.swapaxes(0, 1)[None])[0]

    out[...] = 0
    for tap, outputs, inputs in _iterate_taps(call):
        accumulator = np.zeros(out.shape[:2])
        for batch in _iterate_batches(x, dy):
            product = merge_batch(dy[batch][outputs]) @ merge_batch(x[batch][inputs]).mT
            accumulator += product.reshape(accumulator.shape)
        out[tap] = accumulator
