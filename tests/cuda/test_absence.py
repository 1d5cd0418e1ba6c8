"""Without a GPU, CuPy, NVRTC or cuDNN the host still works, and the error says how to fix it."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import cupy
import numpy as np
import pluggy
import pytest

import phloem as ph
from phloem_cuda.codegen import compiler
from phloem_cuda.libraries.cublas import CUBLAS
from phloem_cuda.libraries.cudnn.library import CUDNN
from tests.cuda.emulator.driver import rediscover_backends

ROOT = Path(__file__).parents[2]


def run_python(program):
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PHLOEM_BACKEND": ""}
    process = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, text=True
    )
    return process.stdout + process.stderr


def test_host_calls_never_import_cupy():
    program = """
import sys, phloem as ph
ph.softmax(ph.relu(ph.tensor([1, 2]))).numpy(), ph.add([1.0], range(3)), ph.empty_cache()
print(sorted(name for name in sys.modules if name.startswith(("cupy", "cuda", "phloem_cuda"))))
"""
    assert (
        run_python(program)
        == "['phloem_cuda', 'phloem_cuda.backend', 'phloem_cuda.installation']\n"
    )


def test_no_gpu():
    output = run_python("import phloem as ph; print(ph.relu([-1.0])); ph.use('cuda')")
    assert "[0.]" in output
    assert "BackendError: backend 'cuda' is unavailable: CUDA shows no GPU" in output


def assert_unavailable(backend, reason):
    with rediscover_backends():
        assert reason in ph.backends()[backend].reason
        with pytest.raises(ph.BackendError, match=r"pip install .phloem-cuda\[cuda13\]"):
            ph.use(backend)
        assert ph.relu([-1.0]) == [0]


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_unavailable("cuda", "CuPy cannot be imported")


def test_an_old_cupy(monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "13.6.0")
    assert_unavailable("cudnn", "CuPy is 13.6.0")


def raise_missing_file(*_):
    raise RuntimeError("no such file")


def test_no_nvrtc(driver, monkeypatch):
    compiler.load_nvrtc.cache_clear()
    monkeypatch.setattr(compiler.nvrtc, "getSupportedArchs", raise_missing_file)
    assert_unavailable("cuda", "NVRTC cannot be loaded")


def test_no_cudnn_leaves_cuda(driver, monkeypatch):
    compiler.load_nvrtc()  # which uses the same loader
    CUBLAS.load_library()
    monkeypatch.setattr(CUDNN, "_loaded", None)
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", raise_missing_file)
    assert_unavailable("cudnn", "cuDNN cannot be loaded")
    assert ph.backends()["cuda"].available
    x = ph.ones((1, 1, 1), location="cuda")
    with ph.use("cuda"):
        assert ph.conv(x, x).numpy().item() == 1
    monkeypatch.setattr(CUBLAS, "_loaded", None)
    x = ph.ones((1, 2, 2), location="cuda")
    for function in ph.conv, ph.matmul:
        with ph.use("cuda"), pytest.raises(ph.BackendError, match=r"needs cuBLAS.*pip install"):
            function(x, x)


def test_cudnn_is_found_where_pathfinder_is_too_old(monkeypatch):
    path = CUDNN.find_path()
    monkeypatch.setattr("cuda.pathfinder.__version__", "1.6.0")
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", raise_missing_file)
    assert Path(CUDNN.find_path()).samefile(path)


def test_the_hardware_check_finds_the_plugins_uninstalled_and_continues_after_failures(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (packages := tmp_path / "packages").mkdir()
    for module in np, pluggy:
        for directory in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (packages / directory.name).symlink_to(directory)
    report = tmp_path / "report.txt"
    process = subprocess.run(
        [tmp_path / "bare/bin/python", ROOT / "scripts/check_cuda.py", "--report", report],
        env={"PYTHONPATH": str(packages), "PATH": "", "CUDA_HOME": str(tmp_path)},
        capture_output=True,
    )
    text = report.read_text()
    assert process.returncode == 1
    assert "info: passed" in text
    assert "cuda 0.1.0: unavailable: CuPy cannot be imported" in text
    assert "cannot run compute-sanitizer" in text
    assert "benchmarks: FAILED" in text
