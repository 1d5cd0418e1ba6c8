"""Plans and modules are bounded in bytes, and a fused expression's are freed with it."""

import gc
import weakref

import pytest

import phloem as ph
from phloem.formula import Value
from phloem.plugin import Accuracy, declare
from phloem_cuda.runtime.gpu import get_gpus
from phloem_cuda.runtime.launch import PLAN_BUDGET
from phloem_cuda.runtime.modules import MODULE_BUDGET


@pytest.fixture
def x(driver):
    """An operand. Kernels are loaded but not run, and the cycle collector is off."""
    driver.dry_run = True
    gc.disable()
    yield ph.zeros(64, location="cuda")
    gc.enable()


def test_clearing_an_ops_caches_unloads_its_modules_after_their_launches(driver, x):
    def halve(x: Value):
        return x * 0.5

    function = declare(lambda m, x: x / 2, Accuracy.ROUNDED)(halve)
    others = dict(driver.modules)
    function(x), function(x)
    formula = weakref.ref(function.op.formula(x.dtype))
    assert len(driver.modules) == len(others) + 1
    function.op.clear_caches()
    driver.log.clear()
    get_gpus()[0].modules.unload_unreferenced()
    assert (formula(), driver.modules, driver.log) == (None, others, [("synchronize", 0)])


def test_the_modules_of_distinct_layouts_stay_within_the_budget(driver, x, monkeypatch):
    monkeypatch.setattr(MODULE_BUDGET, "max_bytes", 10 * 16_000)
    monkeypatch.setattr(PLAN_BUDGET, "max_bytes", 10 * 2048)
    for rank in range(1, 7):
        for dtype in "float16", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16":
            ph.tensor(
                x.reshape((2,) * 6)[(slice(None, None, -1), slice(None)) * 3][(0,) * (rank - 1)],
                dtype,
            )
    assert len(driver.variants) >= 40
    assert 5 < len(driver.modules) <= 21


def test_cycling_through_more_layouts_than_fit_evicts_gradually(driver, x, monkeypatch):
    gpu = get_gpus()[0]
    monkeypatch.setattr(PLAN_BUDGET, "max_bytes", 50 * 2400)
    counts = []
    for length in [*range(2, 62)] * 3:
        ph.tensor(x[:length], "float64")
        counts.append(len(gpu._copies))
    assert 45 <= min(counts[-60:]) <= max(counts) <= 55
