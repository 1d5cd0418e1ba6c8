"""Which ops the conformance suite tests on a backend, and what it says of a bad request."""

import numpy as np
import pytest

import phloem as ph
from phloem import conformance
from phloem._tools.cli import main as run_command
from phloem.formula import Value
from phloem.plugin import Accuracy, Backend, Values, declare, decompose, define

SMALL = {"dtypes": ["float32"], "large": False}


@declare(lambda m, x: (x + 1, x * 3), Accuracy.ROUNDED, outputs=("shifted", "scaled"))
def shift_and_scale(x: Value) -> tuple[Value, Value]:
    return x + 1, x * 3


def define_negation(decomposition):
    @define(
        lambda op, shapes, options: (shapes[0], options), Accuracy.ROUNDED, samples=[{"x": (3, 4)}]
    )
    def negation(x: Values):
        return -x

    decompose(negation)(decomposition)
    return negation


@pytest.mark.parametrize(("factor", "failing"), [(3, set()), (4, {"shift_and_scale[1]"})])
def test_each_output_is_checked(install, factor, failing):
    backend = Backend("mine", strided=True)

    @backend.kernel(shift_and_scale, ["float32"])
    @np.errstate(all="ignore")
    def write_outputs(x, shifted, scaled):
        shifted[...], scaled[...] = x + 1, x * factor

    install([backend], ops=[shift_and_scale])
    outcomes = {case: case.run() for case in conformance.cases("mine", **SMALL)}
    assert {case.op.name for case in outcomes} == {"shift_and_scale[0]", "shift_and_scale[1]"}
    assert {case.op.name for case, outcome in outcomes.items() if outcome.failures} == failing


@pytest.mark.parametrize(("decomposition", "status"), [(ph.neg, 0), (ph.abs, 1)])
def test_a_decomposition_is_checked(install, decomposition, status):
    install(ops=[define_negation(decomposition)])
    assert conformance.main("native", ops=["negation"], **SMALL) == status


def test_a_decomposition_is_claimed_only_if_every_step_is(install):
    negation, backend = define_negation(ph.neg), Backend("mine")
    backend.kernel(ph.neg, ["float32"])(np.negative)
    install([backend])
    assert conformance.can_run(backend, negation.op, np.dtype("float32"))
    assert not conformance.can_run(backend, negation.op, np.dtype("float64"))


@pytest.mark.parametrize("name", ["auto", "simd,native"])
def test_a_selection_is_not_a_backend_to_check(capsys, name):
    assert run_command(["check", name]) == 2
    choices = capsys.readouterr().err.partition("must name one of")[2]
    assert "native" in choices and "auto" not in choices


def test_a_bad_thread_count_is_one_error(python):
    program = """
import contextlib, sys
from phloem._tools.cli import main
with contextlib.redirect_stderr(sys.stdout):
    print(main(["check", "simd", "--op", "relu"]))
"""
    message, status = python("-c", program, PHLOEM_NUM_THREADS="many").splitlines()
    assert ("PHLOEM_NUM_THREADS" in message, status) == (True, "2")
