"""Runs NumPy code in IEEE 754's default floating-point mode, whatever the calling thread's mode."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_MIN_SUBNORMAL = float.fromhex("0x1p-1074")
_FENV_BYTES = 128  # at least sizeof(fenv_t) on every platform


def use_ieee_mode(kernel: Callable[..., object]) -> Callable[..., object]:
    """Wrap `kernel` to run with NumPy's floating-point warnings and flush-to-zero disabled.

    Parameters
    ----------
    kernel
        A function that computes with NumPy in the calling thread.

    Returns
    -------
    callable
        Takes its arguments by position, and restores the thread's mode afterwards.
    """
    quiet_kernel = np.errstate(all="ignore")(kernel)

    def run_kernel(*arguments: Any) -> object:
        if _MIN_SUBNORMAL + _MIN_SUBNORMAL or not (fenv := _load_fenv()):
            return quiet_kernel(*arguments)
        libm, default_environment = fenv
        saved_environment = (ctypes.c_uint64 * (_FENV_BYTES // 8))()
        libm.fegetenv(saved_environment)
        try:
            libm.fesetenv(default_environment)
            return quiet_kernel(*arguments)
        finally:
            libm.fesetenv(saved_environment)

    return run_kernel


@functools.cache
def _load_fenv() -> tuple[ctypes.CDLL, Any] | None:
    """Return the library with <fenv.h>'s functions and its `FE_DFL_ENV`, or None if unknown."""
    if sys.platform not in ("linux", "darwin"):
        return None
    libm = ctypes.CDLL(None)  # the interpreter links the math library
    if sys.platform == "darwin":
        return libm, ctypes.byref(ctypes.c_char.in_dll(libm, "_FE_DFL_ENV"))
    return libm, ctypes.c_void_p(-1)
