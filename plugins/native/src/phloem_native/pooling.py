"""Pooling. Maxima and sums are separable, so they take one spatial axis at a time."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from phloem import DTypeError, ShapeError
from phloem.plugin import Call, Window, compute_dtype, is_float
from phloem_native.blocks import BLOCK_SIZE, iterate_blocks
from phloem_native.primitives import DOWNSCALE, get_lowest_value, get_working_dtype


def _iterate_planes(x: Any) -> Iterator[tuple[Any, ...]]:
    return iterate_blocks(x.shape[:2], math.prod(x.shape[2:]), 8 * BLOCK_SIZE)


def _iterate_slices(window: Window) -> Iterator[tuple[slice, slice]]:
    """Yield (outputs, inputs) slices in tap order: for each tap, or each window if fewer."""
    if window.size > window.outputs:
        return ((slice(i, i + 1), window.of_window(i)) for i in range(window.outputs))
    return (window.of_tap(tap) for tap in range(window.size) if window.readers(tap))


def _order_axes(windows: tuple[Window, ...]) -> list[tuple[int, Window]]:
    """Order last the axes that padding lengthens, which bounds the size of intermediates."""
    return sorted(enumerate(windows, 2), key=lambda pair: pair[1].outputs > pair[1].length)


def _reduce_windows(ufunc: np.ufunc, identity: Any, x: Any, windows: tuple[Window, ...]) -> Any:
    for axis, window in _order_axes(windows):
        x = x.swapaxes(axis, -1)
        y = np.full_like(x, identity, shape=(*x.shape[:-1], window.outputs))
        for outputs, inputs in _iterate_slices(window):
            part, total = x[..., inputs], y[..., outputs]
            if part.shape != total.shape:
                part = ufunc.reduce(part, axis=-1, keepdims=True)
            ufunc(total, part, out=total)
        x = y.swapaxes(axis, -1)
    return x


def compute_max_pool(call: Call, x: Any, out: Any) -> None:
    dtype = get_working_dtype(call)
    for block in _iterate_planes(x):
        planes = x[block].astype(dtype, copy=False)
        out[block] = _reduce_windows(
            np.maximum, get_lowest_value(dtype), planes, call.options["windows"]
        )


def _is_tie(a: Any, b: Any) -> Any:
    return (a == b) | (np.isnan(a) & np.isnan(b))


def _find_argmax(x: Any, windows: tuple[Window, ...]) -> Any:
    """Return the flat index of each window's first maximum."""
    index, sentinel = np.arange(x.size).reshape(x.shape), x.size
    for axis, window in _order_axes(windows):
        x, index = x.swapaxes(axis, -1), index.swapaxes(axis, -1)
        shape = (*x.shape[:-1], window.outputs)
        maxima, max_index = np.full(shape, -np.inf, x.dtype), np.full(shape, sentinel)
        for outputs, inputs in _iterate_slices(window):
            value, value_index, current = x[..., inputs], index[..., inputs], maxima[..., outputs]
            if value.shape != current.shape:
                window_max = value.max(axis=-1, keepdims=True)
                is_max = _is_tie(value, window_max)
                value_index = value_index.min(-1, keepdims=True, initial=sentinel, where=is_max)
                value = window_max
            is_earlier = value_index < max_index[..., outputs]
            is_greater = ~(value <= current) & (current == current)
            is_better = np.where(_is_tie(value, current), is_earlier, is_greater)
            np.copyto(current, value, where=is_better)
            np.copyto(max_index[..., outputs], value_index, where=is_better)
        x, index = maxima.swapaxes(axis, -1), max_index.swapaxes(axis, -1)
    return index


def compute_max_pool_grad(call: Call, x: Any, dy: Any, out: Any) -> None:
    for block in _iterate_planes(x):
        planes = x[block].astype(compute_dtype(call.dtype), copy=False)
        argmax = _find_argmax(planes, call.options["windows"]).ravel()
        weights = dy[block].astype(np.float64).ravel()
        out[block] = np.bincount(argmax, weights, planes.size).reshape(planes.shape)


def _get_window_starts(windows: tuple[Window, ...]) -> tuple[Any, ...]:
    """Return the position of each window's first tap along each axis, as an open mesh."""
    return np.ix_(*(np.arange(w.outputs) * w.stride - w.before for w in windows))


def compute_max_pool_with_indices(call: Call, x: Any, out: Any, indices: Any) -> None:
    windows = call.options["windows"]
    starts = _get_window_starts(windows)
    for block in _iterate_planes(x):
        planes = x[block].astype(compute_dtype(call.dtype), copy=False)
        argmax = _find_argmax(planes, windows)
        out[block] = planes.take(argmax)
        taps, tap_stride = 0, 1
        for window, start in zip(windows[::-1], starts[::-1], strict=True):
            argmax, position = argmax // window.length, argmax % window.length
            taps += (position - start) // window.dilation * tap_stride
            tap_stride *= window.size
        indices[block] = taps


def compute_max_pool_grad_from_indices(call: Call, dy: Any, indices: Any, out: Any) -> None:
    windows = call.options["windows"]
    starts, sizes = _get_window_starts(windows), [window.size for window in windows]
    for block in _iterate_planes(out):
        shape = out[block].shape
        target = np.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(windows))
        is_input = np.True_
        taps = np.unravel_index(indices[block].ravel(), sizes)
        for window, start, tap in zip(windows, starts, taps, strict=True):
            position = start + tap.reshape(indices[block].shape) * window.dilation
            is_input = is_input & (position >= 0) & (position < window.length)
            target = target * window.length + position
        weights = dy[block][is_input].astype(np.float64)
        out[block] = np.bincount(target[is_input], weights, math.prod(shape)).reshape(shape)


def _compute_divisors(call: Call) -> Any:
    counts = []
    for window in call.options["windows"]:
        count, inner = np.full(window.outputs, float(window.size)), window.inner()
        edges = (range(inner.start), range(inner.stop, window.outputs))
        for i in itertools.chain(*edges) if inner else range(window.outputs):
            count[i] = len(window.taps(i, call.options["count_include_pad"]))
        counts.append(count)
    return functools.reduce(np.multiply.outer, counts)


def compute_avg_pool(call: Call, x: Any, out: Any) -> None:
    divisors, windows = _compute_divisors(call), call.options["windows"]
    for block in _iterate_planes(x):
        planes = x[block].astype(np.float64)
        means = _reduce_windows(np.add, 0, planes, windows) / divisors
        if not np.isfinite(means).all():  # the sum may have overflowed although the mean does not
            rescaled = _reduce_windows(np.add, 0, planes * DOWNSCALE, windows) / (
                divisors * DOWNSCALE
            )
            means = np.where(np.isfinite(means), means, rescaled)
        out[block] = means


def compute_avg_pool_grad(call: Call, x: Any, dy: Any, out: Any) -> None:
    divisors = _compute_divisors(call)
    for block in _iterate_planes(x):
        gradient = dy[block].astype(np.float64) / divisors
        for axis, window in reversed(_order_axes(call.options["windows"])):
            gradient = gradient.swapaxes(axis, -1)
            scattered = np.zeros((*gradient.shape[:-1], window.length))
            for outputs, inputs in _iterate_slices(window):
                scattered[..., inputs] += gradient[..., outputs]
            gradient = scattered.swapaxes(axis, -1)
        out[block] = gradient


def _group_windows(window: Window) -> list[tuple[slice, Any]]:
    """Group consecutive windows with the same valid taps, with the first one's positions."""
    groups = []
    for taps, group in itertools.groupby(range(window.outputs), window.taps):
        first, *others = group
        positions = np.array([window.position(first, tap) for tap in taps])
        groups.append((slice(first, first + 1 + len(others)), positions))
    return groups


def _apply_reducer(reducer: Any, window_values: Any) -> Any:
    remedy = "pass a `reducer` that is called like numpy.max"
    try:
        values = np.asarray(reducer(window_values, axis=-1))
    except TypeError as error:
        raise DTypeError(f"reducer(windows, axis=-1) failed ({error}): {remedy}") from error
    if values.dtype.kind not in "biu" and not is_float(values.dtype):
        raise DTypeError(f"`reducer` returned {values.dtype}, not real numbers: {remedy}")
    if values.shape != window_values.shape[:-1]:
        raise ShapeError(
            f"`reducer` returned shape {values.shape} for windows of shape "
            f"{window_values.shape}: {remedy}"
        )
    return values


def compute_pool(call: Call, x: Any, out: Any) -> None:
    windows, rank = call.options["windows"], x.ndim - 2
    result = np.empty_like(out)  # the reducer may raise, and `out` must then be unchanged
    for groups in itertools.product(*map(_group_windows, windows)):
        target = result[(..., *(outputs for outputs, _ in groups))]
        origin = x[(..., *(slice(positions[0], None) for _, positions in groups))]
        sizes, steps = tuple(len(positions) for _, positions in groups), x.strides[2:]
        strides = [w.stride * step for w, step in zip(windows, steps, strict=True)]
        strides += [w.dilation * step for w, step in zip(windows, steps, strict=True)]
        window_values = np.lib.stride_tricks.as_strided(
            origin, target.shape + sizes, (*x.strides[:2], *strides), writeable=False
        )
        for block in iterate_blocks(target.shape, math.prod(sizes), 8 * BLOCK_SIZE):
            part = window_values[block].astype(np.float64, order="C")
            target[block] = _apply_reducer(
                call.options["reducer"], part.reshape(*part.shape[:-rank], -1)
            )
    out[...] = result
