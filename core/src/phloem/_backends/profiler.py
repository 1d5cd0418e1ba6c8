"""A log of the kernels that ran and the copies that were made."""

from contextlib import ContextDecorator

from phloem._backends.selection import Block
from phloem._backends.trace_log import Log


class _TraceBlock(Block, ContextDecorator):
    def __enter__(self) -> Log:  # type: ignore[override]
        self.log = log = Log()
        super().__enter__()
        return log

    def leave_scope(self) -> None:
        self.log = None  # tasks that were started in the block still have its scope
        super().leave_scope()

    def _recreate_cm(self) -> "_TraceBlock":
        return _TraceBlock()


def trace() -> _TraceBlock:
    """Log the calls and transfers that this thread or task makes in a `with` block.

    Returns
    -------
    context manager
        Gives a log with the lists `calls` and `transfers`, which stop growing when the block ends.

    Examples
    --------
    >>> with ph.use("native"), ph.trace() as log:
    ...     y = ph.relu([1.0])
    >>> [(call.op, call.backend) for call in log.calls], log.transfers
    ([('relu', 'native')], [])
    """
    return _TraceBlock()
