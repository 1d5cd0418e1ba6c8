import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import phloem as ph
from phloem.plugin import registered

from .toys import Plugin, ToyBackend, ToyMemory


@pytest.fixture(autouse=True)
def _default_selection(monkeypatch):
    monkeypatch.delenv("PHLOEM_BACKEND", raising=False)
    ph.set_backend()
    yield
    ph.set_backend()


@pytest.fixture
def toy():
    """Adds toy:0 and toy:1, their backend `toy`, and the host's `quick`. Both have shortcuts."""
    memory = ToyMemory()
    backend = ToyBackend("toy", memory="toy", shortcuts=True)
    quick = ToyBackend("quick", priority=-1, shortcuts=True, strided=True)
    with registered(Plugin(backend, quick, memories=[memory])):
        yield SimpleNamespace(memory=memory, backend=backend, quick=quick)


@pytest.fixture
def python(tmp_path):
    """Runs a program in a new process that can import from `tmp_path`, and gives its output."""

    def run_program(program, *arguments, status=0, **variables):
        start = ["-m", "phloem"] if program == "phloem" else ["-c", textwrap.dedent(program)]
        process = subprocess.run(
            [sys.executable, *start, *arguments],
            cwd=tmp_path,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == status, process.stderr
        return process.stdout + process.stderr

    return run_program
