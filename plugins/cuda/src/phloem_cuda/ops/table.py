"""The `cuda` backend's kernel for each op that has no formula or decomposition."""

from collections.abc import Callable

import phloem as ph
from phloem.plugin import Call, Kernel, KernelTable
from phloem_cuda.ops.argmax import prepare_argmax
from phloem_cuda.ops.convolution import prepare_convolution
from phloem_cuda.ops.dropout import DropoutKernel
from phloem_cuda.ops.indexing import GatherKernel, ScatterKernel
from phloem_cuda.ops.lrn import prepare_lrn
from phloem_cuda.ops.matmul import prepare_matmul
from phloem_cuda.ops.pooling import prepare_pooling

KERNELS: KernelTable[Callable[[Call], Kernel]] = KernelTable(
    {
        (ph.max_pool, ph.max_pool_grad, ph.avg_pool, ph.avg_pool_grad): prepare_pooling,
        (ph.lrn, ph.lrn_grad): prepare_lrn,
        (ph.dropout, ph.dropout_grad): DropoutKernel,
        (ph.conv, ph.conv_grad_data, ph.conv_grad_filter): prepare_convolution,
        (ph.embedding, ph.take_along_axis): GatherKernel,
        (ph.embedding_grad, ph.take_along_axis_grad): ScatterKernel,
        ph.matmul: prepare_matmul,
        ph.argmax: prepare_argmax,
    }
)
