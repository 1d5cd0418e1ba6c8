"""Runs the conformance suite: its default cases and the huge and exhaustive ones, or `--full`."""

import argparse
import os
import sys
from functools import partial

from phloem import conformance
from phloem.conformance._jobs import run_cases

MAX_PROCESSES = 14
PROCESSES_PER_HUGE_CASE = 4


def select_cases(backend, full):
    """The long sums of products are checked in every dtype, since the libraries differ by dtype."""
    all_cases = conformance.cases(backend, full=True)
    expensive = [
        case
        for case in all_cases
        if case.check.size in ("huge", "exhaustive") or case.check.name == "equal terms"
    ]
    default = [case for case in conformance.cases(backend) if case.check.name != "equal terms"]
    return all_cases if full else expensive + default


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--full", action="store_true")
    arguments = parser.parse_args()
    jobs = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    get_cases = partial(select_cases, arguments.backend, arguments.full)
    results = run_cases(get_cases, jobs, max(jobs // PROCESSES_PER_HUGE_CASE, 1))
    sys.exit(conformance.report(arguments.backend, results))
