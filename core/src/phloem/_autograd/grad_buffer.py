"""The gradient with respect to one storage's current values.

Gradients belong to storages, not to Tensors. A view of the storage has the same view of the
gradient, so views need no rules, and a write to part of a storage removes only that part of the
gradient.
"""

import math
from typing import Any

from phloem._base.dtypes import DType
from phloem._base.layout import Layout
from phloem._dispatch.creation import empty, tensor, zeros
from phloem._tensor.tensor import Tensor
from phloem.formula import Role
from phloem.ops import binary, reductions

_SCALAR_LAYOUT = Layout((), ())


class GradBuffer:
    """Holds a gradient for the elements of one layout. That of all other elements is 0."""

    __slots__ = ("_gradient", "_is_exclusive", "_layout", "_size", "dtype")

    def __init__(self, size: int, dtype: DType) -> None:
        self.dtype, self._size = dtype, size
        self._gradient: Tensor | None = None
        self._layout = _SCALAR_LAYOUT
        self._is_exclusive = False
        """Whether `_gradient` is laid out like the storage and unshared, so it may be updated."""

    def add_gradient(self, layout: Layout, gradient: Tensor) -> None:
        """Add to the gradient of the elements of `layout`."""
        if self._gradient is None:
            self._gradient, self._layout, self._is_exclusive = gradient, layout, False
        elif not self._is_exclusive and self._contains_gradient(layout):
            self._gradient, self._layout = self._get_view(layout) + gradient, layout
            self._is_exclusive = False
        else:
            binary.add.pointwise(self._get_writable_view(layout), gradient)

    def take_gradient(self, layout: Layout) -> Tensor | None:
        """Return the gradient of the elements of `layout`, or None for 0, and reset it to 0."""
        if self._gradient is None:
            return None
        if layout is self._layout:
            taken, self._gradient = self._gradient, None
            return taken
        if self._contains_gradient(layout):
            taken, self._gradient = self._get_view(layout), None
            return taken
        view = self._get_writable_view(layout)
        taken = tensor(view)
        view[...] = 0
        return taken

    def _covers_storage(self, layout: Layout) -> bool:
        return math.prod(layout.shape) == self._size

    def _contains_gradient(self, layout: Layout) -> bool:
        """Whether the gradient is known to be 0 outside `layout`."""
        return layout.matches(self._layout) or self._covers_storage(layout)

    def _get_view(self, layout: Layout) -> Tensor:
        gradient = self._gradient
        assert gradient is not None
        if layout.matches(self._layout):
            return gradient
        if self._covers_storage(self._layout) and gradient._get_layout().matches(self._layout):
            return gradient._make_view(layout)  # its storage is laid out like that of the values
        return self._get_writable_view(layout)

    def _get_writable_view(self, layout: Layout) -> Tensor:
        gradient = self._gradient
        assert gradient is not None
        if not self._is_exclusive:
            allocate = empty if self._covers_storage(self._layout) else zeros
            dense = allocate(self._size, self.dtype, gradient._get_location().name)
            dense._make_view(self._layout)[...] = gradient
            self._gradient, self._layout, self._is_exclusive = dense, dense._get_layout(), True
            gradient = dense
        return gradient._make_view(layout)


class GradientView:
    """The `GradientSlot` of a Tensor: the elements of a `GradBuffer` that its layout selects."""

    __slots__ = ("_role", "buffer", "layout")

    def __init__(self, buffer: GradBuffer, layout: Layout, role: Role = Role.VALUES) -> None:
        self.buffer, self.layout, self._role = buffer, layout, role

    def add(self, gradient: Any) -> None:
        """Add `gradient`, summed over the axes along which the Tensor was broadcast."""
        shape = self.layout.shape
        if gradient.shape != shape:
            leading = 1 if self._role is Role.PER_CHANNEL else gradient.ndim - len(shape)
            padded = (1,) * leading + shape + (1,) * (gradient.ndim - leading - len(shape))
            axes = tuple(axis for axis, size in enumerate(gradient.shape) if size != padded[axis])
            gradient = (reductions.sum(gradient, axes) if axes else gradient).reshape(shape)
        if gradient.dtype != self.buffer.dtype:
            gradient = tensor(gradient, self.buffer.dtype)
        self.buffer.add_gradient(self.layout, gradient)

    def take(self) -> Tensor | None:
        return self.buffer.take_gradient(self.layout)

    def make_zeros(self, prototype: Tensor) -> Tensor:
        return zeros(self.layout.shape, self.buffer.dtype, prototype._get_location().name)
