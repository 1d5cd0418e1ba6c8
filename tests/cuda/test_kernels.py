"""Each path through the kernel templates. These also run under the sanitizers."""

import cupy
import numpy as np
import pytest

import phloem as ph
from phloem_cuda.codegen import plan
from phloem_cuda.runtime.gpu import get_gpus
from phloem_cuda.runtime.modules import ModuleLoader
from tests.cuda.layouts import EXAMPLES

TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 3e-5, "float64": 1e-12}


@pytest.fixture
def variants(gpu, monkeypatch):
    """The kernels planned in this test. The memory pool is off, so that overruns are detected."""
    planned, load = [], ModuleLoader.load_module
    monkeypatch.setattr(
        ModuleLoader, "load_module", lambda *args: planned.append(args[1]) or load(*args)
    )
    for location in get_gpus():
        location._copies.clear()
    pooled = cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
    with cupy.cuda.using_allocator(None if pooled else cupy.cuda.get_allocator()):
        yield planned


def check_example(example, gpu):
    with ph.use("native"):
        expected = example.run_op(lambda x: x.astype("float64")).astype("float64")
    with ph.use("cuda"):
        actual, repeated = (
            example.run_op(lambda x: ph.tensor(x, location=gpu)).numpy() for _ in range(2)
        )
    tolerance = TOLERANCES[example.dtype]
    cancels = "_grad" in example.op or example.op.endswith(("_norm", "avg_pool"))
    cancellation_error = (
        TOLERANCES["float64" if example.dtype == "float64" else "float32"] * cancels
    )
    step = 2**-24 if example.dtype == "float16" else 0
    floor = cancellation_error * np.abs(expected).max() + step
    np.testing.assert_allclose(actual.astype("float64"), expected, tolerance, floor)
    assert actual.tobytes() == repeated.tobytes()


def has_variant(variants, macros):
    """Whether one of `variants` has those `macros`. A string need only be part of the value."""

    def is_match(actual, expected):
        return expected in (actual or "") if isinstance(expected, str) else actual == expected

    return any(
        all(is_match(dict(variant.macros).get(name), value) for name, value in macros.items())
        for variant in variants
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_path(name, gpu, variants):
    check_example(EXAMPLES[name], gpu)
    assert has_variant(variants, EXAMPLES[name].macros), [variant.macros for variant in variants]


@pytest.mark.parametrize(
    "name",
    [
        "strides", "scattered axes", "split rows", "tiles", "a large window", "lrn", "dropout",
        "row gather", "element scatter", "a transposition",
    ],
)  # fmt: skip
def test_64_bit_offsets(name, gpu, variants, monkeypatch):
    monkeypatch.setattr(plan, "INDEX32_LIMIT", 0)
    other = (
        "float32" if EXAMPLES[name].dtype == "float64" else "float64"
    )  # so that no cached plan is reused
    check_example(EXAMPLES[name]._replace(dtype=other), gpu)
    assert has_variant(variants, {"INDEX64": True})
    assert not has_variant(variants, {"INDEX64": False})


def test_a_gpu_with_no_clusters_splits_long_rows(driver, gpu, variants):
    driver.architecture = get_gpus()[0].architecture = 80
    check_example(EXAMPLES["a cluster"], gpu)
    assert variants[-1].template == "split_rows.cu"
