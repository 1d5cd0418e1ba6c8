"""Tables from ops to whatever a backend makes their kernels from."""

from collections.abc import Mapping
from typing import Any, TypeVar

from phloem._base.errors import DTypeError, format_short_repr
from phloem._schema.op import Op

T = TypeVar("T")


class KernelTable(dict[Op, T]):
    """A dict by `Op` identity, so that another's op with the same name never matches.

    Parameters
    ----------
    entries
        Each key is an op such as `ph.matmul`, its `Op`, or a tuple or frozenset of those.

    Raises
    ------
    DTypeError
        If a key of `entries` is not an op.

    >>> table = KernelTable({(ph.lrn, ph.lrn_grad): "lrn.cu"})
    >>> table[ph.lrn_grad.op], ph.relu.op in table
    ('lrn.cu', False)
    """

    def __init__(self, entries: Mapping[Any, T]) -> None:
        for key, value in entries.items():
            for function in key if isinstance(key, tuple | frozenset) else (key,):
                op = getattr(function, "op", function)
                if not isinstance(op, Op):
                    raise DTypeError(
                        f"a key of `entries` must be an op such as ph.relu, "
                        f"not {format_short_repr(function)}"
                    )
                self[op] = value
