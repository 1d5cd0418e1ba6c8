"""cuBLAS's strided batched GEMM.

`cupy.matmul` is not used: it upcasts batches of float16, and makes its x_dtype choices for TF32 and
bfloat16.
"""

from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_int64, c_void_p
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

from cupy.cuda import runtime

from phloem.plugin import DType
from phloem_cuda.libraries.binding import Handle, Library, get_scaling_factor
from phloem_cuda.runtime.gpu import Gpu


class Constant(IntEnum):
    """The header's constants, without the prefix "CUBLAS_"."""

    OP_N = 0
    OP_T = 1
    COMPUTE_32F = 68
    COMPUTE_64F = 70
    GEMM_DEFAULT = -1
    MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
    STATUS_ALLOC_FAILED = 3


DATA_TYPES = {
    "bfloat16": runtime.CUDA_R_16BF,
    "float16": runtime.CUDA_R_16F,
    "float32": runtime.CUDA_R_32F,
    "float64": runtime.CUDA_R_64F,
}
_MATRIX_PARAMETERS = [c_void_p, c_int, c_int64, c_int64]
_PROTOTYPES: dict[str, list[Any]] = {
    "Create_v2": [POINTER(c_void_p)],
    "Destroy_v2": [c_void_p],
    "SetStream_v2": [c_void_p] * 2,
    "SetMathMode": [c_void_p, c_int],
    "GemmStridedBatchedEx_64": [
        c_void_p, c_int, c_int, c_int64, c_int64, c_int64,
        c_void_p, *_MATRIX_PARAMETERS, *_MATRIX_PARAMETERS,
        c_void_p, *_MATRIX_PARAMETERS, c_int64, c_int, c_int,
    ],
}  # fmt: skip


class Cublas(Library):
    """The cuBLAS library."""

    name = "cuBLAS"
    prototypes = _PROTOTYPES
    status_name_function = "cublasGetStatusName"
    out_of_memory_status = Constant.STATUS_ALLOC_FAILED


CUBLAS = Cublas()


class MatrixLayout(NamedTuple):
    """The layout of a batch of matrices, in elements."""

    column_major: bool
    leading_dimension: int
    """The stride between columns if `column_major`, and otherwise between rows."""
    batch_stride: int


class _CublasHandle(Handle):
    def __init__(self) -> None:
        super().__init__(CUBLAS, "_v2")
        self.stream = 0
        CUBLAS.call_function(
            "SetMathMode", self, Constant.MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
        )


@cache
def _get_handle(gpu: Gpu) -> _CublasHandle:
    """The GPU's one handle. The queue's lock serializes its use."""
    return _CublasHandle()


class Gemm:
    """C = A B for `count` matrices of each, or C += A B if `accumulate`.

    It is a `Launcher`. `dtypes` has the dtype of A and B, and that of C. `sizes` is (m, n, k).
    """

    def __init__(
        self,
        gpu: Gpu,
        dtypes: tuple[DType, DType],
        count: int,
        sizes: tuple[int, int, int],
        layouts: Sequence[MatrixLayout],
        accumulate: bool = False,
    ) -> None:
        (dtype, result), (rows, columns, depth), (a, b, c) = dtypes, sizes, layouts
        self._gpu, self._swapped = gpu, not c.column_major
        if self._swapped:  # cuBLAS's output is column-major, so it computes Cᵀ = Bᵀ Aᵀ
            a, b, rows, columns = b, a, columns, rows
        transposes = [
            Constant.OP_N if x.column_major == c.column_major else Constant.OP_T for x in (a, b)
        ]
        compute = Constant.COMPUTE_64F if dtype.itemsize == 8 else Constant.COMPUTE_32F
        first, second, third = (
            (DATA_TYPES[x_dtype.name], x.leading_dimension, x.batch_stride)
            for x, x_dtype in ((a, dtype), (b, dtype), (c, result))
        )
        self._fixed_arguments = (
            (*transposes, rows, columns, depth, get_scaling_factor(1, dtype)),
            first,
            (*second, get_scaling_factor(int(accumulate), dtype)),
            (*third, count, compute, Constant.GEMM_DEFAULT),
        )

    def bind_values(self, values: Sequence[float]) -> Callable[[], None]:
        """As in `Launcher`."""
        return partial(self.launch, values)

    def launch(self, values: Sequence[float]) -> None:
        """Enqueue the product, given the addresses of A, B and C."""
        a, b, c = values
        if self._swapped:
            a, b = b, a
        head, after_a, after_b, after_c = self._fixed_arguments
        with self._gpu.queue.acquire_stream() as stream:
            handle = _get_handle(self._gpu)
            if handle.stream != stream:
                CUBLAS.call_function("SetStream_v2", handle, stream)
                handle.stream = stream
            arguments = (*head, a, *after_a, b, *after_b, c, *after_c)
            CUBLAS.call_function("GemmStridedBatchedEx_64", handle, *arguments)
