"""`native` gives IEEE results in a thread that flushes subnormal numbers to zero."""

import ctypes
import platform
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import phloem as ph

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"),
    reason="sets the mode through Linux's fenv_t",
)
SMALLEST = np.ones((4, 4), "uint32").view("float32")
"""Each element is 2**-149, so the bits of a subnormal result count multiples of it."""


def is_flushing():
    return not (SMALLEST + SMALLEST).view("uint32").any()


@contextmanager
def flush_subnormals():
    libm, original, flushing = ctypes.CDLL(None), *((ctypes.c_uint32 * 16)() for _ in range(2))
    libm.fegetenv(original), libm.fegetenv(flushing)
    word, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]
    flushing[word] |= bits  # FTZ and DAZ in MXCSR, or FZ in FPCR
    libm.fesetenv(flushing)
    try:
        assert is_flushing()
        yield
    finally:
        libm.fesetenv(original)


@pytest.mark.parametrize(
    ("function", "multiple"),
    [
        (lambda x: ph.add(x, x), 2),
        (lambda x: ph.sum(x, 1), 4),
        (lambda x: ph.matmul(x, np.ones((4, 4), "float32")), 4),
        (lambda x: ph.cast(ph.cast(x, "float64"), "float32"), 1),
        (lambda x: ph.tensor(ph.tensor(x, "float64"), "float32").numpy(), 1),
    ],
    ids=["elementwise", "rows", "structured", "copy", "tensor"],
)
def test_subnormals_survive_and_the_mode_is_restored(function, multiple):
    with flush_subnormals(), ph.use("native"):
        result = function(SMALLEST)
        assert is_flushing()
    assert (result.view("uint32") == multiple).all()


def test_the_mode_is_restored_after_an_exception():
    with flush_subnormals(), ph.use("native"):
        with pytest.raises(ZeroDivisionError):
            ph.pool(SMALLEST[None], lambda windows, axis: 1 // 0, 2)
        assert is_flushing()
