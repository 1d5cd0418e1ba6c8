"""Which dtypes ops take, and which dtype a result has."""

from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from phloem._base.errors import DTypeError, format_short_repr

DType: TypeAlias = np.dtype[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")


@cache
def is_float(dtype: DType) -> bool:
    """Whether `dtype` is one of the four float types."""
    return dtype.name in FLOATS


def compute_dtype(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is done in: float32 for the 16-bit floats."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize == 2 else dtype


@cache
def is_supported(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


def check_supported(dtype: DType) -> None:
    if not is_supported(dtype):
        raise DTypeError(f"dtype {dtype} is not supported: use {', '.join(FLOATS)} or integers")


def to_native_order(dtype: DType) -> DType:
    """`dtype` in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder()


def as_dtype(dtype: Any) -> DType:
    """A supported dtype in native byte order, from anything that names one."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401 (registers the name with NumPy)
        except ImportError as error:
            raise DTypeError("bfloat16 needs ml_dtypes: pip install ml_dtypes") from error
    try:
        resolved: DType = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise DTypeError(
            f"{format_short_repr(dtype)} is not a dtype: use a name such as 'float32'"
        ) from error
    check_supported(resolved)
    return to_native_order(resolved)


@lru_cache(maxsize=None, typed=True)  # by type too, since `np.dtype(float) == float`
def result_dtype(keeps: str, *kinds: DType | type) -> DType:
    """The dtype of a result, from the dtype of each array and the type of each number.

    `keeps` lists the dtype kinds on which the op is exact.
    """
    floats = {
        to_native_order(kind) for kind in kinds if isinstance(kind, np.dtype) and is_float(kind)
    }
    if len(floats) == 1:
        return np.dtype(floats.pop().type)
    if floats:
        return FLOAT64 if FLOAT64 in floats else FLOAT32
    dtype: DType = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))
    return np.dtype(dtype.type) if dtype.kind in keeps else FLOAT64
