"""Options as cache keys."""

from collections.abc import Hashable
from typing import Any

import numpy as np

_CONSTANTS = (int, float, str, type(None), type, np.number, np.bool_, np.dtype)


def get_option_signature(option: Any, max_depth: int = 2) -> Hashable | None:
    """A key that two options share only if every op treats them alike.

    Parameters
    ----------
    option
        An argument of an op that is neither an operand nor a scalar.
    max_depth
        How deeply tuples and lists may nest.

    Returns
    -------
    Hashable or None
        None if `option` is not a constant, as an array or a function is not.

    >>> get_option_signature(1) == get_option_signature(True)  # 1 is an axis, and True is not
    False
    """
    if isinstance(option, _CONSTANTS):
        return type(option), option
    if max_depth and isinstance(option, tuple | list):
        items = [get_option_signature(item, max_depth - 1) for item in option]
        return None if None in items else (type(option), *items)
    return None
