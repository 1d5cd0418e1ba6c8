"""What the suite chooses to run, and what it reports."""

import math

import numpy as np
import pytest

import phloem as ph
from phloem import conformance
from phloem import formula as f
from phloem._tools.cli import main as command
from phloem.conformance._oracle import Oracle
from phloem.formula import Value
from phloem.plugin import Accuracy, Axis, Backend, Decline, declare, gradient

SMALL = {"dtypes": ["float32"], "large": False}


def scaled_by(factor):
    def alter(call, right):
        def kernel(*arguments):
            right(*arguments)
            with np.errstate(all="ignore"):
                arguments[-1][...] *= np.float32(factor)

        return kernel

    return alter


@pytest.mark.parametrize(("kernel", "status"), [(np.negative, 0), (np.positive, 1)])
def test_one_kernel_is_checked_from_the_command_line(install, capsys, kernel, status):
    backend = Backend("mine")
    backend.kernel(ph.neg, ["float32"])(kernel)
    install([backend])
    assert {(case.op, case.dtype.name) for case in conformance.cases("mine")} == {
        (ph.neg.op, "float32")
    }
    assert command(["check", "mine"]) == status
    assert ("FAILED" in capsys.readouterr().out) == bool(status)


def test_a_failure_names_the_op_dtype_input_and_both_values(altered, capsys):
    altered(scaled_by(2))
    assert conformance.main("altered", ops=["softplus_grad"], **SMALL) == 1
    report = capsys.readouterr().out
    assert "FAILED softplus_grad, float32, known values" in report
    assert "x=0.0, dy=1.0: got 1.0, expected 0.5" in report


def test_a_failure_in_a_row_shows_the_row(altered):
    altered(scaled_by(2))
    (case,) = (
        case
        for case in conformance.cases("altered", ops=["log_softmax"], **SMALL)
        if case.check.name == "known values"
    )
    with pytest.raises(AssertionError, match=r"at \[1\], x=\[20.0, 0.0\]: got -40.0, expected -20"):
        case.verify()


def test_a_backend_that_claims_nothing_does_not_pass(install, capsys):
    install([Backend("idle")])
    assert conformance.main("idle") == 1
    assert "idle claims nothing" in capsys.readouterr().out


def test_a_backend_that_declines_everything_does_not_pass(altered, capsys):
    def decline(call, right):
        raise Decline("not today")

    altered(decline)
    assert conformance.main("altered", ops=["relu"], **SMALL) == 1
    report = capsys.readouterr().out
    assert "declined by altered: not today" in report
    assert "relu for float32 went untested" in report
    assert "0 cases passed, 0 failed" in report


def test_declines_are_counted_apart_from_passes(altered, capsys):
    def last_axis_only(call, right):
        if call.options["axis"] != (len(call.result_shape) - 1,):
            raise Decline("only the last axis")
        return right

    altered(last_axis_only)
    outcomes = [case.run() for case in conformance.cases("altered", ops=["softmax"], **SMALL)]
    passed = sum(bool(outcome.calls) for outcome in outcomes)
    assert 0 < passed < len(outcomes)
    assert conformance.main("altered", ops=["softmax"], **SMALL) == 0
    assert f"{passed} cases passed, 0 failed, {len(outcomes) - passed} declined" in (
        capsys.readouterr().out
    )


def test_a_failure_to_compile_is_not_a_decline(altered, capsys):
    def broken(call, right):
        raise ph.BackendError("the compiler is missing")

    altered(broken)
    assert conformance.main("altered", ops=["relu"], **SMALL) == 1
    assert "raised BackendError: relu: the compiler is missing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("approximate", "factor", "status"), [(False, 1.0001, 1), (True, 1.0001, 0), (True, 1.1, 1)]
)
def test_an_approximate_backend_has_small_errors_listed(
    altered, capsys, approximate, factor, status
):
    altered(scaled_by(factor)).approximate = approximate
    assert conformance.main("altered", ops=["tanh", "softmax"], **SMALL) == status
    assert ("  tanh, float32: " in capsys.readouterr().out) == approximate


def test_filters_choose_ops_and_dtypes():
    chosen = conformance.cases("native", ops=["exp", "add"], dtypes=["float16", "int8"])
    assert {(case.op.name, case.dtype.name) for case in chosen} == {
        ("exp", "float16"),
        ("add", "float16"),
        ("add", "int8"),
    }


@pytest.mark.parametrize(
    ("backend", "choice", "message"),
    [
        ("nosuch", {}, "no backend called 'nosuch'"),
        ("native", {"ops": ["rleu"]}, "no op called 'rleu'"),
        ("native", {"dtypes": ["complex64"]}, "complex64 is not supported"),
    ],
)
def test_an_unknown_name_is_an_error(backend, choice, message):
    with pytest.raises(ph.PhloemError, match=message):
        conformance.cases(backend, **choice)


def test_leaving_out_large_cases_keeps_every_array_small(altered):
    sizes = []

    def measure(call, right):
        sizes.extend(math.prod(shape or ()) for shape in (*call.shapes, call.result_shape))
        return right

    altered(measure)
    assert conformance.main("altered", ops=["add", "softmax"], **SMALL) == 0
    assert max(sizes) <= 20_000


def test_the_default_run_has_every_ordinary_check_and_the_full_run_has_more():
    default, full = (conformance.cases("native", full) for full in (False, True))
    assert len({str(case) for case in full}) == len(full)
    assert {str(case) for case in default} < {str(case) for case in full}
    assert {case.check.name for case in full} - {case.check.name for case in default} == {
        "every input",
        "millions of elements",
        "sums of 20,000,000 on axis 0",
        "sums of 20,000,000 on axis 1",
        "more than 2**31 elements",
    }


def new_ops():
    """Ops that core has never heard of. The last two have a wrong formula or definition."""

    @declare(lambda m, x, gain: gain * (m.exp(x) - 1), Accuracy.RELATIVE)
    def growth(x: Value, gain: float = 1) -> Value:
        return gain * f.expm1(x)

    @declare(lambda m, x, heat: m.exp(x / heat) / m.exp(x / heat).sum(), Accuracy.RELATIVE)
    def tempered(x: Value, heat: float = 2, axis: Axis = -1) -> Value:
        power = f.exp((x - f.row_max(x)) / heat)
        return power / f.row_sum(power)

    @declare(lambda m, x: m.exp(x) - 1, Accuracy.ULP)
    def cancelling(x: Value) -> Value:
        return f.exp(x) - 1

    @gradient(cancelling, lambda m, x, dy: dy * m.cos(x))
    def mistaken_grad(x: Value, dy: Value) -> Value:
        return dy * f.cos(x)

    return [growth, tempered, cancelling, mistaken_grad]


@pytest.mark.parametrize(
    ("op", "failing"),
    [
        ("growth", set()),
        ("tempered", set()),
        ("cancelling", {"whole range"}),
        ("mistaken_grad", {"finite differences"}),
    ],
)
def test_a_plugins_op_is_covered(install, op, failing):
    install(ops=new_ops())
    chosen = conformance.cases("native", ops=[op], **SMALL)
    assert len(chosen) > 20
    assert {case.check.name for case in chosen if case.run().failures} == failing


@pytest.mark.parametrize(
    ("function", "x", "value"),
    [
        (ph.silu, -math.inf, -0.0),
        (ph.gelu, math.inf, math.inf),
        (ph.reciprocal, -0.0, -math.inf),
        (ph.reciprocal, -math.inf, -0.0),
        (ph.tanh, -0.0, -0.0),
        (ph.log, -1.0, math.nan),
        (ph.exp, -745.0, 5e-324),
        (ph.softplus, -700.0, 9.85967654375977e-305),
        (ph.sin, 1e22, -0.8522008497671888),
    ],
)
def test_the_oracle_takes_limits_and_keeps_tails(function, x, value):
    answer = Oracle(function.op, np.dtype("float64"), {}).evaluate_elements([x])
    assert (repr(float(answer["value"])), answer["slack"]) == (repr(value), 0)


WITHOUT = """
import sys
sys.modules[sys.argv[1]] = None
import phloem as ph
from phloem import conformance
try:
    print("status", conformance.main("native", ops=["neg"], large=False))
except ph.PhloemError as error:
    print("error", error)
"""


def test_without_mpmath_the_error_says_what_to_install(python):
    output = python("-c", WITHOUT, "mpmath")
    assert output.startswith("error") and "pip install 'phloem-core[check]'" in output


def test_without_ml_dtypes_the_report_says_that_bfloat16_went_untested(python):
    output = python("-c", WITHOUT, "ml_dtypes")
    assert "bfloat16 went untested" in output and "status 0" in output
