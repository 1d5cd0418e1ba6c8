"""Everything that a plugin may use, with `phloem.formula`, `.c`, `.philox` and the errors."""

from phloem._backends.call import Call
from phloem._backends.hookspecs import API_VERSION, hookimpl
from phloem._backends.interface import Backend, Decline, Kernel, Launch, Shortcut
from phloem._backends.selection import registered
from phloem._base.bounded_cache import BoundedCache, MemoryBudget, bounded_cache
from phloem._base.cores import get_core_count
from phloem._base.dtypes import FLOATS, DType, compute_dtype, is_float
from phloem._base.errors import DeclinedError
from phloem._base.float_mode import use_ieee_mode
from phloem._base.fork_safety import SETUP_LOCK
from phloem._base.int_math import ceil_div, next_power_of_two, round_up
from phloem._base.layout import Layout, inverse, memory_order
from phloem._base.shapes import Shape, reduced_shape
from phloem._device.host import HOST, Host
from phloem._device.location import Aliasing, Array, LazyLocation, Location, Memory
from phloem._device.overlap import get_byte_extent, get_overlap_range
from phloem._dispatch.adapters import HOST_ADAPTERS, DLPackAdapter, TensorAdapter
from phloem._dispatch.backward_rules import derive, vjp
from phloem._dispatch.op_definition import (
    Indices,
    Values,
    declare,
    decompose,
    define,
    gradient,
)
from phloem._lowering.copy_kernels import COPIES, COPY_OPS, DATA_MOVEMENT_OPS, copying_kernel
from phloem._lowering.kernel_table import KernelTable
from phloem._lowering.loop_nest import Loop, Loops, loops, loops_over, merged
from phloem._schema.op import Accuracy, Bounds, Kind, Op
from phloem._schema.options import get_option_signature
from phloem._schema.shape_rules import Axis
from phloem._schema.windows import Window
from phloem.formula import Role
from phloem.ops._cross_entropy import compute_row_loss, compute_row_loss_gradient

__all__ = [
    "COPY_OPS",
    "DATA_MOVEMENT_OPS",
    "KernelTable",
    "decompose",
    "get_core_count",
    "get_byte_extent",
    "get_overlap_range",
    "get_option_signature",
    "Launch",
    "BoundedCache",
    "MemoryBudget",
    "bounded_cache",
    "ceil_div",
    "next_power_of_two",
    "round_up",
    "API_VERSION",
    "COPIES",
    "FLOATS",
    "HOST",
    "HOST_ADAPTERS",
    "DLPackAdapter",
    "TensorAdapter",
    "SETUP_LOCK",
    "Accuracy",
    "Aliasing",
    "Array",
    "Axis",
    "Backend",
    "Bounds",
    "Call",
    "DType",
    "Decline",
    "DeclinedError",
    "Host",
    "Indices",
    "Kernel",
    "Kind",
    "Layout",
    "LazyLocation",
    "Location",
    "Loop",
    "Loops",
    "Memory",
    "Op",
    "Role",
    "Shape",
    "Shortcut",
    "Values",
    "Window",
    "compute_dtype",
    "compute_row_loss",
    "compute_row_loss_gradient",
    "copying_kernel",
    "declare",
    "define",
    "derive",
    "gradient",
    "hookimpl",
    "inverse",
    "is_float",
    "loops",
    "loops_over",
    "memory_order",
    "merged",
    "reduced_shape",
    "registered",
    "use_ieee_mode",
    "vjp",
]
