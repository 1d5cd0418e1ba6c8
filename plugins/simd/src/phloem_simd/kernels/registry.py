"""Which module generates the kernels of which op.

Each module has `build_launch(call, strides)`, which returns a packed launch given the byte strides
of each array operand and output (for a formula, its `Loops`). It may also have
`prepare_kernel(call, backend)`, which raises `Decline`, returns a kernel of several steps, or
returns None to leave the call to `build_launch`.
"""

from functools import cache
from types import ModuleType

import phloem as ph
from phloem.plugin import COPY_OPS, KernelTable, Op
from phloem_simd.codegen.llvm_thread import import_uninterrupted

STRUCTURED_MODULES = KernelTable(
    {
        ph.argmax: "argmax",
        (ph.conv, ph.conv_grad_data, ph.conv_grad_filter): "convolution",
        COPY_OPS: "copy",
        (ph.dropout, ph.dropout_grad, ph.dropout_with_mask): "dropout",
        (ph.embedding, ph.embedding_grad, ph.take_along_axis, ph.take_along_axis_grad): "indexing",
        (ph.cross_entropy, ph.cross_entropy_grad): "loss",
        (ph.lrn, ph.lrn_grad): "lrn",
        ph.matmul: "matmul",
        (ph.max_pool, ph.max_pool_grad, ph.avg_pool, ph.avg_pool_grad): "pooling",
        (ph.max_pool_with_indices, ph.max_pool_grad_from_indices): "pooling",
    }
)


def get_kernel_module(op: Op) -> ModuleType:
    """The module for a formula or a key of `STRUCTURED_MODULES`, imported on first use."""
    if op.structured:
        return _import_kernel_module(STRUCTURED_MODULES[op])
    return _import_kernel_module("elementwise" if op.elementwise else "reduction")


@cache
def _import_kernel_module(name: str) -> ModuleType:
    return import_uninterrupted(f"phloem_simd.kernels.{name}")
