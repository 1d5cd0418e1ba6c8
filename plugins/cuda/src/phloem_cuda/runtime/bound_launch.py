"""Bound launches: a kernel together with its arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from phloem.plugin import Kernel, Launch
from phloem_cuda.runtime.gpu import Gpu, get_gpus
from phloem_cuda.runtime.kernel import DirectKernel, get_addresses


def bind_kernel(kernel: Kernel, arguments: Sequence[Any]) -> Launch:
    """`Backend.bind`. The launch is atomic if `kernel` takes `arguments` with no staging copies."""
    if isinstance(kernel, DirectKernel):
        values = kernel.select_values(arguments)
        if (launcher := kernel.get_launcher(values)) is not None:
            enqueue = launcher.bind_values(get_addresses(values))
            return Launch(partial(_run_tracked, kernel.gpu, enqueue, arguments), True)
    gpu = get_gpus()[arguments[-1].data.device_id]
    return Launch(partial(_run_tracked, gpu, partial(kernel, *arguments), arguments))


def _run_tracked(gpu: Gpu, enqueue: Callable[[], object], arguments: Sequence[Any]) -> None:
    enqueue()
    if gpu.queue.is_multi_stream:
        gpu.lifetimes.record_use(arguments)
