"""Results that are in range, although a step of the direct computation is not."""

import itertools
import operator

import mpmath
import numpy as np
import pytest

import phloem as ph

RELATIVE = {"float32": 3e-5, "float64": 1e-12}
to_mpf = np.frompyfunc(lambda value: mpmath.mpf(float(value)), 1, 1)


@pytest.fixture(autouse=True)
def _precision():
    with mpmath.workprec(120):
        yield


def check_close(actual, expected, terms):
    """The error is relative to the size of the `terms` that make up a result."""
    limits = np.finfo(actual.dtype)
    in_range = terms < float(limits.max) / 2
    allowed = terms * RELATIVE[actual.dtype.name] + float(limits.smallest_subnormal)
    assert in_range.mean() > 0.3
    assert np.isfinite(actual[in_range]).all()
    assert (abs(to_mpf(actual[in_range]) - expected[in_range]) <= allowed[in_range]).all()


@pytest.mark.parametrize("dtype", RELATIVE)
def test_batch_norm(backend, dtype):
    limits = np.finfo(dtype)
    sizes = [limits.smallest_normal, limits.max**-0.5, 1.7, limits.max**0.5, limits.max]
    points = itertools.product([*sizes, 0], [*sizes, *np.negative(sizes), 0], sizes, sizes)
    x, mean, var, weight = np.array(list(points), dtype).T
    gain = to_mpf(weight) / to_mpf(var) ** 0.5
    expected = (to_mpf(x) - to_mpf(mean)) * gain
    check_close(ph.batch_norm(x[None], mean, var, weight, eps=0)[0], expected, abs(expected))
    actual = ph.batch_norm_grad(x[None], x[None], mean, var, weight, eps=0)[0]
    check_close(actual, to_mpf(x) * gain, to_mpf(x) * gain)


@pytest.mark.parametrize(("size", "beta", "k"), [(3, 0.5, 0), (5, 0.75, 1), (2, 1, 1), (4, 0.3, 0)])
def test_lrn_in_float64(backend, size, beta, k):
    random = np.random.default_rng(0)
    levels = np.array([-310, -200, -160, -100, 0, 100, 153, 160, 250, 300])[:, None, None]
    x = random.normal(size=(10, 7, 3)) * 10.0 ** (levels + random.integers(5, size=(10, 7, 3)))
    dy = random.normal(size=x.shape)
    options = {"size": size, "alpha": 0.1, "beta": beta, "k": k}
    expected = ph.lrn.op.exact(to_mpf(x), **options)
    check_close(ph.lrn(x, **options), expected, abs(expected))
    arguments = to_mpf(x), to_mpf(dy), *options.values()
    op = ph.lrn_grad.op
    check_close(ph.lrn_grad(x, dy, **options), op.exact(*arguments), op.terms(*arguments))


@pytest.mark.parametrize("dtype", RELATIVE)
@pytest.mark.parametrize("rows", [4, 4000])
def test_the_mean_cross_entropy(backend, dtype, rows):
    large, tolerance = float(np.finfo(dtype).max) * 0.75, RELATIVE[dtype]
    logits, targets = np.tile(np.array([large, 0], dtype), (rows, 1)), np.ones(rows, int)
    assert ph.cross_entropy(logits, targets) == pytest.approx(large, rel=tolerance)
    assert ph.cross_entropy(logits, targets, reduction="sum") == np.inf

    logits[:, 1], targets[1:] = -large, 0  # one loss is too large even alone, and the rest are 0
    assert ph.cross_entropy(logits, targets) == pytest.approx(large / rows * 2, rel=tolerance)
    assert ph.cross_entropy(logits, targets, reduction="none")[0] == np.inf
    logits[0, 1] = -np.inf
    assert ph.cross_entropy(logits, targets) == np.inf


@pytest.mark.parametrize("wrap", [np.asarray, ph.tensor])
@pytest.mark.parametrize("signed", ["int8", "int64", ">i8"])
@pytest.mark.parametrize("compare", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_uint64_compares_exactly_with_signed_integers(compare, signed, wrap):
    names = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
    op = getattr(ph, (names | {"eq": "equal", "ne": "not_equal"})[compare])
    limits = np.iinfo(signed)
    a = np.array([0, 1, 127, 2**63 - 2, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1], np.uint64)[:, None]
    b = np.array([limits.min, -2, -1, 0, 1, limits.max - 1, limits.max], signed)
    for left, right in (a, b), (b, a), (a[5, 0, ...], b[-1, ...]):
        actual = op(wrap(left), right)
        assert type(actual) is type(wrap(a))
        expected = getattr(operator, compare)(left.astype(object), right.astype(object))
        np.testing.assert_array_equal(actual, expected)
