"""Launch plans: what to compile and launch for one call."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from phloem.plugin import DType, Loop, ceil_div, compute_dtype

VECTOR_BYTES = 16
"""The widest load and store."""
BLOCK_THREADS = 256
"""The block size of kernels whose threads are independent."""
INDEX32_LIMIT = 2**31 - 2**24
"""Indices and offsets below this fit in 32 bits, with a margin for a block to run past the end."""

Macros: TypeAlias = dict[str, int | str]


class Variant(NamedTuple):
    """One kernel: a template in csrc/, its macros, and the formula's C source if it takes one."""

    template: str
    macros: tuple[tuple[str, int | str], ...]
    formula: str = ""


class LaunchStep(NamedTuple):
    """One kernel launch."""

    variant: Variant
    blocks: int
    threads: tuple[int, int]
    shared_bytes: int = 0
    extra_geometry: bytes = b""
    """Fields that follow the plan's `geometry` in this launch."""


class LaunchPlan(NamedTuple):
    """Kernel launches that all take the same two structs, `Arguments` and `Geometry`."""

    steps: tuple[LaunchStep, ...]
    argument_format: str
    """The `struct` format of `Arguments`, without its last field, the workspace pointer."""
    geometry: bytes
    workspace_bytes: int = 0


def count_iterations(loop_nest: Iterable[Loop]) -> int:
    """The product of the loops' lengths."""
    return prod(loop.length for loop in loop_nest)


def make_grid(*lengths: int) -> tuple[Loop, ...]:
    """Loops with no strides: a `Grid` in loop_nest.cuh."""
    return tuple(Loop(length, ()) for length in lengths)


def get_element_macros(dtype: DType) -> Macros:
    """The macros that element.cuh requires."""
    return {"ELEMENT": dtype.name, "REAL": compute_dtype(dtype).name}


def make_flat_step(template: str, thread_count: int, macros: Mapping[str, int | str]) -> LaunchStep:
    """A one-dimensional launch of at least `thread_count` independent threads."""
    variant = Variant(template, (*macros.items(), ("THREADS", BLOCK_THREADS)))
    return LaunchStep(variant, max(ceil_div(thread_count, BLOCK_THREADS), 1), (BLOCK_THREADS, 1))


def get_vector_width(dtype: DType, length: int, addresses: Iterable[int]) -> int:
    """The widest aligned vector, in elements, for contiguous rows of `length` at `addresses`."""
    return gcd(VECTOR_BYTES, length * dtype.itemsize, *addresses) // dtype.itemsize


def vectorize_loops(loop_nest: Sequence[Loop], width: int) -> tuple[Loop, ...]:
    """`loop_nest`, with its innermost loop advancing `width` elements per iteration."""
    *outer, (length, strides) = loop_nest
    return (*outer, Loop(length // width, tuple(stride * width for stride in strides)))


def needs_index64(loop_nest: Sequence[Loop]) -> bool:
    """Whether the iteration count or an offset of `loop_nest` overflows 32-bit arithmetic."""
    extents = [[abs(stride) * loop.length for stride in loop.strides] for loop in loop_nest]
    size = prod(loop.length or 1 for loop in loop_nest)
    return exceeds_index32(size, *map(sum, zip(*extents, strict=True)))


def exceeds_index32(*sizes: int) -> bool:
    """Whether any of `sizes` overflows 32-bit index arithmetic."""
    return max(sizes) >= INDEX32_LIMIT


def pack_geometry(
    loop_nests: Iterable[Sequence[Loop]], extra_fields: Iterable[int], index64: bool
) -> bytes:
    """A struct of `LoopNest`s or `Grid`s (see loop_nest.cuh), followed by `extra_fields`."""
    bits = 64 if index64 else 32
    fields = []
    for loop_nest in loop_nests:
        fields.append(count_iterations(loop_nest))
        for length, strides in reversed(loop_nest):
            divisor = max(length, 1)
            shift = (divisor - 1).bit_length()
            magic = 2**bits * (2**shift - divisor) // divisor + 1  # Granlund and Montgomery, 1994
            fields += [length, magic, shift, *strides]
    fields += extra_fields
    return struct.pack(f"{len(fields)}{'Q' if index64 else 'I'}", *(x % 2**bits for x in fields))
