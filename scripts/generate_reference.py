"""Rewrite the end of docs/ops.md from the ops' declarations and the backends' claims.

It needs no device and no driver, so the page is the same wherever it is generated.
"""

import argparse
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import ml_dtypes  # noqa: F401 (it tells NumPy of bfloat16)
import numpy as np

from phloem import ops
from phloem.conformance import can_run
from phloem.plugin import Accuracy, Backend, Op

ROOT = Path(__file__).parents[1]
MARKER = "<!-- `python scripts/generate_reference.py` writes everything below. -->\n"
DRIVERS = ("cupy", "cupy.cuda", "pyopencl", "pyopencl.tools")
FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
ACCURACIES = {
    Accuracy.ROUNDED: "rounded",
    Accuracy.ULP: "4 ULP",
    Accuracy.RELATIVE: "relative",
    Accuracy.CONDITIONED: "conditioned",
}


def format_table(rows: Iterable[Sequence[str]], *header: str) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |\n" for row in rows]
    return f"| {' | '.join(header)} |\n{'|---' * len(header)}|\n{''.join(lines)}"


def make_entry(name: str, function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    shown = [
        str(parameter.replace(annotation=parameter.empty))
        for parameter in parameters
        if parameter.name != "out"
    ]
    call = f"`{name}({', '.join(shown)})`"
    if name != function.__name__:
        return [call, f"Another name for `{function.__name__}`.", "", ""]
    summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
    if not (op := getattr(function, "op", None)):
        return [call, summary, "", ""]
    return [call, summary, ACCURACIES[op.accuracy], f"`{op.overwrites}`" if op.overwrites else ""]


def format_reference() -> Iterator[str]:
    functions = [(name, getattr(ops, name)) for name in vars(ops)["__all__"]]
    for module, members in groupby(functions, lambda pair: pair[1].__module__):
        yield f"### {module.rpartition('.')[2].capitalize()}\n"
        yield format_table(
            (make_entry(*member) for member in members), "Op", "Gives", "Accuracy", "In place"
        )


def list_backends() -> list[Backend]:
    """Those of this repository: first the host's, whatever else is installed."""
    directories = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
    instances = [
        backend
        for name in directories
        for backend in import_module(f"phloem_{name}").phloem_backends()
    ]
    return sorted(instances, key=lambda backend: backend.memory != "host")


def format_claims(backend: Backend, op: Op) -> str:
    floats = [short for short, name in FLOATS.items() if can_run(backend, op, np.dtype(name))]
    integers = ["ints"] if "i" in op.keeps and can_run(backend, op, np.dtype("int64")) else []
    return ", ".join([*(["floats"] if len(floats) == len(FLOATS) else floats), *integers]) or "–"


def format_support() -> str:
    """Ops that have the same support share a row."""
    sys.modules.update({name: MagicMock(ndarray=np.ndarray) for name in DRIVERS})
    all_backends, groups = list_backends(), dict[tuple[str, ...], list[str]]()
    with patch(
        "phloem_opencl.kernel_table.list_devices", lambda: [MagicMock()]
    ):  # it has every dtype
        for op in ops.declared():
            row = tuple(format_claims(backend, op) for backend in all_backends)
            groups.setdefault(row, []).append(f"`{op.name}`")
    rows = ([", ".join(names), *row] for row, names in groups.items())
    return format_table(rows, "Ops", *(f"`{backend.name}`" for backend in all_backends))


def format_page() -> str:
    return "\n".join(["", "## Support\n", format_support(), "## Reference\n", *format_reference()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=ROOT / "docs/ops.md")
    page = parser.parse_args().page
    preamble, marker, _ = page.read_text(encoding="utf-8").partition(MARKER)
    if not marker:
        parser.error(f"{page} lacks the line {MARKER}")
    page.write_text(preamble + MARKER + format_page(), encoding="utf-8", newline="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
