"""The backend `example`, which has one kernel."""

import numpy as np

import phloem as ph
from phloem.plugin import Array, Backend, hookimpl

PHLOEM_API_VERSION = 1
backend = Backend("example", priority=20, version="0.1.0")


@backend.kernel(ph.sigmoid, ["float32", "float64"])
def sigmoid(x: Array, out: Array) -> None:
    with np.errstate(under="ignore"):
        small = np.exp(-np.abs(x))  # exp(-x) would overflow
        np.divide(np.where(x < 0, small, 1), 1 + small, out=out)


@hookimpl
def phloem_backends() -> list[Backend]:
    return [backend]
