"""Seeded random shapes and memory layouts."""

import numpy as np

LENGTHS = [1, 2, 3, 5, 8, 16, 17, 33, 48, 49, 64, 70, 131, 600, 4100]


def make_random_shape(random):
    while True:
        shape = tuple(random.choice(LENGTHS, random.integers(1, 5)).tolist())
        if np.prod(shape) <= 300_000:
            return shape


def make_random_array(random, shape):
    """Random values of `shape`, half the time with permuted axes and one of them strided."""
    order, steps = np.arange(len(shape)), [1] * len(shape)
    if random.random() < 0.5:
        order = random.permutation(order)
        steps[random.integers(len(shape))] = random.choice([1, -1, 2, 3])
    base_shape = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    base = random.standard_normal(base_shape, np.float32)
    return base[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
