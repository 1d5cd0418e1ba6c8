"""The hardware check names a case that faults, and continues in a new process."""

import os
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import phloem as ph
from phloem.conformance import Outcome
from phloem.conformance._jobs import run_cases

CRASHES, RAISES = 3, 20


class Case(NamedTuple):
    dtype: int
    op = ph.relu.op

    @property
    def check(self):
        return SimpleNamespace(size="small" if self.dtype % 10 else "huge")

    def run(self):
        if self.dtype == CRASHES:
            os._exit(1)
        assert self.dtype != RAISES, "an illegal address"
        return Outcome(calls=1)


def make_cases():
    return [Case(number) for number in range(40)]


@pytest.mark.full
def test_each_fault_is_attributed_to_its_case():
    failures = {
        case.dtype: outcome.failures for case, outcome in run_cases(make_cases, jobs=2, huge_jobs=2)
    }
    assert "terminated abruptly" in failures.pop(CRASHES)[0]
    assert "an illegal address" in failures.pop(RAISES)[0]
    assert list(failures.values()) == [[]] * 38
