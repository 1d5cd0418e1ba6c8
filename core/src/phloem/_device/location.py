"""What a plugin implements to add locations where arrays can live."""

import enum
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phloem._base.dtypes import DType
from phloem._base.errors import LocationError
from phloem._base.layout import Layout, make_phantom_array
from phloem._base.shapes import Shape

Array: TypeAlias = Any
"""A location's own array type. It needs NumPy's `shape`, `dtype`, `strides`, `transpose` and
`flags.c_contiguous`."""


class Aliasing(enum.Enum):
    """How the memory of two arrays is related."""

    NONE = enum.auto()
    SAME = enum.auto()
    """Each index names the same element in both."""
    PARTIAL = enum.auto()


class Location(ABC):
    """One address space that holds arrays, such as the host or one GPU."""

    name: str
    """Such as "cuda:0": the name of its `Memory`, a colon and a number."""
    description: str = ""
    """The device, for `phloem info`."""
    movable: bool = True
    """Whether `auto` may take data away from here to run an op."""
    dlpack_device: tuple[int, int] | None = None
    """DLPack's device type and number, if this location's arrays speak DLPack."""

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array:
        """A new C-contiguous array. Raises `AllocationError` if there is no memory for it."""

    @abstractmethod
    def upload(self, source: NDArray[Any], target: Array) -> None:
        """Copy from the host. Both are C-contiguous, with one shape and dtype."""

    @abstractmethod
    def download(self, source: Array, target: NDArray[Any]) -> None:
        """Copy to the host and wait for it. Both are C-contiguous, with one shape and dtype."""

    @abstractmethod
    def assign(self, source: Array, target: Array) -> None:
        """Copy within this location, with any strides, broadcasting and casting as needed."""

    @abstractmethod
    def view(self, buffer: Array, layout: Layout) -> Array:
        """The elements of the C-contiguous `buffer` that `layout` selects, with no copy."""

    @abstractmethod
    def address(self, array: Array) -> int:
        """The byte address of the element at index 0."""

    def aliasing(self, a: Array, b: Array) -> Aliasing:
        """Whether and how `a` and `b` share memory."""
        if a is b:
            return Aliasing.SAME
        address_a, address_b = self.address(a), self.address(b)
        if address_a == address_b and a.dtype == b.dtype and _list_strides(a) == _list_strides(b):
            return Aliasing.SAME
        if abs(address_a - address_b) >= _get_extent(a) + _get_extent(b):
            return Aliasing.NONE
        first = make_phantom_array(address_a, a.shape, a.strides, a.dtype.itemsize)
        second = make_phantom_array(address_b, b.shape, b.strides, b.dtype.itemsize)
        try:
            shared = np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            shared = True
        return Aliasing.PARTIAL if shared else Aliasing.NONE

    def is_regular(self, array: Array) -> bool:
        """Whether kernels can use `array` as it is: aligned, and in native byte order."""
        return True

    def is_writable(self, array: Array) -> bool:
        """Whether `array` may be written to."""
        return True

    def read_only(self, array: Array) -> Array:
        """A view that refuses writes, where the array type has such a thing."""
        return array

    def lend(self, buffer: Array, layout: Layout, lease: object) -> Array:
        """Like `view`, but `lease` stays alive as long as the view, or a view of it, does.

        Override this if a view of a view does not keep the first view alive.
        """
        array = self.view(buffer, layout)
        weakref.finalize(array, id, lease)
        return array

    def revoke(self, array: Array) -> bool:
        """Stop writes through an array from `lend`. True if no view of it can write either."""
        return False

    def from_dlpack(self, source: Any) -> Array:
        """An array that shares the memory of a DLPack producer on this device."""
        raise NotImplementedError

    def to_dlpack(self, array: Array, stream: Any, max_version: tuple[int, int] | None) -> Any:
        """A DLPack capsule of `array`. `stream` and `max_version` are those of `__dlpack__`."""
        return array.__dlpack__(stream=stream, max_version=max_version)

    def from_torch(self, tensor: Any) -> Array:
        """An array that shares the memory of a PyTorch tensor on this device."""
        return self.from_dlpack(tensor)

    def allocate_for_torch(self, shape: Shape, dtype: DType) -> Array:
        """Like `empty`, for a result that will be passed to `to_torch`."""
        return self.empty(shape, dtype)

    def to_torch(self, array: Array, torch: Any) -> Any:
        """A PyTorch tensor that shares the memory of `array`."""
        return torch.from_dlpack(array)

    def empty_cache(self) -> None:  # noqa: B027 (optional)
        """Free whatever memory is being kept for reuse."""


class LazyLocation(Location):
    """Where arrays are expressions that their own library computes on request, as in a task graph.

    Its arrays need only `shape` and `dtype`, and no op asks for their values. A call that has
    one runs here or raises, whatever the selection, and its result is another. No other call comes
    here. There are no buffers, so there is no `out`, no Tensor and no gradient tape.

    A kernel gets the op's arguments but no `out`, and returns the result, even an empty one. It
    checks the range of indices when they are computed. It may raise `Decline` for what a `Call`
    does not say, such as how an array is partitioned.
    """

    movable = False
    remedy: str = "compute the array first, if it fits in memory"
    """How a user asks for a lazy array's values, for errors to quote."""

    @abstractmethod
    def embed(self, array: NDArray[Any]) -> Array:
        """A lazy array with the values that the host's `array` has now."""

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array:
        """`array` in another dtype, lazily."""

    @abstractmethod
    def compute(self, array: Array) -> NDArray[Any]:
        """The values, on the host. Only conformance checks ask for them."""

    def partitions(self, array: NDArray[Any]) -> Sequence[Array]:
        """Ways to `embed` an array for conformance checks, the hardest for a kernel first."""
        return [self.embed(array)]

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Raise `LocationError`. It replaces every method that needs a buffer."""
        raise LocationError(
            f"an array on {self} is lazy, and has no memory to read, write or put in a Tensor: "
            f"pass it to an op and use the result, or {self.remedy}"
        )

    empty = upload = download = assign = view = address = is_regular = is_writable = refuse


class Memory(ABC):
    """A kind of location, such as the GPUs of one vendor."""

    name: str

    @abstractmethod
    def locations(self) -> Sequence[Location]:
        """The same objects each time. Raises `BackendError`, with the fix, if there are none."""

    @abstractmethod
    def locate(self, value: object) -> Location | None:
        """Where `value` lives, if it is one of this memory's arrays. Must import nothing."""

    def current(self) -> Location:
        """Where work goes when no operand is on a device."""
        return self.locations()[0]


def _list_strides(array: Array) -> list[tuple[int, int, int]]:
    axes = zip(reversed(array.shape), reversed(array.strides), strict=True)
    return [(axis, length, stride) for axis, (length, stride) in enumerate(axes) if length != 1]


def _get_extent(array: Array) -> int:
    extent: int = array.dtype.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        extent += abs(stride) * (length - 1)
    return extent
