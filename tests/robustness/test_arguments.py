"""Awkward arguments, and names that look like code."""

import numpy as np
import pytest

import phloem as ph


@pytest.mark.parametrize("wrap", [np.asarray, ph.tensor, np.ndarray.tolist])
def test_assignment_drops_leading_axes_of_one(wrap):
    t = ph.zeros(3)
    t[:] = wrap(np.array([[1.0, 2.0, 3.0]]))
    t[0] = wrap(np.array([[7.0]]))
    assert t.numpy().tolist() == [7, 2, 3]
    with pytest.raises(ph.ShapeError, match=r"\(2, 3\) to shape \(3,\)"):
        t[:] = wrap(np.ones((2, 3)))


def test_such_an_assignment_carries_its_gradient():
    def compute_loss(x):
        t = ph.zeros(3, "float64")
        t[:] = x
        return ph.sum(t * [1, 2, 3])

    assert ph.value_and_grad(compute_loss)(np.ones((1, 3)))[1].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("dtype", "factors"), [("float32", [0.5, 2.0]), ("float16", [1e5, 1.0]), ("int8", [2, 3])]
)
def test_a_list_updates_a_tensor_in_its_own_dtype(dtype, factors):
    expected = np.array([0.25, 4]).astype(dtype)
    t = same = ph.tensor(expected)
    t *= factors
    t += [1, 2]
    expected[...] = expected * factors
    expected[...] = np.add(expected, [1, 2])
    assert t is same
    np.testing.assert_array_equal(t.numpy(), expected, strict=True)


@pytest.mark.parametrize(("error", "other"), [(ph.DTypeError, [0.5]), (ph.ShapeError, [[1], [2]])])
def test_a_list_that_does_not_fit_leaves_the_tensor_alone(error, other):
    t = ph.ones(2, "int32")
    with pytest.raises(error):
        t += other
    assert t.numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("error", "reducer"),
    [
        (ph.DTypeError, max),
        (ph.DTypeError, lambda windows, axis: None),
        (ph.DTypeError, lambda windows, axis: windows.sum(axis) * 1j),
        (ph.ShapeError, lambda windows, axis: windows.max()),
        (ph.ShapeError, np.cumsum),
    ],
)
def test_a_bad_reducer_is_named(error, reducer):
    out = np.zeros((1, 1, 2))
    with pytest.raises(error, match=r"pool: .*reducer.*like numpy\.max"):
        ph.pool(np.ones((1, 1, 4)), reducer, 2, out=out)
    assert not out.any()


def test_no_name_reaches_the_compiler(monkeypatch):
    from phloem_simd.codegen import compiler

    sources, compile_module = [], compiler.compile_module

    def record_module(module, *arguments):
        sources.append(str(module))
        return compile_module(module, *arguments)

    def marker_name(marker_name_x, marker_name_n):
        return ph.softmax(marker_name_x * marker_name_n)

    monkeypatch.setattr(compiler, "compile_module", record_module)
    with ph.use("simd"):
        np.testing.assert_array_equal(ph.fuse(marker_name)(np.ones(2), 3.0), [0.5, 0.5])
    assert sources
    assert "marker_name" not in "".join(sources)
