"""Functions to fuse. Each of `CHAINS` comes with the same expression in NumPy and SciPy."""

import numpy as np
import pytest
from scipy import special

import phloem as ph

from .checks import draw_normal


def compute_gelu(x):
    return x * special.ndtr(x)


def normalize_rows(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


CHAINS = {
    "bias and gelu": (lambda x, b: ph.gelu(x + b) * 0.5, lambda x, b: compute_gelu(x + b) * 0.5),
    "gate": (
        lambda x, b: ph.silu(b) * x - x**2 / 3,
        lambda x, b: b * special.expit(b) * x - x**2 / 3,
    ),
    "choice": (
        lambda x, b: ph.where((x > b) & ~(x > 1), ph.exp(x), -b),
        lambda x, b: np.where((x > b) & ~(x > 1), np.exp(x), -b),
    ),
    "softmax": (
        lambda x, b: ph.softmax(x * 0.25 + b),
        lambda x, b: special.softmax(x * 0.25 + b, -1),
    ),
    "small operand first": (
        lambda x, b: ph.log_softmax(b - x, axis=0),
        lambda x, b: special.log_softmax(b - x, 0),
    ),
    "norm in the middle": (
        lambda x, b: ph.tanh(ph.layer_norm(x + b)) + x,
        lambda x, b: np.tanh(normalize_rows(x + b)) + x,
    ),
    "rows of a comparison": (
        lambda x, b: ph.softmax(x > b) * x,
        lambda x, b: special.softmax(1.0 * (x > b), -1) * x,
    ),
    "reduction": (
        lambda x, b: ph.mean((x - b) ** 2, axis=-1),
        lambda x, b: ((x - b) ** 2).mean(-1),
    ),
    "total": (lambda x, b: ph.sum(abs(x * b)), lambda x, b: abs(x * b).sum()),
    "reduction used by its row": (
        lambda x, b: x / ph.sqrt(ph.sum((x + b) ** 2, -1, keepdims=True)),
        lambda x, b: x / np.sqrt(((x + b) ** 2).sum(-1, keepdims=True)),
    ),
    "reduction of a leading axis": (
        lambda x, b: (x + b) - ph.max(x + b, 0),
        lambda x, b: (x + b) - (x + b).max(0),
    ),
    "two passes, then per row": (
        lambda x, b: ph.sqrt(ph.mean((x * b - ph.mean(x * b, -1, keepdims=True)) ** 2, -1)) * 2,
        lambda x, b: (x * b).std(-1) * 2,
    ),
}
chains = pytest.mark.parametrize(("chain", "reference"), CHAINS.values(), ids=CHAINS)


def repeat_steps(x, count):
    for _ in range(count):
        x = x * 0.5 + 1
    return x


def update_moments(p, g, m):
    m = 0.9 * m + 0.1 * g
    return p - 0.01 * m, m


def add_and_normalize(x, skip, weight):
    total = x + skip
    return ph.rms_norm(total) * weight, total


def standardize_rows(x, skip, weight):
    mean = ph.mean(x + skip, -1, keepdims=True)
    deviation = ph.sqrt(ph.mean((x + skip - mean) ** 2, -1, keepdims=True))
    return mean, (x + skip - mean) / deviation * weight, deviation


TUPLE_FUNCTIONS = {
    "elementwise": update_moments,
    "with a mask": lambda x, y, z: (ph.relu(x * y) + z, x > y),
    "a step of another": add_and_normalize,
    "rows and elements": standardize_rows,
    "only rows": lambda x, y, z: (ph.max(x * y, 0), ph.sum(x + z, 0) * 2),
    "a tuple of one": lambda x, y, z: (x * y / ph.sqrt(ph.sum(x * x, -1, keepdims=True)) + z,),
}
tuple_functions = pytest.mark.parametrize("function", TUPLE_FUNCTIONS.values(), ids=TUPLE_FUNCTIONS)


def draw_arguments(dtype="float32"):
    return [draw_normal(3, 20, dtype=dtype) for _ in range(3)]
