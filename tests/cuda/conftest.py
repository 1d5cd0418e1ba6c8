"""These tests run on an emulated GPU, or on the real one if PHLOEM_TEST_GPU is set.

Those in hardware/ need the real one, and those that use the `driver` fixture the emulated one.
"""

import os

import pytest

import phloem as ph
from phloem_cuda.backend import CudaBackend

USE_REAL_GPU = bool(os.environ.get("PHLOEM_TEST_GPU"))
collect_ignore = ["emulator", *([] if USE_REAL_GPU else ["hardware"])]


def pytest_collection_modifyitems(config, items):
    if USE_REAL_GPU:
        emulated = [item for item in items if "driver" in item.fixturenames]
        config.hook.pytest_deselected(items=emulated)
        items[:] = [item for item in items if item not in emulated]


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    from phloem_cuda.codegen.compiler import SOURCE_DIRECTORY
    from tests.cuda.emulator.driver import SANITIZERS, KernelBuilder

    sanitized = "libasan" in os.environ.get("LD_PRELOAD", "")
    sources = os.environ.get(
        "PHLOEM_TEST_KERNELS", SOURCE_DIRECTORY
    )  # a copy with an injected fault
    return KernelBuilder(
        tmp_path_factory.mktemp("kernels"), SANITIZERS if sanitized else (), sources
    )


@pytest.fixture
def driver(builder):
    """The emulated CUDA driver, with two GPUs."""
    from tests.cuda.emulator.driver import EmulatedDriver, emulate_gpu

    with emulate_gpu(EmulatedDriver(builder, devices=2)) as driver:
        yield driver


@pytest.fixture
def gpu(request):
    """The name of a location on a GPU, real or emulated."""
    if not USE_REAL_GPU:
        request.getfixturevalue("driver")
    with ph.use("auto"):
        yield "cuda:0"


@pytest.fixture
def dispatched(monkeypatch):
    """The kernel of each call that went through the dispatcher, and not the shortcut."""
    kernels, bind = [], CudaBackend.bind
    monkeypatch.setattr(CudaBackend, "bind", lambda *args: kernels.append(args[1]) or bind(*args))
    return kernels
