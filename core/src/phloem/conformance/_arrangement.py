"""How a call's arrays lie in memory, and which form of the op is called."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from phloem._base.dtypes import DType
from phloem._base.shapes import Shape
from phloem._dispatch.creation import tensor
from phloem._tensor.tensor import Tensor
from phloem.conformance._formats import Array

_GUARD = 67  # more elements than any vector holds
_FILLER = 0x5A


@dataclass(frozen=True)
class StoragePattern:
    """One way to store an array. The default is a clean, contiguous array of its own."""

    parent_shape: Callable[[Shape], Shape] = lambda shape: shape
    """The shape of the contiguous array that it is a view of."""
    make_view: Callable[[Any], Any] = lambda whole: whole
    """The view of that array, by operations that both NumPy and Tensor have."""
    guard_size: int = 0
    """Guard elements before and after."""
    irregularity: Literal["", "misaligned", "byte-swapped", "read-only", "zero strides"] = ""
    """What only a NumPy array can be. Zero strides repeat the first index of the first axis."""


DENSE = StoragePattern()
OFFSET = StoragePattern(guard_size=_GUARD)
TRANSPOSED = StoragePattern(lambda shape: shape[::-1], lambda whole: whole.T, _GUARD)
STEPPED = StoragePattern(lambda s: (*s[:-1], 2 * s[-1]), lambda whole: whole[..., ::2], _GUARD)
PADDED = StoragePattern(lambda s: (*s[:-1], s[-1] + 3), lambda whole: whole[..., 1:-2], _GUARD)
ROW_STEPPED = StoragePattern(lambda s: (3 * s[0], *s[1:]), lambda whole: whole[1::3], _GUARD)
REVERSED = StoragePattern(
    make_view=lambda whole: whole[(slice(None, None, -1),) * whole.ndim], guard_size=_GUARD
)
CHANNELS_LAST = StoragePattern(
    lambda s: (s[0], *s[2:], *s[1:2]),
    lambda whole: whole.transpose(np.argsort([0, *range(2, whole.ndim), 1][: whole.ndim]).tolist()),
    _GUARD,
)
FLIPPED = StoragePattern(make_view=lambda whole: whole[::-1], guard_size=_GUARD)


@dataclass(frozen=True)
class Arrangement:
    """Where the operands and the result of a call are."""

    operands: tuple[StoragePattern, ...] = (DENSE,)
    """For each operand; the last serves for any that remain."""
    out: StoragePattern | None = None
    overlap: Callable[[Any], tuple[Any, Any]] | None = None
    """Makes `out` and the first operand like it from one array, one longer on the first axis."""
    form: Literal["managed", "plain", "pointwise"] = "managed"
    foreign: bool = False
    """Use Tensors on a host backend, and NumPy arrays on any other, rather than the reverse."""


class Buffer:
    """Memory for one array and its guards, with a private record of what was put in it."""

    def __init__(self, shape: Shape, dtype: DType, storage: StoragePattern) -> None:
        self._storage = storage
        self._parent_shape = storage.parent_shape(shape)
        if (
            storage.irregularity == "byte-swapped" and dtype.kind != "V"
        ):  # bfloat16 has one byte order
            dtype = dtype.newbyteorder()
        nbytes = (math.prod(self._parent_shape) + 2 * storage.guard_size) * dtype.itemsize
        skip = int(storage.irregularity == "misaligned")
        self._host = np.full(nbytes + skip, _FILLER, np.uint8)[skip:].view(dtype)
        self._before = self._host
        self._live: Array | Tensor = self._host

    def get_contents(self) -> Array:
        """The array, for filling before `make_arguments`."""
        return self._make_view(self._host)  # type: ignore[no-any-return]

    def make_arguments(self, location: str | None) -> Any:
        """The array to pass: a view of a Tensor at `location`, or else of a NumPy array."""
        self._before, irregularity = self._host.copy(), self._storage.irregularity
        if location and not irregularity:
            if self._storage is DENSE:  # a Tensor that is not a view takes other paths
                self._live = tensor(self.get_contents(), location=location)
                return self._live
            self._live = tensor(self._host, location=location)
        view = self._make_view(self._live)
        if irregularity == "read-only":
            view.flags.writeable = False
        if irregularity == "zero strides" and view.ndim:
            return np.broadcast_to(view[:1], view.shape)
        return view

    def is_intact(self, written: Callable[[Array], Array] | None) -> bool:
        """Whether every bit is as it was, outside the `written` part of the array."""
        after = self._live.numpy().ravel() if isinstance(self._live, Tensor) else self._live
        bits = f"u{after.itemsize}"
        changed = after.view(bits) != self._before.view(bits)
        if written:
            written(self._make_view(changed))[...] = False
        return not changed.any()

    def _make_view(self, flat: Any) -> Any:
        guard_size = self._storage.guard_size
        return self._storage.make_view(
            flat[guard_size : len(flat) - guard_size].reshape(self._parent_shape)
        )
