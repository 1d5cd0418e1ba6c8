"""What every cuDNN call needs: a handle on the current stream, descriptors and contiguous arrays.

A kernel owns its descriptors, so they are freed when the dispatcher's cache evicts it.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

from phloem.plugin import Array, Call, Decline, DType, Layout, compute_dtype
from phloem_cuda.libraries.binding import Handle, StatusError, get_scaling_factor
from phloem_cuda.libraries.cudnn.library import CUDNN, DATA_TYPES, is_unsupported
from phloem_cuda.runtime import staging
from phloem_cuda.runtime.gpu import Gpu

MAX_AXES = 8


@cache
def _get_handle(gpu: Gpu) -> Handle:
    """The GPU's one handle. The queue's lock serializes its use."""
    return Handle(CUDNN, "")


def make_int_array(values: Sequence[int]) -> Any:
    """`values` as a C array of int. Raises `Decline` if one does not fit."""
    if max(values) >= 2**31:
        raise Decline(f"takes only sizes and strides below 2**31, not {max(values)}")
    return (ctypes.c_int * len(values))(*values)


def create_descriptor(kind: str, *fields: Any, setter: str = "") -> Handle:
    """A `{kind}Descriptor`, initialized by `Set{setter or kind}Descriptor` with `fields`."""
    descriptor = Handle(CUDNN, f"{kind}Descriptor")
    CUDNN.call_function(f"Set{setter or kind}Descriptor", descriptor, *fields)
    return descriptor


class CudnnContext:
    """The GPU, dtype and alignment of one kernel's cuDNN calls."""

    def __init__(self, call: Call, dtype: DType | None = None, alignment: int = 4) -> None:
        """`dtype` overrides the call's. Even float16 arrays need an `alignment` of 4 bytes."""
        self.gpu, self.alignment = cast(Gpu, call.location), alignment
        self.dtype = call.dtype if dtype is None else dtype
        self.data_type = DATA_TYPES[self.dtype.name]
        self.compute_type = DATA_TYPES[compute_dtype(self.dtype).name]
        self.zero, self.one, self.minus_one = (
            get_scaling_factor(value, self.dtype) for value in (0, 1, -1)
        )

    def describe_tensor(self, shape: Sequence[int], strides: Sequence[int] = ()) -> Handle:
        """A descriptor of at least four axes. It is C-contiguous unless there are `strides`."""
        # An empty result is never computed, but cuDNN would reject its descriptor.
        lengths = (*[1] * (4 - len(shape)), *(length or 1 for length in shape))
        if math.prod(lengths) >= 2**31:
            raise Decline(f"takes fewer than 2**31 elements, not shape {tuple(shape)}")
        if strides:
            extent = max(length * stride for length, stride in zip(shape, strides, strict=True))
            strides = (*[extent] * (4 - len(shape)), *strides)
        strides = strides or Layout.contiguous(lengths).strides
        fields = (len(lengths), make_int_array(lengths), make_int_array(strides))
        return create_descriptor("Tensor", self.data_type, *fields, setter="TensorNd")

    @contextmanager
    def acquire_handle(self) -> Iterator[Handle]:
        """Lock the queue, and yield the handle, set to the current stream."""
        with self.gpu.queue.acquire_stream() as stream:
            handle = _get_handle(self.gpu)
            CUDNN.call_function("SetStream", handle, stream)
            yield handle

    def get_workspace_size(self, name: str, *arguments: Any) -> int | None:
        """The result of `Get{name}WorkspaceSize`, or None if the call is not supported."""
        size = ctypes.c_size_t()
        try:
            with self.acquire_handle() as handle:
                CUDNN.call_function(f"Get{name}WorkspaceSize", handle, *arguments, size)
        except StatusError as error:
            if not is_unsupported(error):
                raise
            return None
        return size.value

    @contextmanager
    def stage_arrays(
        self, operands: Sequence[Array], out: Array, gradient: bool = False
    ) -> Iterator[list[Any]]:
        """Yield the handle, then the address of each operand and of `out`, staged if necessary.

        cuDNN lets a `gradient` overwrite `dy`, but not the first operand.
        """
        gpu, requirements = self.gpu, (self.dtype, self.alignment)
        arrays = [staging.stage_input(gpu, operand, *requirements) for operand in operands]
        result = staging.stage_output(gpu, out, *requirements)
        if gradient and result.data.ptr == arrays[0].data.ptr:
            result = gpu.empty(out.shape, self.dtype)
        with self.acquire_handle() as handle:
            yield [handle, *(array.data.ptr for array in (*arrays, result))]
        staging.copy_back(gpu, result, out)
