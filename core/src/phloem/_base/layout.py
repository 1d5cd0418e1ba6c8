"""Where a view's elements lie in a buffer."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phloem._base.bounded_cache import BoundedCache
from phloem._base.errors import DTypeError, IndexingError, ShapeError, format_short_repr
from phloem._base.shapes import Shape, normalise_axes

MAX_AXES = 64  # NumPy's limit
_ZERO_SIZE_DTYPE = np.dtype("V0")
_ORIGIN = 1 << 20  # any address but 0, which NumPy takes for no data
_CACHE_BYTES, _AXIS_BYTES = 1 << 21, 96
_CONTIGUOUS_LAYOUTS: "BoundedCache[Shape, Layout]" = BoundedCache(_CACHE_BYTES)
_RESHAPED_STRIDES: BoundedCache[tuple[Shape, ...], Shape | None] = BoundedCache(_CACHE_BYTES)


class Layout(NamedTuple):
    """A shape, with strides and an offset that count elements."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def contiguous(shape: Shape) -> "Layout":
        """The layout of a C-contiguous array of `shape`."""
        try:
            return _CONTIGUOUS_LAYOUTS[shape]
        except KeyError:
            strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        return _CONTIGUOUS_LAYOUTS.put(shape, Layout(shape, strides), _AXIS_BYTES * len(shape))

    def indexed(self, index: Any) -> "Layout":
        """The view that NumPy's basic indexing would give."""
        items = index if isinstance(index, tuple) else (index,)
        shape, strides, offset, axis = [], [], self.offset, 0
        try:
            for position, item in enumerate(items):
                if item is None:
                    shape.append(1)
                    strides.append(1)
                elif item is Ellipsis:
                    stop = len(self.shape) - _count_indexed_axes(items[position + 1 :])
                    shape += self.shape[axis:stop]
                    strides += self.strides[axis:stop]
                    axis = max(axis, stop)
                else:
                    stride = self.strides[axis]
                    if type(item) is slice:
                        selected = range(self.shape[axis])[item]
                        offset += selected.start * stride
                        shape.append(len(selected))
                        # A slice of one element can have any step, even one that would overflow.
                        strides.append(selected.step * stride if len(selected) > 1 else 1)
                    else:
                        offset += range(self.shape[axis])[_to_int_index(item)] * stride
                    axis += 1
        except DTypeError:
            raise
        except (IndexError, TypeError, ValueError) as error:
            reason = str(error).replace("range object index", f"index {format_short_repr(item)} is")
            raise IndexingError(
                f"cannot index axis {axis} of shape {self.shape}: "
                + (reason if axis < len(self.shape) else "too many indices")
            ) from None
        shape += self.shape[axis:]
        if len(shape) > MAX_AXES:
            raise IndexingError(f"an array has at most {MAX_AXES} dimensions, not {len(shape)}")
        return Layout(tuple(shape), (*strides, *self.strides[axis:]), 0 if 0 in shape else offset)

    def transposed(self, axes: Sequence[int] | None) -> "Layout":
        """The view with `axes` in that order, or with all axes reversed if it is None."""
        shape, strides, offset = self
        order = check_permutation(axes, shape)
        return Layout(tuple([shape[a] for a in order]), tuple([strides[a] for a in order]), offset)

    def reshaped(self, shape: Sequence[int]) -> "Layout | None":
        """The same elements in a new shape, or None if no strides can express that."""
        resolved = resolve_shape(self.shape, shape)
        key = self.shape, self.strides, resolved
        try:
            strides = _RESHAPED_STRIDES[key]
        except KeyError:
            nbytes = _AXIS_BYTES * (len(self.shape) + len(resolved))
            strides = _RESHAPED_STRIDES.put(key, _compute_reshaped_strides(*key), nbytes)
        return None if strides is None else Layout(resolved, strides, self.offset)

    def matches(self, other: "Layout") -> bool:
        """Whether each index selects the same element in both."""
        if self == other:
            return True
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        is_aligned = (self.shape, self.offset) == (other.shape, other.offset)
        return is_aligned and all(a == b for length, a, b in steps if length > 1)


def resolve_shape(old: Shape, new: Sequence[int]) -> Shape:
    """`new` with its -1 inferred, if it has as many elements as `old`."""
    try:
        return np.empty(old, _ZERO_SIZE_DTYPE).reshape(new).shape
    except (TypeError, ValueError) as error:
        raise ShapeError(
            f"cannot reshape {old} to {format_short_repr(tuple(new))}: {error}"
        ) from None


def _compute_reshaped_strides(
    shape: Shape, strides: tuple[int, ...], new: Shape
) -> tuple[int, ...] | None:
    try:
        view_strides = (
            make_phantom_array(_ORIGIN, shape, strides, 1).reshape(new, copy=False).strides
        )
    except ValueError:
        return None
    return tuple(
        stride if length > 1 else 1 for stride, length in zip(view_strides, new, strict=True)
    )


def check_permutation(axes: Sequence[int] | None, shape: Shape) -> tuple[int, ...]:
    """`axes`, which must name each axis once, or else all of them in reverse."""
    if axes is None:
        return tuple(range(len(shape) - 1, -1, -1))
    order = normalise_axes(axes, shape)
    if len(order) != len(shape):
        raise ShapeError(
            f"axes {format_short_repr(axes)} must name each axis of shape {shape} once"
        )
    return order


def make_phantom_array(
    address: int, shape: Shape, strides: Sequence[int], itemsize: int
) -> NDArray[Any]:
    """An array that must never be read, on which NumPy can compute views and overlaps."""
    interface = {
        "data": (address, True),
        "shape": shape,
        "strides": tuple(strides),
        "typestr": f"|V{itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _to_int_index(item: Any) -> int:
    if type(item) is int or (getattr(item, "shape", None) == () and item.dtype.kind in "iu"):
        return int(item)
    raise DTypeError(
        f"a Tensor is indexed by ints, slices, None and ..., not by {format_short_repr(item)}: use "
        "ph.embedding or ph.take_along_axis, or index its .numpy()"
    )


def _count_indexed_axes(items: Sequence[Any]) -> int:
    """The number of axes that `items`, which follow an ellipsis, index."""
    if any(item is Ellipsis for item in items):
        raise IndexError("an index has at most one ellipsis")
    return sum(item is not None for item in items)


def memory_order(array: Any) -> tuple[int, ...]:
    """The order of an array's axes in memory.

    Parameters
    ----------
    array
        Any location's array.

    Returns
    -------
    tuple of int
        The axes, from the largest stride to the smallest.
    """
    strides = array.strides
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """Invert a permutation.

    Parameters
    ----------
    order
        Each of 0 to n - 1 once.

    Returns
    -------
    tuple of int
        The permutation that undoes `order`.
    """
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def overlaps_itself(array: Any) -> bool:
    """Whether two indices of `array` name the same memory."""
    if 0 in array.shape:
        return False
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    extent = array.dtype.itemsize
    for stride, length in axes:
        if stride < extent:
            break
        extent += stride * (length - 1)
    else:
        return False
    # Axes that interleave may still miss each other: compare each one's first slice with the rest.
    strides, shape = zip(*axes, strict=True)
    view = make_phantom_array(_ORIGIN, shape, strides, array.dtype.itemsize)
    for _ in axes:
        if np.shares_memory(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False
