"""What the tests of `ph.fuse` share: inputs, and comparisons with the plain function."""

import numpy as np

import phloem as ph

RANDOM = np.random.default_rng(6)


def draw_normal(*shape, dtype="float32"):
    return RANDOM.normal(size=shape).astype(dtype)


def to_numpy(value):
    return value.numpy() if isinstance(value, ph.Tensor) else np.asarray(value)


def assert_same_results(actual, expected, tolerance=0.0):
    """The same type, dtype and shape, and floats that are within `tolerance`, in each result."""
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_results(*pair, tolerance)
        return
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), tolerance, tolerance
        )


def assert_like_plain(function, *arguments, tolerance=0.0):
    """The first call traces `function`, and the second may take what that one cached."""
    fused, expected = ph.fuse(function), function(*arguments)
    for _ in range(2):
        assert_same_results(fused(*arguments), expected, tolerance)


def list_kernels(function, *arguments):
    """The name of the op of each kernel that a call runs."""
    with ph.trace() as log:
        function(*arguments)
    return [call.op for call in log.calls]


def compute_finite_differences(function, arrays):
    """The gradient of `function(*arrays)`, a number, with respect to each float64 array."""
    gradients = [np.empty_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            middle, sides = array[index], []
            for step in 1e-6, -1e-6:
                array[index] = middle + step
                sides.append(float(function(*arrays)))
            array[index] = middle
            gradient[index] = (sides[0] - sides[1]) / 2e-6
    return gradients
