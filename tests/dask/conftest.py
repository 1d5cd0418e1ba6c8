import dask
import pytest

import phloem as ph


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def native_chunks():
    """Compiling kernels would take most of the time."""
    with ph.use("dask", "native"):
        yield
