"""Tests that use `device` skip if no device exists, unless PHLOEM_TEST_OPENCL is set."""

import os

import pytest

import phloem as ph
from tests.core.conftest import _default_selection, python  # noqa: F401


@pytest.fixture
def device():
    """The first OpenCL location."""
    if reason := ph.backends()["opencl"].reason:
        (pytest.fail if os.environ.get("PHLOEM_TEST_OPENCL") else pytest.skip)(reason)
    from phloem_opencl.discovery import list_devices

    return list_devices()[0]


@pytest.fixture
def launches(device, monkeypatch):
    """The name of each kernel that has been launched on `device`."""
    names, launch = [], device.runtime.launch_kernel

    def record_launch(kernel, *arguments):
        names.append(kernel.function_name)
        launch(kernel, *arguments)

    monkeypatch.setattr(device.runtime, "launch_kernel", record_launch)
    return names


@pytest.fixture
def compiled_sources(device, monkeypatch):
    """The source of each program that has been compiled for `device`."""
    sources, compile_source = [], device.runtime.compile_source

    def record_source(source):
        sources.append(source)
        return compile_source(source)

    monkeypatch.setattr(device.runtime, "compile_source", record_source)
    return sources
