"""The statistics by which `layer_norm` and `rms_norm` normalise a row, as formulas."""

from typing import Any, NamedTuple

from phloem.formula import (
    Value,
    by_precision,
    muladd,
    row_length,
    row_max,
    row_mean,
    row_sum,
    sqrt,
    where,
)


class RowStatistics(NamedTuple):
    """One value of each for every row. They stay in range where the mean and variance would not."""

    scale: Value
    """A power of two, usually 1, by which the squares of the row neither overflow nor underflow."""
    factor: Value
    """1 / sqrt(variance + eps) for the scaled row."""
    inverse_std: Value
    """The same for the unscaled row."""
    offset: Any = None
    """The negated mean of the scaled row, to within a few ULP. None if the row is not centred."""
    correction: Any = None
    """The mean of the scaled row after `offset` is added."""

    def normalize_row(self, x: Value) -> Value:
        """Return (x - mean) / sqrt(variance + eps)."""
        if self.offset is None:
            return x * self.scale * self.factor
        centered: Value = muladd(x, self.scale, self.offset) - self.correction
        return centered * self.factor


def compute_rms_statistics(x: Value, eps: Any) -> RowStatistics:
    """Return the statistics of `rms_norm`, for which the mean counts as 0."""
    scale = _choose_row_scale(x, eps)
    return RowStatistics(scale, *compute_inverse_rms(x * scale, eps, scale))


def compute_centered_statistics(x: Value, eps: Any) -> RowStatistics:
    """Return the statistics of `layer_norm`."""
    scale = _choose_row_scale(x, eps)
    half_mean = row_sum(x * (0.5 / row_length(x)))  # the mean itself could round up to infinity
    offset = half_mean * (-2 * scale)
    shifted = muladd(x, scale, offset)
    correction = row_mean(shifted)
    factor, inverse_std = compute_inverse_rms(shifted - correction, eps, scale)
    return RowStatistics(scale, factor, inverse_std, offset, correction)


def compute_inverse_rms(scaled: Value, eps: Any, scale: Value) -> tuple[Value, Value]:
    """Return 1 / sqrt(mean square + eps) for the row `scaled`, and for `scaled / scale`."""
    mean_square = row_mean(scaled * scaled)
    scale = where(mean_square == 0, 1, scale)  # or eps, the only term left, could underflow
    factor = 1 / sqrt(muladd(eps * scale, scale, mean_square))
    return factor, factor * scale


def compute_input_gradient(x: Value, gradient: Value, statistics: RowStatistics) -> Value:
    """Return the gradient for `x`, given the `gradient` for the normalised row."""
    normalized = statistics.normalize_row(x)
    slope = row_mean(gradient * normalized)
    centered = gradient if statistics.offset is None else gradient - row_mean(gradient)
    return muladd(normalized, -slope, centered) * statistics.inverse_std


def _choose_row_scale(x: Value, eps: Any) -> Value:
    limit, max_magnitude = by_precision(x, 2.0**40, 2.0**480), row_max(abs(x))
    shift = by_precision(x, 2.0**90, 2.0**600)
    upscale = where(abs(eps) * shift < 1, shift, 1)
    return where(max_magnitude > limit, 1 / shift, where(max_magnitude < 1 / limit, upscale, 1))
