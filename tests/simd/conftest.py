import pytest

import phloem as ph


@pytest.fixture
def use_simd():
    with ph.use("simd"):
        yield
