import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from phloem.plugin import API_VERSION, Backend, hookimpl, registered
from phloem_native import Native

NATIVE = Native("inner")


class Altered(Backend):
    """Native, with `alter(call, kernel)` in place of each kernel."""

    def __init__(self, alter, memory):
        super().__init__("altered", memory=memory, strided=True)
        self.alter = alter

    def supports(self, op, dtype):
        return True

    def prepare(self, call):
        return self.alter(call, NATIVE.prepare(call))


@pytest.fixture
def install():
    """Registers a plugin for the rest of the test."""

    def add(backends=(), memories=(), ops=()):
        plugin = SimpleNamespace(
            PHLOEM_API_VERSION=API_VERSION,
            phloem_backends=hookimpl(lambda: backends),
            phloem_memories=hookimpl(lambda: memories),
            phloem_ops=hookimpl(lambda: ops),
        )
        stack.enter_context(registered(plugin))

    with ExitStack() as stack:
        yield add


@pytest.fixture
def altered(install):
    """Registers the backend "altered", and returns it."""

    def add(alter, memory=None):
        backend = Altered(alter, memory.name if memory else "host")
        install([backend], [memory] if memory else [])
        return backend

    return add


@pytest.fixture
def python():
    """Runs Python in a new process with more environment variables, and returns what it printed."""

    def run(*arguments, **variables):
        process = subprocess.run(
            [sys.executable, "-W", "error", *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run
