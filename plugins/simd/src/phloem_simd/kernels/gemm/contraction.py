"""A tensor contraction as loop nests, and the class of layouts that one kernel serves."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from phloem.plugin import Loop, merged
from phloem_simd.codegen.vectors import Format, StrideKind

LHS, RHS, OUT, BIAS, COORDINATES = range(5)
"""Indices into a loop's strides: four arrays, and then one coordinate for each padded axis."""
MAX_PADDED_AXES = 3
STRIDE_COUNT = COORDINATES + MAX_PADDED_AXES
AXPY_ACCUMULATORS = 4
"""Vector accumulators of the axpy method: one for each of several rows, or several for one row."""

LoopNest: TypeAlias = list[Loop]
"""Loops, outermost first."""


def make_loop(length: int, strides: dict[int, int]) -> Loop:
    """Return a loop of `length` iterations. Entries that `strides` omits are 0."""
    return Loop(length, tuple([strides.get(key, 0) for key in range(STRIDE_COUNT)]))


class Contraction(NamedTuple):
    """`out = bias + sum(lhs * rhs)` at each index of `output_loops`, over `reduction_loops`."""

    format: Format
    output_loops: LoopNest
    reduction_loops: LoopNest
    arguments: tuple[int, int] = (0, 1)
    """The positions of LHS and RHS among the op's arguments. A bias is at position 2."""
    bias: Literal["number", "array"] | None = None
    origin: tuple[int, ...] = (0,) * STRIDE_COUNT
    """Each offset and coordinate at the first iteration."""
    limits: tuple[int, ...] = ()
    """`padded_operand` reads as zero wherever a coordinate is outside `range(limit)`."""
    padded_operand: int = RHS
    skips_padding: bool = False
    """Whether padding adds no term, which differs from a zero factor next to an infinity or NaN."""

    def swap_operands(self) -> "Contraction":
        """Return the equivalent contraction with LHS and RHS exchanged."""
        return self._replace(
            output_loops=swap_operand_strides(self.output_loops),
            reduction_loops=swap_operand_strides(self.reduction_loops),
            arguments=(self.arguments[1], self.arguments[0]),
            origin=_swap_lhs_rhs(self.origin),
            padded_operand=LHS + RHS - self.padded_operand,
        )


class Variant(NamedTuple):
    """What a kernel is specialised on. Its nests are batch, rows (M), columns (N) and depth (K)."""

    format: Format
    method: Literal["packed", "axpy", "dot"]
    vector_nests: tuple[str | None, str, str]
    """The nest along which LHS, RHS and OUT are vectorised. None if LHS is read unpacked."""
    stride_kinds: tuple[StrideKind, StrideKind, StrideKind]
    """Of LHS, RHS and OUT along those nests."""
    row_unroll: int = 1
    """Rows that the axpy method processes together."""
    gathered_operand: int | None = None
    """A strided operand that all rows share, which the axpy method gathers once."""
    bias: str | None = None
    """"number", or the nest along which the bias varies."""
    padded_operand: int = RHS
    padded_axis_count: int = 0
    coordinate_nests: tuple[str, ...] = ()
    """The nests that advance the coordinates."""
    wide_coordinates: bool = False
    """Whether coordinates need 64 bits."""
    skips_padding: bool = False


def swap_operand_strides(nest: Iterable[Loop]) -> LoopNest:
    """Return `nest` with the strides of LHS and RHS exchanged."""
    return [Loop(length, _swap_lhs_rhs(strides)) for length, strides in nest]


def _swap_lhs_rhs(entries: tuple[int, ...]) -> tuple[int, ...]:
    return (entries[RHS], entries[LHS], *entries[OUT:])


def sort_by_layout(nest: Iterable[Loop], array: int) -> LoopNest:
    """Return `nest` in the memory order of `array`, with adjacent loops merged where possible."""
    return list(
        merged(sorted(nest, key=lambda loop: -abs(loop.strides[array] or loop.strides[OUT])))
    )


def get_inner_run(nest: Sequence[Loop], array: int) -> tuple[int, int]:
    """Return the innermost stride of `nest` in `array`, and for how many iterations it holds."""
    stride, length = nest[-1].strides[array] if nest else 1, 1
    for loop in reversed(nest):
        if loop.strides[array] != stride * length:
            break
        length *= loop.length
    return stride, length


def advances_operand(loop: Loop, operand: int, padded_operand: int) -> bool:
    """Return whether `loop` changes the value that is read from `operand`."""
    return bool(loop.strides[operand]) or (
        operand == padded_operand and any(loop.strides[COORDINATES:])
    )
