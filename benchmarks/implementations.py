"""The implementations that the suites add to those of `phloem.bench`."""

from dataclasses import replace

from phloem.bench.case import Implementation, Role
from phloem.bench.implementations import PEERS, PHLOEM

PHLOEM_TENSOR = replace(PHLOEM, variant="tensor")
PHLOEM_TORCH = replace(PHLOEM, variant="torch", requires=("torch",))
PHLOEM_OUT = replace(PHLOEM, variant="out")
PHLOEM_PLAIN = replace(PHLOEM, variant="plain")
INTERFACES = (PHLOEM_TENSOR, PHLOEM_TORCH, PHLOEM_OUT, PHLOEM_PLAIN)
COPY = Implementation("copy", Role.LIMIT, workload="benchmarks.memory_copy")

ON_CPU = (PHLOEM, *INTERFACES, *PEERS.values(), COPY)
"""Any of these may be asked to run a suite of the CPU."""


def _share_process(process: str, *names: str) -> tuple[Implementation, ...]:
    roles = {"phloem": Role.SUBJECT, "copy": Role.LIMIT}
    return tuple(
        Implementation(library, roles.get(library, Role.PEER), variant, shared_process=process)
        for library, _, variant in (name.partition(":") for name in names)
    )


# These share a GPU's memory or a cluster, and have no thread pool that could spin.
ON_CUDA = _share_process("cuda", "phloem", "torch", "torch.compile", "cudnn", "copy")
ON_CUDA_HOST = _share_process("cuda", "phloem", "phloem:tensor", "phloem:torch", "torch")
ON_DASK = _share_process("dask", "phloem", "dask.array", "tuned")
