"""What a plugin implements to run ops."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from phloem._backends.call import Call
from phloem._base.dtypes import FLOATS, DType, as_dtype
from phloem._base.errors import DTypeError, format_short_repr
from phloem._device.location import Array, Location
from phloem._schema.op import Op

Kernel: TypeAlias = Callable[..., object]
"""Called with the op's arguments and then each output, all by position, and fills the outputs.

The arguments are checked and normalised as the `Call` describes. Arrays are aligned and in native
byte order. The outputs are not all empty. One shares no memory with the others, nor with the
operands unless it is one of them and the op is `in_place`. A kernel may raise `AllocationError`
only before it writes. At a `LazyLocation` it gets no outputs, and returns what the op does.
"""


class Launch(NamedTuple):
    """A kernel that is bound to its arguments and outputs."""

    run: Callable[[], object]
    """Fills the outputs. It may be called again, and then reads the operands' new values."""
    atomic: bool = False
    """Whether no Python exception, such as a Ctrl-C, can leave the outputs half written."""
    needs_backup: bool = False
    """Whether core saves a Tensor's only copy before `run` overwrites it, and restores it if `run`
    raises. It suits a kernel that allocates as it goes, and is slow compared with a copy."""


class Decline(Exception):
    """Raised by `Backend.prepare` to pass a call on, with the reason as its message."""


class Shortcut(Protocol):
    """Repeats calls of one op that the dispatcher has already checked, without the dispatcher.

    With an attribute `atomic` that is true, as for a `Launch`, it may write to Tensors too. For an
    op with several outputs, a result is a tuple, and it learns only calls without `out`. On the
    host it may have a method `enable_adapters()`, which core calls once, when it first unwraps a
    Tensor or a PyTorch tensor for it. From then on `run` may take the types in `HOST_ADAPTERS`.
    If it has a method `learn_any_shape`, core calls that after `learn`, with the same arguments,
    when the call would also be valid and go to this backend with all its arrays in any one shape.
    """

    run: Callable[..., Array | None]
    """Takes a user's unchecked arguments and then `out` (or None), by position.

    Returns the result if the call is like one that it learned, in all but the data and the values
    of numbers, and `out` is writable and overlaps the operands only as a `Kernel`'s may.
    Otherwise it returns None and does nothing.
    """

    def learn(self, kernel: Kernel, given: Sequence[Any], out: Array | None, result: Array) -> None:
        """Note that `run(*given, out)` amounts to `kernel` filling an array like `result`."""


class Backend:
    """A set of kernels for one kind of memory.

    Register kernels one by one with `kernel`, or override `supports` and `prepare` to make them
    from formulas.

    Parameters
    ----------
    name
        A lower-case word, by which users select it.
    memory
        The name of the `Memory` that its kernels work in.
    priority
        `auto` tries higher priorities first.
    version
        What `phloem info` shows.
    strided
        Whether kernels take any strides. If not, they get C-contiguous arrays.
    """

    approximate = False
    """Whether it wraps a library whose accuracy is its own. `phloem check` then lists small
    differences, and fails only gross ones."""
    library_products = False
    """Whether `matmul` and the convolutions come from a library that may add terms one by one.
    `phloem check` then holds their long sums of equal terms to the textbook bound."""
    checks_indices = False
    """Whether its shortcuts miss on a call with an index outside the option `bounds`. If not, it
    is asked for none for the ops that take indices."""
    multiple_outputs = False
    """Whether it takes formulas that have several results. If not, it gets one for each result,
    and is asked for no shortcut of an op with several outputs."""
    has_row_index = False
    """Whether it supplies the primitive "row_index". If not, it gets no formula that needs it."""

    def __init__(
        self,
        name: str,
        *,
        memory: str = "host",
        priority: int = 0,
        version: str = "",
        strided: bool = False,
    ) -> None:
        self.name = name
        self.memory = memory
        self.priority = priority
        self.version = version
        self.strided = strided
        self._kernels: dict[tuple[Op, str], Kernel] = {}

    def __repr__(self) -> str:
        return f"<backend {self.name}>"

    def kernel(self, function: Any, dtypes: Iterable[str] = FLOATS) -> Callable[[Kernel], Kernel]:
        """Decorate a kernel, to register it.

        Parameters
        ----------
        function
            The op that it computes, such as `ph.relu`.
        dtypes
            The names of the dtypes that it takes.

        Raises
        ------
        DTypeError
            If `function` is not an op, or one of `dtypes` is not supported.
        """
        op = getattr(function, "op", None)
        if not isinstance(op, Op):
            raise DTypeError(
                f"a kernel is for an op such as ph.relu, not {format_short_repr(function)}"
            )
        requested = [dtypes] if isinstance(dtypes, str) else dtypes
        # "bfloat16" may be claimed without ml_dtypes, which `as_dtype` would need.
        names = [
            dtype if type(dtype) is str and dtype in FLOATS else as_dtype(dtype).name
            for dtype in requested
        ]

        def register_kernel(kernel: Kernel) -> Kernel:
            self._kernels.update({(op, name): kernel for name in names})
            return kernel

        return register_kernel

    def probe(self) -> None:
        """Raise, with the reason and the fix, if this backend cannot run on this machine."""

    def supports(self, op: Op, dtype: DType) -> bool:
        """Whether this backend claims `op` for `dtype`. `phloem check` tests every claim."""
        return (op, dtype.name) in self._kernels

    def has_kernel(self, op: Op, dtype: DType) -> bool:
        """Whether it `supports` the op, and has what the op's formula needs. Core asks this."""
        needs_outputs = len(op.outputs) > 1 and not (op.structured or self.multiple_outputs)
        needs_index = op.uses_row_index and not self.has_row_index
        if (needs_outputs or needs_index) and (op, dtype.name) not in self._kernels:
            return False
        return self.supports(op, dtype)

    def supports_storage(self, op: Op, name: str, dtype: DType, stored: DType) -> bool:
        """Whether a kernel takes an array in a dtype of its own. If not, core converts the array.

        Parameters
        ----------
        op
            The op that is called.
        name
            One of its `operands` that holds values, or one of its `outputs`.
        dtype
            The dtype that the call works in.
        stored
            The array's dtype, which `Call.dtypes` or `Call.result_dtypes` will then have.
        """
        return False

    def prepare(self, call: Call) -> Kernel:
        """The kernel for a supported call, or raise `Decline`. The dispatcher caches the answer."""
        return self._kernels[call.op, call.dtype.name]

    def bind(self, kernel: Kernel, arguments: Sequence[Any]) -> Launch:
        """Do all of a call's work that precedes the first write: compile, and allocate workspace.

        Parameters
        ----------
        kernel
            What `prepare` returned.
        arguments
            What the kernel takes: the op's arguments, and then each output.

        Raises
        ------
        AllocationError
            If there is no memory for the workspace.
        """
        return Launch(partial(kernel, *arguments))

    def shortcut(self, op: Op, location: Location) -> Shortcut | None:
        """A new, empty `Shortcut`, if this backend can repeat a call faster than the dispatcher."""
        return None
