"""The examples run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("selection", "backend"),
    [("", "simd"), pytest.param("native", "native", marks=pytest.mark.full)],
)
def test_digits_learns_and_names_its_backend(selection, backend, tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-W", "error", EXAMPLES / "digits.py"],
        cwd=tmp_path,
        env=os.environ | {"PHLOEM_BACKEND": selection, "PYTHONUTF8": "1"},
        encoding="utf-8",
    )
    assert float(re.search(r"held-out accuracy: ([\d.]+)% of 450 digits", output)[1]) >= 95
    ran = set(re.findall(r"× (\w+) in float32 on (\w+)", output))
    ops = ("add", "gelu", "gelu_grad", "softmax", "log_softmax", "log_softmax_grad")
    assert ran == {(op, backend) for op in ops}
    assert re.search(
        rf"^softmax .* {backend} +[\d.]+ µs +[\d.]+ µs +[\d.]+×$", output, re.MULTILINE
    )


@pytest.mark.parametrize("backend", ["simd", pytest.param("native", marks=pytest.mark.full)])
@pytest.mark.slow
def test_the_convolutional_network_learns(backend):
    output = subprocess.check_output(
        [sys.executable, "-W", "error", EXAMPLES / "convnet.py"],
        env=os.environ | {"PHLOEM_BACKEND": backend},
        text=True,
    )
    assert float(re.search(r"held-out accuracy: ([\d.]+)% of 450 digits", output)[1]) >= 98
