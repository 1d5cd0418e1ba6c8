"""Compiled code that computes the signature of an unchecked call.

A signature is an array of i64 with all that the dispatcher's checks and the launch depend on: each
array's dtype, flags, shape and strides, and each option's type and value. Its last word is a hash.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from phloem_simd.codegen.ir import F64, I8, I32, I64, PTR, VOID, Module, Value, ValueLike, Variable
from phloem_simd.runtime import cpython_abi as py
from phloem_simd.runtime.task_abi import MAX_ARGUMENTS

MAX_SIGNATURE_WORDS = 256
_NUMBER_TYPES = (float, int, np.float64, np.float32)
_INT, _FLOAT, _STRING, _SEQUENCE = range(1, 5)  # no tag equals an address or a dtype's word
_MAX_OPTION_DEPTH = 2


class _SignatureWriter:
    """Appends to an array of words. The enclosing function returns 0 if there is no signature."""

    def __init__(self, words: Value, size: Value) -> None:
        self.code, self.words, self.size = words.code, words.as_pointer(I64), Variable(size)

    def append_word(self, word: ValueLike) -> None:
        self.fail_if(self.size.value >= MAX_SIGNATURE_WORDS)
        self.words[self.size.value] = word
        self.size.value += 1

    def fail_if(self, condition: Value) -> None:
        with self.code.if_then(condition):
            self.code.emit_return(0)

    def read_int64(self, value: Value) -> Value:
        overflow = self.code.allocate_stack(I32, 1)
        number = self.code.emit_call("PyLong_AsLongLongAndOverflow", I64, value, overflow)
        self.fail_if(overflow[0] != 0)
        return number

    def call_append_option(self, value: Value, depth: ValueLike) -> Value:
        """The size after appending the option `value`, or 0."""
        return self.code.emit_call("append_option", I64, value, self.words, self.size.value, depth)

    def append_option(self, value: Value, depth: ValueLike) -> None:
        self.size.value = self.call_append_option(value, depth)
        self.fail_if(self.size.value == 0)


def _define_append_option(module: Module) -> None:
    """`append_option(value, words, size, depth)` returns the signature's new size, or 0."""
    code = module.define_function("append_option", I64, PTR, PTR, I64, I64)
    value, words, size, depth = code.parameters
    writer = _SignatureWriter(words, size)

    @contextmanager
    def if_type(option_type: type, tag: int) -> Iterator[None]:
        with code.if_then(py.has_type(value, option_type)):
            writer.append_word(tag)
            yield
            code.emit_return(writer.size.value)

    def fail_if_null(pointer: Value) -> None:
        with code.if_then(pointer == 0):
            code.emit_call("PyErr_Clear", VOID)
            code.emit_return(0)

    with if_type(int, _INT):
        writer.append_word(writer.read_int64(value))
    with if_type(float, _FLOAT):
        writer.append_word(code.emit_call("PyFloat_AsDouble", F64, value).to_bits())
    with if_type(str, _STRING):
        length = code.allocate_stack(I64, 1)
        text = code.emit_call("PyUnicode_AsUTF8AndSize", PTR, value, length).as_pointer(I8)
        fail_if_null(text)
        writer.append_word(length[0])
        with code.for_range(0, length[0]) as index:
            writer.append_word(text[index].convert_to(I64))
    with if_type(tuple, _SEQUENCE):
        writer.fail_if(depth >= _MAX_OPTION_DEPTH)
        writer.append_word(py.get_length(value))
        with code.for_range(0, py.get_length(value)) as index:
            writer.append_option(py.get_tuple_item(value, index), depth + 1)
    with code.if_then(py.has_type(value, list)):  # copied, since another thread may resize it
        snapshot = code.emit_call("PyList_AsTuple", PTR, value)
        fail_if_null(snapshot)
        new_size = writer.call_append_option(snapshot, depth)
        py.decrement_refcount(snapshot)
        code.emit_return(new_size)
    writer.append_word(value.convert_to(I64))
    code.emit_return(writer.size.value)


def define_functions(module: Module) -> None:
    """Define `write_signature(arguments, count, input_count, words, length_class)`.

    It returns the number of words written, or 0 if the call has no signature. A `length_class`
    other than 0 is the first word, and replaces the shapes and strides of a dense call.
    """
    _define_append_option(module)
    code = module.define_function("write_signature", I64, PTR, I64, I64, PTR, I64)
    arguments, count, input_count, words, length_class = code.parameters
    writer = _SignatureWriter(words, count.constant_like(0))

    writer.fail_if((count > MAX_ARGUMENTS) | (count <= input_count))
    writer.append_word(length_class)
    with code.for_range(0, count) as index:
        value = arguments.as_pointer(PTR)[index]
        is_array = py.has_type(value, np.ndarray)
        with code.if_then(is_array):
            array = py.NDArray(value)
            writer.append_word(array.dtype)
            rank = (length_class == 0).select(array.ndim, 0)
            writer.append_word(rank | array.flags & (py.ALIGNED | py.WRITEABLE))
            with code.for_range(0, rank) as axis:
                writer.append_word(array.shape[axis])
                writer.append_word(array.strides[axis])
        with code.if_then(~is_array & (index < input_count)):
            writer.fail_if(~py.has_type(value, *_NUMBER_TYPES))
            with code.if_then(py.has_type(value, int)):
                writer.read_int64(value)
            writer.append_word(_FLOAT)
        with code.if_then(~is_array & (index >= input_count)):
            writer.append_option(value, 0)
    key = Variable(count.constant_like(0))
    with code.for_range(0, writer.size.value) as index:
        key.value = key.value * 1_000_003 + writer.words[index]
    writer.append_word((key.value * 0x9E3779B97F4A7C15) >> 34)  # 30 bits: a one-digit Python int
    code.emit_return(writer.size.value)
