"""Compiled code that lets one cache entry serve elementwise calls of many shapes.

A call is dense if all its arrays are C-contiguous and have one shape, so that it is a single loop.
Its signature then has a length class in place of shapes and strides. Within a class, launches
differ in one word, the loop's length.
"""

import numpy as np

from phloem_simd.codegen.ir import I64, PTR, Module, Value, Variable
from phloem_simd.runtime import cpython_abi as py

TILE_ELEMENTS = 4096
"""The elements of an elementwise work item. The calls of a class have as many items."""
ALIGN_MIN_WIDTH = 512
"""Tiles of at least this width are aligned to cache lines, so shorter calls are a class apart."""
MAX_RANK = 8
MAX_LAUNCH_WORDS = 64
_MAX_LENGTH = 1 << 20


def define_functions(module: Module) -> None:
    """Define `get_dense_length(arguments, count)`: each array's size, or 0 unless it is dense."""
    code = module.define_function("get_dense_length", I64, PTR, I64)
    arguments, count = code.parameters
    first, length = Variable(code.make_constant(PTR, 0)), Variable(count.constant_like(0))
    with code.for_range(0, count) as index:
        value = arguments.as_pointer(PTR)[index]
        with code.if_then(py.has_type(value, np.ndarray)):
            first.value = (first.value == 0).select(value, first.value)
            array, prototype = py.NDArray(value), py.NDArray(first.value)
            with code.if_then(
                (array.ndim != prototype.ndim) | (array.ndim == 0) | (array.ndim > MAX_RANK)
            ):
                code.emit_return(0)
            length.value = 1
            with code.for_range(0, array.ndim) as back:
                axis = array.ndim - 1 - back
                extent, stride = array.shape[axis], length.value * py.get_itemsize(array.descriptor)
                has_gap = (extent != 1) & (array.strides[axis] != stride)
                length.value *= extent
                with code.if_then(
                    has_gap | (extent != prototype.shape[axis]) | (length.value > _MAX_LENGTH)
                ):
                    code.emit_return(0)
    code.emit_return(length.value)


def get_length_class(length: Value) -> Value:
    """The largest length in the class of `length`."""
    rounded = (length + (TILE_ELEMENTS - 1)) & -TILE_ELEMENTS
    return (length < ALIGN_MIN_WIDTH).select(ALIGN_MIN_WIDTH - 1, rounded)


def write_geometry(geometry: Value, prototype: Value, itemsize: Value) -> None:
    """Store the rank, shape and strides of a C-contiguous array with the shape of `prototype`."""
    array, stride = py.NDArray(prototype), Variable(itemsize)
    geometry[0] = rank = array.ndim
    with geometry.code.for_range(0, rank) as back:
        axis = rank - 1 - back
        geometry[1 + axis], geometry[1 + rank + axis] = array.shape[axis], stride.value
        stride.value *= array.shape[axis]
