"""The manual's tables say what the code does."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import phloem as ph

ROOT = Path(__file__).parents[1]
COMING_FROM = (ROOT / "docs/coming-from.md").read_text(encoding="utf-8")


def test_the_op_reference_and_support_table_are_current(tmp_path):
    committed = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
    page = tmp_path / "ops.md"
    page.write_text(committed[: committed.index("## Support")], encoding="utf-8")
    no_devices = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(tmp_path)}
    script = "scripts/generate_reference.py"
    subprocess.run([sys.executable, ROOT / script, page], env=no_devices, check=True)
    assert page.read_text(encoding="utf-8") == committed, f"run python {script}"


def equivalents(library):
    """The rows of a library's section that begin with two expressions."""
    section = COMING_FROM.split(f"## {library}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|", section, re.MULTILINE)
    assert rows
    return rows


def assert_equivalent(theirs, ours, convert, **names):
    random = np.random.default_rng(0)
    shapes = {"x": (4, 6), "w": (3, 6), "b": (3,), "gain": (6,), "images": (2, 3, 7, 7)}
    shapes |= {"filters": (3, 3, 2, 2), "mean": (3,)}
    arrays = {name: random.normal(size=shape) for name, shape in shapes.items()}
    arrays |= {"var": random.uniform(1, 2, 3), "labels": np.array([0, 3, 1, 2])}
    results = []
    for expression in (theirs, ours):
        copies = {name: convert(array.copy()) for name, array in arrays.items()}
        results.append(np.asarray(eval(expression, {"ph": ph, **names, **copies})))
    np.testing.assert_allclose(*results, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize(("theirs", "ours"), equivalents("SciPy"))
def test_scipy_agrees(theirs, ours):
    assert_equivalent(theirs, ours, np.asarray, special=special, np=np)


@pytest.mark.interop
@pytest.mark.parametrize(("theirs", "ours"), equivalents("PyTorch"))
def test_pytorch_agrees(theirs, ours):
    import torch

    assert_equivalent(theirs, ours, torch.from_numpy, torch=torch, F=torch.nn.functional)


def test_every_name_of_ours_exists():
    for name in re.findall(r"\bph\.([\w.]*\w)", COMING_FROM):
        eval(f"ph.{name}")
