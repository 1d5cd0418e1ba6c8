"""The workload whose call starts a process, and lasts until its first softmax is complete."""

import subprocess
import sys
import time

import numpy as np

from phloem.bench.case import Case, Implementation, PreparedCall, UnsupportedCaseError
from phloem.bench.verification import check_elements

PROGRAMS = {
    "phloem": "import numpy, phloem; y = phloem.softmax(numpy.random.rand{}.astype('f4'))",
    "torch": "import torch; y = torch.softmax(torch.rand{}, -1)",
}


def _run_program(program: str) -> tuple[float, float]:
    """Return the seconds until `program` has its result, and that result's sum."""
    command = [sys.executable, "-c", f"{program}; print(float(y.sum()), flush=True)"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        line, seconds = process.stdout.readline(), time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, float(line)


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    if implementation.variant or implementation.library not in PROGRAMS:
        raise UnsupportedCaseError
    program = PROGRAMS[implementation.library].format(case.shapes[0])
    return PreparedCall(
        lambda: _run_program(program)[1],
        time_batch=lambda count: sum(_run_program(program)[0] for _ in range(count)),
    )


def verify_result(case: Case, result: np.ndarray) -> None:
    check_elements(result, case.shapes[0][0], 1e-2)  # each row sums to 1
