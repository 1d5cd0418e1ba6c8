"""Numbers from the whole of a format's range, and most densely where functions go wrong."""

import math
from collections.abc import Iterable
from math import inf, nan

import numpy as np

from phloem._base.dtypes import DType
from phloem._base.shapes import Shape
from phloem.conformance._formats import Array, get_format, round_to_dtype, to_float64

# The float32 and the float64 that lie nearest to a multiple of pi/2.
_HARDEST_ANGLES = (math.ldexp(16367173, 72), math.ldexp(6381956970095103, 797))


def list_extreme_values(dtype: DType) -> Array:
    """Zeros, infinities, NaN, and the ends of the subnormal and normal ranges."""
    float_format = get_format(dtype)
    sizes = [0, float_format.step, float_format.smallest_normal, 1, float_format.largest, inf]
    return np.array([*sizes, *np.negative(sizes, dtype=float), nan])


def list_critical_values(dtype: DType, scalars: Iterable[float]) -> Array:
    """The extremes, and the numbers at which some function overflows, bends or has a root."""
    float_format = get_format(dtype)
    sizes = [
        *(
            float_format.smallest_normal - float_format.step,
            float_format.epsilon,
            1 - float_format.epsilon / 2,
            1 + float_format.epsilon,
        ),
        *(math.log(float_format.largest) * (1 + side * float_format.epsilon) for side in (-1, 1)),
        *(-math.log(size) for size in (float_format.smallest_normal, float_format.step * 3)),
        *(math.sqrt(float_format.largest) * 1.25, math.pi / 2, math.pi, 2),
    ]
    angles = [angle for angle in _HARDEST_ANGLES if angle < float_format.largest]
    return np.array([*list_extreme_values(dtype), *sizes, *np.negative(sizes), *angles, *scalars])


def draw_log_uniform(random: np.random.Generator, count: int, low: float, high: float) -> Array:
    """Numbers of either sign, whose binary exponents are uniform from `low` to `high`."""
    numbers: Array = 2 ** random.uniform(low, high, count) * random.choice([-1, 1], count)
    return numbers


def draw_gradients(random: np.random.Generator, count: int, dtype: DType) -> Array:
    """Values of `dy`: tiny, huge and between. docs/accuracy.md explains the limits."""
    top = get_format(dtype).top
    spans = [(1 - top, 4 - top), (top - 11, top - 8), (1 - top, top - 8)]
    pool = np.concatenate([draw_log_uniform(random, count, *span) for span in spans])
    return pool[random.integers(len(pool), size=count)]


def draw_whole_range(random: np.random.Generator, count: int, dtype: DType) -> Array:
    """`count` numbers from each of the regions that functions treat differently."""
    float_format = get_format(dtype)
    reach = -math.log(float_format.step)  # exp(-reach) is the last number above 0
    signs = random.choice([-1, 1, -1], count)
    quadrants = np.round(
        draw_log_uniform(random, count, 0, min(float_format.digits, float_format.top - 1))
    )
    return np.concatenate(
        [
            draw_log_uniform(random, count, math.log2(float_format.step), float_format.top + 0.99),
            draw_log_uniform(random, count, -float_format.digits, 0),
            draw_log_uniform(random, count, 2, min(40, float_format.top)),
            1 + draw_log_uniform(random, count, -float_format.digits, -1),
            random.uniform(-1.5, 1.5, count),
            random.uniform(-6, 6, count),
            random.uniform(-2 * reach, 2 * reach, count),
            signs * random.uniform(0.8, 1.1, count) * reach,  # the tails of exp(x),
            signs * np.sqrt(random.uniform(0.7, 4, count) * reach),  # and of exp(-x²)
            quadrants * (math.pi / 2),
        ]
    )


def draw_integers(random: np.random.Generator, shape: int | Shape, dtype: DType) -> Array:
    """Small integers, and those at the ends of their range."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = [n for n in (low, low + 1, -7, -1, 0, 1, 2, 7, high - 1, high) if low <= n <= high]
    return np.asarray(np.array(values, dtype)[random.integers(len(values), size=shape)])


def list_all_values(dtype: DType) -> Array:
    """All 65,536 bit patterns of a 16-bit dtype."""
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def draw_factors(random: np.random.Generator, length: int) -> Array:
    """A row whose product is accurate in any order: all but a few dozen are 1 or -1."""
    row: Array = random.choice([-1.0, 1.0], length)
    if length:
        indices = [0, -1, *random.integers(length, size=40)]
        row[indices] *= 2 ** random.uniform(-0.7, 0.7, len(indices))
    return row


def draw_hard_factors(random: np.random.Generator, length: int) -> list[Array]:
    """Rows of `factors` with zeros and infinities."""
    specials: list[list[float]] = [
        [],
        [0],
        [0, 0],
        [-0.0],
        [inf],
        [-inf, inf],
        [0, inf],
        [1e-3, 1e3],
    ]
    return [
        random.permutation([*special, *draw_factors(random, length - len(special))])
        for special in specials
    ]


def draw_hard_rows(random: np.random.Generator, length: int, dtype: DType) -> list[Array]:
    """Finite or masked rows that overflow, underflow or cancel in a careless softmax or norm."""
    float_format = get_format(dtype)
    reach = -math.log(float_format.step)
    noise, first = random.uniform(0, 1, length), np.arange(length) == 0
    rows = [
        np.where(first, 0, -float_format.digits * (0.8 + noise)),  # a peak that swamps the rest
        np.where(first, 0, -reach * (0.85 + noise / 5)),  # a subnormal remainder
        np.where(first, 20, noise),
        np.where(first, 3, -2 * reach * noise),
        np.where(first | (noise < 0.3), 2 + noise, -inf),
        np.where(first, 0, -inf),
        np.where(noise < 0.5, 5, noise),  # ties for the maximum
        np.full(length, 2.0 ** (float_format.digits + 2)),
        3 * reach + 8 * noise,
        -3 * reach - 8 * noise,
        float_format.largest * np.where(first, 1, 2 * noise - 1),
        np.full(length, -float_format.largest),
        2.0 ** (float_format.digits - 3) + np.round(7 * noise),  # an offset that swamps the spread
        math.sqrt(float_format.largest) * (8 * noise - 3),  # squares that overflow,
        math.sqrt(float_format.smallest_normal) * (noise - 0.3) / 1024,  # and that vanish
        float_format.smallest_normal * (4 * noise - 1),
        np.zeros(length),
    ]
    return [to_float64(round_to_dtype(random.permutation(row), dtype)) for row in rows]
