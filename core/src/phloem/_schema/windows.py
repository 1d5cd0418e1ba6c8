"""The geometry of pooling and convolution, for every backend."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from phloem._base.errors import ParameterError, ShapeError, format_short_repr
from phloem._base.shapes import Shape
from phloem._schema.shape_rules import as_flag, as_int, as_ints

GEOMETRY = ("window", "stride", "padding", "dilation", "ceil_mode")


class Window(NamedTuple):
    """How a window slides along one axis.

    Tap `t` of window `i` lies at `i * stride - before + t * dilation`. Outside `range(length)` that
    is padding, or with `ceil_mode` an overhang beyond the padding.
    """

    length: int
    """Of the input."""
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int
    """How many windows there are."""

    def position(self, index: int, tap: int) -> int:
        return index * self.stride - self.before + tap * self.dilation

    def span(self, padded: bool) -> tuple[int, int]:
        """The first position on the input, or if `padded` on its padding, and one past the last."""
        return (-self.before, self.length + self.after) if padded else (0, self.length)

    def taps(self, index: int, padded: bool = False) -> range:
        """The taps of one window that lie on the input, or if `padded` on its padding too."""
        return _clip_range(self.position(index, 0), self.dilation, self.size, *self.span(padded))

    def readers(self, tap: int) -> range:
        """The windows in which one tap lies on the input."""
        return _clip_range(self.position(0, tap), self.stride, self.outputs, 0, self.length)

    def of_window(self, index: int) -> slice:
        """The inputs that one window holds."""
        taps = self.taps(index)
        return _make_slice(self.position(index, taps.start), self.dilation, len(taps))

    def of_tap(self, tap: int) -> tuple[slice, slice]:
        """The `readers` of one tap, and the inputs that they read with it."""
        readers = self.readers(tap)
        inputs = _make_slice(self.position(readers.start, tap), self.stride, len(readers))
        return _make_slice(readers.start, 1, len(readers)), inputs

    def inner(self) -> range:
        """The windows that lie wholly on the input."""
        first, last = self.readers(0), self.readers(self.size - 1)
        return range(max(first.start, last.start), min(first.stop, last.stop))

    def first_empty(self) -> int | None:
        """The first window that holds no input."""
        # Taps can straddle the input. Where they fall repeats, and only `length` fall on it.
        early = min(self.outputs, self.length + 1) if self.dilation > self.length else 1
        suspects = (*range(early), self.outputs - 1)
        return next((index for index in suspects if not self.taps(index)), None)


def _clip_range(start: int, step: int, count: int, low: int, high: int) -> range:
    """Each `i` below `count` for which `low <= start + i * step < high`."""
    return range(max(0, -((start - low) // step)), min(count, -((start - high) // step)))


def _make_slice(start: int, step: int, count: int) -> slice:
    return slice(start, start + (count - 1) * step + 1, step) if count else slice(0, 0)


def spatial_axes(name: str, shape: Shape) -> Shape:
    if not 3 <= len(shape) <= 5:
        raise ShapeError(
            f"{name} has shape {shape}, but needs (N, C) and then one to three spatial axes"
        )
    return shape[2:]


def windows(lengths: Shape, sizes: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a sliding window, normalised, and a `Window` for each axis as `windows`.

    A `stride` of None is the window's size.
    """
    rank = len(lengths)
    sizes = as_ints("window", sizes, rank, 1)
    stride_option = options["stride"]
    strides = (
        sizes
        if stride_option is None and "window" in options
        else as_ints("stride", stride_option, rank, 1)
    )
    dilations = as_ints("dilation", options["dilation"], rank, 1)
    ceil = as_flag("ceil_mode", options.get("ceil_mode", False))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    pads = _resolve_padding(options["padding"], lengths, extents, strides)
    axes = []
    for axis, (length, extent, stride) in enumerate(zip(lengths, extents, strides, strict=True)):
        before, after = pads[axis]
        travel = length + before + after - extent
        if travel < 0:
            raise ShapeError(
                f"a window of {sizes} with dilation {dilations} spans {extent} along axis "
                f"{axis + 2}, more than the input's {length} with padding {pads[axis]}"
            )
        outputs = travel // stride + 1
        outputs += ceil and travel % stride > 0
        outputs -= ceil and (outputs - 1) * stride >= length + before and outputs > 1
        axes.append(Window(length, sizes[axis], stride, dilations[axis], before, after, outputs))
    checked = dict(zip(GEOMETRY, (sizes, strides, pads, dilations, ceil), strict=True))
    return {name: checked.get(name, options[name]) for name in options} | {"windows": tuple(axes)}


def _resolve_padding(
    padding: Any, lengths: Shape, extents: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ParameterError(
                f'padding must be numbers, "same" or "valid", not {format_short_repr(padding)}'
            )
        totals = [
            max(extent - (length - 1) % stride - 1, 0) if padding == "same" else 0
            for length, extent, stride in zip(lengths, extents, strides, strict=True)
        ]
        return _resolve_padding([(n // 2, n - n // 2) for n in totals], lengths, extents, strides)
    per_axis = padding if isinstance(padding, tuple | list) else (padding,) * len(lengths)
    pairs = [pad if isinstance(pad, tuple | list) else (pad, pad) for pad in per_axis]
    if len(pairs) != len(lengths) or any(len(pair) != 2 for pair in pairs):
        raise ShapeError(
            f"padding is {format_short_repr(padding)}, but needs one int, or an int or a "
            f"(before, after) pair for each of {len(lengths)} spatial axes"
        )
    return tuple((as_int("padding", a, 0), as_int("padding", b, 0)) for a, b in pairs)
