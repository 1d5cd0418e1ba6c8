"""Errors. Each is a `PhloemError` and also the builtin that a caller would think to catch."""

import reprlib

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxother = _SHORT_REPR.maxstring = 60


def format_short_repr(value: object) -> str:
    """A `repr` that is short enough for a message."""
    try:
        return _SHORT_REPR.repr(value)
    except ValueError:  # Python refuses to print an int with thousands of digits
        return f"a huge {type(value).__name__}"


class PhloemError(Exception):
    """The base of every error that phloem raises."""

    def add_context(self, context: str) -> None:
        """Start the message with the name of what failed."""
        self.args = (f"{context}: {self}",)


class ShapeError(PhloemError, ValueError):
    """Shapes that do not fit the op or each other."""


class ParameterError(PhloemError, ValueError):
    """An argument with an unusable value, such as an unknown name or a read-only `out`."""


class IndexingError(PhloemError, IndexError, ValueError):
    """An axis or an index that the array does not have."""


class DTypeError(PhloemError, TypeError):
    """An argument of the wrong type or dtype."""


class BackendError(PhloemError, RuntimeError):
    """A backend is unavailable, or no selected backend can run a call."""


class DeclinedError(BackendError):
    """Every selected backend passed a call on. `reasons` has why each did."""

    reasons: dict[str, str]


class GradientError(PhloemError, RuntimeError):
    """`value_and_grad` cannot give the right gradient of what a function did."""


class FusionError(PhloemError, TypeError):
    """A function does something that `fuse` cannot turn into one op."""


class LocationError(PhloemError, ValueError):
    """Data is not where a call needs it, and may not be copied there."""


class UnwrittenError(PhloemError, ValueError):
    """A read of Tensor elements that hold no value."""


class ExportError(PhloemError, BufferError):
    """A Tensor cannot be shared in the way that was asked for."""


class AllocationError(PhloemError, MemoryError):
    """A location has no room for an array."""


class TransferWarning(UserWarning):
    """`auto` moved data because no backend could run the op where the data was."""
