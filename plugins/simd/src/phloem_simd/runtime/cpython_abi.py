"""The parts of CPython's and NumPy's C interfaces that generated code uses."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from phloem import AllocationError
from phloem_simd.codegen.compiler import FunctionAddress, make_immortal
from phloem_simd.codegen.ir import I8, I32, I64, PTR, VOID, Function, Value, ValueLike

ALIGNED, WRITEABLE = 0x100, 0x400
_HEADER_BYTES = object.__basicsize__
ARRAY_WORDS = _HEADER_BYTES // 8 + 7
"""The words of a `PyArrayObject`, up to its flags."""
_METH_FASTCALL = 0x80
_NEW_FROM_DESCR_INDEX = 94


def _get_api_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def get_api_address(name: str) -> int:
    """The address of CPython's function `name`."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def get_new_array_address() -> int:
    """The address of `PyArray_NewFromDescr`."""
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    get_pointer = _get_api_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    table = ctypes.cast(get_pointer(capsule, None), ctypes.POINTER(ctypes.c_size_t))
    return int(table[_NEW_FROM_DESCR_INDEX])


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def make_builtin_factory(name: str, address: FunctionAddress) -> Callable[[object], Any]:
    """Wrap `PyObject *f(self, arguments, count)`: the result maps a `self` to a Python function."""
    definition = make_immortal(_MethodDef(name.encode(), make_immortal(address), _METH_FASTCALL))
    create = _get_api_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return lambda self: create(ctypes.addressof(definition), self, None)


def get_type(value: Value) -> Value:
    """A borrowed reference to an object's type."""
    return value.offset_by(_HEADER_BYTES - 8).as_pointer(PTR).load()


def has_type(value: Value, *types: type) -> Value:
    """Whether an object's type is exactly one of `types`."""
    actual = get_type(value.as_pointer(I8)).convert_to(I64)
    matches = actual == id(types[0])
    for other in types[1:]:
        matches |= actual == id(other)
    return matches


def is_none(value: Value) -> Value:
    """Whether an object is None."""
    return value == id(None)


def increment_refcount(value: Value) -> Value:
    """Take a strong reference to an object, and return the object."""
    value.code.emit_call("Py_IncRef", VOID, value)
    return value


def decrement_refcount(value: Value) -> None:
    """Release a strong reference, unless `value` is null."""
    value.code.emit_call("Py_DecRef", VOID, value)


def return_none(code: Function) -> None:
    """Return a strong reference to None from the function."""
    code.emit_return(increment_refcount(code.make_constant(PTR, id(None))))


def call_object(function: Value, *arguments: Value) -> Value:
    """A strong reference to `function(*arguments)`, or null if it raised."""
    code = function.code
    vector, null = code.allocate_stack(PTR, len(arguments)), code.make_constant(PTR, 0)
    for index, argument in enumerate(arguments):
        vector[index] = argument
    return code.emit_call("PyObject_Vectorcall", PTR, function, vector, len(arguments), null)


def read_int(value: Value) -> Value:
    """The value of an int that fits in an i64."""
    return value.code.emit_call("PyLong_AsSsize_t", I64, value)


def set_allocation_error(code: Function, message: str) -> None:
    """Set `AllocationError(message)` as the current exception."""
    arguments = (code.make_constant(PTR, id(make_immortal(x))) for x in (AllocationError, message))
    code.emit_call("PyErr_SetObject", VOID, *arguments)


def get_dict_item(dictionary: Value, key: Value) -> Value:
    """A strong reference to the value for `key`, or null."""
    code = dictionary.code
    if sys.version_info >= (3, 13):  # without a GIL, a borrowed value could be freed at any time
        item = code.allocate_stack(PTR, 1)
        code.emit_call("PyDict_GetItemRef", I32, dictionary, key, item)
        return item.load()
    return increment_refcount(code.emit_call("PyDict_GetItemWithError", PTR, dictionary, key))


def get_tuple_items(sequence: Value) -> Value:
    """A pointer to a tuple's items, which are borrowed references."""
    return sequence.offset_by(tuple.__basicsize__).as_pointer(PTR)


def get_tuple_item(sequence: Value, index: ValueLike) -> Value:
    """A borrowed reference to a tuple's item."""
    return get_tuple_items(sequence)[index]


def get_length(sequence: Value) -> Value:
    """The length of a tuple or of bytes."""
    return sequence.offset_by(_HEADER_BYTES).as_pointer(I64).load()


def get_words(data: Value) -> Value:
    """A pointer to the contents of bytes, as i64s."""
    return data.offset_by(bytes.__basicsize__ - 1).as_pointer(I64)


def get_itemsize(dtype: Value) -> Value:
    """The bytes of an element of a NumPy 2 dtype."""
    return dtype.offset_by(_HEADER_BYTES).as_pointer(I64)[3]


class NDArray:
    """The fields of a `PyArrayObject`."""

    def __init__(self, value: Value) -> None:
        self._fields = value.offset_by(_HEADER_BYTES).as_pointer(I64)

    @classmethod
    def initialize(
        cls, address: Value, data: Value, dtype: Value, rank: Value, shape: Value, strides: Value
    ) -> "NDArray":
        """Write the type and the fields of an aligned, writable array, but no reference count."""
        array = cls(address)
        fields = array._fields
        fields[-1], fields[0], fields[5] = id(np.ndarray), data, dtype.convert_to(I64)
        fields[2], fields[3] = shape.convert_to(I64), strides.convert_to(I64)
        fields.offset_by(1).as_pointer(I32).store(rank.convert_to(I32))
        fields.offset_by(6).as_pointer(I32).store(ALIGNED | WRITEABLE)
        return array

    @property
    def data(self) -> Value:
        return self._fields[0]

    @property
    def ndim(self) -> Value:
        return self._fields.offset_by(1).as_pointer(I32).load().convert_to(I64)

    @property
    def shape(self) -> Value:
        return self._fields[2].as_pointer(I64)

    @property
    def strides(self) -> Value:
        return self._fields[3].as_pointer(I64)

    @property
    def descriptor(self) -> Value:
        """A borrowed reference to the dtype."""
        return self._fields[5].convert_to(PTR)

    @property
    def dtype(self) -> Value:
        """One word with the dtype's kind, character code, byte order and type number."""
        return self.descriptor.offset_by(_HEADER_BYTES).as_pointer(I64)[1]

    @property
    def flags(self) -> Value:
        return self._fields.offset_by(6).as_pointer(I32).load().convert_to(I64)
