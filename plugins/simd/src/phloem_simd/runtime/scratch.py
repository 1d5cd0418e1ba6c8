"""Scratch memory for tasks whose requirement is known only at launch.

A workspace is nearly always large enough. Otherwise the items are split into one chunk for each
thread, and each chunk gets a part of the call's scratch space.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from phloem.plugin import ceil_div, round_up
from phloem_simd.codegen.ir import I8, I64, Value
from phloem_simd.codegen.vectors import CACHE_LINE
from phloem_simd.runtime import workspace
from phloem_simd.runtime.cpu_limits import get_thread_count
from phloem_simd.runtime.task_abi import CompiledTask, Fields, Task

WORKSPACE_SCRATCH_BYTES = 3 << 20


@contextmanager
def acquire_scratch(task: Task) -> Iterator[Value]:
    """A block around a task's loop over items. Its memory starts on a cache line."""
    with workspace.acquire_workspace(task.code) as space:
        size, chunk = task.load_field("chunk_bytes"), task.first // task.load_field("chunk")
        part = (task.scratch.convert_to(I64) + chunk * size + (CACHE_LINE - 1)) & -CACHE_LINE
        yield (size == 0).select(
            space.allocate_array(I8, WORKSPACE_SCRATCH_BYTES), part.as_pointer(I8)
        )


def pack_launch(kernel: CompiledTask, fields: Fields, items: int, work: int, size: int) -> bytes:
    """As `CompiledTask.pack_launch`, for a task that needs `size` bytes of `acquire_scratch`."""
    if size <= WORKSPACE_SCRATCH_BYTES:
        return kernel.pack_launch(fields | {"chunk_bytes": 0, "chunk": 1}, items, work)
    size, chunk = round_up(size, CACHE_LINE), ceil_div(items, get_thread_count())
    fields = fields | {"chunk_bytes": size, "chunk": chunk}
    total = ceil_div(items, chunk) * size + CACHE_LINE
    return kernel.pack_launch(fields, items, work, scratch_bytes=total, grain=chunk)
