"""The decomposition of `cross_entropy`, which `native` runs, against SciPy."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import phloem as ph

LOGITS = np.random.default_rng(0).normal(0, 3, (5, 7))


@pytest.mark.parametrize(
    ("function", "reduction", "steps"),
    [
        (ph.cross_entropy, "none", ["cast", "cross_entropy_rows"]),
        (ph.cross_entropy, "mean", ["cast", "cross_entropy_rows", "cross_entropy_total"]),
        (ph.cross_entropy_grad, "sum", ["cast", "cross_entropy_grad_rows"]),
        (ph.cross_entropy_grad, "mean", ["cast", "cross_entropy_count", "cross_entropy_grad_rows"]),
    ],
)
def test_the_steps_do_not_widen_16_bit_logits(function, reduction, steps):
    with ph.use("native"), ph.trace() as log:
        result = function(LOGITS.astype(np.float16), np.arange(5), reduction=reduction)
    assert [call.op for call in log.calls] == steps
    assert result.dtype == np.float16
    if function is ph.cross_entropy_grad:
        assert log.calls[-1].dtype == np.float16


@pytest.mark.parametrize("backend", ["native", "simd"])
@pytest.mark.parametrize("ignored", [-1, 3, 2**24 + 1, 2**32, -(2**63), 2**62 + 2**38 + 1])
def test_an_ignore_index_that_float32_cannot_hold(backend, ignored):
    targets, logits = np.array([0, ignored, 6, ignored, 2]), LOGITS.astype(np.float32)
    is_target = (targets[:, None] == np.arange(7)) & (targets != ignored)[:, None]
    log_softmax = scipy.special.log_softmax(logits.astype(np.float64), 1)
    expected_gradient = (np.exp(log_softmax) * is_target.any(1, keepdims=True) - is_target) / 3
    with ph.use(backend):
        loss = ph.cross_entropy(logits, targets, ignored)
        gradient = ph.cross_entropy_grad(logits, targets, ignore_index=ignored)
    assert_allclose(loss, -log_softmax[is_target].mean(), rtol=1e-6)
    assert_allclose(gradient, expected_gradient, rtol=1e-5)
