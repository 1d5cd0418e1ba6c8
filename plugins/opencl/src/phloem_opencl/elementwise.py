"""Elementwise formulas, and copies, whose formula is the identity: kernels/elementwise.cl."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from phloem.formula import Formula, Node
from phloem.plugin import Call, DType, Layout, Loop, compute_dtype, loops, loops_over
from phloem_opencl.array import DeviceArray
from phloem_opencl.launch import (
    BindableKernel,
    Geometry,
    cache_geometry,
    create_map_geometry,
    pack_arrays,
)
from phloem_opencl.operands import Operands, create_formula_program
from phloem_opencl.program import Program
from phloem_opencl.runtime import Runtime

if TYPE_CHECKING:
    from phloem_opencl.device import Device

_TEMPLATE = "elementwise.cl"
_ELEMENT = Node("input", varies=True)
_IDENTITY = Formula((_ELEMENT,), _ELEMENT)


def prepare_kernel(call: Call, device: "Device") -> BindableKernel:
    """Return the kernel of an elementwise formula."""
    operands = Operands(_TEMPLATE, call, device.runtime)

    @cache_geometry
    def get_geometry(strides: tuple[Any, ...]) -> Geometry:
        return _create_geometry(device.runtime, loops(call, strides).kept, len(strides))

    def bind_arguments(*arguments: Any) -> Callable[[], None]:
        strides, values = operands.pack_arguments(arguments)
        return operands.program.bind_launch(get_geometry(strides), values)

    return BindableKernel(bind_arguments)


def prepare_copy(call: Call, device: "Device") -> BindableKernel:
    """Return the kernel of an op that copies its last operand, such as `cast`."""
    source_index = len(call.shapes) - 1
    return BindableKernel(lambda *arguments: bind_copy(arguments[source_index], arguments[-1]))


def bind_copy(source: DeviceArray, target: DeviceArray) -> Callable[[], None]:
    """Return a function that enqueues a copy, which broadcasts and casts as needed."""
    runtime = target.device.runtime
    layouts = (Layout(array.shape, array.layout.strides) for array in (source, target))
    program = _get_copy_program(runtime, source.dtype, target.dtype)
    return program.bind_launch(_get_copy_geometry(runtime, *layouts), pack_arrays(source, target))


@functools.cache  # one small entry for each device and pair of dtypes
def _get_copy_program(runtime: Runtime, source_dtype: DType, target_dtype: DType) -> Program:
    if source_dtype == target_dtype:  # a bitwise copy
        source_dtype = target_dtype = np.dtype(f"u{source_dtype.itemsize}")
    real = compute_dtype(source_dtype)
    return create_formula_program(
        runtime, _TEMPLATE, _IDENTITY, real, [source_dtype], [target_dtype]
    )


@cache_geometry
def _get_copy_geometry(runtime: Runtime, source: Layout, target: Layout) -> Geometry:
    return _create_geometry(runtime, loops_over(target.shape, [source, target]).kept, 2)


def _create_geometry(runtime: Runtime, loop_nest: Sequence[Loop], stride_count: int) -> Geometry:
    is_contiguous = len(loop_nest) <= 1 and all(set(loop.strides) == {1} for loop in loop_nest)
    kernel_name = "map_contiguous" if is_contiguous else "map_strided"
    return create_map_geometry(runtime, kernel_name, loop_nest, stride_count)
