"""The kernels under ASan and UBSan on the emulated GPU, and proof that those detect faults."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from phloem_cuda.codegen.compiler import SOURCE_DIRECTORY

ROOT = Path(__file__).parents[2]
# That one test loads cuDNN, which cannot find its sublibraries when ASan intercepts dlopen.
OPTIONS = ["-q", "-s", "-k", "not test_integers_go_to_the_host"]
FAULTS = {
    "a store past the end": (
        "elementwise.cu", "first < geometry.tail", "first <= geometry.tail",
        "vectors and a tail", "heap-buffer-overflow",
    ),
    "a misaligned vector": (
        "tile.cuh", "head = -(reinterpret", "head = 0 * (reinterpret",
        "unaligned rows", "misaligned address",
    ),
    "too little shared memory": (
        "thread_group.cuh", "get_shared_memory()) + index;", "get_shared_memory()) + index + 1;",
        "several warps", "heap-buffer-overflow",
    ),
    "a missing barrier": (
        "thread_group.cuh", "__syncthreads();", "",
        "several warps", "Not equal to tolerance",
    ),
    "a divergent shuffle": (
        "thread_group.cuh", "distance >= size) continue", "distance >= size || !rank) continue",
        "part of a warp", "deadlock",
    ),
}  # fmt: skip


def run_sanitized(*tests, kernels=SOURCE_DIRECTORY):
    """Run tests in a process that has ASan, which must be loaded before anything else."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "PHLOEM_TEST_GPU": "",
        "PHLOEM_TEST_KERNELS": str(kernels),
    }
    return subprocess.run(
        [sys.executable, "-m", "pytest", *OPTIONS, *(f"tests/cuda/{test}" for test in tests)],
        cwd=ROOT,
        env={**os.environ, **variables},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def get_test_id(name):
    return f"test_kernels.py::test_path[{name}]"


def test_the_most_complex_paths():
    process = run_sanitized(
        *map(get_test_id, ["vectors and a tail", "unaligned rows", "odd columns"])
    )
    assert process.returncode == 0, process.stdout


@pytest.mark.full
def test_every_path():
    process = run_sanitized(
        "test_kernels.py", "test_memory.py", "test_conformance.py::test_shapes_and_layouts"
    )
    assert process.returncode == 0, process.stdout


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS)
def test_an_injected_fault_is_detected(fault, tmp_path):
    file, original, faulty, example, symptom = FAULTS[fault]
    kernels = shutil.copytree(SOURCE_DIRECTORY, tmp_path / "kernels")
    source = (kernels / file).read_text()
    assert original in source
    (kernels / file).write_text(source.replace(original, faulty))
    process = run_sanitized(get_test_id(example), kernels=kernels)
    assert process.returncode != 0
    assert symptom in process.stdout
