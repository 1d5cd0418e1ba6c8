"""Times phloem beside other libraries, a plain copy, or the phloem of another checkout.

A speed-up is the time of the case's fastest peer over phloem's; a summary gives geometric means.
PHLOEM_BACKEND and PHLOEM_NUM_THREADS apply as usual.
"""

import argparse
import json
import shlex
import sys
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import phloem as ph
from benchmarks import groups
from benchmarks.implementations import ON_CPU
from benchmarks.machine import describe_machine
from benchmarks.suites import SUITES, Suite, redraw_shapes
from benchmarks.summary import format_section
from phloem.bench.case import Case, Implementation, Role
from phloem.bench.implementations import check_installed, create_baseline, is_installed
from phloem.bench.report import Result, format_duration, has_phloem_failure
from phloem.bench.runner import Runner
from phloem.bench.worker import Measurement


def parse_size(text: str) -> int:
    """Return the number that `text` gives, with an optional suffix K or M."""
    scale = {"K": 1 << 10, "M": 1 << 20}.get(text[-1].upper())
    return int(float(text[:-1]) * scale) if scale else int(text)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Return the options, with the suite "all" expanded."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = dict.fromkeys(item.name for suite in SUITES.values() for item in suite.implementations)
    default = ["headline", "small", "startup", "allocation"]
    add("--suite", nargs="+", choices=[*SUITES, "all"], default=default, help="all: the CPU's")
    add("--skip", nargs="+", choices=SUITES, default=[], metavar="SUITE", help="leave these out")
    add("--op", nargs="+", default=["*"], help="names or patterns, such as 'soft*' '*_grad'")
    add("--size", nargs="+", type=parse_size, help="element counts, such as 100 64K 1.5M")
    add("--match", default="", help="only cases whose name or family contains this, as 'axis=0'")
    add("--dtype", choices=["float32", "float64", "float16", "bfloat16"], help="for every case")
    add("--implementation", nargs="+", choices=names, help="instead of the suite's own")
    add("--no-peers", action="store_true", help="time no other library, nor the copy")
    add("--baseline", type=Path, metavar="CHECKOUT", help="also time the phloem of this repository")
    add("--seed", type=int, help="draw odd shapes near the usual ones")
    add("--reuse", action="store_true", help="do not time a peer whose time is saved")
    add("--rounds", type=int, help="for each implementation and case; usually 3")
    add(
        "--budget", type=float, default=15, help="milliseconds for a round; 100 times it for models"
    )
    add("--rows", type=int, default=40, help="cases to print; the saved report has them all")
    add("--verbose", action="store_true", help="print each case's times once they are measured")
    add("--chart", type=Path, help="draw the speed-ups in this file, such as docs/speed.svg")
    add("--results", type=Path, default=Path(__file__).parent / "results", help="output directory")
    options = parser.parse_args(argv)
    cpu_suites = [name for name in SUITES if "all" in options.suite and SUITES[name].is_on_cpu]
    selected = dict.fromkeys([*cpu_suites, *options.suite])
    options.suite = [name for name in selected if name not in ("all", *options.skip)]
    return options


def select_cases(suite: Suite, options: argparse.Namespace) -> list[Case]:
    """Return the suite's cases after the filters. Only ops on the CPU change dtype or shape."""
    if suite.sizes:
        sizes = options.size or suite.sizes
        cases = [replace(case, size=size) for size in sizes for case in suite.create_cases(size)]
    else:
        cases = list(suite.create_cases())
    if suite.sizes and suite.is_on_cpu:
        if options.dtype:
            cases = [replace(case, dtypes=(options.dtype,)) for case in cases]
        if options.seed is not None:
            cases = [redraw_shapes(case, options.seed) for case in cases]
    return [
        case
        for case in dict.fromkeys(cases)
        if any(fnmatch(case.op, pattern) for pattern in options.op)
        and options.match in f"{case} {case.family}"
    ]


def select_implementations(suite: Suite, options: argparse.Namespace) -> list[Implementation]:
    """Return the implementations to run. Raises `ParameterError` if a requested one is missing."""
    if options.implementation and suite.round_count:
        candidates = ON_CPU if suite.is_on_cpu else suite.implementations
        selected = [item for item in candidates if item.name in options.implementation]
        check_installed(selected)
    else:
        selected = list(filter(is_installed, suite.implementations))
    subjects = [item for item in selected if item.role is Role.SUBJECT]
    baselines = [create_baseline(item, options.baseline) for item in subjects if options.baseline]
    return (subjects if options.no_peers else selected) + baselines


def run_suite(suite: Suite, options: argparse.Namespace) -> list[Result]:
    """Measure the suite's cases, and save the times of the peers and the copy for `--reuse`."""
    path = options.results / "peer_times.json"
    saved: dict[str, dict[str, float]] = json.loads(path.read_text()) if path.exists() else {}
    cases, selected = select_cases(suite, options), select_implementations(suite, options)
    reusable = [item for item in selected if item.role in (Role.PEER, Role.LIMIT)]
    round_count = suite.round_count and (options.rounds or suite.round_count)
    budget = suite.budget_factor * options.budget / 1e3
    results: list[Result] = []
    with closing(Runner(round_count, budget, suite.probe)) as runner:
        for case in cases if selected else ():
            if sys.stderr.isatty() and not options.verbose:
                print(f"{len(results)}/{len(cases)} {case}\x1b[K", end="\r", file=sys.stderr)
            seconds = saved.setdefault(f"{case.workload} {case}", {})
            measurements = {
                item: Measurement(seconds=seconds[item.name])
                for item in reusable
                if options.reuse and item.name in seconds
            }
            measurements |= runner.measure_case(
                case, [i for i in selected if i not in measurements]
            )
            results.append(Result(case, {item: measurements[item] for item in selected}))
            if options.verbose:
                _print_result(results[-1])
            if reusable:
                seconds |= {i.name: time for i in reusable if (time := measurements[i].seconds)}
                path.write_text(json.dumps(saved))
            if suite.restarts_workers:
                runner.close()
    return results


def _print_result(result: Result) -> None:
    cells = (
        f"{implementation.name} {measurement.failure or format_duration(measurement.seconds)}"
        for implementation, measurement in result.measurements.items()
    )
    print(f"{result.case}: {', '.join(cells)}", flush=True)


def main(argv: list[str]) -> int:
    """Print and save the report. Returns 1 if phloem raised or gave a wrong result, else 0."""
    options = parse_arguments(argv)
    options.results.mkdir(parents=True, exist_ok=True)
    sections = [f"`{shlex.join(['python', '-m', 'benchmarks', *argv])}`\n\n{describe_machine()}"]
    print(sections[0])
    results_by_suite = {}
    for name in options.suite:
        if results := run_suite(SUITES[name], options):
            results_by_suite[name] = results
            sections.append(format_section(SUITES[name].title, results))
            print(f"\n{format_section(SUITES[name].title, results, options.rows)}", flush=True)
    if not results_by_suite:
        raise ph.ParameterError("no case matches --suite, --op, --match and --implementation")
    grouped = groups.group_results(results_by_suite)
    for section in (
        groups.format_peer_comparison(grouped),
        groups.format_baseline_comparison(grouped),
    ):
        if section:
            sections.append(section)
            print(f"\n{section}")
    path = options.results / "report.md"
    path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"\nSaved as {path}")
    if options.chart:
        groups.draw_chart(grouped, options.chart)
    return int(any(map(has_phloem_failure, results_by_suite.values())))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except ph.ParameterError as error:
        sys.exit(f"benchmarks: {error}")
