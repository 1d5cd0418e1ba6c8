"""Pooling over (N, C, *spatial), with one to three spatial axes.

`window`, `stride` and `dilation` are an int or one for each axis. `padding` may also be a
(before, after) pair for each axis, or "same". With `ceil_mode` the last window may overhang the
padding, as long as it starts before the input ends.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf, nan, prod
from typing import Any, TypeAlias

import numpy as np

from phloem._base.dtypes import DType
from phloem._base.errors import (
    DTypeError,
    GradientError,
    ParameterError,
    ShapeError,
    format_short_repr,
)
from phloem._base.int_math import ceil_div
from phloem._dispatch.backward_rules import derive, vjp
from phloem._dispatch.op_definition import Indices, Values, define
from phloem._schema.op import Accuracy, Bounds, Checked, Op
from phloem._schema.shape_rules import Shapes, as_flag, as_ints, check_shape, gradient_rule
from phloem._schema.windows import GEOMETRY, Window, spatial_axes, windows
from phloem.ops import _samples
from phloem.ops._sliding import (
    accumulate_patches,
    extract_patches,
    flatten_spatial,
    get_tap_indices,
    unflatten_spatial,
)
from phloem.ops.views import Ints

__all__ = [
    "max_pool", "max_pool_grad", "max_pool_with_indices", "max_pool_grad_from_indices",
    "avg_pool", "avg_pool_grad", "pool",
]  # fmt: skip

Padding: TypeAlias = int | Sequence[int | Sequence[int]] | str
_MAX_WINDOWS_PER_INPUT = 9
_MAX_BYTE_INDEX_WINDOW = 6
"""With three spatial axes, a window of this size has at most 256 taps."""


def _pooling_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = shapes[0] or ()
    options = windows(spatial_axes("x", shape), options["window"], options)
    for axis, window in enumerate(options["windows"], 2):
        if (empty := window.first_empty()) is not None:
            raise ShapeError(
                f"along axis {axis} of shape {shape}, window {empty} holds only padding: with a "
                f"window of {options['window']} and dilation {options['dilation']}, use less "
                f"padding than {options['padding']}"
            )
    if "count_include_pad" in options:
        options["count_include_pad"] = as_flag("count_include_pad", options["count_include_pad"])
    if not callable(options.get("reducer", max)):
        raise DTypeError(
            f"reducer must be like numpy.max, not {format_short_repr(options['reducer'])}"
        )
    return (*shape[:2], *(window.outputs for window in options["windows"])), options


def _make_windows(x: Any, *geometry: Any) -> Sequence[Window]:
    options = dict(zip(GEOMETRY, geometry, strict=True))
    return tuple(windows(x.shape[2:], options["window"], options)["windows"])


@define(
    _pooling_rule,
    Accuracy.ROUNDED,
    keeps="biu",
    samples=_samples.POOLING,
    follows="x",
    known=[
        (([[[nan, 1.0, 2.0, 3.0, nan, 5.0, 6.0, 7.0, nan]]], 3), [[[nan] * 3]]),
        (([[[-inf, -3.0]]], 2, 1, 1), [[[-inf, -3.0, -3.0]]]),
    ],
)
def max_pool(
    x: Values,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Any:
    """The largest element of each window, or NaN if it has one. Padding is ignored.

    >>> ph.max_pool([[[1.0, 3.0, 2.0, 0.0]]], 2)
    array([[[3., 2.]]])
    """
    axis_windows = _make_windows(x, window, stride, padding, dilation, ceil_mode)
    return unflatten_spatial(extract_patches(x, axis_windows, -inf).max(axis=-1), axis_windows)


def _find_first_maxima(x: Any, axis_windows: Sequence[Window]) -> Any:
    """Return the tap of each window's first maximum or first NaN, with shape (N, C, windows)."""
    patches = extract_patches(x, axis_windows, -inf)
    is_maximum = (patches == patches.max(axis=-1, keepdims=True)) | np.isnan(patches)
    return (is_maximum & (get_tap_indices(axis_windows)[0] >= 0)).argmax(axis=-1)


def _scatter_to_taps(dy: Any, taps: Any, axis_windows: Sequence[Window]) -> Any:
    is_selected = taps[..., None] == np.arange(prod(window.size for window in axis_windows))
    gradients = np.where(is_selected, flatten_spatial(dy)[..., None], 0)
    return accumulate_patches(gradients, axis_windows)


@define(
    gradient_rule(_pooling_rule),
    Accuracy.CONDITIONED,
    forward=max_pool.op,
    follows="x",
    overwrites="x",
    known=[
        (([[[-inf, -inf]]], [[[1.0]]], 2), [[[1.0, 0.0]]]),
        (([[[-inf, -inf]]], [[[1.0, 2.0, 4.0]]], 2, 1, 1), [[[3.0, 4.0]]]),
        (([[[1.0, 2.0, 2.0, 2.0]]], [[[1.0]]], 4), [[[0.0, 1.0, 0.0, 0.0]]]),
        (([[[inf, nan, nan]]], [[[1.0]]], 3), [[[0.0, 1.0, 0.0]]]),
    ],
)
def max_pool_grad(
    x: Values,
    dy: Values,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Any:
    """Gradient of `max_pool`. It goes to each window's first maximum, or its first NaN."""
    axis_windows = _make_windows(x, window, stride, padding, dilation, ceil_mode)
    return _scatter_to_taps(dy, _find_first_maxima(x, axis_windows), axis_windows)


def _count_taps(window: Sequence[int]) -> int:
    if (count := prod(window)) > 2**32:
        raise ParameterError(f"window {window} has more than the 2**32 taps that indices can name")
    return count


def _with_indices_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape, options = _pooling_rule(op, shapes, options)
    _count_taps(options["window"])
    return (shape, shape), options


def _get_value_and_index_dtypes(dtype: DType, options: Mapping[str, Any]) -> tuple[DType, DType]:
    is_small = np.max(options["window"]) <= _MAX_BYTE_INDEX_WINDOW
    return dtype, np.dtype(np.uint8 if is_small else np.uint32)


@define(
    _with_indices_rule,
    Accuracy.ROUNDED,
    outputs=("y", "indices"),
    result_dtype=_get_value_and_index_dtypes,
    samples=_samples.POOLING,
    follows="x",
    known=[
        (([[[1.0, 2.0, 2.0, inf, nan, nan]]], 3), ([[[2.0, nan]]], [[[1, 1]]])),
        (([[[-inf, -inf]]], 2, 1, 1), ([[[-inf, -inf, -inf]]], [[[1, 0, 0]]])),
    ],
)
def max_pool_with_indices(
    x: Values,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Any:
    """`max_pool`, and the index within each window of its first maximum or first NaN.

    Returns
    -------
    tuple of two arrays
        The maxima and the indices, both of shape (N, C, *window_counts). An index counts the
        window's taps in C order, padding included. It is uint8 if no `window` size exceeds 6, and
        otherwise uint32.

    >>> ph.max_pool_with_indices([[[1.0, 3.0, 2.0, 0.0]]], 2)
    (array([[[3., 2.]]]), array([[[1, 0]]], dtype=uint8))
    """
    geometry = (window, stride, padding, dilation, ceil_mode)
    axis_windows = _make_windows(x, *geometry)
    indices = unflatten_spatial(_find_first_maxima(x, axis_windows), axis_windows)
    return max_pool.op.exact(x, *geometry), indices


def _from_indices_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    """Adds the options `windows` and `bounds`."""
    dy_shape = shapes[0] or ()
    spatial_axes("dy", dy_shape)
    x_shape = as_ints("x_shape", options["x_shape"], len(dy_shape), 0, 2**63)
    shape, options = _pooling_rule(op, [x_shape], options | {"x_shape": x_shape})
    check_shape("dy", dy_shape, shape, "the forward result")
    check_shape("indices", shapes[1] or (), shape, "the forward result")
    return x_shape, options | {"bounds": Bounds(range(_count_taps(options["window"])))}


def _make_from_indices_sample(sample: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: {**max_pool.op.defaults, **sample}[name] for name in GEOMETRY}
    shape, _ = _pooling_rule(max_pool.op, [sample["x"]], options)
    return {"dy": shape, "indices": shape, "x_shape": sample["x"], **options}


@define(
    _from_indices_rule,
    Accuracy.CONDITIONED,
    samples=[_make_from_indices_sample(sample) for sample in _samples.FIXED_POOLING],
    follows="indices",
    known=[
        (([[[1.0, 2.0, 4.0]]], [[[1, 0, 0]]], (1, 1, 2), 2, 1, 1), [[[3.0, 4.0]]]),
        (([[[inf, nan, 4.0]]], [[[0, 1, 1]]], (1, 1, 2), 2, 1, 1), [[[0.0, nan]]]),
    ],
)
def max_pool_grad_from_indices(
    dy: Values,
    indices: Indices,
    x_shape: Sequence[int],
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Any:
    """Gradient of `max_pool`, from the `indices` of `max_pool_with_indices`.

    Parameters
    ----------
    indices : integer array
        The tap of each window that receives its `dy`. A tap in the padding discards it.
    x_shape : sequence of int
        The shape of the forward op's input.

    Returns
    -------
    array
        The gradient with respect to `x`, of shape `x_shape`.
    """
    x = np.broadcast_to(0, x_shape)
    axis_windows = _make_windows(x, window, stride, padding, dilation, ceil_mode)
    return _scatter_to_taps(dy, flatten_spatial(indices), axis_windows)


def _has_few_overlaps(options: Mapping[str, Any]) -> bool:
    """Otherwise the separable passes of `max_pool_grad` are faster than routing by indices."""
    overlaps = [min(ceil_div(w.size, w.stride), w.outputs) for w in options["windows"]]
    return prod(overlaps) <= _MAX_WINDOWS_PER_INPUT


@vjp(max_pool, forward=max_pool_with_indices, when=_has_few_overlaps)
def _compute_gradient_from_indices(  # type: ignore[no-untyped-def]
    dy, indices, x_shape, window, stride, padding, dilation, ceil_mode
):
    geometry = (window, stride, padding, dilation, ceil_mode)
    return {"x": max_pool_grad_from_indices(dy, indices, x_shape, *geometry)}


@vjp(max_pool_with_indices)
def _compute_gradient_of_maxima(  # type: ignore[no-untyped-def]
    dy, indices, x_shape, window, stride, padding, dilation, ceil_mode
):
    geometry = (window, stride, padding, dilation, ceil_mode)
    return {"x": max_pool_grad_from_indices(dy[0], indices, x_shape, *geometry)}


def _count_divisors(axis_windows: Sequence[Window], count_include_pad: bool) -> Any:
    index, padded = get_tap_indices(axis_windows)
    return (padded if count_include_pad else index >= 0).sum(axis=-1)


@define(
    _pooling_rule,
    Accuracy.CONDITIONED,
    follows="x",
    samples=_samples.AVG_POOL,
    known=[(([[[3.0, 3.0, 3.0, 3.0]]], 3, 2, 1, 1, True), [[[2.0, 3.0, 1.5]]])],
)
def avg_pool(
    x: Values,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """The mean of each window. Padding counts as zeros or not at all, and an overhang never does.

    >>> ph.avg_pool([[[1.0, 3.0, 2.0, 0.0]]], 2)
    array([[[2., 1.]]])
    """
    axis_windows = _make_windows(x, window, stride, padding, dilation, ceil_mode)
    return unflatten_spatial(
        extract_patches(x, axis_windows, 0).sum(axis=-1)
        / _count_divisors(axis_windows, count_include_pad),
        axis_windows,
    )


@define(
    gradient_rule(_pooling_rule),
    Accuracy.CONDITIONED,
    forward=avg_pool.op,
    follows="x",
    overwrites="x",
)
def avg_pool_grad(
    x: Values,
    dy: Values,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Gradient of `avg_pool`. Only the shape of `x` matters."""
    axis_windows = _make_windows(x, window, stride, padding, dilation, ceil_mode)
    return accumulate_patches(
        (flatten_spatial(dy) / _count_divisors(axis_windows, count_include_pad))[..., None],
        axis_windows,
    )


@define(_pooling_rule, Accuracy.CONDITIONED, follows="x", samples=_samples.POOL)
def pool(
    x: Values,
    reducer: Callable[..., Any],
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Any:
    """`reducer(windows, axis=-1)`, on the host. It sees each window's inputs and no padding.

    >>> ph.pool([[[1.0, 9.0, 2.0, 0.0, 4.0, 5.0]]], np.median, 3)
    array([[[2., 4.]]])
    """
    axis_windows = _make_windows(x, window, stride, padding, dilation, ceil_mode)
    patches = (
        flatten_spatial(x).take(index[index >= 0], -1) for index in get_tap_indices(axis_windows)[0]
    )
    return unflatten_spatial(
        np.stack([reducer(patch, axis=-1) for patch in patches], axis=-1), axis_windows
    )


def _compute_pool_gradient(x, dy, reducer, window, stride, padding, dilation, ceil_mode):  # type: ignore[no-untyped-def]
    geometry = (window, stride, padding, dilation, ceil_mode)
    if reducer is np.mean:
        return avg_pool_grad(x, dy, *geometry, count_include_pad=False)
    if reducer in (np.max, np.amax, np.min, np.amin):
        return max_pool_grad(x if reducer in (np.max, np.amax) else -x, dy, *geometry)
    raise GradientError(
        f"pool: `reducer` {format_short_repr(reducer)} has no gradient: "
        "use numpy.max, numpy.min or numpy.mean"
    )


derive(pool, x=_compute_pool_gradient)
