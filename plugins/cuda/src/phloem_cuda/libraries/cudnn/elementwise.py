"""cuDNN's activations, OpTensor and transform."""

import math
from typing import Any

import numpy as np

import phloem as ph
from phloem.plugin import Array, Call, Decline, DType, Kernel, Layout, compute_dtype, loops
from phloem_cuda.libraries.binding import Handle
from phloem_cuda.libraries.cudnn.context import MAX_AXES, CudnnContext, create_descriptor
from phloem_cuda.libraries.cudnn.library import CUDNN, Constant
from phloem_cuda.runtime import staging

_MAX_OP_TENSOR_AXES = 5


def _make_context(call: Call) -> CudnnContext:
    if None in call.shapes:
        raise Decline("takes arrays, not numbers, as operands")
    return CudnnContext(call)


def prepare_activation(mode: Constant, call: Call) -> Kernel:
    """The kernel of the activation `mode`, or of its gradient."""
    context, is_gradient = _make_context(call), len(call.shapes) == 2
    if len(set(call.shapes)) > 1:
        raise Decline(f"does not broadcast `dy` in a gradient, and the shapes are {call.shapes}")
    tensor = context.describe_tensor([math.prod(call.result_shape)])
    one, zero = context.one, context.zero
    descriptor = Handle(CUDNN, "ActivationDescriptor")

    def run_forward(handle: Handle, x: int, y: int) -> None:
        CUDNN.call_function(
            "ActivationForward", handle, descriptor, one, tensor, x, zero, tensor, y
        )

    def run_kernel(*arguments: Any) -> None:
        *operands, out = arguments
        scalar = operands.pop() if call.op.scalars else 0
        if call.op is ph.clipped_relu_grad.op:  # cuDNN's gradient is nonzero at the ceiling
            scalar = _get_value_below(scalar, call.dtype)
        if is_gradient and call.op.operands[0] == "x":  # cuDNN also needs the forward result
            operands.append(context.gpu.empty(out.shape, out.dtype))
        with context.stage_arrays(operands, out, is_gradient) as (handle, x, *rest, result):
            CUDNN.call_function(
                "SetActivationDescriptor", descriptor, mode, Constant.PROPAGATE_NAN, scalar
            )
            if not is_gradient:
                return run_forward(handle, x, result)
            dy, y = rest if rest[1:] else (rest[0], x)  # for an op that takes `y`, it serves as `x`
            if rest[1:]:
                run_forward(handle, x, y)
            arrays = (one, tensor, y, tensor, dy, tensor, x, zero, tensor, result)
            return CUDNN.call_function("ActivationBackward", handle, descriptor, *arrays)

    return run_kernel


@np.errstate(all="ignore")
def _get_value_below(number: float, dtype: DType) -> float:
    """The largest value of `dtype` that is less than `number` in the compute dtype."""
    limit = compute_dtype(dtype).type(number)
    nearest = dtype.type(limit)
    return float(nearest if nearest < limit else np.nextafter(nearest, dtype.type(-np.inf)))


def prepare_op_tensor(operation: Constant, call: Call) -> Kernel:
    """The kernel of an arithmetic op, through cudnnOpTensor."""
    context, size = _make_context(call), call.dtype.itemsize
    shapes = [shape or () for shape in (*call.shapes, call.result_shape)]
    loop_nest = loops(call, [[size * s for s in Layout.contiguous(x).strides] for x in shapes]).kept
    if len(loop_nest) > _MAX_OP_TENSOR_AXES:
        raise Decline(f"broadcasts over at most {_MAX_OP_TENSOR_AXES} axes")
    if math.prod(call.result_shape) not in map(math.prod, shapes[:-1]):
        raise Decline(f"broadcasts only one of the operands, and the shapes are {call.shapes}")
    *tensors, target = (
        context.describe_tensor([loop.length if loop.strides[i] else 1 for loop in loop_nest])
        for i in range(len(shapes))
    )
    first_broadcasts = math.prod(shapes[0]) != math.prod(call.result_shape)
    factors = (context.one, context.minus_one if call.op is ph.sub.op else context.one)
    descriptor = create_descriptor(
        "OpTensor", operation, context.compute_type, Constant.PROPAGATE_NAN
    )

    def run_kernel(*arguments: Any) -> None:
        *operands, out = arguments
        with context.stage_arrays(operands, out) as (handle, *addresses, result):
            terms = list(zip(factors, tensors, addresses, strict=False))
            if first_broadcasts or addresses[-1] == result:
                terms.reverse()  # only B may broadcast, and only A may alias the result
            arrays = (*terms[0], *terms[-1], context.zero, target, result)
            CUDNN.call_function("OpTensor", handle, descriptor, *arrays)

    return run_kernel


def prepare_transform(call: Call) -> Kernel:
    """A copy into C order, from any strides that cuDNN can describe."""
    context, shape = _make_context(call), call.result_shape
    if len(shape) > MAX_AXES:
        raise Decline(f"copies arrays of at most {MAX_AXES} axes")
    target = context.describe_tensor(shape)

    def run_kernel(x: Array, out: Array) -> None:
        if x.data.ptr % context.alignment or not _has_nested_strides(x):
            x = staging.stage_input(context.gpu, x, call.dtype, context.alignment)
        source = context.describe_tensor(
            shape, [stride // x.itemsize for stride in _normalize_strides(x)]
        )
        with context.stage_arrays([], out) as (handle, result):
            if x.data.ptr != result:
                arrays = (context.one, source, x.data.ptr, context.zero, target, result)
                CUDNN.call_function("TransformTensor", handle, *arrays)

    return run_kernel


def _normalize_strides(x: Array) -> list[int]:
    return [step if n > 1 else x.itemsize for n, step in zip(x.shape, x.strides, strict=True)]


def _has_nested_strides(x: Array) -> bool:
    """Whether all strides are positive and no axes interleave. cuDNN does not check that."""
    extent = x.itemsize
    for stride, length in sorted(zip(_normalize_strides(x), x.shape, strict=True)):
        if stride < extent and length > 1:
            return False
        extent = max(extent, stride * length)
    return bool(extent < 2**31 * x.itemsize)
