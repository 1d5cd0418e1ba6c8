"""The description of the machine that heads a report."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from phloem.plugin import get_core_count

PACKAGES = re.compile(r"phloem-core|numpy|scipy|torch|jax|onnxruntime|dask|cupy.*|nvidia-cudnn.*")


def describe_machine() -> str:
    """Return the processors, the packages' versions and phloem's environment variables."""
    cpu = _read_model("cpuinfo", "model name") or platform.machine()
    gpu = _read_model("driver/nvidia/gpus/*/information", "Model")
    hardware = f"{cpu}, {get_core_count()} cores{gpu and ', '}{gpu}"
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = (
        f"{name} {installed[name]}" for name in sorted(filter(PACKAGES.fullmatch, installed))
    )
    variables = "".join(f" {k}={v}" for k, v in os.environ.items() if k.startswith("PHLOEM_"))
    return f"{hardware}. Python {platform.python_version()}, {', '.join(versions)}.{variables}"


def _read_model(pattern: str, key: str) -> str:
    matches = (re.search(rf"{key}\s*:\s*(.*)", p.read_text()) for p in Path("/proc").glob(pattern))
    return next((match[1] for match in matches if match), "")
