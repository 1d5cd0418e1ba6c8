"""Run every float32 through each 4-ULP function of a backend, and print the worst errors.

The references are NumPy's and SciPy's float64 functions, whose own error is some 2⁻²⁹ of a float32
ULP. The exit status is 1 if any result breaks the conformance suite's rules.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

import phloem as ph
from phloem.conformance._accuracy import find_errors, make_expected, measure_ulps
from phloem.plugin import Accuracy

Array = NDArray[Any]

REFERENCES: dict[str, Callable[[Array], Array]] = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "erf": special.erf,
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "softplus": lambda x: -special.log_expit(-x),
    "silu": lambda x: np.maximum(x, -1e300) * special.expit(x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
}
CHUNK = 1 << 16  # so that the float64 temporaries stay in the cache


@dataclass
class WorstError:
    """The largest error so far. Correctly rounded results are not looked at, so it starts at ½."""

    error: float = 0.5
    x: float | None = None

    def record_errors(self, errors: Array, x: Array) -> None:
        if errors.size and errors.max() > self.error:
            self.error, self.x = float(errors.max()), float(x[errors.argmax()])


@dataclass
class Sweep:
    """What one function's inputs showed."""

    normal: WorstError
    subnormal: WorstError
    inputs: int = 0
    failures: int = 0


def iterate_chunks(stride: int) -> Iterator[Array]:
    """Every `stride`th bit pattern, as float32."""
    steps = np.arange(0, min(CHUNK * stride, 1 << 32), stride, dtype=np.uint32)
    for start in range(0, 1 << 32, CHUNK * stride):
        count = len(range(start, 1 << 32, stride))
        yield (steps[:count] + np.uint32(start)).view(np.float32)


@np.errstate(all="ignore")
def sweep_function(name: str, stride: int) -> Sweep:
    function, tally = getattr(ph, name), Sweep(WorstError(), WorstError())
    for x in iterate_chunks(stride):
        tally.inputs += len(x)
        actual, exact = function(x), REFERENCES[name](x.astype(np.float64))
        differs = actual.view(np.uint32) != exact.astype(np.float32).view(np.uint32)
        suspects = np.flatnonzero(differs & ~(np.isnan(actual) & np.isnan(exact)))
        if suspects.size:
            x, actual, exact = x[suspects], actual[suspects], exact[suspects]
            expected = make_expected(exact, signed=True)
            tally.failures += int(find_errors(actual, expected, Accuracy.ULP).sum())
            errors, tiny = measure_ulps(actual, expected), np.abs(exact) < np.finfo(np.float32).tiny
            tally.normal.record_errors(errors[~tiny], x[~tiny])
            tally.subnormal.record_errors(errors[tiny], x[tiny])
    return tally


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help=f"default: {' '.join(REFERENCES)}")
    parser.add_argument("--backend", default="simd")
    parser.add_argument(
        "--sample", type=int, default=1, metavar="N", help="take every Nth input; make N odd"
    )
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.functions) - set(REFERENCES):
        parser.error(f"there is no reference for {', '.join(sorted(unknown))}")
    if not 1 <= arguments.sample < 1 << 32:
        parser.error("--sample must be from 1 to 2**32 - 1")

    failures = 0
    with ph.use(arguments.backend):
        print("| Function | Inputs | Worst ULP | At x | Worst subnormal steps | Failures |")
        print("|---|--:|--:|--:|--:|--:|")
        for name in arguments.functions or REFERENCES:
            report = sweep_function(name, arguments.sample)
            where = "" if report.normal.x is None else f"{report.normal.x:.9g}"
            print(
                f"| `{name}` | {report.inputs:,} | {report.normal.error:.2f} | {where} "
                f"| {report.subnormal.error:.2f} | {report.failures:,} |",
                flush=True,
            )
            failures += report.failures
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
