"""The arrays of the locations `opencl:N`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from phloem import DTypeError
from phloem.plugin import DType, Layout, Shape

if TYPE_CHECKING:
    import pyopencl as cl

    from phloem_opencl.device import Device


class Flags(NamedTuple):
    """The subset of NumPy's `flags` that core reads."""

    c_contiguous: bool


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class DeviceArray:
    """A strided array: the elements of `buffer` that `layout` selects."""

    device: "Device"
    buffer: "cl.MemoryObjectHolder"
    dtype: DType
    layout: Layout
    base: "DeviceArray | None" = None
    """The array that this is a view of. It keeps a lent array, and so its lease, alive."""

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, location={self.device})"

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides in bytes."""
        return tuple([stride * self.dtype.itemsize for stride in self.layout.strides])

    @property
    def offset(self) -> int:
        """The byte offset in `buffer` of the element at index 0."""
        return self.layout.offset * self.dtype.itemsize

    @property
    def flags(self) -> Flags:
        shape, strides, _ = self.layout
        return Flags(0 in shape or Layout(shape, strides).matches(Layout.contiguous(shape)))

    def view(self, layout: Layout) -> "DeviceArray":
        """Return an array over the same buffer, with another `layout`."""
        return DeviceArray(self.device, self.buffer, self.dtype, layout, self)

    def transpose(self, axes: Sequence[int] | None = None) -> "DeviceArray":
        """Return a view with the axes permuted by `axes`, or reversed."""
        return self.view(self.layout.transposed(axes))

    def __getitem__(self, index: Any) -> "DeviceArray":
        return self.view(self.layout.indexed(index))

    def __array__(self, *_: object, **__: object) -> Any:
        raise DTypeError(f"NumPy cannot read an array on {self.device}: use ph.tensor(a).numpy()")
