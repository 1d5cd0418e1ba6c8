"""Divides planes into cache-sized tiles.

Tiles are measured in steps. A step is one window, or for a gradient the inputs from the start of
one window to the start of the next.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phloem.plugin import Window, ceil_div
from phloem_simd.codegen.vectors import CACHE_LINE
from phloem_simd.kernels.pooling.axis import count_overlaps, get_extent

_TILE_BYTES = 64 << 10
_BAND_BYTES = 24 << 10


class Tiling(NamedTuple):
    """A tile size. Each list has one entry for each spatial axis."""

    windows: Sequence[Window]
    is_backward: bool
    vector_bytes: int
    tile_steps: list[int]

    @property
    def step_counts(self) -> list[int]:
        """The steps of a whole plane."""
        if self.is_backward:
            return [ceil_div(w.length + w.before, w.stride) for w in self.windows]
        return [w.outputs for w in self.windows]

    @property
    def tile_counts(self) -> list[int]:
        """The tiles of a whole plane."""
        return list(map(ceil_div, self.step_counts, self.tile_steps))

    @property
    def output_shape(self) -> list[int]:
        """The maximum number of windows that a tile needs."""
        pairs = zip(self.windows, self.tile_steps, strict=True)
        return [min(steps + self.is_backward * count_overlaps(w), w.outputs) for w, steps in pairs]

    @property
    def input_shape(self) -> list[int]:
        """The maximum number of inputs that a tile needs."""
        shape = []
        for w, steps in zip(self.windows, self.tile_steps, strict=True):
            last_start = (steps + self.is_backward * count_overlaps(w) - 1) * w.stride
            shape.append(min(last_start + max(get_extent(w), w.stride), w.length))
        return shape

    @property
    def band_height(self) -> int:
        """The number of rows of x that are copied at a time."""
        *_, rows, columns = 1, *self.input_shape
        return ceil_div(rows, ceil_div(rows * columns * self.vector_bytes, _BAND_BYTES))

    @property
    def groups_per_item(self) -> int:
        """The number of plane groups whose tiles make one item."""
        return max(_TILE_BYTES // (math.prod(self.input_shape) * self.vector_bytes), 1)

    @property
    def scratch_bytes(self) -> int:
        """An upper bound on what a `PlaneGroup` allocates for one tile."""
        inputs, outputs = self.input_shape, self.output_shape
        boxes = [math.prod(inputs[:i] + outputs[i:]) for i in range(len(inputs))]
        sizes = [
            self.band_height * inputs[-1],
            *(boxes * 3 + outputs if self.is_backward else boxes),
        ]
        return sum(size * self.vector_bytes + CACHE_LINE for size in sizes)

    @property
    def interior_tiles(self) -> range:
        """The tiles along the first axis whose windows and steps all lie within the input."""
        window, steps = self.windows[0], self.tile_steps[0]
        inner = window.inner()
        start = inner.start + self.is_backward * count_overlaps(window)
        stop = min(inner.stop, (window.length + window.before) // window.stride)
        return range(ceil_div(start, steps), stop // steps)


def choose_tiling(
    windows: Sequence[Window], is_backward: bool, vector_bytes: int, max_first_steps: int = 1 << 60
) -> Tiling:
    """Return tiles that amortise their halos, grown from the last axis on to fill the cache.

    Growth along the first axis stops at `max_first_steps`.
    """
    tiling = Tiling(windows, is_backward, vector_bytes, [])
    step_counts = tiling.step_counts
    max_steps = [min(step_counts[0], max_first_steps), *step_counts[1:]]
    min_steps = [max((2 + 2 * is_backward) * count_overlaps(window), 1) for window in windows]
    tiling.tile_steps.extend(map(min, min_steps, step_counts))
    for axis in reversed(range(len(windows))):
        inputs = tiling.input_shape
        max_length = _TILE_BYTES // vector_bytes * inputs[axis] // math.prod(inputs)
        steps = min(max_length // windows[axis].stride, max_steps[axis])
        if steps > tiling.tile_steps[axis]:
            tiling.tile_steps[axis] = ceil_div(
                step_counts[axis], ceil_div(step_counts[axis], steps)
            )
    return tiling
