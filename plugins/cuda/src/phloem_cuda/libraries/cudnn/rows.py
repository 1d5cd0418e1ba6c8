"""cuDNN's softmax and reductions."""

import itertools
import math
from typing import Any

from phloem.plugin import Call, Decline, Kernel
from phloem_cuda.libraries.cudnn.context import MAX_AXES, CudnnContext, create_descriptor
from phloem_cuda.libraries.cudnn.library import CUDNN, Constant
from phloem_cuda.runtime import staging

MAX_COLUMN_LENGTH = 2**19
"""Along a leading axis cuDNN sums sequentially, which in float32 reaches errors of percents."""


def prepare_softmax(algorithm: Constant, call: Call) -> Kernel:
    """The kernel of a softmax, or of its gradient."""
    context, shape, axes = CudnnContext(call), call.result_shape, call.options["axis"]
    start, end = (axes[0], axes[-1] + 1) if axes else (len(shape), len(shape))
    if end - start != len(axes):
        raise Decline(f"takes only adjacent axes, not axis={axes}")
    outer, length, inner = map(math.prod, (shape[:start], shape[start:end], shape[end:]))
    if inner > 1 and length > MAX_COLUMN_LENGTH and call.dtype.itemsize < 8:
        raise Decline("sums more than 2**19 elements accurately only along the last axes")
    mode = Constant.SOFTMAX_MODE_INSTANCE if inner == 1 else Constant.SOFTMAX_MODE_CHANNEL
    tensor, operand_count = context.describe_tensor([outer, length, inner, 1]), len(call.shapes)
    name = "SoftmaxForward" if operand_count == 1 else "SoftmaxBackward"

    def run_kernel(*arguments: Any) -> None:
        inputs, out = arguments[:operand_count], arguments[-1]
        with context.stage_arrays(inputs, out, operand_count == 2) as (handle, *operands, result):
            tensors = [field for address in operands for field in (tensor, address)]
            arrays = (context.one, *tensors, context.zero, tensor, result)
            CUDNN.call_function(name, handle, algorithm, mode, *arrays)

    return run_kernel


def prepare_reduction(operation: Constant, call: Call) -> Kernel:
    """The kernel of a reduction, with adjacent reduced or kept axes merged."""
    context, shape, axes = CudnnContext(call), call.shapes[0] or (), call.options["axis"]
    nontrivial = [(axis in axes, length) for axis, length in enumerate(shape) if length != 1]
    merged_axes = [
        (reduced, math.prod(length for _, length in group))
        for reduced, group in itertools.groupby(nontrivial, lambda pair: pair[0])
    ]
    if len(merged_axes) > MAX_AXES:
        raise Decline(f"reduces arrays of at most {MAX_AXES} axes")
    if math.prod(shape[axis] for axis in axes) < 2:
        raise Decline("reduces only rows of two elements or more")
    source = context.describe_tensor([length for _, length in merged_axes])
    target = context.describe_tensor([1 if reduced else length for reduced, length in merged_axes])
    indices = (Constant.REDUCE_TENSOR_NO_INDICES, 0)
    descriptor = create_descriptor(
        "ReduceTensor", operation, context.compute_type, Constant.PROPAGATE_NAN, *indices
    )
    size = context.get_workspace_size("Reduction", descriptor, source, target)
    if size is None:
        raise Decline("does not support this reduction")

    def run_kernel(*arguments: Any) -> None:
        workspace = staging.allocate_workspace(context.gpu, size)
        with context.stage_arrays(arguments[:1], arguments[-1]) as (handle, x, result):
            arrays = (context.one, source, x, context.zero, target, result)
            CUDNN.call_function(
                "ReduceTensor", handle, descriptor, None, 0, workspace.data.ptr, size, *arrays
            )

    return run_kernel
