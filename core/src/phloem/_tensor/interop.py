"""How a Tensor is shared with other libraries.

Consumers ignore or refuse read-only exports, so an export that is not a copy holds a lease: it
counts as a writer until it is collected.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from phloem._backends.selection import SCOPE
from phloem._base.errors import (
    DTypeError,
    ExportError,
    LocationError,
    ParameterError,
    format_short_repr,
)
from phloem._base.layout import Layout
from phloem._device import dlpack
from phloem._device.host import HOST
from phloem._device.location import Array, Location
from phloem._schema.function_table import FUNCTIONS
from phloem._tensor.operators import UFUNCS
from phloem._tensor.storage import Storage
from phloem._tensor.transfer import copy_array


class ExportProtocols:
    """The methods through which NumPy, DLPack and CUDA consumers reach a Tensor."""

    __slots__ = ()

    @property
    def _storage(self) -> Storage:
        raise NotImplementedError

    def _get_layout(self) -> Layout:
        raise NotImplementedError

    def _read(self, location: Location) -> Array:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """The host's data: read-only as from `read`, unless a copy is requested or needed."""
        storage = self._storage
        storage.check_untracked("converting it for NumPy")
        if copy is False and dtype is not None and np.dtype(dtype) != storage.dtype:
            raise ParameterError(
                f"turning {storage.dtype} into {np.dtype(dtype)} takes a copy: leave out copy=False"
            )
        if copy is False and HOST not in storage.get_locations():
            raise LocationError(
                "the host needs a copy: sync('host') first, or leave out copy=False"
            )
        return np.array(HOST.read_only(self._read(HOST)), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        """NumPy's operators run as ops, where the Tensor is. Other ufuncs read the host's copy."""
        outputs = inputs[:1] if method == "at" else options.get("out", ())
        if ufunc in UFUNCS and method == "__call__" and options.keys() <= {"out"}:
            return FUNCTIONS[UFUNCS[ufunc]](*inputs, out=next(iter(outputs), None))
        if any(isinstance(output, ExportProtocols) for output in outputs):
            raise DTypeError(
                f"numpy.{ufunc.__name__} cannot write to a Tensor: use `with t.write()`"
            )

        def convert_tensor(value: Any) -> Any:
            return value.__array__() if isinstance(value, ExportProtocols) else value

        options = {name: convert_tensor(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(convert_tensor, inputs), **options)

    def __dlpack_device__(self) -> Any:
        """The device that `__dlpack__` exports from: the host if that is up to date."""
        return self._get_export_location().dlpack_device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule. Unless it is a copy, writes through it are writes to the Tensor."""
        location: Location | None = self._get_export_location()
        if dl_device is not None:
            location = SCOPE.get().get_registry().find_dlpack_location(dl_device)
        if location is None:
            raise ExportError(
                f"no plugin provides the DLPack device {format_short_repr(dl_device)}: "
                "pass the host's, (1, 0), as `dl_device`"
            )
        array, is_copy = self._export_array(location, copy)
        needs_label = location is HOST and array.dtype.name == "bfloat16"  # NumPy cannot export it
        try:
            capsule = location.to_dlpack(
                array.view(np.uint16) if needs_label else array, stream, max_version
            )
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            del array
            error.__traceback__ = None  # whose frames would keep the array, and so the lease
            raise ExportError(
                f"cannot export from {location} with these arguments: {error}"
            ) from None
        if needs_label:
            dlpack.label_as_bfloat16(capsule)
        if is_copy:
            dlpack.label_as_copied(capsule)
        return capsule

    @property
    def __cuda_array_interface__(self) -> Any:
        """Present while a GPU has the data. Its consumers never report when they are done, so the
        GPU's copy stays the authoritative one."""
        storage, layout = self._storage, self._get_layout()
        for location in storage.get_locations() if storage.is_written(layout) else ():
            if location.dlpack_device and location.dlpack_device[0] == dlpack.CUDA_DEVICE:
                storage.permanent_export, _ = storage.lend_array(location, layout)
                return self._read(location).__cuda_array_interface__
        raise AttributeError("__cuda_array_interface__: this tensor is not on a CUDA device")

    def _get_export_location(self) -> Location:
        locations = self._storage.get_locations()
        return next((location for location in locations if location.dlpack_device), HOST)

    def _export_array(self, location: Location, copy: bool | None) -> tuple[Array, bool]:
        """The array to export, and whether it is a copy."""
        storage, layout = self._storage, self._get_layout()
        storage.check_untracked("exporting it")
        with storage.lock:
            copy_reason = ""
            if any(stride < 0 for stride in layout.strides):  # PyTorch aborts on these
                copy_reason = "has negative strides"
            elif storage.get_lease_location() not in (None, location):
                copy_reason = f"is shared with an array on {storage.get_lease_location()}"
            if copy is False and (copy_reason or location not in storage.get_locations()):
                raise ExportError(
                    f"this tensor {copy_reason or f'is not on {location}'}, so its export takes a "
                    "copy: leave out copy=False"
                )
            array = self._read(location)
            if copy or copy_reason:
                return copy_array(location, array, storage.dtype), True
            return storage.lend_array(location, layout)[0], False
