"""Fused functions with several outputs, reused reductions and integer steps, on a device."""

import numpy as np

import phloem as ph
from tests.core.fusion.chains import draw_arguments, tuple_functions
from tests.core.fusion.checks import assert_same_results


@tuple_functions
def test_several_outputs(device, function):
    arguments = list(map(ph.tensor, draw_arguments()))
    with ph.use("opencl"):
        actual = ph.fuse(function)(*arguments)
    assert {result.locations for result in actual} == {(device.name,)}
    with ph.use("native"):
        assert_same_results(actual, function(*arguments), 1e-5)


def test_integers_are_compared_exactly(device):
    fused = ph.fuse(lambda t, x: ph.where(t > 1_700_000_000, x, 0))
    times = np.array([1_700_000_000, 1_700_000_001])
    with ph.use("opencl"):
        assert fused(times, np.ones(2, "float32")).tolist() == [0, 1]
