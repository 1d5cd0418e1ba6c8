"""The parts of a launch: packed arguments, the geometry for one set of strides, and binding."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyopencl as cl

from phloem.plugin import Loop, MemoryBudget, bounded_cache, ceil_div
from phloem_opencl.array import DeviceArray
from phloem_opencl.runtime import Runtime

GEOMETRY_BUDGET = MemoryBudget(16 << 20)
cache_geometry = bounded_cache(GEOMETRY_BUDGET, lambda _: 8192)
"""Memoises a function of strides. Each result holds at most two buffers, of about a page each."""


class Geometry(NamedTuple):
    """The part of a launch that depends only on shapes and strides."""

    kernel_name: str
    group_count: int
    arguments: tuple[Any, ...]
    """The kernel's trailing arguments."""


@dataclass(frozen=True, slots=True)
class BindableKernel:
    """A `Kernel` that compiles and allocates before it enqueues anything."""

    bind: Callable[..., Callable[[], None]]
    """Takes the `Kernel`'s arguments, and returns a function that only enqueues. Only its last
    launch writes to the outputs, so an exception cannot leave them half written."""

    def __call__(self, *arguments: Any) -> None:
        self.bind(*arguments)()


def chain_launches(launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
    """Return a function that enqueues `launches` in order."""

    def enqueue_all() -> None:
        for launch in launches:
            launch()

    return enqueue_all


def create_map_geometry(
    runtime: Runtime, kernel_name: str, loop_nest: Sequence[Loop], stride_count: int, *extra: bytes
) -> Geometry:
    """Assign one work-item to each iteration of `loop_nest`. `extra` arguments come last."""
    count = count_iterations(loop_nest)
    arguments = (upload_loop_nest(runtime, loop_nest, stride_count), pack_longs(count), *extra)
    return Geometry(kernel_name, ceil_div(count, runtime.group_size), arguments)


def upload_loop_nest(runtime: Runtime, loop_nest: Sequence[Loop], stride_count: int) -> cl.Buffer:
    """Convert `loop_nest` to a `LoopNest` of kernels/loop_nest.cl."""
    outermost, *inner = loop_nest or [Loop(1, (0,) * stride_count)]
    loops = [*reversed(inner), outermost._replace(length=0)]
    return runtime.upload_constant(b"".join(pack_longs(n, *strides) for n, strides in loops))


def count_iterations(loop_nest: Iterable[Loop]) -> int:
    """Return the product of the loops' trip counts."""
    return math.prod(loop.length for loop in loop_nest)


def pack_longs(*numbers: int) -> bytes:
    """Pack a kernel argument that is a `long`, or a struct of them."""
    return struct.pack(f"{len(numbers)}q", *numbers)


def pack_arrays(*arrays: DeviceArray) -> list[Any]:
    """Give each array two arguments: its buffer, and the offset of its element at index 0."""
    return [value for array in arrays for value in (array.buffer, pack_longs(array.layout.offset))]
