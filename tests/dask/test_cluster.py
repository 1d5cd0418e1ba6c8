"""Graphs run in other processes: two workers, on the loopback interface."""

import pickle
import weakref
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from distributed import Client

import phloem as ph
from benchmarks import chunked
from benchmarks.implementations import ON_DASK
from phloem.bench.case import Case
from phloem.bench.worker import Worker
from phloem_dask.chunks import Task

X = 30 * np.random.default_rng(0).standard_normal((6, 1000)).astype(np.float32)


def test_ops_pickle_by_name():
    for function in ph.softmax, ph.softmax.op, ph.relu.plain:
        assert pickle.loads(data := pickle.dumps(function)) is function
        assert len(data) < 150


@pytest.mark.parametrize(("used", "freed"), [(50, False), (70, True)])
def test_a_worker_near_its_limit_keeps_no_memory_for_reuse(used, freed, monkeypatch, native_chunks):
    worker = SimpleNamespace(
        memory_manager=SimpleNamespace(memory_limit=100),
        monitor=SimpleNamespace(get_process_memory=lambda: used),
    )
    monkeypatch.setattr("distributed.get_worker", lambda: worker)
    block = weakref.ref(Task(ph.relu, [da.ones(1)])(np.ones(1 << 16)).base)
    assert (block() is None) == freed


@pytest.mark.slow
def test_two_worker_processes(monkeypatch):
    """One test, so that a run spread over processes starts one cluster."""

    def get_chunk_backend():
        return ph.explain(ph.softmax, np.ones((2, 2), np.float32)).backend

    scaled = ph.fuse(lambda x, scale: ph.softmax(x * scale))
    functions = [ph.softmax, lambda x: ph.logsumexp(x, -1), lambda x: scaled(x, 0.125)]
    x = da.from_array(X, (3, 100))
    with chunked.create_cluster(memory_limit=0) as cluster, Client(cluster) as client:
        assert list(client.run(get_chunk_backend).values()) == ["simd"] * 2
        results = client.gather(client.compute([function(x) for function in functions]))
        monkeypatch.setattr(chunked, "_start_cluster", lambda worker_mib: None)
        for op in "logsumexp", "softmax":
            case = Case(chunked.__name__, op, ((16, 128),), {"chunk": (16, 64), "worker_mib": 0})
            measurements = Worker().prepare_case(case, ON_DASK).values()
            assert [measurement.failure for measurement in measurements] == [None] * 3
    for function, result in zip(functions, results, strict=True):
        np.testing.assert_allclose(result, function(X), 3e-5, 2.0**-149, strict=True)
