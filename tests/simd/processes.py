"""Runs test code in a new process, which has compiled nothing and started no workers."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import faulthandler, gc, os, sys, threading, time
import numpy as np
import phloem as ph

faulthandler.enable()
x = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
"""
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or glibc")


def run_in_process(code, **variables):
    """The words that `code` prints, run on simd with these environment `variables`."""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "PHLOEM_BACKEND": "simd", **variables}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
    root = Path(__file__).parents[2]
    process = subprocess.run(
        command, cwd=root, env=environment, capture_output=True, text=True, timeout=150
    )
    assert (process.returncode, process.stderr) == (0, ""), process.stderr
    return process.stdout.split()
