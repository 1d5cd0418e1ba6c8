"""The `cudnn` backend's kernel for each op."""

from collections.abc import Callable
from functools import partial

import phloem as ph
from phloem.plugin import Call, Kernel, KernelTable
from phloem_cuda.libraries.cudnn.convolution import DIRECTIONS, prepare_convolution
from phloem_cuda.libraries.cudnn.elementwise import (
    prepare_activation,
    prepare_op_tensor,
    prepare_transform,
)
from phloem_cuda.libraries.cudnn.library import Constant
from phloem_cuda.libraries.cudnn.rows import prepare_reduction, prepare_softmax
from phloem_cuda.libraries.cudnn.windows import prepare_lrn, prepare_pooling

KERNELS: KernelTable[Callable[[Call], Kernel]] = KernelTable(
    {
        (ph.sigmoid, ph.sigmoid_grad): partial(prepare_activation, Constant.ACTIVATION_SIGMOID),
        (ph.relu, ph.relu_grad): partial(prepare_activation, Constant.ACTIVATION_RELU),
        (ph.tanh, ph.tanh_grad): partial(prepare_activation, Constant.ACTIVATION_TANH),
        (ph.clipped_relu, ph.clipped_relu_grad): partial(
            prepare_activation, Constant.ACTIVATION_CLIPPED_RELU
        ),
        (ph.elu, ph.elu_grad): partial(prepare_activation, Constant.ACTIVATION_ELU),
        (ph.softmax, ph.softmax_grad): partial(prepare_softmax, Constant.SOFTMAX_ACCURATE),
        (ph.log_softmax, ph.log_softmax_grad): partial(prepare_softmax, Constant.SOFTMAX_LOG),
        (ph.max_pool, ph.max_pool_grad, ph.avg_pool, ph.avg_pool_grad): prepare_pooling,
        (ph.lrn, ph.lrn_grad): prepare_lrn,
        frozenset(DIRECTIONS): prepare_convolution,
        ph.contiguous: prepare_transform,
        (ph.add, ph.sub): partial(prepare_op_tensor, Constant.OP_TENSOR_ADD),
        ph.mul: partial(prepare_op_tensor, Constant.OP_TENSOR_MUL),
        ph.minimum: partial(prepare_op_tensor, Constant.OP_TENSOR_MIN),
        ph.maximum: partial(prepare_op_tensor, Constant.OP_TENSOR_MAX),
        ph.sqrt: partial(prepare_op_tensor, Constant.OP_TENSOR_SQRT),
        ph.sum: partial(prepare_reduction, Constant.REDUCE_TENSOR_ADD),
        ph.prod: partial(prepare_reduction, Constant.REDUCE_TENSOR_MUL),
        ph.min: partial(prepare_reduction, Constant.REDUCE_TENSOR_MIN),
        ph.max: partial(prepare_reduction, Constant.REDUCE_TENSOR_MAX),
        ph.absmax: partial(prepare_reduction, Constant.REDUCE_TENSOR_AMAX),
        ph.mean: partial(prepare_reduction, Constant.REDUCE_TENSOR_AVG),
    }
)
