"""Max and average pooling, and their gradients: kernels/pooling.cl."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from phloem.plugin import Call, Decline, Layout, Shape, Window, compute_dtype, loops_over
from phloem_opencl.array import DeviceArray
from phloem_opencl.device import Device
from phloem_opencl.launch import (
    BindableKernel,
    Geometry,
    cache_geometry,
    chain_launches,
    create_map_geometry,
    pack_arrays,
    pack_longs,
)
from phloem_opencl.program import Program
from phloem_opencl.runtime import Runtime

_SPATIAL_RANK = 3
_STRIDE_COUNT = _SPATIAL_RANK + 3  # the indices, two sources and the output
_MAX_EXTENT = 2**30
"""Positions along an axis are `int`s, which a GPU divides much faster than `long`s."""
_UNPOOLED = Window(length=1, size=1, stride=1, dilation=1, before=0, after=0, outputs=1)
_INDEX_DTYPE = np.dtype("int64")


def prepare_forward(call: Call, device: Device, is_max: bool) -> BindableKernel:
    """Return the kernel of `max_pool` if `is_max`, and otherwise of `avg_pool`."""
    bind_launch = _create_binder(call, device.runtime, is_max)
    return BindableKernel(lambda x, *arguments: bind_launch("pool_forward", x, arguments[-1]))


def prepare_gradient(call: Call, device: Device, is_max: bool) -> BindableKernel:
    """Return the kernel of `max_pool_grad` if `is_max`, and otherwise of `avg_pool_grad`."""
    bind_launch = _create_binder(call, device.runtime, is_max)

    def bind_arguments(x: DeviceArray, dy: DeviceArray, *arguments: Any) -> Callable[[], None]:
        if not is_max:  # its kernel ignores the argument `argmax`
            return bind_launch("gather_gradient", dy, dy, arguments[-1])
        argmax = device.empty(dy.shape, _INDEX_DTYPE)
        find_argmax = bind_launch("find_argmax", x, argmax)
        gather_gradient = bind_launch("gather_gradient", dy, argmax, arguments[-1])
        return chain_launches([find_argmax, gather_gradient])

    return BindableKernel(bind_arguments)


def _create_binder(call: Call, runtime: Runtime, is_max: bool) -> Callable[..., Callable[[], None]]:
    """Return a function that binds a kernel, given by name, to its sources and its output."""
    for w in call.options["windows"]:
        if max(w.before + w.length + w.after, w.stride, w.dilation) >= _MAX_EXTENT:
            raise Decline("`stride`, `dilation` and each padded axis must be below 2**30")
    macros = {"STRIDE_COUNT": _STRIDE_COUNT, "ELEMENT": call.dtype.name, "IS_MAX_POOL": int(is_max)}
    program = Program(runtime, "pooling.cl", compute_dtype(call.dtype), macros)
    get_geometry = cache_geometry(partial(_create_geometry, runtime, call))

    def bind_launch(kernel_name: str, *arrays: DeviceArray) -> Callable[[], None]:
        strides = [array.layout.strides for array in arrays]
        geometry = get_geometry(kernel_name, arrays[-1].shape, *strides)
        return program.bind_launch(geometry, pack_arrays(*arrays))

    return bind_launch


def _create_geometry(
    runtime: Runtime, call: Call, kernel_name: str, shape: Shape, *array_strides: tuple[int, ...]
) -> Geometry:
    """Assign a work-item to each element of an output of `shape`, whose strides come last."""
    windows = call.options["windows"]
    missing_rank = _SPATIAL_RANK - len(windows)
    shape = (*shape[:2], *[1] * missing_rank, *shape[2:])
    *sources, output = [(*s[:2], *[0] * missing_rank, *s[2:]) for s in array_strides]
    sources = [sources[0], sources[-1]]

    every_axis = range(len(shape))
    indices = [tuple(int(axis == spatial) for axis in every_axis) for spatial in every_axis[2:]]
    planes = [(*strides[:2], *[0] * _SPATIAL_RANK) for strides in sources]
    layouts = [Layout(shape, strides) for strides in (*indices, *planes, output)]
    counts_padding = call.options.get("count_include_pad", False)
    axes = b""
    for axis, w in enumerate([*[_UNPOOLED] * missing_rank, *windows], 2):
        fields = w.length, w.size, w.stride, w.dilation, w.before, w.outputs
        axes += pack_longs(*(strides[axis] for strides in sources))
        axes += struct.pack("8i", *fields, *w.span(counts_padding))
    loop_nest = loops_over(shape, layouts).kept
    return create_map_geometry(runtime, kernel_name, loop_nest, _STRIDE_COUNT, axes)
