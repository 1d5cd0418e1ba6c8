"""The window geometry of one axis, as launch fields and as run-time arithmetic."""

import math
from typing import NamedTuple

from phloem.plugin import Window, ceil_div
from phloem_simd.codegen.ir import Value, ValueLike, Variable
from phloem_simd.runtime.task_abi import Fields, Task

_MAX_UNROLL = 5
MAX_FLOAT32_TERMS = 256


def get_extent(window: Window) -> int:
    """Return the distance from a window's first tap to one past its last."""
    return (window.size - 1) * window.dilation + 1


def get_padded_length(window: Window) -> int:
    """Return the distance from the first tap to the end of the last window or of the input."""
    last_stop = (window.outputs - 1) * window.stride + get_extent(window)
    return max(last_stop, window.before + window.length)


def count_overlaps(window: Window) -> int:
    """Return how many earlier windows extend past the start of a window."""
    return ceil_div(get_extent(window), window.stride) - 1


def normalise_window(window: Window) -> Window:
    """Return `window` with canonical values for a dilation or stride that has no effect."""
    window = window._replace(dilation=window.dilation if window.size > 1 else 1)
    return window._replace(stride=window.stride if window.outputs > 1 else get_extent(window))


class WindowClass(NamedTuple):
    """The windows that one kernel serves. `size` or `stride` is 0 if it is a run-time value."""

    size: int
    stride: int
    is_dilated: bool
    sums_in_float64: bool

    @classmethod
    def from_window(cls, window: Window) -> "WindowClass":
        """Return the class of `window`."""
        size, stride = (n if n <= _MAX_UNROLL else 0 for n in (window.size, window.stride))
        return cls(size, stride, window.dilation > 1, window.size > MAX_FLOAT32_TERMS)


def make_axis_fields(index: int, window: Window, count_include_pad: bool) -> Fields:
    """Return the launch fields that the `Axis` with this `index` reads."""
    values = window._asdict() | {
        "extent": get_extent(window),
        "overlaps": count_overlaps(window),
        "period": window.dilation // math.gcd(window.dilation, window.stride),
        "counted_start": -window.before if count_include_pad else 0,
        "counted_stop": window.length + (window.after if count_include_pad else 0),
    }
    return {f"{name}{index}": value for name, value in values.items()}


class IndexRange(NamedTuple):
    """`length` indices from `start` on, `step` apart."""

    start: Value
    step: ValueLike
    length: ValueLike


class Axis:
    """The spatial axis number `index` within a task."""

    def __init__(self, task: Task, index: int, window_class: WindowClass) -> None:
        self._task, self.index, self.window_class = task, index, window_class
        self.length, self.outputs = self.load_field("length"), self.load_field("outputs")
        self.before = self.load_field("before")
        stride = window_class.stride
        self.stride = self.length.constant_like(stride) if stride else self.load_field("stride")
        self.extent = self.load_field("extent")

    def load_field(self, name: str) -> Value:
        """Load this axis's launch field `name`."""
        return self._task.load_field(f"{name}{self.index}")

    def get_window_start(self, window: Value) -> Value:
        """Return the position of the first tap of `window`, which may be padding."""
        return window * self.stride - self.before

    def get_receptive_field(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """Return the range of positions, padding included, that windows `start..stop` span."""
        return self.get_window_start(start), self.get_window_start(stop - 1) + self.extent

    def clip_range(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """Return the part of `start..stop` that lies within the input."""
        start = start.max(0).min(self.length)
        return start, stop.min(self.length).max(start)

    def get_taps(self, window: Value) -> IndexRange:
        """Return the input positions that `window` reads."""
        return self._get_taps_within(window, 0, self.length)

    def get_size(self) -> Value:
        """Return the number of taps, as a constant if the kernel is specialised on it."""
        size = self.window_class.size
        return self.length.constant_like(size) if size else self.load_field("size")

    def get_tap_number(self, window: Value, position: Value) -> Value:
        """Return which tap of `window` reads `position`."""
        offset = position - self.get_window_start(window)
        return offset // self.load_field("dilation") if self.window_class.is_dilated else offset

    def get_divisor(self, window: Value) -> Value:
        """Return the number of taps that count toward the mean of `window`."""
        bounds = self.load_field("counted_start"), self.load_field("counted_stop")
        return window.code.to_values(self._get_taps_within(window, *bounds).length)[0]

    def _get_taps_within(self, window: Value, low: ValueLike, high: ValueLike) -> IndexRange:
        start = self.get_window_start(window)
        first, stop = start.max(low), (start + self.extent).min(high)
        if not self.window_class.is_dilated:
            return IndexRange(first, 1, stop - first)
        step = self.load_field("dilation")
        first = start + (first - start + step - 1) // step * step
        return IndexRange(first, step, (stop - first + step - 1) // step)

    def get_readers(self, position: Value) -> IndexRange:
        """Return the windows that read the input at `position`."""
        padded_position = position + self.before
        first = (padded_position - self.extent + self.stride).max(0) // self.stride
        stop = (padded_position // self.stride + 1).min(self.outputs)
        if not self.window_class.is_dilated:
            return IndexRange(first, 1, stop - first)
        window, step = Variable(first), self.load_field("period")
        with position.code.loop_forever() as break_if:
            break_if(window.value >= stop)
            offset = position - self.get_window_start(window.value)
            break_if(offset % self.load_field("dilation") == 0)
            window.value += 1
        return IndexRange(window.value, step, ((stop - window.value).max(0) + step - 1) // step)

    @property
    def unrolled_tap_counts(self) -> set[int]:
        """The lengths of `get_taps` that are common enough to unroll."""
        return {self.window_class.size} - {0}

    @property
    def unrolled_reader_counts(self) -> set[int]:
        """The lengths of `get_readers` that are common enough to unroll."""
        size, stride = self.window_class.size, self.window_class.stride or _MAX_UNROLL
        return {size // stride, ceil_div(size, stride)} - {0} or {1}
