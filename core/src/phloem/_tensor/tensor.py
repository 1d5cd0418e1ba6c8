"""The Tensor: one logical array, with a copy in any number of locations."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phloem._backends.selection import SCOPE
from phloem._base.dtypes import DType, as_dtype, is_float
from phloem._base.errors import DTypeError, ParameterError, ShapeError
from phloem._base.layout import MAX_AXES, Layout, inverse, memory_order
from phloem._base.shapes import Shape
from phloem._device.host import HOST
from phloem._device.location import Array, Location
from phloem._schema.function_table import FUNCTIONS
from phloem._tensor.interop import ExportProtocols
from phloem._tensor.operators import Operators
from phloem._tensor.storage import Storage
from phloem._tensor.transfer import copy_array
from phloem._tensor.write_context import WriteBlock

PICKLE_FORMAT = 1
_new = object.__new__


def _make_in_place_operator(name: str) -> Callable[["Tensor", Any], "Tensor"]:
    def update_tensor(self: "Tensor", other: Any) -> Any:
        op = FUNCTIONS[name]
        if isinstance(other, list | tuple):  # a list has no dtype, so it never widens the result
            result = op(self, other)
            is_castable = is_float(self.dtype) or result.dtype.kind == self.dtype.kind
            if is_castable and result.shape == self.shape:
                self[...] = result
                return self
        return op(self, other, out=self)

    return update_tensor


def find_location(name: str) -> Location:
    """The location called `name`. "host" needs no discovery."""
    if isinstance(name, str) and name == "host":
        return HOST
    return SCOPE.get().get_registry().get_location(name)


class Tensor(Operators, ExportProtocols):
    """An array that tracks which locations hold an up-to-date copy, and copies only when needed.

    Make one with `ph.tensor`, `ph.empty`, `ph.zeros`, `ph.ones` or `ph.full`.

    Examples
    --------
    >>> t = ph.tensor([1.0, -2.0])
    >>> with t.write() as a:
    ...     a[0] = 3
    >>> ph.relu(t)
    Tensor([3., 0.], dtype=float64, locations=('host',))
    """

    __slots__ = ("__weakref__", "_lazy_storage", "_shared_storage", "_view_layout")
    _lazy_storage: list[Any] | None
    """A result's location and array, until it needs a `Storage`. Most never do."""
    _shared_storage: Storage
    _view_layout: Layout | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise DTypeError("make a Tensor with ph.tensor(data), or with ph.empty or ph.zeros")

    @property
    def _storage(self) -> Storage:
        lazy_storage = self._lazy_storage
        if lazy_storage is not None:
            lazy_storage.append(Storage(lazy_storage[0], lazy_storage[1]))
            self._shared_storage = lazy_storage[2]  # of threads that race, the first wins
            self._lazy_storage = None
        return self._shared_storage

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        lazy = self._lazy_storage
        shape: Shape = (lazy[1] if lazy else self._view_layout or self._shared_storage).shape
        return shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        lazy = self._lazy_storage
        dtype: DType = (lazy[1] if lazy else self._shared_storage).dtype
        return dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def locations(self) -> tuple[str, ...]:
        """The names of the locations that are up to date: none if an element has no value."""
        storage = self._storage
        locations = storage.get_locations() if storage.is_written(self._view_layout) else ()
        return tuple(location.name for location in locations)

    def read(self, location: str = "host") -> Array:
        """The data at a location, with no copy if it is up to date there.

        Parameters
        ----------
        location
            The name of a location or of a memory, such as "host", "cuda:0" or "cuda".

        Returns
        -------
        array
            Of the location's type, and valid until the next write. Never write through it.

        Raises
        ------
        UnwrittenError
            If an element has no value.
        """
        resolved = find_location(location)
        return resolved.read_only(self._read(resolved))

    def sync(self, location: str) -> None:
        """Bring the copy at a location up to date.

        Parameters
        ----------
        location
            As for `read`.

        Raises
        ------
        UnwrittenError
            If an element has no value.
        """
        self._storage.read_buffer(find_location(location), self._view_layout)

    def write(self, location: str = "host") -> AbstractContextManager[Array]:
        """A `with` block in which to change the data. Every other copy becomes stale.

        Parameters
        ----------
        location
            As for `read`.

        Returns
        -------
        context manager
            Gives a writable array with the current values.

        Raises
        ------
        UnwrittenError
            On entry, if an element has no value.
        LocationError
            On entry, if an array elsewhere holds a lease.
        """
        return WriteBlock(self._storage, self._get_layout(), find_location(location), True)

    def overwrite(self, location: str = "host") -> AbstractContextManager[Array]:
        """Like `write`, for a block that sets every element, so that nothing is copied in.

        Parameters
        ----------
        location
            As for `read`.

        Returns
        -------
        context manager
            Gives a writable array with arbitrary values.

        Raises
        ------
        LocationError
            On entry, if an array elsewhere holds a lease.
        """
        return WriteBlock(self._storage, self._get_layout(), find_location(location), False)

    def drop(self, location: str) -> None:
        """Free the buffer at a location. If it is the last copy, it is saved to the host first.

        Parameters
        ----------
        location
            As for `read`.

        Raises
        ------
        LocationError
            If the buffer is leased, or is the host's and the only one up to date.
        """
        self._storage.drop_buffer(find_location(location))

    def numpy(self) -> NDArray[Any]:
        """A copy of the data.

        Returns
        -------
        numpy.ndarray

        Raises
        ------
        UnwrittenError
            If an element has no value.
        """
        return np.array(self._read(HOST))

    def item(self) -> Any:
        """The only element.

        Returns
        -------
        bool, int or float

        Raises
        ------
        ShapeError
            If `size` is not 1.
        """
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number: use .numpy()")
        return self._read(HOST).item()

    def transpose(self, *axes: Any) -> "Tensor":
        """A view with the axes permuted.

        Parameters
        ----------
        *axes
            Each axis once, as ints or one tuple. With none, the axes are reversed.

        Returns
        -------
        Tensor

        Raises
        ------
        ShapeError, IndexingError
            If `axes` is not a permutation of the axes.
        """
        return self._make_view(self._get_layout().transposed(_unpack_ints(axes) if axes else None))

    @property
    def T(self) -> "Tensor":
        """A view with the axes reversed."""
        return self.transpose()

    def reshape(self, *shape: Any) -> "Tensor":
        """The same elements in a new shape.

        Parameters
        ----------
        *shape
            Ints or one tuple. One length may be -1, to be inferred.

        Returns
        -------
        Tensor
            A view where the strides allow, and otherwise a copy at the same location.

        Raises
        ------
        ShapeError
            If `shape` has a different number of elements.
        """
        layout = self._get_layout().reshaped(_unpack_ints(shape))
        return self.__copy__().reshape(*shape) if layout is None else self._make_view(layout)

    def __getitem__(self, index: Any) -> "Tensor":
        return self._make_view(self._get_layout().indexed(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        target, shape = self[index], _guess_shape(value)
        extra_axes = len(shape) - target.ndim
        if extra_axes > 0 and shape[:extra_axes] == (1,) * extra_axes:  # NumPy allows these too
            target = target[(None,) * extra_axes]
        FUNCTIONS["assign"](value, target)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        self._storage.check_untracked("float()")  # NumPy and `math` call it implicitly
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __int__(self) -> int:
        return int(self.item())

    def _is_boolean(self) -> bool:
        return self.dtype.kind == "b"

    __iadd__ = _make_in_place_operator("add")
    __isub__ = _make_in_place_operator("sub")
    __imul__ = _make_in_place_operator("mul")
    __itruediv__ = _make_in_place_operator("div")
    __imatmul__ = _make_in_place_operator("matmul")

    def __ipow__(self, exponent: float) -> "Tensor":
        FUNCTIONS["pow"].pointwise(self, exponent)
        return self

    def __pos__(self) -> "Tensor":
        return self.__copy__()

    def __repr__(self) -> str:
        """Shows the values only if the host has them: printing never copies."""
        locations = self.locations
        if "host" in locations:
            data = np.array2string(self._read(HOST), separator=", ", prefix="Tensor(")
        else:
            data = f"shape={self.shape}"
        return f"Tensor({data}, dtype={self.dtype}, locations={locations})"

    def __reduce__(self) -> tuple[Any, ...]:
        self._storage.check_untracked("pickling")
        data = self._read(HOST).astype(self.dtype.newbyteorder("<"), copy=False).tobytes()
        return restore, (PICKLE_FORMAT, self.dtype.name, self.shape, data)

    def __copy__(self) -> "Tensor":
        copy: Tensor = FUNCTIONS["tensor"](self)
        return copy

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.__copy__()

    def _get_layout(self) -> Layout:
        return self._view_layout or Layout.contiguous(self.shape)

    def _make_view(self, layout: Layout) -> "Tensor":
        view = _new(Tensor)
        view._lazy_storage, view._shared_storage, view._view_layout = None, self._storage, layout
        return view

    def _apply_layout(self, location: Location, buffer: Array) -> Array:
        return buffer if self._view_layout is None else location.view(buffer, self._view_layout)

    def _read(self, location: Location) -> Array:
        return self._apply_layout(location, self._storage.read_buffer(location, self._view_layout))

    def _get_location(self) -> Location:
        """Where this tensor is: its device if it has one, and otherwise the host."""
        return self._storage.get_locations()[-1]


def adopt_array(location: Location, array: Array) -> Tensor:
    """A Tensor that takes over a newly allocated array, whose axes may be permuted."""
    if not array.flags.c_contiguous:
        order = memory_order(array)
        return adopt_array(location, array.transpose(order)).transpose(inverse(order))
    tensor = _new(Tensor)
    tensor._lazy_storage = [location, array]
    tensor._view_layout = None
    return tensor


def restore(version: int, *fields: Any) -> Tensor:
    """Rebuild a pickled Tensor on the host. Pickles name this function, so it must not move."""
    if version != PICKLE_FORMAT:
        raise ParameterError(f"this Tensor is in pickle format {version}: upgrade phloem")
    dtype, shape, data = fields
    resolved = as_dtype(dtype)
    stored = np.frombuffer(data, resolved.newbyteorder("<")).reshape(shape)
    return adopt_array(HOST, copy_array(HOST, stored, resolved))


def _guess_shape(value: Any) -> Shape:
    """The shape of an array, or of nested lists judging by their first items."""
    lengths: list[int] = []
    while isinstance(value, list | tuple) and len(lengths) <= MAX_AXES:
        lengths.append(len(value))
        value = value[0] if value else None
    return (*lengths, *getattr(value, "shape", ()))


def _unpack_ints(values: Sequence[Any]) -> Sequence[int]:
    """Lets `f(1, 2)` and `f((1, 2))` mean the same."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values
