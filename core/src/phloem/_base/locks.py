"""A reentrant lock that a signal handler's exception cannot leave acquired."""

import _thread
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info < (3, 14):
    RLock = _thread.RLock
else:

    class RLock(_thread.RLock):
        """From 3.14 on, `with` runs handlers after a C `__enter__` and before it guards the exit.

        It runs none after a Python `__enter__`, so only that method's own steps need care.
        """

        __slots__ = ()

        def __enter__(self) -> bool:
            acquired: list[bool] = []
            try:
                acquired.extend(map(self.acquire, (True,)))  # one call acquires and records it
            except BaseException:
                if acquired:
                    self.release()
                raise
            return True
