"""A plugin author's slips are refused with their fix, where they would otherwise pass unseen."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import phloem as ph
from phloem import conformance
from phloem.formula import Value
from phloem.plugin import Accuracy, Backend, declare, derive, gradient, hookimpl, registered

from .toys import Plugin, ToyBackend, ToyLocation, ToyMemory


def module(**names):
    return type("Module", (), {"PHLOEM_API_VERSION": 1, **names})


@pytest.fixture
def square():
    @declare(lambda m, a: a * a, Accuracy.ROUNDED)
    def square(a: Value) -> Value:
        return a * a

    return square


@pytest.mark.parametrize(
    ("plugin", "fix"),
    [
        (SimpleNamespace(), "put `PHLOEM_API_VERSION = 1` beside its hooks"),
        (module(phloem_backends=lambda: [Backend("a")]), "decorate it with @hookimpl"),
        (module(phloem_backends=hookimpl(lambda: Backend("a"))), "a list, not <backend a>"),
        (module(phloem_memories=hookimpl(lambda: None)), "phloem_memories must return a list"),
        (Plugin(ops=[np.exp]), "<ufunc 'exp'>, which is not"),
    ],
)
def test_a_slip_in_a_hook(plugin, fix):
    with pytest.raises(ph.BackendError, match=fix), registered(plugin):
        pass


@pytest.mark.parametrize(
    ("locations", "fix"),
    [
        (list, "'toy' has no locations"),
        (lambda: [ToyLocation(0)], "toy:0 is made anew each time"),
        (lambda: [SimpleNamespace(name="gpu0")], "'gpu0': name it like 'toy:0'"),
    ],
)
def test_a_slip_in_a_memory_makes_its_backend_unavailable(locations, fix):
    memory = ToyMemory()
    memory.locations = locations
    with registered(Plugin(ToyBackend("toy", memory="toy"), memories=[memory])):
        assert fix in ph.backends()["toy"].reason


def no_annotations(x): ...
def whole_number(x: Value, k: int = 2): ...
def scaled(x: Value, k: float = 2): ...


@pytest.mark.parametrize(
    ("formula", "exact", "fix"),
    [
        (no_annotations, lambda m, x: x, "has no operand: annotate"),
        (whole_number, lambda m, x, k: x * k, "never see the `k` that a caller gives"),
        (scaled, lambda x, k: x * k, r"must take \(m, x, k\)"),
    ],
)
def test_a_slip_in_a_declaration(formula, exact, fix):
    with pytest.raises(ph.DTypeError, match=fix):
        declare(exact, Accuracy.ULP)(formula)


@pytest.mark.parametrize(
    ("expression", "fix"),
    [
        (np.exp, "use the functions of phloem.formula"),
        (ph.exp, "use the functions of phloem.formula"),
        (math.exp, "use the functions of phloem.formula"),
        (lambda x: x**2, "multiply, or use"),
        (lambda x: (x > 0) & (x < 1), "nest where"),
    ],
)
def test_a_slip_in_a_formula(expression, fix):
    def formula(x: Value) -> Value:
        return expression(x)

    with pytest.raises(ph.DTypeError, match=fix):
        declare(lambda m, x: x, Accuracy.ULP)(formula)([1.0])


def test_a_formula_may_use_numpy_scalars():
    @declare(lambda m, x: 2 * x + 1, Accuracy.ULP)
    def line(x: Value) -> Value:
        return np.sqrt(4.0) * x + np.float64(1)

    assert line([3.0]).tolist() == [7]


@pytest.mark.parametrize("dtypes", ["float32", [np.float32], [np.dtype("f4")], ["f4"]], ids=repr)
def test_a_kernel_takes_any_spelling_of_a_dtype(dtypes):
    backend = Backend("a")
    backend.kernel(ph.neg, dtypes)(np.negative)
    assert backend.supports(ph.neg.op, np.dtype("float32"))


def test_a_slip_in_a_kernel():
    with pytest.raises(ph.DTypeError, match="'flaot32' is not a dtype"):
        Backend("a").kernel(ph.neg, ["flaot32"])
    with pytest.raises(ph.DTypeError, match=r"an op such as ph\.relu, not 'relu'"):
        Backend("a").kernel("relu")


def test_a_slip_in_a_gradient(square):
    def square_grad(x: Value, dy: Value) -> Value:
        return 2 * x * dy

    with pytest.raises(ph.DTypeError, match="takes `x`, which nothing provides"):
        gradient(square, lambda m, x, dy: 2 * x * dy)(square_grad)
    with pytest.raises(ph.DTypeError, match="no operand `x`, only a"):
        derive(square, x=lambda dy, a: 2 * a * dy)
    assert not square.op.backward


@pytest.mark.parametrize("listed", [False, True])
def test_a_gradient_is_checked_whether_or_not_the_hook_lists_it(square, listed):
    @gradient(square, lambda m, a, dy: 3 * a * dy)
    def square_grad(a: Value, dy: Value) -> Value:
        return 3 * a * dy

    with registered(Plugin(ops=[square, *[square_grad] * listed])):
        cases = conformance.cases("native", ops="square_grad", dtypes="float64", large=False)
        assert [case.check.name for case in cases if case.run().failures] == ["finite differences"]
