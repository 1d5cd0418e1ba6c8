"""What kernels allocate besides their result."""

import tracemalloc

import numpy as np
import pytest

import phloem as ph
from tests.layers import make_layer_calls, make_normal_sampler


def scratch_bytes(backend, batch):
    """For each layer, its peak, and the size of its largest operand."""
    actual = {}
    for name, call in make_layer_calls(make_normal_sampler("float32"), batch, 16, 32).items():
        with ph.use(backend):
            out = np.array(call())
            call(out=out)
            ph.empty_cache()
            tracemalloc.start()
            call(out=out)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        actual[name] = peak, max(getattr(array, "nbytes", 0) for array in (*call.args, out))
    return actual


def test_simds_does_not_grow_with_the_batch():
    few, many = scratch_bytes("simd", 64), scratch_bytes("simd", 256)
    assert not {name: many[name] for name in few if many[name][0] > few[name][0] + (16 << 10)}


@pytest.mark.parametrize("op", [ph.softmax, ph.logsumexp, ph.layer_norm, ph.prod])
def test_native_takes_a_long_row_in_pieces(op):
    x = make_normal_sampler("float32")(1 << 21)
    with ph.use("native"):
        out = np.array(op(x))
        tracemalloc.start()
        op(x, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes


def test_natives_stays_within_a_few_operands():
    actual = scratch_bytes("native", 32)
    assert not {name: peak / size for name, (peak, size) in actual.items() if peak > 4 * size}
