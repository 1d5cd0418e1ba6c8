"""Softmax and logsumexp over a chunked axis, on an array too large for a Dask cluster's memory.

Two worker processes, of one thread each, generate the chunks on demand, so no disk is timed. A
call lasts from building the graph to having its result.
"""

import atexit
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import phloem as ph
from phloem.bench.case import Case, Implementation, PreparedCall, Shape
from phloem.bench.verification import Sample, check_elements

WORKER_COUNT = 2
TOLERANCE = 3e-5
_CLUSTER_STACK = ExitStack()


def create_cluster(**settings: Any) -> LocalCluster:
    """Return a cluster that listens only on the loopback interface, and has no dashboard."""
    return LocalCluster(
        n_workers=WORKER_COUNT,
        threads_per_worker=1,
        env={"PHLOEM_NUM_THREADS": "1"},  # as Dask sets for BLAS
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.ERROR,
        **settings,
    )


@lru_cache(maxsize=1)
def _start_cluster(worker_mib: int) -> None:
    """Replace the default client with that of a new cluster, unless `worker_mib` is unchanged."""
    _CLUSTER_STACK.close()
    cluster = _CLUSTER_STACK.enter_context(create_cluster(memory_limit=worker_mib << 20))
    _CLUSTER_STACK.enter_context(Client(cluster))
    atexit.register(_CLUSTER_STACK.close)


@cache
def _draw_noise(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _create_chunk(grid: Shape, shape: Shape, block_id: Shape) -> np.ndarray:
    scale = 1 + np.ravel_multi_index(block_id, grid) / math.prod(grid)
    return _draw_noise(shape) * np.float32(scale)


def _create_source(case: Case) -> da.Array:
    """The chunks are multiples of one random array, since drawing each would dominate the time."""
    chunk_shape = case.options["chunk"]
    grid = tuple(n // chunk for n, chunk in zip(case.shapes[0], chunk_shape, strict=True))
    chunks = tuple((length,) * count for length, count in zip(chunk_shape, grid, strict=True))
    meta = np.empty((0, 0), np.float32)
    return da.map_blocks(_create_chunk, grid, chunk_shape, chunks=chunks, meta=meta)


def _compute_textbook_logsumexp(x: da.Array) -> da.Array:
    row_max = x.max(-1, keepdims=True)
    return row_max + da.log(da.exp(x - row_max).sum(-1, keepdims=True))


def _compute_textbook_softmax(x: da.Array) -> da.Array:
    exponentials = da.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def _compute_shifted_exp(x: np.ndarray, shift: np.ndarray) -> np.ndarray:
    shifted = x - shift
    return np.exp(shifted, out=shifted)


def _compute_logsumexp(x: np.ndarray, axis: Any, keepdims: bool) -> np.ndarray:
    row_max = x.max(axis, keepdims=True)
    return row_max + np.log(_compute_shifted_exp(x, row_max).sum(axis, keepdims=True))


def _compute_tuned_logsumexp(x: da.Array) -> da.Array:
    """One pass over the chunks, with one temporary."""
    return da.reduction(x, _compute_logsumexp, _compute_logsumexp, -1, True, x.dtype, meta=x._meta)


def _compute_tuned_softmax(x: da.Array) -> da.Array:
    """Two passes over the chunks."""
    return da.map_blocks(_compute_shifted_exp, x, _compute_tuned_logsumexp(x), meta=x._meta)


FORMS: dict[str, dict[str, Callable[[da.Array], da.Array]]] = {
    "phloem": {"logsumexp": partial(ph.logsumexp, axis=-1, keepdims=True), "softmax": ph.softmax},
    "dask.array": {"logsumexp": _compute_textbook_logsumexp, "softmax": _compute_textbook_softmax},
    "tuned": {"logsumexp": _compute_tuned_logsumexp, "softmax": _compute_tuned_softmax},
}


def _compute_first_columns(form: Callable[[da.Array], da.Array], x: da.Array) -> np.ndarray:
    """Compute every chunk of the result, and return the first column of each."""
    y = form(x)
    chunks = y.chunks[0], (1,) * y.numblocks[1]
    return y.map_blocks(lambda chunk: chunk[:, :1].copy(), chunks=chunks, meta=y._meta).compute()


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    _start_cluster(case.options["worker_mib"])
    form = FORMS[implementation.library][case.op]
    return PreparedCall(partial(_compute_first_columns, form, _create_source(case)))


def verify_result(case: Case, result: np.ndarray) -> Sample:
    """Compare the first row with NumPy's in float64, and return all rows as the sample."""
    row = _create_source(case)[0].compute().astype(np.float64)
    expected = _compute_logsumexp(row, 0, True)
    if case.op == "softmax":
        expected = np.exp(row[:: case.options["chunk"][1]] - expected)
    check_elements(result[0], expected, TOLERANCE * abs(expected))
    return Sample(result, TOLERANCE * abs(result))
