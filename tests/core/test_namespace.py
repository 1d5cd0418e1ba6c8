"""The public names, to Python and to a type checker."""

import subprocess
import sys
from pathlib import Path

import pytest

import phloem as ph
from phloem import ops, plugin

ERRORS = {
    "AllocationError": MemoryError,
    "BackendError": RuntimeError,
    "DTypeError": TypeError,
    "ExportError": BufferError,
    "FusionError": TypeError,
    "GradientError": RuntimeError,
    "IndexingError": IndexError,
    "LocationError": ValueError,
    "ParameterError": ValueError,
    "ShapeError": ValueError,
    "UnwrittenError": ValueError,
}
OTHERS = {
    "PhloemError", "TransferWarning", "Tensor", "tensor", "empty", "zeros", "ones", "full",
    "use", "set_backend", "backends", "explain", "trace", "empty_cache", "value_and_grad", "fuse",
}  # fmt: skip


def test_all_is_the_ops_and_these():
    assert sorted(ph.__all__) == sorted([*ERRORS, *OTHERS, *ops.__all__])
    assert all(getattr(ph, name).__doc__ for name in ph.__all__)
    assert all(hasattr(plugin, name) for name in plugin.__all__)


@pytest.mark.parametrize("name", ERRORS)
def test_each_error_is_also_a_builtin(name):
    assert issubclass(getattr(ph, name), ph.PhloemError)
    assert issubclass(getattr(ph, name), ERRORS[name])


def test_a_type_checker_knows_what_comes_out():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    program = Path(__file__).with_name("typed_usage.py")
    process = subprocess.run([*command, program], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
