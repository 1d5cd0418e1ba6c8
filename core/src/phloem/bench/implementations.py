"""The libraries that run on the CPU, and the environment that each needs for a fair time."""

from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import phloem as ph
from phloem.bench.case import Implementation, Role

BOUND_THREADS = {"OMP_PROC_BIND": "true"}
"""Without it, some schedulers put all of an OpenMP library's threads on one core."""

PHLOEM = Implementation("phloem", Role.SUBJECT)
NUMPY = Implementation("numpy")
TORCH = Implementation("torch", requires=("torch",), environment=BOUND_THREADS)
TORCH_COMPILE = replace(TORCH, library="torch.compile")
JAX = Implementation("jax", requires=("jax",))
ONNX_RUNTIME = Implementation("onnxruntime", requires=("onnx", "onnxruntime"))

DEFAULT_PEERS = (NUMPY, TORCH, JAX, ONNX_RUNTIME)
"""`torch.compile` is not among them, because it compiles for minutes."""
PEERS = {peer.name: peer for peer in (*DEFAULT_PEERS, TORCH_COMPILE)}


def is_installed(implementation: Implementation) -> bool:
    """Return whether the modules that `implementation` requires can be found."""
    return all(map(find_spec, implementation.requires))


def check_installed(implementations: Iterable[Implementation]) -> None:
    """Raise `ParameterError` unless all of `implementations` are installed."""
    for implementation in implementations:
        if not is_installed(implementation):
            packages = " and ".join(implementation.requires)
            raise ph.ParameterError(f"to time {implementation.name}, install {packages}")


def create_baseline(subject: Implementation, checkout: Path) -> Implementation:
    """Return `subject` with phloem and its plugins imported from the repository at `checkout`.

    Raises `ParameterError` if phloem's sources are not there.
    """
    if not (checkout / "core/src/phloem/__init__.py").is_file():
        raise ph.ParameterError(f"baseline: {checkout} has no core/src/phloem/__init__.py")
    return replace(
        subject,
        role=Role.BASELINE,
        shared_process=subject.shared_process and f"baseline {subject.shared_process}",
        source_paths=(checkout / "core/src", *sorted(checkout.glob("plugins/*/src"))),
    )
