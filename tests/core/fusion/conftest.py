import pytest

import phloem as ph


@pytest.fixture(params=["simd", "native"])
def backend(request):
    """Integer steps run on `native`, as `simd` has no kernels for them."""
    with ph.use(*dict.fromkeys([request.param, "native"])):
        yield request.param
