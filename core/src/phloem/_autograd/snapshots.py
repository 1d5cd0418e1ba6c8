"""Copies of the constants that a tape saves, for arrays whose writes it cannot detect."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from phloem._device.host import HOST
from phloem._dispatch.arguments import as_operand
from phloem._dispatch.creation import tensor
from phloem._dispatch.operands import ArrayOperand, ConvertedOperand
from phloem._tensor.tensor import Tensor

_MIN_SHARED_BYTES = 4096
"""Copying a smaller array takes less time than comparing it."""


class Snapshots:
    """Keeps one copy of each host array for as long as its contents are unchanged."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, Tensor] = {}

    def copy_constant(self, value: Any) -> Tensor:
        """Return a Tensor that has the current contents of `value`, and is never written to."""
        if type(value) is np.ndarray and value.nbytes < _MIN_SHARED_BYTES:
            return tensor(value)
        operand = as_operand(value)
        if not isinstance(operand, ArrayOperand) or operand.locations != (HOST,):
            return tensor(value)
        array = operand.read_array(HOST, {})
        # The key only selects a candidate. The contents decide, so a reused address is harmless.
        identity = id(value) if type(operand) is ConvertedOperand else HOST.address(array)
        key = (identity, array.shape, array.strides, array.dtype)
        copy = self._copies.get(key)
        if copy is None or not np.array_equal(_view_bits(array), _view_bits(copy._read(HOST))):
            copy = self._copies[key] = tensor(array)
        return copy


def _view_bits(array: Any) -> Any:
    """Return the bit patterns of `array`, in which NaN equals itself and -0 differs from 0."""
    return array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))
