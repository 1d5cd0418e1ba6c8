"""Objects that are arrays only through a protocol: `__array__` or DLPack."""

import ctypes
from collections import deque

import numpy as np
import pytest

import phloem as ph

MASKED = np.ma.array([1.0, 2.0], mask=[False, True])
VALUES = np.array([1, -2], np.float32)
VERSIONED_TENSOR_OFFSET, FLAGS_OFFSET, DEVICE_OFFSET, IS_COPIED = 32, 24, 8, 2
get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def get_field(capsule, field_type, offset):
    return field_type.from_address(get_capsule_pointer(capsule, b"dltensor_versioned") + offset)


class ArrayProvider:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Forwarder(ArrayProvider):
    def __getattr__(self, name):
        if not name.startswith("__dlpack"):
            raise AttributeError(name)
        return getattr(self.array, name)


class Producer:
    """Offers DLPack alone, as if the memory of `array` were on `device_type`."""

    def __init__(self, array, device_type=1):
        self.array, self.device_type = array, device_type

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(max_version=(1, 0))
        offset = VERSIONED_TENSOR_OFFSET + DEVICE_OFFSET
        get_field(capsule, ctypes.c_int32, offset).value = self.device_type
        return capsule


class UnversionedProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class RefusingProducer(Producer):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("implicit conversion is not allowed")


@pytest.mark.parametrize("call", [ph.relu, ph.tensor, ph.fuse(lambda x: x + 1)])
@pytest.mark.parametrize(
    "data",
    [
        [MASKED],
        [([0, 0], MASKED)],
        [[np.ones(2)], [MASKED]],
        [deque([MASKED])],
        [1.0, np.ma.masked],
        ArrayProvider(MASKED),
        Forwarder(MASKED),
        [ArrayProvider(VALUES), ArrayProvider(MASKED)],
    ],
)
def test_a_mask_is_never_dropped(call, data):
    with pytest.raises(ph.DTypeError, match="masked arrays"):
        call(data)


@pytest.mark.parametrize("producer_type", [Producer, UnversionedProducer, RefusingProducer])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
def test_a_dlpack_producer_is_accepted(producer_type, dtype):
    producer = producer_type(ph.tensor(VALUES, dtype)[...])
    for actual in (ph.relu(producer), ph.relu([producer, producer])[1]):
        assert (actual.dtype.name, actual.tolist()) == (dtype, [1, 0])


@pytest.mark.parametrize("device_type", [3, 11])
def test_pinned_memory_is_on_the_host(device_type):
    assert ph.relu(Producer(VALUES, device_type)).tolist() == [1, 0]


def test_dlpack_comes_first_and_the_array_protocol_second():
    class Both(Producer):
        def __array__(self, dtype=None, copy=None):
            return np.full(2, 7.0)

    assert ph.relu(Both(VALUES)).tolist() == [1, 0]
    assert ph.relu(Both(VALUES, device_type=7)).tolist() == [7, 7]
    assert ph.relu(Both(VALUES.astype(">f4"))).tolist() == [7, 7]
    with pytest.raises(ph.DTypeError, match=r"DLPack device \(7, 0\)"):
        ph.relu(Producer(VALUES, device_type=7))


def test_a_null_data_pointer_is_refused():
    class NullProducer(Producer):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__()
            get_field(capsule, ctypes.c_void_p, VERSIONED_TENSOR_OFFSET).value = None
            return capsule

    with pytest.raises(ph.DTypeError, match="null"):
        ph.relu(NullProducer(VALUES))
    assert ph.relu(NullProducer(VALUES[:0])).shape == (0,)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("step", "copy", "expected"),
    [(1, True, IS_COPIED), (-1, None, IS_COPIED), (1, None, 0), (1, False, 0)],
)
def test_an_export_says_whether_it_is_a_copy(dtype, step, copy, expected):
    capsule = ph.tensor(VALUES, dtype)[::step].__dlpack__(max_version=(1, 0), copy=copy)
    assert get_field(capsule, ctypes.c_uint64, FLAGS_OFFSET).value == expected
