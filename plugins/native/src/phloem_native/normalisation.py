"""Local response normalisation."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from phloem.plugin import Call
from phloem_native.blocks import BLOCK_SIZE, iterate_blocks
from phloem_native.primitives import DOWNSCALE

_RESCALE_THRESHOLD, _RESCALE_FACTOR = 2.0**900, 2.0**300


def _iterate_pixel_blocks(*arrays: Any) -> Iterator[list[Any]]:
    """Yield a block of each array, with the whole channel axis moved last."""
    views = [np.moveaxis(array, 1, -1) for array in arrays]
    for block in iterate_blocks(views[0].shape[:-1], views[0].shape[-1], 4 * BLOCK_SIZE):
        yield [view[block] for view in views]


def _iterate_channel_pairs(call: Call) -> Iterator[tuple[Any, Any]]:
    """For each window offset, yield the channels that have a neighbour, and the neighbours."""
    size, channels = call.options["size"], call.result_shape[1]
    for offset in range(-min((size - 1) // 2, channels - 1), min(size // 2, channels - 1) + 1):
        start, stop = max(-offset, 0), min(channels - offset, channels)
        yield np.s_[..., start:stop], np.s_[..., start + offset : stop + offset]


def _compute_base(call: Call, x: Any, factor: Any) -> Any:
    """Return k + alpha / size * (the sum of squares), times each channel's `factor` ** 4.

    Each window is summed separately: a sliding sum would propagate a large value's rounding error.
    """
    scale, k = call.options["alpha"] / call.options["size"], call.options["k"]
    factor, total = np.broadcast_to(factor, x.shape), np.zeros_like(x)
    weight = factor * math.sqrt(abs(scale))
    for centres, neighbours in _iterate_channel_pairs(call):
        total[centres] += np.square(x[neighbours] * factor[centres] * weight[centres])
    return k * factor**2 * factor**2 + math.copysign(1, scale) * total


def _compute_fourth_root(call: Call, x: Any) -> tuple[Any, Any]:
    """Return |base| ** 0.25, which is finite even where the base overflows, and the sign."""
    factor: Any = 1.0
    base = _compute_base(call, x, factor)
    magnitude = np.abs(base)
    is_large, is_small = magnitude > _RESCALE_THRESHOLD, magnitude < 1 / _RESCALE_THRESHOLD
    if (is_large | is_small).any():
        factor = np.where(is_large, 1 / _RESCALE_FACTOR, np.where(is_small, _RESCALE_FACTOR, 1))
        base = _compute_base(call, x, factor)
    return np.sqrt(np.sqrt(np.abs(base))) / factor, np.where(base < 0, -1.0, 1.0)


def _divide_by_power(values: Any, root: Any, sign: Any, beta: float) -> Any:
    """Return values / base ** beta, with every intermediate between `values` and the result."""
    step = root**-beta
    return values * step * step * step * step * np.where(sign < 0, np.float64(-1) ** beta, 1)


def compute_lrn(call: Call, x: Any, out: Any) -> None:
    """Normalise blocks of pixels in float64."""
    for block, y in _iterate_pixel_blocks(x, out):
        values = block.astype(np.float64)
        y[...] = _divide_by_power(values, *_compute_fourth_root(call, values), call.options["beta"])


def _compute_gradient(call: Call, x: Any, dy: Any) -> Any:
    size, alpha, beta = (call.options[name] for name in ("size", "alpha", "beta"))
    root, sign = _compute_fourth_root(call, x)
    total = _divide_by_power(dy, root, sign, beta)
    common_factor = x / root / root * (-2 * alpha / size * beta) * total * sign
    for centres, neighbours in _iterate_channel_pairs(call):
        total[neighbours] += x[neighbours] / root[centres] / root[centres] * common_factor[centres]
    return total


def compute_lrn_grad(call: Call, x: Any, dy: Any, out: Any) -> None:
    """Scale `dy` up unless that overflows, so that a subnormal result is rounded only once."""
    for *blocks, dx in _iterate_pixel_blocks(x, dy, out):
        values, incoming = (block.astype(np.float64) for block in blocks)
        total = _compute_gradient(call, values, incoming / DOWNSCALE) * DOWNSCALE
        is_finite = np.isfinite(total)
        if not is_finite.all():
            total = np.where(is_finite, total, _compute_gradient(call, values, incoming))
        dx[...] = total
