"""Convolution through cuDNN, with the padding and the casts that it lacks done around it.

im2col is the fallback, where cuDNN is missing, has no deterministic algorithm, or would have to sum
more than `MAX_TERMS` terms.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from math import prod
from typing import Any, cast

import phloem as ph
from phloem.plugin import Array, Call, Decline, DType, Kernel, Layout, Shape, compute_dtype
from phloem_cuda.libraries.binding import StatusError
from phloem_cuda.libraries.cublas import CUBLAS
from phloem_cuda.libraries.cudnn.convolution import DIRECTIONS, Convolution, get_shapes_by_role
from phloem_cuda.libraries.cudnn.library import CUDNN, is_unsupported
from phloem_cuda.ops import im2col
from phloem_cuda.ops.matmul import MAX_TERMS
from phloem_cuda.runtime import staging
from phloem_cuda.runtime.gpu import Gpu
from phloem_cuda.runtime.kernel import FormulaKernel


def prepare_convolution(call: Call) -> Kernel:
    """The kernel of `conv` or of one of its gradients. Raises `Decline` if cuBLAS is missing."""
    CUBLAS.load_or_decline()
    get_kernel = cache(partial(_ConvolutionKernel, call))
    if call.op is not ph.conv.op:
        return get_kernel(unrounded=False)
    if call.shapes[2] is not None:
        return get_kernel(unrounded=True)
    return lambda *arguments: get_kernel(unrounded=arguments[2] != 0)(*arguments)


class _ConvolutionKernel:
    def __init__(self, call: Call, unrounded: bool) -> None:
        """If `unrounded`, 16-bit sums stay in float32, so that adding a bias rounds only once."""
        self._gpu, self._role = cast(Gpu, call.location), DIRECTIONS[call.op].roles[2]
        self._dtype = compute_dtype(call.dtype) if unrounded else call.dtype
        shapes = get_shapes_by_role(call)
        self._empty = any(0 in shape for shape in shapes.values())
        self._get_im2col = cache(partial(im2col.BY_RESULT_ROLE[self._role], call, shapes))
        self._cudnn = None
        if not self._empty and self._count_terms(call, shapes) <= MAX_TERMS:
            with suppress(Decline):
                CUDNN.load_or_decline()
                self._cudnn = _PaddedConvolution(call, self._dtype, shapes)

        shape = call.result_shape
        has_bias_array = self._role == "y" and call.shapes[2] is not None
        bias_shape = (shape[1], *[1] * len(shape[2:])) if has_bias_array else None
        self._bias_layout = bias_shape and Layout.contiguous(bias_shape)
        add = Call(ph.add.op, self._dtype, (shape, bias_shape), {}, shape, self._gpu)
        add.stored_dtypes = dict.fromkeys((1, 2), call.dtype)  # the bias and the output
        self._add_bias = FormulaKernel(add)

    def _count_terms(self, call: Call, shapes: Mapping[str, Shape]) -> int:
        (filters, channels, *window), (images, _, *outputs) = shapes["w"], shapes["y"]
        filters //= call.options["groups"]
        terms = {"y": (channels, *window), "x": (filters, *window), "w": (images, *outputs)}
        return prod(terms[self._role])

    def __call__(self, a: Array, b: Array, *arguments: Any) -> None:
        gpu, out = self._gpu, arguments[-1]
        bias: Any = arguments[0] if self._role == "y" else 0
        if self._bias_layout:
            bias = gpu.view(staging.stage_input(gpu, bias, bias.dtype), self._bias_layout)
        result = self._compute_unbiased(a, b, out)
        if self._bias_layout or bias != 0:
            self._add_bias(result, bias, out)
        else:
            staging.copy_back(gpu, result, out)

    def _compute_unbiased(self, a: Array, b: Array, out: Array) -> Array:
        """The result with no bias: `out`, or an array to copy to it."""
        if self._empty:
            self._gpu.fill_zeros(zeros := staging.stage_output(self._gpu, out, self._dtype))
            return zeros
        if cudnn := self._cudnn:
            try:
                return cudnn.compute_result(a, b, out)
            except StatusError as error:  # cuDNN can reject a call whose workspace it has sized
                if not is_unsupported(error):
                    raise
                self._cudnn = None
        return self._get_im2col().compute_result(a, b, out, self._dtype)


class _PaddedConvolution:
    """Gives cuDNN the symmetric part of the padding, up to a window's span, and stores the rest."""

    def __init__(self, call: Call, dtype: DType, shapes: Mapping[str, Shape]) -> None:
        self._gpu, self._dtype = cast(Gpu, call.location), dtype
        self._reads_x = DIRECTIONS[call.op].roles[0] == "x"
        padding, lengths, self._interior = [], [], [slice(None)] * 2
        for length, size, _, dilation, before, after, _ in call.options["windows"]:
            symmetric = min(before, after, (size - 1) * dilation)
            padding.append(symmetric)
            lengths.append(length + before + after - 2 * symmetric)
            self._interior.append(slice(before - symmetric, before - symmetric + length))
        padded = (*shapes["x"][:2], *lengths)
        self._padded_shape = None if padded == shapes["x"] else padded
        self._convolution = Convolution(call, dtype, {**shapes, "x": padded}, padding)

    def compute_result(self, a: Array, b: Array, out: Array) -> Array:
        gpu, dtype, interior = self._gpu, self._dtype, tuple(self._interior)
        if self._padded_shape and not self._reads_x:
            dx = staging.allocate_like(gpu, out, self._padded_shape, dtype)
            self._convolution.run_call(a, b, dx)
            return dx[interior]
        if self._padded_shape:
            gpu.fill_zeros(x := staging.allocate_like(gpu, a, self._padded_shape, dtype))
            gpu.assign(a, x[interior])
            a = x
        result = out if out.dtype == dtype else staging.allocate_like(gpu, out, out.shape, dtype)
        self._convolution.run_call(a, b, result)
        return result
