"""Transposition from memory to memory, in square blocks of one vector for each row."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from phloem_simd.codegen.ir import Value, ValueLike, Variable
from phloem_simd.codegen.vectors import Span, StridedPointer, make_prefix_mask, transpose_vectors


class RowBlock(NamedTuple):
    """`row_count` rows of `length` contiguous elements, `pitch` apart. None means a full block."""

    first: StridedPointer
    pitch: ValueLike
    row_count: Value | None = None
    length: Value | None = None


def iterate_overlapping_blocks(start: Value, stop: Value, size: int) -> Iterator[Value]:
    """Loop over the starts of blocks of `size` that cover `start..stop`.

    The last block overlaps the previous one, so none is partial unless the whole range is.
    """
    last = (stop - size).max(start)
    with start.code.for_range(start, stop, size) as index:
        yield index.min(last)


def transpose_block(
    source: RowBlock, target: RowBlock, side: int, convert: Callable[[Value], Value] = lambda v: v
) -> None:
    """Copy the columns of `source` to the rows of `target`. Missing rows repeat the last one."""
    code = source.first.base.code
    rows = [
        Variable(code.make_constant(source.first.format.computed(side), 0)) for _ in range(side)
    ]
    for span, count in _branch_on_block_size(source, side):
        pointer = source.first
        for index, row in enumerate(rows):
            row.value = pointer.load(span)
            pointer = pointer.offset_by(
                source.pitch if count is None else (count > index + 1).select(source.pitch, 0)
            )
    columns = [convert(column) for column in transpose_vectors([row.value for row in rows])]
    for span, count in _branch_on_block_size(target, side):
        pointer = target.first
        for index, column in enumerate(columns):
            with code.if_then(count is None or count > index):
                pointer.store(span, column)
            pointer = pointer.offset_by(target.pitch)


def _branch_on_block_size(rows: RowBlock, side: int) -> Iterator[tuple[Span, Value | None]]:
    """Emit branches for a full block and a partial one. Each yields its span and row count."""
    code = rows.first.base.code
    span = Span(code.to_values(0)[0], side)
    limits = [limit for limit in (rows.row_count, rows.length) if limit is not None]
    if not limits:
        yield span, None
        return
    is_full = limits[0].min(limits[-1]) >= side
    with code.if_then(is_full):
        yield span, None
    with code.if_then(~is_full):
        mask = None if rows.length is None else make_prefix_mask(rows.length.min(side), side)
        yield span._replace(mask=mask), rows.row_count
