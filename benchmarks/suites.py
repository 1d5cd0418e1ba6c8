"""The suites: which cases are timed, and in which implementations."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import implementations, models, probes
from benchmarks.cuda import cases as cuda
from benchmarks.implementations import COPY, INTERFACES, PHLOEM_OUT, PHLOEM_TENSOR, PHLOEM_TORCH
from benchmarks.layers import cases as layers
from benchmarks.ops import cases as ops
from benchmarks.ops.catalog import OPS
from phloem.bench.case import Case, Implementation, Shape
from phloem.bench.implementations import DEFAULT_PEERS, NUMPY, PHLOEM, TORCH, TORCH_COMPILE
from phloem.bench.worker import Probe

K, M = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Suite:
    """A section of the report."""

    title: str
    create_cases: Callable[..., Iterable[Case]]
    """Takes one of `sizes`, or no argument if `sizes` is empty."""
    sizes: tuple[int, ...] = ()
    implementations: tuple[Implementation, ...] = (PHLOEM, *DEFAULT_PEERS, COPY)
    group: str = ""
    """The row of the overall table that has all of the cases. By default, each family's."""
    round_count: int = 3
    """The default for `--rounds`. With 0, nothing is timed."""
    budget_factor: float = 1
    probe: Probe | None = None
    restarts_workers: bool = False
    """Whether each case gets new processes."""

    @property
    def is_on_cpu(self) -> bool:
        """Whether it needs neither a GPU nor a cluster."""
        return self.implementations[0] in implementations.ON_CPU


def _generate_typical(size: int, op_names: Iterable[str] = ops.TYPICAL_OPS) -> Iterator[Case]:
    yield from ops.generate_typical(size, op_names)
    yield from layers.generate_typical(size)


def _generate_dtypes(size: int) -> Iterator[Case]:
    for dtype in ("float64", "float16", "bfloat16"):
        yield from (replace(case, dtypes=(dtype,)) for case in _generate_typical(size))


def _generate_new_shapes() -> Iterator[Case]:
    for op in ("relu", "add", "softmax"):
        yield Case("benchmarks.new_shapes", op, ((4, 5, 5),), layout="then new shapes")


def _generate_chunked(worker_mib: int, is_spanning: bool = False) -> Iterator[Case]:
    """The array is four times the memory of two workers, in chunks of 1/64 of one's."""
    chunk = (16, worker_mib * 256)
    grid = (1, 512) if is_spanning else (64, 8)
    shape = tuple(map(math.prod, zip(grid, chunk, strict=True)))
    for op in ("logsumexp", "softmax"):
        yield Case("benchmarks.chunked", op, (shape,), {"chunk": chunk, "worker_mib": worker_mib})


_CHUNKED = Suite(
    "Dask arrays larger than memory (the size is a worker's MiB)",
    _generate_chunked,
    (1024,),
    implementations.ON_DASK,
    "Dask",
    round_count=1,
)
_OTHER_INPUTS = "float64, 16-bit and strided"

SUITES = {
    "headline": Suite(
        "Elementwise ops and the softmax family",
        ops.generate_headline,
        (64 * K, 512 * K, 4 * M, 32 * M),
    ),
    "small": Suite(
        "Small calls",
        partial(_generate_typical, op_names=OPS),
        (100,),
        (PHLOEM, PHLOEM_TENSOR, PHLOEM_TORCH, *DEFAULT_PEERS),
        "Calls on about 100 elements",
    ),
    "new-shapes": Suite(
        "Small calls, each with a new shape",
        _generate_new_shapes,
        implementations=(PHLOEM, NUMPY, TORCH),
        group="Calls with a new shape",
    ),
    "interfaces": Suite(
        "Other interfaces (`out` and `plain` do not allocate the result)",
        ops.generate_typical,
        (100, 64 * K, 4 * M),
        (PHLOEM, *INTERFACES, TORCH),
        "Interfaces",
    ),
    "dtypes": Suite("Other dtypes", _generate_dtypes, (64 * K, 4 * M), group=_OTHER_INPUTS),
    "mixed": Suite(
        "Operands of two dtypes", ops.generate_mixed_dtypes, (64 * K, 4 * M), group="Mixed dtypes"
    ),
    "layouts": Suite(
        "Strided and broadcast operands", ops.generate_layouts, (64 * K, 4 * M), group=_OTHER_INPUTS
    ),
    "reductions": Suite("Reductions", layers.generate_reductions, (128 * K, 4 * M)),
    "pooling": Suite("Pooling", layers.generate_pooling, (128 * K, 4 * M)),
    "norms": Suite("Norms", layers.generate_norms, (128 * K, 4 * M)),
    "others": Suite("Selection, layout and training", layers.generate_others, (128 * K, 4 * M)),
    "fused": Suite(
        "Fused chains",
        layers.generate_chains,
        (64 * K, 4 * M),
        (PHLOEM, *DEFAULT_PEERS, TORCH_COMPILE, COPY),
    ),
    "convolution": Suite(
        "Convolution (the size is the batch)", layers.generate_convolutions, (1, 8)
    ),
    "matmul": Suite(
        "Matrix products (the size is the rows)", layers.generate_products, (1, 8, 256)
    ),
    "startup": Suite(
        "From process start to the first softmax",
        lambda: [Case("benchmarks.startup", "softmax", ((128, 1000),))],
        implementations=(PHLOEM, TORCH),
        group="Process start",
    ),
    "allocation": Suite(
        "Allocation with `out=`",
        ops.generate_headline,
        (64 * K, 4 * M),
        (PHLOEM_OUT,),
        round_count=0,
        probe=probes.measure_allocation,
    ),
    "models": Suite(
        "Models",
        models.CASES.copy,
        implementations=(PHLOEM, TORCH),
        group="Models",
        budget_factor=100,
        probe=probes.measure_peak_memory,
        restarts_workers=True,
    ),
    "chunked": _CHUNKED,
    "chunked-spanning": replace(
        _CHUNKED,
        title="Dask arrays whose rows span every chunk, so that Dask spills",
        create_cases=partial(_generate_chunked, is_spanning=True),
    ),
    "cuda-launch": Suite(
        "The host's time for a call on a GPU",
        cuda.LAUNCH_CASES.copy,
        implementations=implementations.ON_CUDA_HOST,
        group="CUDA launches",
    ),
    "cuda": Suite(
        "The device's time for a call on a GPU",
        cuda.generate_cases,
        implementations=implementations.ON_CUDA,
        group="CUDA",
    ),
}


def redraw_shapes(case: Case, seed: int) -> Case:
    """Return `case` with each length an odd number near it, to expose tuning for round ones."""
    # A layer's windows and batch, which are at most 8, and a convolution's channels are kept.
    max_kept_length = 0 if case.workload == ops.WORKLOAD else 8

    def redraw_shape(shape: Shape) -> Shape:
        return tuple(
            n
            if n <= max_kept_length
            else int(n * random.Random(f"{seed} {n}").uniform(0.8, 1.25)) | 1
            for n in shape
        )

    if case.op in ("pool", "sum_nd_strided"):  # whose lengths must divide
        return case
    shapes = tuple(map(redraw_shape, case.shapes))
    if case.family == "convolution":
        shapes = (case.shapes[0][:2] + shapes[0][2:], case.shapes[1])
    return replace(case, shapes=shapes)
