"""Emulations of those functions of cuDNN and cuBLAS that need a GPU.

The real cuDNN makes the descriptors and reads them back. Each other call is checked against its
prototype and recorded. Convolutions and matrix products, which `cuda` depends on, are also
computed, from the call's arguments alone.
"""

import ctypes
from ctypes import byref, c_double, c_int, c_uint

import ml_dtypes
import numpy as np

from phloem_cuda.libraries.binding import Library, StatusError
from phloem_cuda.libraries.cudnn.library import CUDNN
from tests.cuda.emulator import headers

CUDNN_DTYPES = {0: "float32", 1: "float64", 2: "float16", 9: ml_dtypes.bfloat16}
CUBLAS_DTYPES = {0: "float32", 1: "float64", 2: "float16", 14: ml_dtypes.bfloat16}
WORKSPACE = 96
call_real_function = Library.call_function


class EmulatedLibraries:
    def __init__(self):
        self.calls = []
        """Each call as a dict, keyed by the header's parameter names."""
        self.supports = lambda call: True
        self.ranking = [6, 1, 0]
        """The forward algorithms that the heuristic recommends. 6 is Winograd."""

    def call_function(self, library, name, *arguments):
        if name.endswith("Descriptor") or name.startswith("SetConvolution"):
            return call_real_function(library, name, *arguments)
        if name.startswith("Destroy"):
            return None
        call = {"name": name}
        declared = headers.parse_parameters(library, name)
        for ctype, (kind, parameter), value in zip(
            library.prototypes[name], declared, arguments, strict=True
        ):
            ctype.from_param(value)
            if kind.endswith("Descriptor_t"):
                value = read_descriptor(
                    kind.removeprefix("cudnn").removesuffix("Descriptor_t"), value
                )
            elif parameter.startswith(("alpha", "beta")):
                value = (type(value.contents), value.contents.value)
            elif parameter == "sizeInBytes":
                value.value = WORKSPACE
            call[parameter] = value
        if not self.supports(call):
            error = StatusError("not supported")
            error.status = headers.parse_constant(CUDNN, "STATUS_NOT_SUPPORTED_DATA_TYPE")
            raise error
        self.calls.append(call)
        if name == "GetConvolutionForwardAlgorithm_v7":
            call["returnedAlgoCount"].value = len(self.ranking)
            for estimate, algorithm in zip(call["perfResults"], self.ranking, strict=False):
                estimate.algo = algorithm
            call_real_function(library, "SetConvolutionMathType", arguments[3], 0)  # allows TF32
        with np.errstate(all="ignore"):
            return COMPUTED.get(name, id)(call)


def query_descriptor(function, descriptor, *fields):
    """The fields that a getter fills. An int in `fields` is an input, and is not returned."""
    arguments = [
        field if isinstance(field, int | ctypes.Array) else byref(field) for field in fields
    ]
    assert getattr(CUDNN.load_library(), f"cudnnGet{function}")(descriptor, *arguments) == 0
    return tuple(
        field[:] if isinstance(field, ctypes.Array) else field.value
        for field in fields
        if not isinstance(field, int)
    )


def read_descriptor(kind, descriptor):
    a, b, c, d, e = (c_int() for _ in range(5))
    arrays = [(c_int * 8)() for _ in range(3)]
    if kind == "Tensor":
        code, rank, shape, strides = query_descriptor(
            "TensorNdDescriptor", descriptor, 8, a, b, *arrays[:2]
        )
        return code, shape[:rank], strides[:rank]
    if kind == "Filter":
        code, layout, rank, shape = query_descriptor(
            "FilterNdDescriptor", descriptor, 8, a, b, c, arrays[0]
        )
        count, channels, *window = shape = shape[:rank]
        if layout == headers.parse_constant(CUDNN, "TENSOR_NHWC"):
            array = np.moveaxis(np.empty((count, *window, channels), "uint8"), -1, 1)
        else:
            assert layout == headers.parse_constant(CUDNN, "TENSOR_NCHW")
            array = np.empty(shape, "uint8")
        return code, shape, list(array.strides)
    if kind == "Pooling":
        mode, nan, rank, *lists = query_descriptor(
            "PoolingNdDescriptor", descriptor, 3, a, b, c, *arrays
        )
        return mode, nan, *(array[:rank] for array in lists)
    if kind == "Convolution":
        rank, *lists, mode, code = query_descriptor(
            "ConvolutionNdDescriptor", descriptor, 6, a, *arrays, b, c
        )
        math = query_descriptor("ConvolutionMathType", descriptor, d)
        groups = query_descriptor("ConvolutionGroupCount", descriptor, e)
        return *(array[:rank] for array in lists), mode, code, *math, *groups
    fields = {
        "Activation": (a, b, c_double()),
        "OpTensor": (a, b, c),
        "ReduceTensor": (a, b, c, d, e),
        "LRN": (c_uint(), c_double(), c_double(), c_double()),
    }
    return query_descriptor(f"{kind}Descriptor", descriptor, *fields[kind])


def view_memory(address, dtype, shape, strides):
    size = np.dtype(dtype).itemsize
    length = size * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
    buffer = (ctypes.c_char * length).from_address(address)
    return np.ndarray(shape, dtype, buffer, 0, [size * step for step in strides])


def compute_convolution(call):
    """Any of the three directions. The result is the array whose parameter comes last."""
    padding, stride, dilation, mode, _, _, groups = call["convDesc"]
    assert mode == headers.parse_constant(CUDNN, "CROSS_CORRELATION")
    assert (call["alpha"][1], call["beta"][1], call["workSpaceSizeInBytes"]) == (1, 0, WORKSPACE)
    arrays = {}
    for name in call:
        if f"{name}Desc" in call:
            code, *layout = call[f"{name}Desc"]
            arrays[result_role := name[-1]] = view_memory(call[name], CUDNN_DTYPES[code], *layout)
    result = arrays[result_role]
    assert sum(np.may_share_memory(result, array) for array in arrays.values()) == 1
    x, w, y = (arrays[role].astype("float64") for role in "xwy")
    {"x": x, "w": w, "y": y}[result_role][...] = 0
    interior = [slice(p, p + n) for p, n in zip(padding, x.shape[2:], strict=True)]
    x = np.pad(x, [(0, 0)] * 2 + [(p, p) for p in padding])
    x, y = (array.reshape(len(array), groups, -1, *array.shape[2:]) for array in (x, y))
    w = w.reshape(groups, -1, *w.shape[1:])
    ends = x.shape[3:] - (np.array(w.shape[3:]) - 1) * dilation
    for tap in np.ndindex(w.shape[3:]):
        starts = np.multiply(tap, dilation)
        inputs, weights = x[..., *map(slice, starts, starts + ends, stride)], w[..., *tap]
        if result_role == "y":
            y += np.einsum("ngc...,gkc->ngk...", inputs, weights)
        elif result_role == "x":
            inputs += np.einsum("ngk...,gkc->ngc...", y, weights)
        else:
            flat = [array.reshape(*array.shape[:3], -1) for array in (inputs, y)]
            weights += np.einsum("ngcp,ngkp->gkc", *flat)
    result[...] = {"x": x[..., *interior], "w": w, "y": y}[result_role].reshape(result.shape)


def compute_gemm(call):
    def view_matrices(name, rows, columns, transposed=False):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        leading = call[f"ld{name.lower()}"]
        assert leading >= rows > 0
        shape, strides = (call["batchCount"], rows, columns), (call[f"stride{name}"], 1, leading)
        array = view_memory(call[name], CUBLAS_DTYPES[call[f"{name}type"]], shape, strides)
        return array.mT if transposed else array

    m, n, k = call["m"], call["n"], call["k"]
    a, b = view_matrices("A", m, k, call["transa"]), view_matrices("B", k, n, call["transb"])
    result = view_matrices("C", m, n)
    assert (call["alpha"][1], call["beta"][1]) in ((1, 0), (1, 1))
    assert not (np.shares_memory(result, a) or np.shares_memory(result, b))
    result[...] = a.astype("float64") @ b.astype("float64") + (result if call["beta"][1] else 0)


COMPUTED = {
    "ConvolutionForward": compute_convolution,
    "ConvolutionBackwardData": compute_convolution,
    "ConvolutionBackwardFilter": compute_convolution,
    "GemmStridedBatchedEx_64": compute_gemm,
}
