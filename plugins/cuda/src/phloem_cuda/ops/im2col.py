"""Convolution and its gradients as matrix products, with the matrices of csrc/im2col.cu.

Unlike cuDNN's, these take any padding and any size, and can return unrounded sums.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import cast

import phloem as ph
from phloem.plugin import Array, Call, DType, Layout, Shape, ceil_div, compute_dtype, round_up
from phloem_cuda.codegen.plan import (
    LaunchPlan,
    count_iterations,
    exceeds_index32,
    get_element_macros,
    make_flat_step,
    make_grid,
    pack_geometry,
)
from phloem_cuda.ops.matmul import make_matmul_kernel
from phloem_cuda.runtime import staging
from phloem_cuda.runtime.gpu import Gpu
from phloem_cuda.runtime.kernel import FormulaKernel
from phloem_cuda.runtime.launch import CompiledPlan

MAX_MATRIX_BYTES = 2**28
"""The size of the im2col matrices at one time, unless one channel or one window needs more."""
BLOCK_WINDOWS = 1024
"""The maximum number of windows that one product of the filter gradient sums over."""
VECTOR_WIDTH = 4
_ROW_ALIGNMENT = 8
"""Tensor cores need rows that start at multiples of this many elements."""
_Axis = tuple[int, int, int, int, int, int]
"""As in im2col.cu."""


class Im2colConvolution(ABC):
    """One of the three directions, on non-empty arrays that have `shapes` by role."""

    def __init__(self, call: Call, shapes: Mapping[str, Shape]) -> None:
        self.gpu, self.shapes = cast(Gpu, call.location), shapes
        self.dtype, self.real = call.dtype, compute_dtype(call.dtype)
        self.groups: int = call.options["groups"]
        self.filters, self.channels = shapes["w"][0] // self.groups, shapes["w"][1]
        self.taps, self.windows = prod(shapes["w"][2:]), shapes["y"][0] * prod(shapes["y"][2:])
        self.axes: list[_Axis] = [
            (x.length, x.size, x.outputs, x.stride, x.dilation, x.before)
            for x in call.options["windows"]
        ]
        self._prepare_kernels()

    @abstractmethod
    def _prepare_kernels(self) -> None: ...

    @abstractmethod
    def compute_result(self, a: Array, b: Array, out: Array, dtype: DType) -> Array:
        """The result, in `dtype` or wider: `out`, or an array to copy to it."""

    def _count_columns(self, matrix_count: int) -> int:
        """The columns of each of `matrix_count` matrices that share the windows."""
        return round_up(ceil_div(self.windows, matrix_count), _ROW_ALIGNMENT)

    def _compile_im2col(self, role: str, counts: Shape, col2im: bool = False) -> CompiledPlan:
        """The kernel for x or y, given the `counts` of groups, blocks, channels and columns."""
        images, planes, *lengths = self.shapes[role]
        axes = self.axes if role == "x" else [(n, 1, n, 1, 1, 0) for n in lengths]
        image_counts = (images, planes, planes // self.groups)
        return CompiledPlan(self.gpu, _plan_im2col(self.dtype, image_counts, axes, counts, col2im))

    def _choose_chunk(self, channel_bytes: int) -> tuple[int, int]:
        """How many groups to process at a time, and how many channels of each."""
        capacity = MAX_MATRIX_BYTES // channel_bytes
        groups = _find_divisor(self.groups, capacity // self.channels)
        return groups, _find_divisor(self.channels, capacity)

    def _iterate_chunks(self, groups: int, channels: int) -> Iterator[tuple[int, slice, slice]]:
        """Each chunk's first plane of x, its groups, and its columns in a matrix of filters."""
        starts = range(0, self.groups, groups), range(0, self.channels, channels)
        for group, channel in itertools.product(*starts):
            columns = slice(channel * self.taps, (channel + channels) * self.taps)
            yield group * self.channels + channel, slice(group, group + groups), columns

    def _view_as_matrices(self, w: Array) -> Array:
        shape = (self.groups, self.filters, self.channels * self.taps)
        return self.gpu.view(w, Layout.contiguous(shape))


class _Forward(Im2colConvolution):
    def _prepare_kernels(self) -> None:
        depth = self.channels * self.taps
        nbytes = self.groups * depth * self.windows * self.dtype.itemsize
        columns = self._count_columns(ceil_div(nbytes, MAX_MATRIX_BYTES))
        self._x_shape = (self.groups, depth, columns)
        self._im2col = self._compile_im2col("x", (self.groups, 1, self.channels, columns))
        self._matmul = make_matmul_kernel(
            self.gpu, self.dtype, (self.groups, self.filters, depth), self._x_shape
        )

    def compute_result(self, a: Array, b: Array, out: Array, dtype: DType) -> Array:
        gpu, columns = self.gpu, self._x_shape[-1]
        x, w = (staging.stage_input(gpu, operand, self.dtype) for operand in (a, b))
        x_matrices, length = gpu.empty(self._x_shape, self.dtype), round_up(self.windows, columns)
        y = gpu.empty((self.groups, self.filters, length), dtype)
        for first in range(0, length, columns):
            self._im2col.launch([x.data.ptr, x_matrices.data.ptr, 0, first])
            self._matmul(self._view_as_matrices(w), x_matrices, y[..., first : first + columns])
        image_stride, *strides = Layout.contiguous((out.shape[0], *out.shape[2:])).strides
        return gpu.view(y, Layout(out.shape, (image_stride, length, *strides), 0))


class _DataGradient(Im2colConvolution):
    def _prepare_kernels(self) -> None:
        columns = self._count_columns(1)
        self._chunk = groups, channels = self._choose_chunk(
            self.taps * columns * self.real.itemsize
        )
        self._dy_shape = (self.groups, self.filters, columns)
        self._dx_shape = (groups, channels * self.taps, columns)
        self._pack_dy = self._compile_im2col("y", (self.groups, 1, self.filters, columns))
        self._col2im = self._compile_im2col("x", (groups, 1, channels, columns), col2im=True)
        self._matmul = make_matmul_kernel(
            self.gpu, self.dtype, (*self._dx_shape[:2], self.filters), (groups, *self._dy_shape[1:])
        )

    def compute_result(self, a: Array, b: Array, out: Array, dtype: DType) -> Array:
        gpu = self.gpu
        w, dy = (staging.stage_input(gpu, operand, self.dtype) for operand in (a, b))
        dy_matrices = gpu.empty(self._dy_shape, self.dtype)
        dx_matrices = gpu.empty(self._dx_shape, self.real)
        dx = staging.stage_output(gpu, out, self.dtype)
        w_transposed = self._view_as_matrices(w).swapaxes(1, 2)
        self._pack_dy.launch([dy.data.ptr, dy_matrices.data.ptr, 0, 0])
        for plane, groups, rows in self._iterate_chunks(*self._chunk):
            self._matmul(w_transposed[groups, rows], dy_matrices[groups], dx_matrices)
            self._col2im.launch([dx.data.ptr, dx_matrices.data.ptr, plane, 0])
        return dx


class _FilterGradient(Im2colConvolution):
    def _prepare_kernels(self) -> None:
        blocks = ceil_div(self.windows, BLOCK_WINDOWS)
        columns = self._count_columns(blocks)
        row_bytes = columns * self.dtype.itemsize + self.filters * self.real.itemsize
        self._chunk = groups, channels = self._choose_chunk(self.taps * blocks * row_bytes)
        depth = channels * self.taps
        self._dy_shape = (self.groups, blocks, self.filters, columns)
        self._x_shape = (groups, blocks, depth, columns)
        self._partials_shape = (groups, blocks, self.filters, depth)
        self._pack_dy = self._compile_im2col("y", self._dy_shape)
        self._im2col = self._compile_im2col("x", (groups, blocks, channels, columns))
        self._matmul = make_matmul_kernel(
            self.gpu, self.dtype, (groups, *self._dy_shape[1:]), (groups, blocks, columns, depth)
        )
        options, sums_shape = {"axis": (1,), "keepdims": False}, (groups, self.filters, depth)
        self._sum = FormulaKernel(
            Call(ph.sum.op, self.real, (self._partials_shape,), options, sums_shape, self.gpu)
        )

    def compute_result(self, a: Array, b: Array, out: Array, dtype: DType) -> Array:
        gpu = self.gpu
        x, dy = (staging.stage_input(gpu, operand, self.dtype) for operand in (a, b))
        dy_matrices = gpu.empty(self._dy_shape, self.dtype)
        x_matrices = gpu.empty(self._x_shape, self.dtype)
        partials = gpu.empty(self._partials_shape, self.real)
        dw = staging.stage_output(gpu, out, self.real)
        self._pack_dy.launch([dy.data.ptr, dy_matrices.data.ptr, 0, 0])
        for plane, groups, columns in self._iterate_chunks(*self._chunk):
            self._im2col.launch([x.data.ptr, x_matrices.data.ptr, plane, 0])
            self._matmul(dy_matrices[groups], x_matrices.swapaxes(2, 3), partials)
            self._sum(partials, self._view_as_matrices(dw)[groups, :, columns])
        return dw


BY_RESULT_ROLE: dict[str, type[Im2colConvolution]] = {
    "y": _Forward,
    "x": _DataGradient,
    "w": _FilterGradient,
}


def _find_divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that is at most `limit`, or else 1."""
    return next((n for n in range(min(number, limit), 1, -1) if number % n == 0), 1)


def _plan_im2col(
    dtype: DType, image_counts: Shape, axes: Sequence[_Axis], counts: Shape, col2im: bool
) -> LaunchPlan:
    """`image_counts` has the number of images, of planes in an image, and of planes in a group."""
    (images, planes, planes_per_group), (groups, blocks, channels, columns) = image_counts, counts
    axes = [*[(1, 1, 1, 1, 1, 0)] * (3 - len(axes)), *axes]
    inputs, window, outputs, strides, *_ = zip(*axes, strict=True)
    vectors = make_grid(groups, blocks, channels, columns // VECTOR_WIDTH)
    windows, elements = make_grid(images, *outputs), make_grid(images, groups, channels, *inputs)
    extents = (n + before + m * step + size * gap for n, size, m, step, gap, before in axes)
    index64 = exceeds_index32(
        images * planes * prod(extents),
        prod(counts) * prod(window),
        count_iterations(windows) + blocks * columns,
    )
    macros = {"COL2IM": col2im, "WIDTH": VECTOR_WIDTH, "INDEX64": index64}
    thread_count = count_iterations(elements if col2im else vectors)
    step = make_flat_step("im2col.cu", thread_count, get_element_macros(dtype) | macros)
    grids = [vectors, windows, elements, *(make_grid(1, stride) for stride in strides)]
    fields = [planes, planes_per_group, columns, *itertools.chain(*axes)]
    return LaunchPlan((step,), "QQqq", pack_geometry(grids, fields, index64))
