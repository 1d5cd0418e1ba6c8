"""DLPack capsules on the host, including what NumPy lacks: bfloat16 and the flag `IS_COPIED`."""

import ctypes
import math
import struct
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phloem._base.dtypes import DType, as_dtype
from phloem._base.errors import DTypeError

CUDA_DEVICE = 2
HOST_DEVICES = (1, 3, 11)
"""DLPack's device types for main memory: ordinary, pinned by CUDA, and pinned by ROCm."""
_UINT_CODE, _BFLOAT_CODE = 1, 4
_TYPE_CODES = {"i": 0, "u": _UINT_CODE, "f": 2, "V": _BFLOAT_CODE, "b": 6}
"""By NumPy's dtype kind."""
_IS_COPIED = 1 << 1
_VERSIONED_NAME, _UNVERSIONED_NAME = b"dltensor_versioned", b"dltensor"
_EXCHANGE_API_NAME = b"dlpack_exchange_api"
_CAPSULE_SIGNATURE = (ctypes.py_object, ctypes.c_char_p)
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_SIGNATURE)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE_SIGNATURE)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class _DLPackExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("previous_api", ctypes.c_void_p),
        ("managed_tensor_functions", ctypes.c_void_p * 3),
        ("tensor_from_object", ctypes.c_void_p),
    )


class CapsuleProducer:
    """Offers `capsule` to `numpy.from_dlpack`, which takes only producers."""

    __slots__ = ("capsule",)
    capsule: Any

    def __dlpack__(self, dl_device: Any = None, copy: Any = None, max_version: Any = None) -> Any:
        return self.capsule


def import_array(source: Any) -> NDArray[Any]:
    """A NumPy array on the memory of the DLPack producer `source`. Raises `BufferError`."""
    producer: Any = CapsuleProducer()
    try:
        producer.capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:  # a producer from before version 1.0
        producer.capsule = source.__dlpack__()
    tensor = _get_tensor_struct(producer.capsule)
    if not tensor.data and math.prod(tensor.shape[: tensor.ndim]):
        raise BufferError("its data pointer is null")
    if (tensor.type_code, tensor.bits) != (_BFLOAT_CODE, 16):
        return np.from_dlpack(producer)
    tensor.type_code = _UINT_CODE
    return np.from_dlpack(producer).view(as_dtype("bfloat16"))


def get_exchange_api(array_type: Any) -> int:
    """The address of the `DLPackExchangeAPI` of `array_type`.

    Raises `AttributeError` if it has none, and `ValueError` unless its major version is 1 and it
    has the optional function `dltensor_from_py_object_no_sync`.
    """
    address: int = _get_capsule_pointer(array_type.__dlpack_c_exchange_api__, _EXCHANGE_API_NAME)
    api = _DLPackExchangeAPI.from_address(address)
    if api.version[0] != 1 or not api.tensor_from_object:
        raise ValueError(f"{array_type.__name__} has an unsupported DLPack exchange API")
    return address


def list_data_types() -> tuple[tuple[int, DType], ...]:
    """Dtypes, each after its `DLDataType` as a 32-bit word. The common ones come first."""
    dtypes = [np.dtype(code) for code in ("f4", "f8", "i8", "f2", "?", "i4", "i2", "i1", "u1")]
    with suppress(DTypeError):
        dtypes.append(as_dtype("bfloat16"))
    words = [struct.pack("BBH", _TYPE_CODES[d.kind], 8 * d.itemsize, 1) for d in dtypes]
    return tuple(zip([int.from_bytes(word, sys.byteorder) for word in words], dtypes, strict=True))


def label_as_bfloat16(capsule: Any) -> None:
    """Change the dtype of a capsule of uint16 to bfloat16."""
    _get_tensor_struct(capsule).type_code = _BFLOAT_CODE


def label_as_copied(capsule: Any) -> None:
    """Tell the consumer that it alone has the capsule's memory, if the capsule has flags."""
    if managed := _get_versioned_struct(capsule):
        managed.flags |= _IS_COPIED


def _get_versioned_struct(capsule: Any) -> _DLManagedTensorVersioned | None:
    if not _is_capsule(capsule, _VERSIONED_NAME):
        return None
    return _DLManagedTensorVersioned.from_address(_get_capsule_pointer(capsule, _VERSIONED_NAME))


def _get_tensor_struct(capsule: Any) -> Any:
    if managed := _get_versioned_struct(capsule):
        if managed.version[0] != 1:
            raise BufferError(f"its DLPack version is {managed.version[0]}, not 1")
        return managed.tensor
    if not _is_capsule(capsule, _UNVERSIONED_NAME):
        raise BufferError("its __dlpack__ did not return an unused DLPack capsule")
    return _DLTensor.from_address(_get_capsule_pointer(capsule, _UNVERSIONED_NAME))
