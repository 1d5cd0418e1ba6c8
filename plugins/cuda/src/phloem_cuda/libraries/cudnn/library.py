"""The few functions of cuDNN that the plugin calls. CuPy has no binding for them."""

import ctypes
import sys
from ctypes import POINTER, c_double, c_float, c_int, c_size_t, c_uint, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from phloem_cuda.libraries.binding import Library, StatusError


class Constant(IntEnum):
    """The headers' constants, without the prefix "CUDNN_"."""

    DATA_FLOAT = 0
    DATA_DOUBLE = 1
    DATA_HALF = 2
    DATA_BFLOAT16 = 9
    TENSOR_NCHW = 0
    TENSOR_NHWC = 1
    PROPAGATE_NAN = 1
    ACTIVATION_SIGMOID = 0
    ACTIVATION_RELU = 1
    ACTIVATION_TANH = 2
    ACTIVATION_CLIPPED_RELU = 3
    ACTIVATION_ELU = 4
    SOFTMAX_ACCURATE = 1
    SOFTMAX_LOG = 2
    SOFTMAX_MODE_INSTANCE = 0
    SOFTMAX_MODE_CHANNEL = 1
    OP_TENSOR_ADD = 0
    OP_TENSOR_MUL = 1
    OP_TENSOR_MIN = 2
    OP_TENSOR_MAX = 3
    OP_TENSOR_SQRT = 4
    REDUCE_TENSOR_ADD = 0
    REDUCE_TENSOR_MUL = 1
    REDUCE_TENSOR_MIN = 2
    REDUCE_TENSOR_MAX = 3
    REDUCE_TENSOR_AMAX = 4
    REDUCE_TENSOR_AVG = 5
    REDUCE_TENSOR_NO_INDICES = 0
    POOLING_AVERAGE_COUNT_INCLUDE_PADDING = 1
    POOLING_AVERAGE_COUNT_EXCLUDE_PADDING = 2
    POOLING_MAX_DETERMINISTIC = 3
    LRN_CROSS_CHANNEL_DIM1 = 0
    CROSS_CORRELATION = 1
    TENSOR_OP_MATH = 1
    FMA_MATH = 3
    CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM = 0
    CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1
    CONVOLUTION_FWD_ALGO_GEMM = 2
    CONVOLUTION_FWD_ALGO_COUNT = 8
    CONVOLUTION_BWD_DATA_ALGO_1 = 1
    CONVOLUTION_BWD_FILTER_ALGO_1 = 1
    STATUS_NOT_SUPPORTED = 3000
    STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004


class AlgorithmEstimate(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t."""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


DATA_TYPES = {
    "bfloat16": Constant.DATA_BFLOAT16,
    "float16": Constant.DATA_HALF,
    "float32": Constant.DATA_FLOAT,
    "float64": Constant.DATA_DOUBLE,
}
_FILE = "libcudnn.so.9"
_DESCRIPTORS = (
    "Tensor", "Filter", "Activation", "OpTensor", "ReduceTensor", "Pooling", "LRN", "Convolution",
)  # fmt: skip
_KINDS = ("", *(f"{kind}Descriptor" for kind in _DESCRIPTORS))
_CONVOLUTIONS = ("ConvolutionForward", "ConvolutionBackwardData", "ConvolutionBackwardFilter")
_INTS, _SIZE = POINTER(c_int), POINTER(c_size_t)

_PROTOTYPES: dict[str, list[Any]] = {
    **{f"Create{kind}": [POINTER(c_void_p)] for kind in _KINDS},
    **{f"Destroy{kind}": [c_void_p] for kind in _KINDS},
    "SetStream": [c_void_p] * 2,
    "SetTensorNdDescriptor": [c_void_p, c_int, c_int, _INTS, _INTS],
    "SetFilterNdDescriptor": [c_void_p, c_int, c_int, c_int, _INTS],
    "SetActivationDescriptor": [c_void_p, c_int, c_int, c_double],
    "SetOpTensorDescriptor": [c_void_p] + [c_int] * 3,
    "SetReduceTensorDescriptor": [c_void_p] + [c_int] * 5,
    "SetPoolingNdDescriptor": [c_void_p] + [c_int] * 3 + [_INTS] * 3,
    "SetLRNDescriptor": [c_void_p, c_uint] + [c_double] * 3,
    "SetConvolutionNdDescriptor": [c_void_p, c_int] + [_INTS] * 3 + [c_int] * 2,
    "SetConvolutionMathType": [c_void_p, c_int],
    "SetConvolutionGroupCount": [c_void_p, c_int],
    "ActivationForward": [c_void_p] * 8,
    "ActivationBackward": [c_void_p] * 12,
    "SoftmaxForward": [c_void_p, c_int, c_int] + [c_void_p] * 6,
    "SoftmaxBackward": [c_void_p, c_int, c_int] + [c_void_p] * 8,
    "OpTensor": [c_void_p] * 11,
    "AddTensor": [c_void_p] * 7,
    "TransformTensor": [c_void_p] * 7,
    "GetReductionWorkspaceSize": [c_void_p] * 4 + [_SIZE],
    "ReduceTensor": [c_void_p] * 3 + [c_size_t, c_void_p, c_size_t] + [c_void_p] * 6,
    "PoolingForward": [c_void_p] * 8,
    "PoolingBackward": [c_void_p] * 12,
    "LRNCrossChannelForward": [c_void_p, c_void_p, c_int] + [c_void_p] * 6,
    "LRNCrossChannelBackward": [c_void_p, c_void_p, c_int] + [c_void_p] * 10,
    "GetConvolutionForwardAlgorithm_v7": [
        *[c_void_p] * 5,
        c_int,
        _INTS,
        POINTER(AlgorithmEstimate),
    ],
    **{f"Get{name}WorkspaceSize": [c_void_p] * 5 + [c_int, _SIZE] for name in _CONVOLUTIONS},
    **{
        name: [c_void_p] * 7 + [c_int, c_void_p, c_size_t] + [c_void_p] * 3
        for name in _CONVOLUTIONS
    },
}


class Cudnn(Library):
    """The cuDNN library."""

    name = "cuDNN"
    prototypes = _PROTOTYPES
    status_name_function = "cudnnGetErrorString"
    out_of_memory_status = Constant.STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED

    def find_path(self) -> str | None:
        """CuPy accepts versions of `cuda.pathfinder` from before 1.7, which cannot find cuDNN."""
        from cuda.pathfinder import __version__

        if tuple(map(int, __version__.split(".")[:2])) >= (1, 7):
            return super().find_path()
        wheels = (Path(directory, "nvidia/cudnn/lib", _FILE) for directory in sys.path)
        return str(next(filter(Path.exists, wheels), _FILE))

    def check_version(self, library: ctypes.CDLL) -> None:
        library.cudnnGetVersion.restype = c_size_t
        if library.cudnnGetVersion() // 10_000 != 9:
            raise RuntimeError(f"it has version {library.cudnnGetVersion()}, not 9")


CUDNN = Cudnn()


def is_unsupported(error: StatusError) -> bool:
    """Whether the status of `error` is in the category NOT_SUPPORTED."""
    return error.status // 1000 * 1000 == Constant.STATUS_NOT_SUPPORTED
