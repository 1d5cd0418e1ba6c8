"""Without a device or PyOpenCL the host works as ever, and the plugin says what to do."""

from pathlib import Path

import pytest

USE = "import phloem as ph; print(ph.relu([-1.0])); ph.use('opencl')"


@pytest.fixture
def no_drivers(tmp_path, monkeypatch):
    """Variables that hide every driver from the loader."""
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)  # if empty, ocl-icd corrupts the heap
    return {"OCL_ICD_VENDORS": str(tmp_path)}


def test_host_calls_never_import_pyopencl(python):
    program = """
    import sys, phloem as ph
    ph.softmax(ph.relu(ph.tensor([1, 2]))).numpy(), ph.add([1.0], range(3)), ph.empty_cache()
    print(sorted(name for name in sys.modules if "opencl" in name))
    """
    assert python(program) == "['phloem_opencl']\n"


def test_no_device(python, no_drivers):
    output = python(USE, status=1, **no_drivers)
    assert "[0.]" in output
    assert "BackendError: backend 'opencl' is unavailable: OpenCL shows no device" in output
    assert "apt install pocl-opencl-icd" in output
    assert "unavailable: OpenCL shows no device" in python("phloem", "info", **no_drivers)


def test_no_pyopencl(python):
    output = python(f"import sys; sys.modules['pyopencl'] = None; {USE}", status=1)
    assert "[0.]" in output
    assert "PyOpenCL cannot be imported" in output
    assert "pip install pyopencl" in output


@pytest.mark.parametrize(("required", "status", "outcome"), [("", 0, "skipped"), ("1", 1, "error")])
def test_these_tests_skip_for_users_and_fail_in_ci(python, no_drivers, required, status, outcome):
    test = f"{Path(__file__).with_name('test_memory.py')}::test_ten_ops_make_one_upload"
    program = f"import sys, pytest; sys.exit(pytest.main([{test!r}, '-pno:cacheprovider']))"
    output = python(program, status=status, PHLOEM_TEST_OPENCL=required, **no_drivers)
    assert f"1 {outcome}" in output
    assert "OpenCL shows no device" in output
