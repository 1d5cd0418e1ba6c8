"""Calls on a backend whose arrays are lazy. They have no layout, but may be partitioned."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from phloem._backends.interface import Backend
from phloem._backends.selection import SCOPE
from phloem._base.errors import DeclinedError
from phloem._device.location import LazyLocation


def find_lazy_location(backend: Backend) -> LazyLocation | None:
    location = SCOPE.get().get_registry().memories[backend.memory].current()
    return location if isinstance(location, LazyLocation) else None


def compute_lazily(lazy: LazyLocation, operands: Sequence[Any], call: Callable[[Any], Any]) -> Any:
    """The values of `call`, on the first partition of `operands` that the backend takes."""
    ways = [
        lazy.partitions(operand) if isinstance(operand, np.ndarray) else [operand]
        for operand in operands
    ]
    for partitioned in product(*ways):
        try:
            result = call(partitioned)
        except DeclinedError as error:
            refusal = error
            continue
        values = lazy.compute(result)
        promised, actual = (f"{array.dtype}{array.shape}" for array in (result, values))
        if promised != actual:
            raise AssertionError(f"a lazy result of {promised} was computed as {actual}")
        return values
    raise refusal
