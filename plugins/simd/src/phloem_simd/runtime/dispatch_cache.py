"""Compiled code that repeats a checked call without the dispatcher.

A dispatch cache is a dict from the hash of a call signature to a `CacheEntry`. On a hit the code
checks what a signature cannot express (overlap and index bounds), allocates the result and runs
the launch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from phloem_simd.codegen.ir import I1, I8, I32, I64, PTR, VOID, Function, Module, Value, Variable
from phloem_simd.runtime import cpython_abi as py
from phloem_simd.runtime import dense_calls
from phloem_simd.runtime.call_signature import MAX_SIGNATURE_WORDS
from phloem_simd.runtime.task_abi import MAX_ARGUMENTS

_INDEX_LANES, _COPY_LANES = 16, 4
_LAUNCH, _GEOMETRY = range(2)
_LOOKUP_WORDS = 2 + dense_calls.MAX_LAUNCH_WORDS + 1 + 2 * dense_calls.MAX_RANK
"""The addresses of a launch and of a geometry, then space for those of a dense call."""


class CacheEntry(NamedTuple):
    """One cached call. The first four fields are arrays of i64."""

    signature: bytes
    launch: bytes
    geometry: bytes
    """With `out`: each input's overlap range. Without: the result's rank, shape and strides."""
    bounds: bytes
    """The position and count of the int64 or uint8 indices, their start, stop and ignored value."""
    dtype: Any
    allocate: Callable[[], Any] | None
    """Allocates the tuple of several results, or one result that NumPy should not allocate."""
    options: tuple[Any, ...]
    """Kept alive, since the signature identifies types and dtypes by their addresses."""
    length_index: int = 0
    """For a dense call, the index of the launch's word that takes its length."""


class CacheState(NamedTuple):
    """The `self` of one op's builtins."""

    entries: dict[int, CacheEntry]
    input_count: int
    """The number of operands and scalars."""
    operand_count: int
    may_be_dense: bool = False
    """Whether to look for an entry that serves a class of dense calls first."""


class Lookup:
    """The search for a call's entry. `entry` is a strong reference, or null for a miss.

    The reference keeps the launch's machine code alive if the entry is evicted.
    """

    def __init__(self, state: Value, arguments: Value, count: Value) -> None:
        self._words = state.code.allocate_stack(I64, _LOOKUP_WORDS)
        self.entry = state.code.emit_call("find_entry", PTR, state, arguments, count, self._words)

    @property
    def geometry(self) -> Value:
        """The new result's rank, shape and strides."""
        return self._words[_GEOMETRY].as_pointer(I64)

    def execute_launch(self, arguments: Value, count: Value, output: Value) -> Value:
        """Run the launch, and return whether it ran. If not, an exception is set."""
        code = arguments.code
        launch, null = self._words[_LAUNCH].as_pointer(I64), code.make_constant(PTR, 0)
        return code.emit_call("execute", I64, launch, arguments, count, output, null) != 0


def emit_get_signature(code: Function) -> None:
    """The body of the builtin `get_signature(*arguments, out)`, which returns bytes or None.

    If the state's `may_be_dense` is true, only a dense call has a signature.
    """
    state, arguments, count = code.parameters
    length = _get_dense_length(state, arguments, count)
    signature, size = _write_signature(state, arguments, count, length)
    with code.if_then((size == 0) | (_may_be_dense(state) & (length == 0))):
        py.return_none(code)
    code.emit_return(code.emit_call("PyBytes_FromStringAndSize", PTR, signature, size * 8))


def emit_run_cached(code: Function) -> None:
    """The body of the builtin `run_cached(*arguments, out)`, which returns the result or None."""
    state, arguments, count = code.parameters
    arguments = arguments.as_pointer(PTR)
    lookup = Lookup(state, arguments, count)
    entry = lookup.entry
    with code.if_then(entry == 0):
        py.return_none(code)
    out, result = arguments[count - 1], Variable(entry)
    with code.if_then(py.is_none(out)):
        result.value = _allocate_result(lookup)
    with code.if_then(~py.is_none(out)):
        result.value = py.increment_refcount(out)

    with code.if_then(result.value != 0):
        input_count = read_count(state, "input_count")
        values, value_count, output = map(Variable, (arguments, input_count, result.value))
        with code.if_then(py.has_type(result.value, tuple)):
            # A task takes all outputs but the last as further arguments.
            outputs, last = py.get_tuple_items(result.value), py.get_length(result.value) - 1
            values.value = code.allocate_stack(PTR, MAX_ARGUMENTS)
            value_count.value, output.value = input_count + last, outputs[last]
            for start, source, length in (0, arguments, input_count), (input_count, outputs, last):
                with code.for_range(0, length) as index:
                    values.value[index + start] = source[index]
        with code.if_then(~lookup.execute_launch(values.value, value_count.value, output.value)):
            py.decrement_refcount(result.value)
            result.value = 0
    py.decrement_refcount(entry)
    code.emit_return(result.value)


def define_functions(module: Module) -> None:
    """Define `find_entry(state, arguments, count, words)`, which `Lookup` calls."""
    dense_calls.define_functions(module)
    _define_match_entry(module)
    code = module.define_function("find_entry", PTR, PTR, PTR, I64, PTR)
    state, arguments, count, words = code.parameters
    arguments, words = arguments.as_pointer(PTR), words.as_pointer(I64)
    length = _get_dense_length(state, arguments, count)
    with code.if_then(length != 0):
        entry = code.emit_call("match_entry", PTR, state, arguments, count, length)
        with code.if_then(entry != 0):
            _specialize_entry(entry, arguments, count, length, words)
            code.emit_return(entry)
    entry = code.emit_call("match_entry", PTR, state, arguments, count, 0)
    with code.if_then(entry != 0):
        for index, name in (_LAUNCH, "launch"), (_GEOMETRY, "geometry"):
            words[index] = py.get_words(get_field(entry, name)).convert_to(I64)
    code.emit_return(entry)


def _specialize_entry(
    entry: Value, arguments: Value, count: Value, length: Value, words: Value
) -> None:
    """Write the launch and the geometry of one dense call to the `words` of a `Lookup`."""
    code, template = entry.code, get_field(entry, "launch")
    launch, geometry = words.offset_by(2), words.offset_by(2 + dense_calls.MAX_LAUNCH_WORDS)
    words[_LAUNCH], words[_GEOMETRY] = launch.convert_to(I64), geometry.convert_to(I64)
    word_count = py.get_length(template) >> 3
    with code.for_range(0, word_count, _COPY_LANES) as index:
        start = index.min(word_count - _COPY_LANES)  # a launch's header alone is longer than this
        launch.offset_by(start).store(py.get_words(template).offset_by(start).load(_COPY_LANES))
    launch[py.read_int(get_field(entry, "length_index"))] = length
    prototype = Variable(entry)
    with code.for_range(0, count) as index:
        is_array = py.has_type(arguments[index], np.ndarray)
        prototype.value = is_array.select(arguments[index], prototype.value)
    dense_calls.write_geometry(
        geometry, prototype.value, py.get_itemsize(get_field(entry, "dtype"))
    )


def _define_match_entry(module: Module) -> None:
    """`match_entry(state, arguments, count, length)`, where `length` is 0 for an exact match."""
    code = module.define_function("match_entry", PTR, PTR, PTR, I64, I64)
    state, arguments, count, length = code.parameters
    arguments = arguments.as_pointer(PTR)
    signature, size = _write_signature(state, arguments, count, length)
    with code.if_then(size == 0):
        code.emit_return(0)
    key = code.emit_call("PyLong_FromSsize_t", PTR, signature[size - 1])
    with code.if_then(key == 0):
        code.emit_call("PyErr_Clear", VOID)
        code.emit_return(0)
    entry = py.get_dict_item(py.get_tuple_item(state, 0), key)
    py.decrement_refcount(key)

    def miss_if(condition: Value) -> None:
        with code.if_then(condition):
            py.decrement_refcount(entry)
            code.emit_return(0)

    miss_if(entry == 0)
    cached_signature = get_field(entry, "signature")
    miss_if(py.get_length(cached_signature) != size * 8)
    with code.for_range(0, size) as index:
        miss_if(py.get_words(cached_signature)[index] != signature[index])

    out, geometry = arguments[count - 1], py.get_words(get_field(entry, "geometry"))
    with (
        code.if_then(~py.is_none(out)),
        code.for_range(0, read_count(state, "input_count")) as index,
    ):
        min_offset, max_offset, may_coincide = (geometry[index * 3 + field] for field in range(3))
        with code.if_then(py.has_type(arguments[index], np.ndarray)):
            offset = py.NDArray(out).data - py.NDArray(arguments[index]).data
            # A dense entry has the range for one element.
            scale = length.max(1)
            min_offset, max_offset = (min_offset - 1) * scale + 1, (max_offset + 1) * scale - 1
            overlaps = (offset >= min_offset) & (offset <= max_offset)
            miss_if(overlaps & ((offset != 0) | (may_coincide == 0)))
    miss_if(_has_invalid_index(arguments, py.get_words(get_field(entry, "bounds"))))
    code.emit_return(entry)


def get_field(entry: Value, name: str) -> Value:
    """A borrowed reference to a field of a `CacheEntry`."""
    return py.get_tuple_item(entry, CacheEntry._fields.index(name))


def read_count(state: Value, name: str) -> Value:
    """An integer field of a `CacheState`."""
    return py.read_int(py.get_tuple_item(state, CacheState._fields.index(name)))


def _may_be_dense(state: Value) -> Value:
    return py.get_tuple_item(state, CacheState._fields.index("may_be_dense")) == id(True)


def _get_dense_length(state: Value, arguments: Value, count: Value) -> Value:
    code, length = state.code, Variable(count.constant_like(0))
    with code.if_then(_may_be_dense(state)):
        length.value = code.emit_call("get_dense_length", I64, arguments, count)
    return length.value


def _write_signature(
    state: Value, arguments: Value, count: Value, length: Value
) -> tuple[Value, Value]:
    """The signature and its size, which is 0 if the call has none."""
    code, input_count = state.code, read_count(state, "input_count")
    signature = code.allocate_stack(I64, MAX_SIGNATURE_WORDS)
    length_class = (length == 0).select(0, dense_calls.get_length_class(length))
    operands = arguments, count, input_count, signature, length_class
    return signature, code.emit_call("write_signature", I64, *operands)


def _has_invalid_index(arguments: Value, bounds: Value) -> Value:
    code, (position, count, low, stop, ignored) = bounds.code, (bounds[i] for i in range(5))
    is_invalid = Variable(code.make_constant(I1, 0))
    with code.if_then(count > 0):
        array, tail = py.NDArray(arguments[position]), count & -_INDEX_LANES
        for stored in I64, I8:
            data = array.data.as_pointer(stored)
            with code.if_then(py.get_itemsize(array.descriptor) == stored.bits // 8):
                for start, end, lanes in (0, tail, _INDEX_LANES), (tail, count, 1):
                    with code.for_range(start, end, lanes) as offset:
                        indices = data.offset_by(offset).load(lanes).convert_to(I64, signed=False)
                        is_outside = (indices < low) | (indices >= stop)
                        with code.if_then(is_outside.reduce_any()):
                            is_invalid.value |= (is_outside & (indices != ignored)).reduce_any()
    return is_invalid.value


def _allocate_result(lookup: Lookup) -> Value:
    """A strong reference to a new array or a tuple of them. Null if allocation fails."""
    entry, geometry = lookup.entry, lookup.geometry
    code, allocate = entry.code, get_field(entry, "allocate")
    result = Variable(allocate)
    with code.if_then(~py.is_none(allocate)):
        result.value = code.emit_call("PyObject_CallNoArgs", PTR, allocate)
    with code.if_then(py.is_none(allocate)):
        addresses = py.get_new_array_address(), id(np.ndarray), 0
        new_array, array_type, null = (code.make_constant(PTR, address) for address in addresses)
        rank, dtype = geometry[0], py.increment_refcount(get_field(entry, "dtype"))
        layout = rank.convert_to(I32), geometry.offset_by(1), geometry.offset_by(1 + rank)
        flags = code.make_constant(I32, 0)
        result.value = code.emit_call(new_array, PTR, array_type, dtype, *layout, null, flags, null)
    return result.value
