"""NumPy, for the forward ops that it has."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.layers.operands import create_inputs
from phloem.bench.case import Case, PreparedCall, UnsupportedCaseError


def _reduce_windows(x: np.ndarray, reducer: Callable[..., np.ndarray], window: int) -> np.ndarray:
    return reducer(x.reshape(*x.shape[:2], -1, window, x.shape[3] // window, window), axis=(3, 5))


FORMS = {
    "pool": _reduce_windows,
    "absmax": lambda x, axis: abs(x).max(axis),
    "contiguous": np.ascontiguousarray,
    "cast": np.ndarray.astype,
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "embedding": partial(np.take, axis=0),
}


def prepare_call(case: Case, variant: str) -> PreparedCall:
    form = FORMS.get(case.op) or getattr(np, case.op, None)
    if form is None:
        raise UnsupportedCaseError
    return PreparedCall(partial(form, *create_inputs(case), **case.options))
