"""Which elements of a partly written Tensor hold no value."""

import math

import numpy as np

from phloem._base.layout import Layout
from phloem._device.host import HOST


class UninitializedMask:
    """A flag for each element of a buffer. An operation on a view costs that view's size."""

    def __init__(self, size: int, is_uninitialized: bool) -> None:
        self._flags = np.full(size, is_uninitialized)
        self._total: int | None = size * is_uninitialized
        """The number of flags that are set, or None if an update was interrupted."""

    def count_elements(self, layout: Layout | None) -> int:
        """The number of uninitialized elements in the view `layout`, or in the whole buffer."""
        if layout is not None:
            return int(np.count_nonzero(HOST.view(self._flags, layout)))
        if self._total is None:
            self._total = int(np.count_nonzero(self._flags))
        return self._total

    def mark_elements(self, layout: Layout, is_uninitialized: bool) -> None:
        """Set or clear the flags of the view `layout`."""
        outside_count = self.count_elements(None) - self.count_elements(layout)
        self._total = None
        HOST.view(self._flags, layout)[...] = is_uninitialized
        self._total = outside_count + math.prod(layout.shape) * is_uninitialized
