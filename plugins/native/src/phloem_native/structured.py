"""The kernels of structured ops. Each takes the `Call`, operands, scalars and outputs."""

from collections.abc import Callable
from typing import Any

import phloem as ph
from phloem.plugin import Call, Kernel, KernelTable
from phloem_native import indexing, linear, normalisation, pooling, training

KERNELS: KernelTable[Callable[..., None]] = KernelTable(
    {
        ph.argmax: indexing.compute_argmax,
        ph.embedding: indexing.compute_embedding,
        ph.embedding_grad: indexing.compute_embedding_grad,
        ph.take_along_axis: indexing.compute_take_along_axis,
        ph.take_along_axis_grad: indexing.compute_take_along_axis_grad,
        ph.matmul: linear.compute_matmul,
        ph.conv: linear.compute_conv,
        ph.conv_grad_data: linear.compute_conv_grad_data,
        ph.conv_grad_filter: linear.compute_conv_grad_filter,
        ph.lrn: normalisation.compute_lrn,
        ph.lrn_grad: normalisation.compute_lrn_grad,
        ph.max_pool: pooling.compute_max_pool,
        ph.max_pool_grad: pooling.compute_max_pool_grad,
        ph.max_pool_with_indices: pooling.compute_max_pool_with_indices,
        ph.max_pool_grad_from_indices: pooling.compute_max_pool_grad_from_indices,
        ph.avg_pool: pooling.compute_avg_pool,
        ph.avg_pool_grad: pooling.compute_avg_pool_grad,
        ph.pool: pooling.compute_pool,
        ph.dropout: training.compute_dropout,
        ph.dropout_grad: training.compute_dropout,
        ph.dropout_with_mask: training.compute_dropout,
    }
)
SINGLE_WRITE_OPS = frozenset({ph.argmax.op, ph.matmul.op, ph.take_along_axis.op})
"""Their kernels write `out` in one NumPy call, after every allocation."""


def prepare_kernel(call: Call) -> Kernel:
    """Adapt the op's entry in `KERNELS` to the `Kernel` signature."""
    function, input_count = KERNELS[call.op], len(call.shapes) + len(call.op.scalars)
    output_count = len(call.op.outputs)

    def run_kernel(*arguments: Any) -> None:
        function(call, *arguments[:input_count], *arguments[-output_count:])

    return run_kernel
