"""Compiled code that lets the dispatch cache take Tensors and PyTorch tensors.

Core's `HOST_ADAPTERS` says which of them are safe to use. Each is replaced by its NumPy array, or
by a header on the stack that has the fields of one. Python never sees such a header.
"""

from collections.abc import Iterator

import numpy as np

from phloem.plugin import HOST_ADAPTERS, DLPackAdapter, Layout, TensorAdapter
from phloem_simd.codegen.ir import I32, I64, PTR, VOID, Function, Module, Value, Variable
from phloem_simd.runtime import cpython_abi as py
from phloem_simd.runtime import dlpack_abi as dlpack

MAX_ADAPTED = 8
"""The most arguments of one call that may need an adapter."""
MAX_RANK = 8
HEADER_WORDS = py.ARRAY_WORDS + 2 * MAX_RANK
"""A header, then its shape and its strides."""
PLAIN_TYPES = (np.ndarray, type(None), float, int, bool)
"""Common types of arguments that have no adapter."""
_DATA_ALIGNMENT = 64


def find_adapter(value: Value) -> Value:
    """A borrowed reference to the adapter for the type of `value`, or null."""
    code = value.code
    adapter = Variable(code.make_constant(PTR, 0))
    with code.if_then(~py.has_type(value, *PLAIN_TYPES)):
        adapters = code.make_constant(PTR, id(HOST_ADAPTERS))
        adapter.value = py.get_dict_item(adapters, py.get_type(value))
        py.decrement_refcount(adapter.value)
        with code.if_then(adapter.value == 0):
            code.emit_call("PyErr_Clear", VOID)  # the type may be unhashable
    return adapter.value


def get_field(adapter: Value, name: str) -> Value:
    """A borrowed reference to a field of a `TensorAdapter` or of a `DLPackAdapter`."""
    fields = TensorAdapter._fields if name in TensorAdapter._fields else DLPackAdapter._fields
    return py.get_tuple_item(adapter, fields.index(name))


def define_functions(module: Module) -> None:
    """Define `check_guards`, `view_layout`, `view_dlpack` and `allocate_dlpack`."""
    _define_check_guards(module)
    _define_view_layout(module)
    _define_view_dlpack(module)
    _define_allocate_dlpack(module)


def check_guards(adapter: Value, name: str, *array: Value) -> Value:
    """Whether every guard in the field `name` of `adapter` passes, for `array` if it is given."""
    code = adapter.code
    argument = array[0] if array else code.make_constant(PTR, 0)
    return code.emit_call("check_guards", I64, get_field(adapter, name), argument) != 0


def export_result(adapter: Value, managed: Value) -> Value:
    """The library's array that takes over what `allocate_dlpack` returned, or null on an error."""
    code = adapter.code
    result = code.allocate_stack(PTR, 1)
    function = _get_api_function(adapter, dlpack.MANAGED_TENSOR_TO_OBJECT)
    status = code.emit_call(function, I32, managed, result)
    return (status == 0).select(result[0], code.make_constant(PTR, 0))


def record_write(adapter: Value, array: Value) -> Value:
    """Tell the library that `array` was written. Returns whether that raised no exception."""
    code = adapter.code
    arrays = code.emit_call("PyTuple_New", PTR, 1)
    result = Variable(arrays)
    with code.if_then(arrays != 0):
        py.get_tuple_items(arrays)[0] = py.increment_refcount(array)
        result.value = py.call_object(get_field(adapter, "record_writes"), arrays)
        py.decrement_refcount(arrays)
        py.decrement_refcount(result.value)
    return result.value != 0


def _get_api_function(adapter: Value, index: int) -> Value:
    return py.read_int(get_field(adapter, "exchange_api")).as_pointer(PTR)[index]


def _return_null_if(condition: Value) -> None:
    with condition.code.if_then(condition):
        condition.code.emit_return(0)


def _write_header(header: Value, data: Value, dtype: Value, rank: Value) -> py.NDArray:
    """An aligned, writable array, whose shape and strides are still to be stored."""
    shape = header.as_pointer(I64).offset_by(py.ARRAY_WORDS)
    return py.NDArray.initialize(header, data, dtype, rank, shape, shape.offset_by(MAX_RANK))


def _define_check_guards(module: Module) -> None:
    code = module.define_function("check_guards", I64, PTR, PTR)
    guards, array = code.parameters
    arguments, null = code.allocate_stack(PTR, 1), code.make_constant(PTR, 0)
    arguments[0], count = array, (array != 0).convert_to(I64, signed=False)
    with code.for_range(0, py.get_length(guards)) as index:
        guard = py.get_tuple_items(py.get_tuple_item(guards, index))
        result = code.emit_call("PyObject_Vectorcall", PTR, guard[0], arguments, count, null)
        py.decrement_refcount(result)
        with code.if_then(result != guard[1]):
            code.emit_call("PyErr_Clear", VOID)
            code.emit_return(0)
    code.emit_return(1)


def _define_view_layout(module: Module) -> None:
    """`view_layout(header, (buffer, layout))` returns `header`, or null for a miss."""
    code = module.define_function("view_layout", PTR, PTR, PTR)
    header, pair = code.parameters
    buffer, layout = py.NDArray(py.get_tuple_item(pair, 0)), py.get_tuple_item(pair, 1)
    shape, strides, offset = (
        py.get_tuple_item(layout, Layout._fields.index(name))
        for name in ("shape", "strides", "offset")
    )
    rank, itemsize = py.get_length(shape), py.get_itemsize(buffer.descriptor)
    flags = py.ALIGNED | py.WRITEABLE
    _return_null_if((rank > MAX_RANK) | ((buffer.flags & flags) != flags))
    data = buffer.data + py.read_int(offset) * itemsize
    view = _write_header(header, data, buffer.descriptor, rank)
    with code.for_range(0, rank) as axis:
        view.shape[axis] = py.read_int(py.get_tuple_item(shape, axis))
        view.strides[axis] = py.read_int(py.get_tuple_item(strides, axis)) * itemsize
    code.emit_return(header)


def _iterate_dtypes(code: Function, adapter: Value) -> Iterator[tuple[Value, Value]]:
    dtypes = get_field(adapter, "dtypes")
    with code.for_range(0, py.get_length(dtypes)) as index:
        pair = py.get_tuple_items(py.get_tuple_item(dtypes, index))
        yield py.read_int(pair[0]).convert_to(I32), pair[1]


def _define_view_dlpack(module: Module) -> None:
    """`view_dlpack(header, adapter, array)` returns `header`, or null for a miss."""
    code = module.define_function("view_dlpack", PTR, PTR, PTR, PTR)
    header, adapter, array = code.parameters
    _return_null_if(~check_guards(adapter, "array_guards", array))
    tensor = dlpack.DLTensor(code.allocate_stack(I64, dlpack.TENSOR_WORDS))
    function = _get_api_function(adapter, dlpack.TENSOR_FROM_OBJECT)
    with code.if_then(code.emit_call(function, I32, array, tensor.words) != 0):
        code.emit_call("PyErr_Clear", VOID)
        code.emit_return(0)
    rank, data = tensor.ndim, tensor.data + tensor.byte_offset
    _return_null_if((tensor.device_type != dlpack.CPU) | (tensor.data == 0) | (rank > MAX_RANK))
    _return_null_if((rank > 0) & (tensor.strides == 0))
    for data_type, dtype in _iterate_dtypes(code, adapter):
        with code.if_then(data_type == tensor.data_type):
            itemsize = py.get_itemsize(dtype)
            _return_null_if((data & (itemsize - 1)) != 0)
            view = _write_header(header, data, dtype, rank)
            with code.for_range(0, rank) as axis:
                view.shape[axis] = tensor.shape[axis]
                view.strides[axis] = tensor.strides[axis] * itemsize
            with code.if_then(data < py.read_int(get_field(adapter, "min_address"))):
                _return_null_if(~check_guards(adapter, "low_address_guards", array))
            code.emit_return(header)
    code.emit_return(0)


def _define_allocate_dlpack(module: Module) -> None:
    """`allocate_dlpack(header, adapter, dtype, geometry)` returns a managed tensor, or null.

    `geometry` has a dense array's rank, shape and byte strides. `header` receives its address. One
    block has the tensor and its data, so that its deleter is `PyMem_RawFree`, which needs no GIL.
    """
    code = module.define_function("allocate_dlpack", PTR, PTR, PTR, PTR, PTR)
    header, adapter, result_dtype, geometry = code.parameters
    geometry = geometry.as_pointer(I64)
    rank, itemsize = geometry[0], py.get_itemsize(result_dtype)
    for data_type, dtype in _iterate_dtypes(code, adapter):
        with code.if_then(dtype == result_dtype):
            nbytes = Variable(itemsize)
            with code.for_range(0, rank) as axis:
                nbytes.value *= geometry[1 + axis]
            data_offset = (dlpack.MANAGED_WORDS + 2 * rank) * 8 + _DATA_ALIGNMENT - 1
            block = code.emit_call("PyMem_RawMalloc", PTR, data_offset + nbytes.value)
            _return_null_if(block == 0)
            data = (block.convert_to(I64) + data_offset) & -_DATA_ALIGNMENT
            deleter = py.get_api_address("PyMem_RawFree")
            tensor = dlpack.initialize_managed(block, deleter, data, data_type, rank)
            with code.for_range(0, rank) as axis:
                tensor.shape[axis] = geometry[1 + axis]
                tensor.strides[axis] = geometry[1 + rank + axis] // itemsize
            _write_header(header, data, dtype, rank.constant_like(0))
            code.emit_return(block)
    code.emit_return(0)
