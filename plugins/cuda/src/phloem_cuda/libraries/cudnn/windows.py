"""cuDNN's pooling and LRN."""

import math
from collections.abc import Sequence
from typing import Any, cast

import phloem as ph
from phloem.plugin import Call, Decline, Kernel, Shape
from phloem_cuda.libraries.cudnn.context import CudnnContext, create_descriptor, make_int_array
from phloem_cuda.libraries.cudnn.library import CUDNN, Constant


def _make_kernel(
    context: CudnnContext,
    name: str,
    settings: Sequence[Any],
    x_shape: Shape,
    y_shape: Shape,
    gradient: bool,
) -> Kernel:
    """A kernel for `{name}Forward`, followed if `gradient` by `{name}Backward`, which needs `y`."""
    source, target = context.describe_tensor(x_shape), context.describe_tensor(y_shape)
    one, zero = context.one, context.zero

    def run_kernel(*arguments: Any) -> None:
        operands = [*arguments[: 1 + gradient]]
        if gradient:
            operands.append(context.gpu.empty(y_shape, context.dtype))
        with context.stage_arrays(operands, arguments[-1]) as (handle, x, *rest, result):
            dy, y = rest or (None, result)
            CUDNN.call_function(
                f"{name}Forward", handle, *settings, one, source, x, zero, target, y
            )
            if gradient:
                arrays = (one, target, y, target, dy, source, x, zero, source, result)
                CUDNN.call_function(f"{name}Backward", handle, *settings, *arrays)

    return run_kernel


def prepare_pooling(call: Call) -> Kernel:
    """The kernel of max or average pooling, or of its gradient."""
    options, gradient = call.options, len(call.shapes) == 2
    x_shape, y_shape = cast(Sequence[Shape], (*call.shapes, call.result_shape)[:2])
    window, stride, padding = (options[name] for name in ("window", "stride", "padding"))
    if set(options["dilation"]) != {1}:
        raise Decline(f"has no dilated pooling, and dilation={options['dilation']}")
    for length, outputs, extent, step, (before, after) in zip(
        x_shape[2:], y_shape[2:], window, stride, padding, strict=True
    ):
        if before != after or before >= extent:
            raise Decline(f"takes only symmetric padding below the window, not padding={padding}")
        if outputs != (length + 2 * before - extent) // step + 1:
            raise Decline("has no ceil_mode")
    if call.op in (ph.max_pool.op, ph.max_pool_grad.op):
        mode = Constant.POOLING_MAX_DETERMINISTIC
    elif options["count_include_pad"]:
        mode = Constant.POOLING_AVERAGE_COUNT_INCLUDE_PADDING
    else:
        mode = Constant.POOLING_AVERAGE_COUNT_EXCLUDE_PADDING
    unit_axis = (1,) * (len(window) == 1)  # cuDNN needs two spatial axes or three
    pads = [0] * len(unit_axis) + [before for before, _ in padding]
    fields = (
        len(pads),
        make_int_array((*unit_axis, *window)),
        make_int_array(pads),
        make_int_array((*unit_axis, *stride)),
    )
    descriptor = create_descriptor(
        "Pooling", mode, Constant.PROPAGATE_NAN, *fields, setter="PoolingNd"
    )
    x_shape, y_shape = ((*shape[:2], *unit_axis, *shape[2:]) for shape in (x_shape, y_shape))
    return _make_kernel(CudnnContext(call), "Pooling", [descriptor], x_shape, y_shape, gradient)


def prepare_lrn(call: Call) -> Kernel:
    """The kernel of `lrn`, or of its gradient."""
    size, alpha, beta, k = (call.options[name] for name in ("size", "alpha", "beta", "k"))
    if not (size <= 16 and k >= 1e-5 and beta >= 0.01):
        raise Decline("takes only a size up to 16, k >= 1e-5 and beta >= 0.01")
    count, channels, *rest = call.result_shape
    shape = (count, channels, 1, math.prod(rest))
    settings = [create_descriptor("LRN", size, alpha, beta, k), Constant.LRN_CROSS_CHANNEL_DIM1]
    return _make_kernel(
        CudnnContext(call), "LRNCrossChannel", settings, shape, shape, len(call.shapes) == 2
    )
