"""A ctypes binding for NVIDIA's C libraries."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from phloem import AllocationError, BackendError
from phloem.plugin import Decline, DType
from phloem_cuda.installation import INSTALL_HINT


class StatusError(BackendError):
    """A library function returned an error status."""

    status = 0


class Library:
    """A shared library whose functions return a status."""

    name: str
    prototypes: Mapping[str, Sequence[Any]]
    """The parameter types of each function, by its name without the library's prefix."""
    status_name_function: str
    """The function that converts a status to a string."""
    out_of_memory_status: int
    _loaded: ctypes.CDLL | None = None

    def load_library(self) -> ctypes.CDLL:
        """The library, loaded on first use. Raises `BackendError` if it cannot be."""
        if self._loaded:
            return self._loaded
        try:
            library = ctypes.CDLL(self.find_path())
            self.check_version(library)
            for function, parameters in self.prototypes.items():
                getattr(library, self.name.lower() + function).argtypes = parameters
            getattr(library, self.status_name_function).restype = ctypes.c_char_p
        except (AttributeError, ImportError, OSError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise BackendError(f"{self.name} cannot be loaded ({reason}): {INSTALL_HINT}") from None
        self._loaded = library
        return library

    def find_path(self) -> str | None:
        """The path of the shared library."""
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path: str | None = load_nvidia_dynamic_lib(self.name.lower()).abs_path
        return path

    def load_or_decline(self) -> None:
        """Load the library, or raise `Decline` with the reason."""
        try:
            self.load_library()
        except BackendError as error:
            raise Decline(f"needs {self.name} for this, but {error}") from None

    def check_version(self, library: ctypes.CDLL) -> None:
        """Raise `RuntimeError` if the version of `library` is unsupported."""

    def call_function(self, function: str, *arguments: Any) -> None:
        """Call `function`, and raise `AllocationError` or `StatusError` if it fails."""
        library, symbol = self.load_library(), self.name.lower() + function
        if status := getattr(library, symbol)(*arguments):
            status_name = getattr(library, self.status_name_function)(status).decode()
            message = f"{symbol} failed with {status_name}"
            if status == self.out_of_memory_status:
                raise AllocationError(message)
            error = StatusError(message)
            error.status = status
            raise error


class Handle:
    """An opaque object from a library's `Create{kind}`, destroyed when it is garbage collected."""

    def __init__(self, library: Library, kind: str) -> None:
        self._as_parameter_ = pointer = ctypes.c_void_p()
        library.call_function(f"Create{kind}", pointer)
        weakref.finalize(self, library.call_function, f"Destroy{kind}", pointer).atexit = False


@cache
def get_scaling_factor(value: int, dtype: DType) -> Any:
    """A pointer to pass as `alpha` or `beta` with arrays of `dtype`."""
    return ctypes.pointer((ctypes.c_double if dtype.itemsize == 8 else ctypes.c_float)(value))
