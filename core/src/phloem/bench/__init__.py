"""The benchmark harness, and `phloem bench`, its short form.

A `Case` names its workload, a module with two functions:

- `prepare_case(case, implementation)` does what is not timed and returns a `PreparedCall`, or
  raises `UnsupportedCaseError`.
- `verify_result(case, result)` raises `WrongResultError` unless `result` matches the reference.
  It may return a `Sample`, which is compared between the implementations.

A `Runner` calls them in worker processes and times the call, and `report` formats the results.
The package uses only phloem's public names, so it can also time another checkout.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing

from phloem.bench import report
from phloem.bench.case import Shape
from phloem.bench.expressions import EXPRESSIONS, create_expression_case
from phloem.bench.implementations import (
    DEFAULT_PEERS,
    PEERS,
    PHLOEM,
    check_installed,
    is_installed,
)
from phloem.bench.runner import Runner

__all__ = ["PEERS", "main"]

SHAPES = ((1, 101), (127, 509), (4093, 1021))


def main(peers: Sequence[str] | None = None, shapes: Iterable[Shape] = SHAPES) -> int:
    """Time a few ops and fused chains beside other libraries, and print a table.

    Parameters
    ----------
    peers
        Keys of `PEERS`. By default, those that are installed, apart from `torch.compile`.
    shapes
        The operands' shapes, each with two axes.

    Returns
    -------
    int
        The exit status: 1 if any library raised or gave a wrong result, and otherwise 0.

    Raises
    ------
    ParameterError
        If one of `peers` is not installed.
    """
    selected = [PEERS[name] for name in peers or ()] or list(filter(is_installed, DEFAULT_PEERS))
    check_installed(selected)
    names = ", ".join(peer.name for peer in selected)
    print(f"Timing phloem, {names} on float32. The speed-up is over the fastest peer.\n")
    results = [
        report.Result(create_expression_case(name, shape), {})
        for shape in shapes
        for name in EXPRESSIONS
    ]
    for implementation in PHLOEM, *selected:  # one process at a time, which needs no psutil
        with closing(Runner()) as runner:
            for result in results:
                result.measurements.update(runner.measure_case(result.case, [implementation]))
    print(report.format_cases(results))
    print(f"\nGeometric mean: {report.format_mean(result.speedup for result in results)}")
    if failures := report.format_failures(results):
        print(f"\n{failures}")
    return int(bool(failures))
