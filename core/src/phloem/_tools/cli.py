"""The `phloem` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import phloem
from phloem._backends.selection import SCOPE
from phloem._base.dtypes import FLOATS, as_dtype
from phloem._base.errors import DTypeError, PhloemError
from phloem.bench import PEERS
from phloem.bench import main as run_benchmarks

_SHORT = dict(zip(FLOATS, ("f16", "bf16", "f32", "f64"), strict=True))


def info() -> int:
    """Show the backends, their devices, and which of them claims which op."""
    from phloem.conformance import can_run

    scope, infos = SCOPE.get(), phloem.backends()
    registry = scope.get_registry()
    print(f"phloem {phloem.__version__}\n\nBackends, the highest priority first:")
    for entry in infos.values():
        status = ", ".join(
            location if location == device else f"{location} ({device})"
            for location, device in zip(entry.locations, entry.devices, strict=True)
        )
        print(f"  {entry.name} {entry.version}: {status or f'unavailable: {entry.reason}'}")
    if not infos:
        print("  none: install phloem-native")
    for fault in registry.faults:
        print(f"  plugin {fault.plugin} was left out: {fault.reason}")
    try:
        print(f"\nSelection: {', '.join(scope.get_selection().names)}\n")
    except PhloemError as error:
        print(f"\nSelection: {error}\n")

    dtypes = {}
    for name, short in _SHORT.items():
        try:
            dtypes[short] = as_dtype(name)
        except DTypeError as error:
            print(error, end="\n\n")
    usable = [registry.backends[name] for name in infos if infos[name].available]
    rows = [["op", *(backend.name for backend in usable)]]
    for op in registry.ops.values():
        claims = ([s for s, dtype in dtypes.items() if can_run(b, op, dtype)] for b in usable)
        rows.append([op.name, *(" ".join(claimed) or "-" for claimed in claims)])
    for row in rows:
        print(" ".join(cell.ljust(20) for cell in row).rstrip())
    return 0


def check(backend: str, **choice: Any) -> int:
    """Test everything that a backend claims."""
    from phloem.conformance import main

    return main(backend, **choice)


def bench(peers: list[str] | None) -> int:
    """Time a few ops and fused chains beside the peers that are installed."""
    return run_benchmarks(peers)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="phloem", description=phloem.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help=info.__doc__).set_defaults(command=info)
    checker = commands.add_parser("check", help=check.__doc__)
    checker.add_argument("backend")
    checker.add_argument("--full", action="store_true", help="add the huge and exhaustive cases")
    checker.add_argument("--small", action="store_false", dest="large", help="only small arrays")
    checker.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes to run cases in"
    )
    for name in "op", "dtype":
        checker.add_argument(
            f"--{name}",
            dest=f"{name}s",
            nargs="+",
            action="extend",
            metavar="NAME",
            help=f"only these {name}s",
        )
    checker.set_defaults(command=check)
    timer = commands.add_parser("bench", help=bench.__doc__)
    timer.add_argument("--peer", dest="peers", nargs="+", choices=PEERS, help="only these")
    timer.set_defaults(command=bench)
    arguments = vars(parser.parse_args(argv))
    try:
        status = int(arguments.pop("command")(**arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `phloem info | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except PhloemError as error:
        print(f"phloem: {error}", file=sys.stderr)
        return 2
