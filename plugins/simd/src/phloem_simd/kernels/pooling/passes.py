"""One-dimensional pooling passes and their gradients. Each fills `box` of `target`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from phloem_simd.codegen.ir import F64, Value, ValueLike, Variable
from phloem_simd.codegen.math.floats import muladd
from phloem_simd.kernels.plane_tiles import Box, Tile, iterate_positions
from phloem_simd.kernels.pooling.axis import Axis, IndexRange
from phloem_simd.kernels.reduction.reducers import replaces_maximum


class Sources(NamedTuple):
    """The positions that contribute to `position`: the same, but with `indices` along `axis`."""

    position: list[Value]
    axis: int
    indices: IndexRange

    def get_position(self, number: ValueLike) -> list[Value]:
        """Return the source position with this `number`."""
        index = self.indices.start + number * self.indices.step
        return [*self.position[: self.axis], index, *self.position[self.axis + 1 :]]

    def iterate_numbers(self, start: int = 0) -> Iterator[ValueLike]:
        """Loop over the sources' numbers from `start` on, unrolled if their count is known."""
        if isinstance(self.indices.length, int):
            yield from range(start, self.indices.length)
        else:
            with self.indices.start.code.for_range(start, self.indices.length) as number:
                yield number

    def iterate_positions(self, start: int = 0) -> Iterator[list[Value]]:
        """Loop over the source positions from number `start` on."""
        return map(self.get_position, self.iterate_numbers(start))


def _iterate_targets(
    box: Box, axis: int, get_sources: Callable[[Value], IndexRange], unrolled_counts: set[int]
) -> Iterator[tuple[list[Value], Sources]]:
    """Loop over `box` with `axis` outermost, so that the other axes share its window arithmetic.

    The caller's body is emitted for each of `unrolled_counts`, and once for any other count.
    """
    code = box[axis][0].code
    with code.for_range(*box[axis]) as index:
        indices = get_sources(index)
        (actual_count,), is_unmatched = code.to_values(indices.length), index == index
        counts: list[ValueLike] = [*sorted(unrolled_counts), actual_count]
        for count in counts:
            with code.if_then(is_unmatched if count is actual_count else actual_count == count):
                for others in iterate_positions(box[:axis] + box[axis + 1 :]):
                    position = [*others[:axis], index, *others[axis:]]
                    yield position, Sources(position, axis, indices._replace(length=count))
            is_unmatched &= actual_count != count


def _iterate_windows(axis: Axis, box: Box) -> Iterator[tuple[list[Value], Sources]]:
    return _iterate_targets(box, axis.index, axis.get_taps, axis.unrolled_tap_counts)


def _iterate_inputs(axis: Axis, box: Box) -> Iterator[tuple[list[Value], Sources]]:
    return _iterate_targets(box, axis.index, axis.get_readers, axis.unrolled_reader_counts)


def _sum_terms(axis: Axis, initial: Value, terms: Iterator[tuple[Value, Value | None]]) -> Value:
    """Add `terms` to `initial`. A term is a value and an optional factor."""
    sum_type = F64 if axis.window_class.sums_in_float64 else initial.type(0)
    total = Variable(initial.convert_to(sum_type))
    for value, factor in terms:
        value = value.convert_to(sum_type)
        total.value = (
            total.value + value
            if factor is None
            else muladd(value, factor.convert_to(sum_type), total.value)
        )
    return total.value


def _sum_gradients(
    axis: Axis, source: Tile, readers: Sources, terms: Iterator[tuple[Value, Value | None]]
) -> Value:
    """LLVM folds an initial -0 away, but an input that no window reads must get +0."""
    zero = -0.0 if isinstance(readers.indices.length, int) else 0
    initial = axis.length.code.make_constant(source.format.computed(source.lanes), zero)
    return _sum_terms(axis, initial, terms).convert_to(source.format.computed)


def emit_max(axis: Axis, source: Tile, target: Tile, box: Box) -> None:
    """Store each window's maximum, or its first NaN."""
    for position, taps in _iterate_windows(axis, box):
        maximum = Variable(source[taps.get_position(0)])
        for tap in taps.iterate_positions(1):
            is_number = maximum.value == maximum.value
            maximum.value = is_number.select(source[tap].max(maximum.value), maximum.value)
        target[position] = maximum.value


def _find_argmax(
    source: Tile, taps: Sources, get_index: Callable[[ValueLike, list[Value]], Value]
) -> tuple[Value, Value]:
    """Return the first maximum or first NaN, and `get_index` of its number and position."""
    first = taps.get_position(0)
    maximum, argmax = Variable(source[first]), Variable(get_index(0, first))
    for number in taps.iterate_numbers(1):
        tap = taps.get_position(number)
        value = source[tap]
        is_greater = replaces_maximum(value, maximum.value)
        maximum.value = is_greater.select(value, maximum.value)
        argmax.value = is_greater.select(get_index(number, tap), argmax.value)
    return maximum.value, argmax.value


def emit_argmax(axis: Axis, indices: Tile, source: Tile, target: Tile, box: Box) -> None:
    """As `emit_max`, and store in `indices` the position along `axis` of the first maximum."""
    for position, taps in _iterate_windows(axis, box):
        target[position], indices[position] = _find_argmax(
            source, taps, lambda _, tap: _broadcast_index(axis, indices, tap)
        )


def _broadcast_index(axis: Axis, indices: Tile, position: list[Value]) -> Value:
    return position[axis.index].convert_to(indices.format.stored).splat(indices.lanes)


def emit_max_with_taps(
    axis: Axis,
    tap_stride: Value,
    source_taps: Tile | None,
    target_taps: Tile,
    source: Tile,
    target: Tile,
    box: Box,
) -> None:
    """As `emit_max`, and store in `target_taps` the first maximum's tap index, as a float.

    That is `tap_stride` times its tap along `axis`, plus `source_taps` from the later axes.
    """

    def get_tap_index(first_tap: ValueLike, number: ValueLike, tap: list[Value]) -> Value:
        index = tap_stride * (first_tap + number)
        vector = index.convert_to(source.format.computed).splat(source.lanes)
        return vector if source_taps is None else vector + source_taps[tap]

    for position, taps in _iterate_windows(axis, box):
        is_whole = isinstance(taps.indices.length, int)
        first_tap = 0 if is_whole else axis.get_tap_number(position[axis.index], taps.indices.start)
        target[position], target_taps[position] = _find_argmax(
            source, taps, partial(get_tap_index, first_tap)
        )


def emit_max_gradient(axis: Axis, indices: Tile, source: Tile, target: Tile, box: Box) -> None:
    """Store for each input the sum of the gradients of the windows whose argmax it is."""
    for position, readers in _iterate_inputs(axis, box):
        index = _broadcast_index(axis, indices, position)
        terms = (
            ((indices[window] == index).select(source[window], 0), None)
            for window in readers.iterate_positions()
        )
        target[position] = _sum_gradients(axis, source, readers, terms)


def emit_mean(axis: Axis, source: Tile, target: Tile, box: Box) -> None:
    """Store each window's mean, also where its sum overflows."""
    code = axis.length.code
    for position, taps in _iterate_windows(axis, box):
        terms = ((source[tap], None) for tap in taps.iterate_positions(1))
        total = _sum_terms(axis, source[taps.get_position(0)], terms)
        divisor = axis.get_divisor(position[axis.index]).convert_to(total.type(0))
        mean, is_finite = Variable(total / divisor), abs(total) < math.inf
        with code.if_then(
            (~is_finite).reduce_any()
        ):  # the sum may overflow where the mean does not
            (tap_count,) = code.to_values(taps.indices.length)
            rolled = taps._replace(indices=taps.indices._replace(length=tap_count))
            halves = ((source[tap], 0.5 / divisor) for tap in rolled.iterate_positions())
            half = _sum_terms(axis, total.constant_like(0), halves)
            limit = float(np.finfo(f"float{half.type.bits}").max) / 2  # rounding may exceed it
            half = (abs(half) < math.inf).select(half.min(limit).max(-limit), half)
            mean.value = is_finite.select(mean.value, half * 2)
        target[position] = mean.value.convert_to(source.format.computed)


def emit_mean_gradient(axis: Axis, weights: Value, source: Tile, target: Tile, box: Box) -> None:
    """Store the gradient of `emit_mean`. `weights` has the reciprocal of each window's divisor."""
    for position, readers in _iterate_inputs(axis, box):
        terms = (
            (source[window], weights[window[axis.index]]) for window in readers.iterate_positions()
        )
        target[position] = _sum_gradients(axis, source, readers, terms)
