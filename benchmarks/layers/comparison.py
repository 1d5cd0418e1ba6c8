"""The comparison of a layer's result with its reference, on the host or on a device."""

import math
from typing import Any

import numpy as np

from benchmarks.layers.operands import get_forward_name
from phloem.bench.case import Case
from phloem.bench.verification import WrongResultError, check_norm


def compare_results(case: Case, actual: Any, expected: Any, tolerance: float, xp: Any = np) -> None:
    """Raise `WrongResultError` unless two float64 results, in the namespace `xp`, agree."""
    if get_forward_name(case) == "dropout":  # the masks differ, so compare what both keep
        size = math.prod(actual.shape)
        rate = int((actual == 0).sum()) / size
        if abs(rate - case.options["p"]) > 3 / math.sqrt(size):
            raise WrongResultError(f"dropped {rate:.1%} of the elements, for p={case.options['p']}")
        actual = xp.where((actual == 0) | (expected == 0), expected, actual)
    check_norm(actual, expected, tolerance, xp)
