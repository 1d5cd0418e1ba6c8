"""Matrix products through cuBLAS. An array is copied only if cuBLAS cannot take its strides."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import phloem as ph
from phloem.plugin import Array, Call, DType, Kernel, Layout, Shape, compute_dtype
from phloem_cuda.libraries.cublas import CUBLAS, Gemm, MatrixLayout
from phloem_cuda.runtime import staging
from phloem_cuda.runtime.gpu import Gpu
from phloem_cuda.runtime.kernel import DirectKernel
from phloem_cuda.runtime.launch import STEP_BYTES, Launcher

MAX_TERMS = 2**20
"""The longest sum in one library call. A longer float32 sum of similar terms could stop growing."""
Strides: TypeAlias = tuple[int, ...]


def prepare_matmul(call: Call) -> Kernel:
    """The kernel of `matmul`. Raises `Decline` if cuBLAS is missing."""
    CUBLAS.load_or_decline()
    return _MatmulKernel(call)


def make_matmul_kernel(gpu: Gpu, dtype: DType, a: Shape, b: Shape) -> Kernel:
    """The kernel for equal batches of shapes `a` and `b`. Its `out` may have the compute dtype."""
    return _MatmulKernel(Call(ph.matmul.op, dtype, (a, b), {}, (*a[:-1], b[-1]), gpu))


class _MatmulPlan(NamedTuple):
    chunks: list[tuple[Gemm, int, int]]
    """For each range of k, its GEMM and its byte offsets in A and B. Later chunks accumulate."""
    copies: dict[int, tuple[Shape, DType]]
    """By argument index, the staging arrays that replace A, B or the result."""


class _MatmulKernel(DirectKernel):
    def __call__(self, a: Array, b: Array, out: Array) -> None:
        gpu, arrays = self.gpu, [a, b, out]
        if not a.size:
            return gpu.fill_zeros(out)
        plan = self._get_plan(a, b, out)
        for index, (shape, dtype) in plan.copies.items():
            arrays[index] = gpu.empty(shape, dtype)
            if index < 2:
                gpu.assign((a, b)[index], arrays[index])
        a_address, b_address, c_address = (array.data.ptr for array in arrays)
        for gemm, a_offset, b_offset in plan.chunks:
            gemm.launch([a_address + a_offset, b_address + b_offset, c_address])
        return staging.copy_back(gpu, arrays[2], out)

    def get_launcher(self, values: Sequence[Any]) -> Launcher | None:
        if not values[0].size:
            return None
        chunks, copies = self._get_plan(*values)
        return None if copies or chunks[1:] else chunks[0][0]

    def _get_plan(self, a: Array, b: Array, out: Array) -> _MatmulPlan:
        key = (out.dtype, a.strides, b.strides, out.strides)
        plan: _MatmulPlan | None = self._plans.get(key)
        if plan is None:
            plan = _plan_matmul(self.call, *key)
            self._plans.put(key, plan, STEP_BYTES * len(plan.chunks))
        return plan


def _plan_matmul(call: Call, out_dtype: DType, *byte_strides: Strides) -> _MatmulPlan:
    a_shape, b_shape = cast(Sequence[Shape], call.shapes)
    has_rows, has_columns = len(a_shape) > 1, len(b_shape) > 1
    batch = call.result_shape[: len(call.result_shape) - has_rows - has_columns]
    m, n, k = a_shape[-2] if has_rows else 1, b_shape[-1] if has_columns else 1, a_shape[-1]
    arrays = (
        _MatrixBatch(a_shape, has_rows, True),
        _MatrixBatch(b_shape, True, has_columns),
        _MatrixBatch(call.result_shape, has_rows, has_columns),
    )
    c_dtype = compute_dtype(call.dtype) if k > MAX_TERMS else out_dtype  # so that it rounds once

    layouts: list[Any] = []
    copies = {}
    for index, (array, strides) in enumerate(zip(arrays, byte_strides, strict=True)):
        stored, needed = (out_dtype, c_dtype) if index == 2 else (call.dtype, call.dtype)
        layout = array.get_layout(batch, tuple(stride // stored.itemsize for stride in strides))
        if layout is None or stored != needed:
            if not array.get_contiguous_layout(batch):  # it broadcasts over part of the batch
                array = array._replace(shape=(*batch, *array.shape[-2:]))
            copies[index], layout = (array.shape, needed), array.get_contiguous_layout(batch)
        layouts.append(layout)

    # A batch times one matrix is a single GEMM, if all rows of the batch are evenly spaced.
    count, (a, b, c) = math.prod(batch), layouts
    if math.prod(b_shape[:-2]) == 1 and all(
        not x.column_major and x.batch_stride == m * x.leading_dimension for x in (a, c)
    ):
        m, count = m * count, 1
    a_step = call.dtype.itemsize * (a.leading_dimension if a.column_major else 1)
    b_step = call.dtype.itemsize * (1 if b.column_major else b.leading_dimension)
    chunks = []
    for start in range(0, k, MAX_TERMS):
        sizes, dtypes = (m, n, min(MAX_TERMS, k - start)), (call.dtype, c_dtype)
        gemm = Gemm(cast(Gpu, call.location), dtypes, count, sizes, layouts, accumulate=start > 0)
        chunks.append((gemm, start * a_step, start * b_step))
    return _MatmulPlan(chunks, copies)


class _MatrixBatch(NamedTuple):
    """A batch of matrices, whose shape may lack the axis of rows or of columns."""

    shape: Shape
    has_rows: bool
    has_columns: bool

    def get_contiguous_layout(self, batch: Shape) -> MatrixLayout | None:
        return self.get_layout(batch, Layout.contiguous(self.shape).strides)

    def get_layout(self, batch: Shape, strides: Strides) -> MatrixLayout | None:
        """The layout in cuBLAS's terms, or None if those cannot express `strides`."""
        axes = [(n, step if n > 1 else 0) for n, step in zip(self.shape, strides, strict=True)]
        columns, column_stride = axes.pop() if self.has_columns else (1, 0)
        rows, row_stride = axes.pop() if self.has_rows else (1, 0)
        steps = [0] * (len(batch) - len(axes)) + [step for _, step in axes]
        loops = [(n, step) for n, step in zip(batch, steps, strict=True) if n > 1]
        batch_stride = loops[-1][1] if loops else 0
        uniform = Layout.contiguous(tuple(n for n, _ in loops)).strides
        if batch_stride < 0 or [batch_stride * x for x in uniform] != [step for _, step in loops]:
            return None
        if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
            return MatrixLayout(False, row_stride or columns, batch_stride)
        if (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1):
            return MatrixLayout(True, column_stride or rows, batch_stride)
        return None
