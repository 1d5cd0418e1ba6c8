"""cuDNN's convolution and its gradients: deterministic, with no TF32, Winograd or FFT.

The last two lose accuracy, and spread a NaN to results that do not depend on it.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

import phloem as ph
from phloem.plugin import Array, Call, Decline, DType, Kernel, KernelTable, Layout, Shape, inverse
from phloem_cuda.libraries.binding import Handle, StatusError
from phloem_cuda.libraries.cudnn.context import CudnnContext, create_descriptor, make_int_array
from phloem_cuda.libraries.cudnn.library import CUDNN, AlgorithmEstimate, Constant, is_unsupported
from phloem_cuda.runtime import staging

MAX_WORKSPACE_BYTES = 2**30
"""The limit on an algorithm's workspace, unless every algorithm needs more."""
_TENSOR_CORE_ALIGNMENT = 16


class Direction(NamedTuple):
    """The forward convolution, or one of its two gradients."""

    function: str
    roles: tuple[str, str, str]
    """Which of x, w and y the two operands and the result are, or are the gradient of."""
    algorithms: tuple[int, ...]
    """The deterministic algorithms that sum the products directly."""


_FORWARD_ALGORITHMS = (
    Constant.CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    Constant.CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
    Constant.CONVOLUTION_FWD_ALGO_GEMM,
)
DIRECTIONS = KernelTable(
    {
        ph.conv: Direction("ConvolutionForward", ("x", "w", "y"), _FORWARD_ALGORITHMS),
        ph.conv_grad_data: Direction(
            "ConvolutionBackwardData", ("w", "y", "x"), (Constant.CONVOLUTION_BWD_DATA_ALGO_1,)
        ),
        ph.conv_grad_filter: Direction(
            "ConvolutionBackwardFilter", ("x", "y", "w"), (Constant.CONVOLUTION_BWD_FILTER_ALGO_1,)
        ),
    }
)


def get_shapes_by_role(call: Call) -> dict[str, Shape]:
    """The shapes of x, w and y."""
    shapes = (*cast(Sequence[Shape], call.shapes[:2]), call.result_shape)
    return dict(zip(DIRECTIONS[call.op].roles, shapes, strict=True))


class Convolution:
    """A convolution whose `padding` is symmetric. Raises `Decline` if cuDNN cannot do it."""

    def __init__(
        self, call: Call, dtype: DType, shapes: Mapping[str, Shape], padding: Sequence[int]
    ) -> None:
        self.context = CudnnContext(call, dtype, _TENSOR_CORE_ALIGNMENT)
        self._get_plan = cache(partial(_ConvolutionPlan, self.context, call, shapes, padding))
        self._get_plan(channels_last=False)
        self._layout_index = 0 if call.op is ph.conv_grad_filter.op else 2
        """The argument whose layout cuDNN works in: the result, unless that is a filter."""
        self._supports_channels_last = True

    def run_call(self, *arrays: Array) -> None:
        """Compute the last of `arrays` from the other two."""
        array = arrays[self._layout_index]
        if self._supports_channels_last and staging.is_channels_last(array):
            axes = staging.get_channels_last_axes(array.ndim)
            try:
                plan = self._get_plan(channels_last=True)
                return plan.run_call(*(array.transpose(axes) for array in arrays))
            except (Decline, StatusError) as error:
                if isinstance(error, StatusError) and not is_unsupported(error):
                    raise
                self._supports_channels_last = False
        return self._get_plan(channels_last=False).run_call(*arrays)


class _ConvolutionPlan:
    """The descriptors and the algorithm for one memory format."""

    def __init__(
        self,
        context: CudnnContext,
        call: Call,
        shapes: Mapping[str, Shape],
        padding: Sequence[int],
        channels_last: bool,
    ) -> None:
        self._context, self._channels_last = context, channels_last
        self._function, roles, algorithms = DIRECTIONS[call.op]
        unit_axis = (1,) * (len(padding) == 1)  # cuDNN needs two spatial axes or three
        a, b, result = (
            self._describe_array(role, (*shapes[role][:2], *unit_axis, *shapes[role][2:]))
            for role in roles
        )
        stride, dilation = ((*unit_axis, *call.options[name]) for name in ("stride", "dilation"))
        arrays = map(make_int_array, ([0] * len(unit_axis) + [*padding], stride, dilation))
        fields = (len(stride), *arrays, Constant.CROSS_CORRELATION, context.compute_type)
        convolution = create_descriptor("Convolution", *fields, setter="ConvolutionNd")
        CUDNN.call_function("SetConvolutionGroupCount", convolution, call.options["groups"])
        self._descriptors = (a, b, convolution, result)
        self._set_math_type()
        if len(algorithms) > 1:
            algorithms = self._rank_forward_algorithms(algorithms)

        sizes = {
            algorithm: size
            for algorithm in algorithms
            if (size := context.get_workspace_size(self._function, *self._descriptors, algorithm))
            is not None
        }
        if not sizes:
            raise Decline(
                f"finds no deterministic algorithm in cuDNN for this {context.dtype} convolution"
            )
        self._algorithm = min(sizes, key=lambda key: max(sizes[key], MAX_WORKSPACE_BYTES))
        self._workspace_bytes = sizes[self._algorithm]

    def _describe_array(self, role: str, shape: Shape) -> Handle:
        rank = len(shape)
        axes = staging.get_channels_last_axes(rank) if self._channels_last else tuple(range(rank))
        strides = Layout.contiguous(tuple(shape[axis] for axis in axes)).strides
        tensor = self._context.describe_tensor(shape, [strides[axis] for axis in inverse(axes)])
        if role != "w":  # for a filter, it only declines what is too large
            return tensor
        layout = Constant.TENSOR_NHWC if self._channels_last else Constant.TENSOR_NCHW
        fields = (self._context.data_type, layout, rank, make_int_array(shape))
        return create_descriptor("Filter", *fields, setter="FilterNd")

    def _set_math_type(self) -> None:
        """Allow tensor cores only for 16-bit floats, which keeps TF32 off."""
        math = Constant.TENSOR_OP_MATH if self._context.dtype.itemsize == 2 else Constant.FMA_MATH
        CUDNN.call_function("SetConvolutionMathType", self._descriptors[2], math)

    def _rank_forward_algorithms(self, algorithms: Sequence[int]) -> tuple[int, ...]:
        """`algorithms`, with those that cuDNN's heuristic recommends first, in its order."""
        estimates = (AlgorithmEstimate * (2 * Constant.CONVOLUTION_FWD_ALGO_COUNT))()
        count = ctypes.c_int()
        try:
            with self._context.acquire_handle() as handle:
                arguments = (handle, *self._descriptors, len(estimates), count, estimates)
                CUDNN.call_function("GetConvolutionForwardAlgorithm_v7", *arguments)
        except StatusError as error:
            if not is_unsupported(error):
                raise
        self._set_math_type()  # which a search may have overwritten
        recommended = [
            x.algo for x in estimates[: count.value] if not x.status and x.algo in algorithms
        ]
        return tuple(dict.fromkeys([*recommended, *algorithms]))

    def run_call(self, a: Array, b: Array, out: Array) -> None:
        """Compute `out` from `a` and `b`, whose axes are in the order of the memory format."""
        context, (first, second, convolution, third) = self._context, self._descriptors
        workspace = staging.allocate_workspace(context.gpu, self._workspace_bytes)
        settings = (convolution, self._algorithm, workspace.data.ptr, self._workspace_bytes)
        with context.stage_arrays((a, b), out) as (handle, a, b, result):
            arguments = (context.one, first, a, second, b, *settings, context.zero, third, result)
            CUDNN.call_function(self._function, handle, *arguments)


def prepare_convolution(call: Call) -> Kernel:
    """The `cudnn` backend's kernel of a convolution, or of one of its gradients."""
    shapes, padding = get_shapes_by_role(call), call.options["padding"]
    if any(0 in shape for shape in shapes.values()):
        raise Decline("takes no empty arrays")
    if any(before != after for before, after in padding):
        raise Decline(f"takes only symmetric padding, not padding={padding}")
    convolution = Convolution(call, call.dtype, shapes, [before for before, _ in padding])
    if call.op is not ph.conv.op:
        return lambda *arguments: convolution.run_call(arguments[0], arguments[1], arguments[-1])

    context, (count, channels, *lengths) = convolution.context, call.result_shape
    gpu, one, requirements = context.gpu, context.one, (call.dtype, context.alignment)
    y_descriptor = context.describe_tensor((count, channels, 1, prod(lengths)))
    bias_descriptor = context.describe_tensor((1, channels, 1, 1))

    def run_kernel(x: Array, w: Array, bias: Any, *arguments: Any) -> None:
        out = arguments[-1]
        if call.shapes[2] is None:
            if bias == 0:
                return convolution.run_call(x, w, out)
            values, bias = np.full(channels, bias, call.dtype), gpu.empty((channels,), call.dtype)
            gpu.upload(values, bias)
        bias = staging.stage_input(gpu, bias, *requirements)
        result = staging.stage_output(gpu, out, *requirements)
        convolution.run_call(x, w, result)
        with context.acquire_handle() as handle:
            arrays = (one, bias_descriptor, bias.data.ptr, one, y_descriptor, result.data.ptr)
            CUDNN.call_function("AddTensor", handle, *arrays)
        return staging.copy_back(gpu, result, out)

    return run_kernel
