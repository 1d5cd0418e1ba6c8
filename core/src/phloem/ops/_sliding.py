"""Reference im2col and col2im, in terms of which pooling and convolution are defined."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phloem._schema.windows import Window


def get_tap_indices(windows: Sequence[Window]) -> tuple[Any, Any]:
    """Two tables, with a row for each window and a column for each tap, both in C order.

    The first has the index into a flattened plane, or -1 off the input. The second says whether
    the tap lies on the input or its padding.
    """
    index, inside, padded = np.zeros((1, 1), int), np.ones((1, 1), bool), np.ones((1, 1), bool)
    for w in windows:
        positions = (
            np.arange(w.outputs)[:, None] * w.stride - w.before + np.arange(w.size) * w.dilation
        )
        index = np.kron(index * w.length, np.ones_like(positions)) + np.kron(
            np.ones_like(index), positions
        )
        inside = np.kron(inside, (positions >= 0) & (positions < w.length))
        padded = np.kron(padded, positions < w.length + w.after)
    return np.where(inside, index, -1), padded


def extract_patches(x: Any, windows: Sequence[Window], fill: float) -> Any:
    """Return the elements of each window, with shape (N, C, windows, taps)."""
    planes = x.reshape(*x.shape[:2], np.prod(x.shape[2:]))
    fill_column = np.full((*x.shape[:2], 1), fill)
    return np.concatenate([planes, fill_column], axis=-1)[..., get_tap_indices(windows)[0]]


def accumulate_patches(patches: Any, windows: Sequence[Window]) -> Any:
    """The adjoint of `extract_patches`: each input gets the sum over the taps that read it."""
    lengths = [w.length for w in windows]
    planes = np.zeros((*patches.shape[:2], np.prod(lengths) + 1))
    index: Any = (..., get_tap_indices(windows)[0])
    np.add.at(planes, index, patches)
    return planes[..., :-1].reshape(*patches.shape[:2], *lengths)


def unflatten_spatial(values: Any, windows: Sequence[Window]) -> Any:
    """From (N, C, windows) to a result's shape."""
    return values.reshape(*values.shape[:2], *(w.outputs for w in windows))


def flatten_spatial(planes: Any) -> Any:
    """From a result's shape to (N, C, windows)."""
    return planes.reshape(*planes.shape[:2], np.prod(planes.shape[2:]))
