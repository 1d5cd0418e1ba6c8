"""One interface to every kind of operand: Tensors, other libraries' arrays, lists and numbers."""

import sys
from typing import Any, TypeAlias

from phloem._base.dtypes import DType
from phloem._base.errors import ParameterError
from phloem._base.layout import overlaps_itself
from phloem._base.shapes import Shape
from phloem._device.location import Array, Location
from phloem._tensor.tensor import Tensor, adopt_array
from phloem._tensor.transfer import move_array

Number: TypeAlias = bool | int | float
Fetched: TypeAlias = dict[int, Array]
"""What one call has transferred so far, by the `id` of each `origin`, so that it copies once."""


class ArrayOperand:
    """An array that lives in one location."""

    __slots__ = ("dtype", "locations", "origin", "shape")
    rank = 0
    """Among operands in one location, the result has the array type of the highest rank."""

    def __init__(self, array: Array, location: Location) -> None:
        self.origin = array
        """What a transfer would copy."""
        self.shape: Shape = array.shape
        self.dtype: DType = array.dtype
        self.locations: tuple[Location, ...] = (location,)

    def read_array(self, location: Location, fetched: Fetched) -> Array:
        """The values as an array at `location`, transferred unless `fetched` has them."""
        if location is self.locations[0]:
            return self.origin
        if id(self.origin) not in fetched:
            fetched[id(self.origin)] = move_array(self.locations[0], self.origin, location)
        return fetched[id(self.origin)]

    def check_writable(self) -> None:
        """Raise `ParameterError` unless each element can be written independently."""
        array = self.origin
        if not self.locations[0].is_writable(array):
            raise ParameterError("the array to write to is read-only: pass a writable one")
        if not array.flags.c_contiguous and overlaps_itself(array):
            raise ParameterError(
                f"the array to write to overlaps itself (shape {self.shape}, strides "
                f"{array.strides}), as a broadcast view does: pass a copy"
            )

    def can_open_in_place(self, location: Location) -> bool:
        """Whether a write at `location` needs no allocation and no transfer."""
        return location in self.locations

    def open_array(self, location: Location, fetched: Fetched) -> tuple[Location, Array]:
        """The array to write to, and where it is: at `location` if it can be."""
        return self.locations[0], self.origin

    def find_only_copy(self, location: Location) -> Array | None:
        """The array at `location`, if a write that stopped halfway there would invalidate it."""
        return None

    def begin_atomic_write(self, location: Location) -> None:
        """Prepare for an atomic write, which may complete without `commit_write` following."""

    def commit_write(self, location: Location) -> None:
        """Record that a write finished."""

    def abort_write(self, location: Location) -> None:
        """Record that a write stopped halfway."""

    def wrap_result(self, location: Location, result: Array) -> Any:
        """`result`, which is at `location`, as this operand's type of array."""
        return move_array(location, result, self.locations[0])


class ConvertedOperand(ArrayOperand):
    """An array that had to be created, from a list for instance."""

    __slots__ = ()


class NumberOperand(ArrayOperand):
    """A number that was passed in place of an array."""

    __slots__ = ()
    rank = -1

    def wrap_result(self, location: Location, result: Array) -> Any:
        return move_array(location, result, self.locations[0])[()]


class TorchOperand(ArrayOperand):
    """A PyTorch tensor, through an array that shares its memory."""

    __slots__ = ("tensor",)
    rank = 1
    tensor: Any

    def commit_write(self, location: Location) -> None:
        # Lets autograd notice if it had saved the old value.
        sys.modules["torch"].autograd.graph.increment_version(self.tensor)

    begin_atomic_write = abort_write = commit_write

    def check_writable(self) -> None:
        if self.tensor.is_neg():
            raise ParameterError("cannot write to a lazily negated tensor: use resolve_neg()")
        super().check_writable()

    def wrap_result(self, location: Location, result: Array) -> Any:
        target = self.locations[0]
        return target.to_torch(move_array(location, result, target), sys.modules["torch"])


class TensorOperand(ArrayOperand):
    """A Tensor. Its `origin` is the storage, since a view is transferred with its whole buffer."""

    __slots__ = ("tensor",)
    rank = 2

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.origin = storage = tensor._storage
        self.shape, self.dtype = tensor.shape, storage.dtype
        self.locations = storage.get_locations()

    def read_array(self, location: Location, fetched: Fetched) -> Array:
        tensor = self.tensor
        if id(self.origin) not in fetched:
            fetched[id(self.origin)] = tensor._storage.read_buffer(location, tensor._view_layout)
        return tensor._apply_layout(location, fetched[id(self.origin)])

    def check_writable(self) -> None:
        pass

    def can_open_in_place(self, location: Location) -> bool:
        return self.tensor._storage.can_open_in_place(location, self.tensor._view_layout)

    def open_array(self, location: Location, fetched: Fetched) -> tuple[Location, Array]:
        tensor = self.tensor
        buffer = fetched.get(id(self.origin))
        if buffer is None:
            buffer = tensor._storage.open_buffer(location, tensor._view_layout)
        return location, tensor._apply_layout(location, buffer)

    def find_only_copy(self, location: Location) -> Array | None:
        if not self.origin.has_only_copy_at(location, self.tensor._view_layout):
            return None
        return self.tensor._apply_layout(location, self.origin.buffers[location])

    def begin_atomic_write(self, location: Location) -> None:
        self.origin.begin_atomic_write(location)

    def commit_write(self, location: Location) -> None:
        self.origin.commit_write(location, self.tensor._view_layout)

    def abort_write(self, location: Location) -> None:
        self.origin.abort_write(location, self.tensor._view_layout)

    def wrap_result(self, location: Location, result: Array) -> Tensor:
        return adopt_array(location, result)


Operand: TypeAlias = ArrayOperand | Number
