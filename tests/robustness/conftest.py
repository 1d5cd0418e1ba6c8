import pytest

import phloem as ph
from tests.core.conftest import python  # noqa: F401


@pytest.fixture(params=["native", "simd"])
def backend(request):
    with ph.use(request.param):
        yield request.param
