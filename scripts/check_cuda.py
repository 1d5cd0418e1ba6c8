"""The whole check of the CUDA plugin on a real GPU, from a bare checkout, with no network.

    python scripts/check_cuda.py [--report FILE] [--full] [--limit SECONDS] [STAGE ...]

It needs NumPy, pluggy, mpmath, ml_dtypes, pytest, CuPy, NVRTC, cuDNN, PyTorch and
compute-sanitizer, but not phloem. It continues after failures, and exits with 1 if there were any.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SEARCH_PATH = [*os.get_exec_path(), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
BENCHMARKS = [sys.executable, "-m", "benchmarks", "--verbose", "--rows=1000"]
SANITIZER = [
    shutil.which("compute-sanitizer", path=os.pathsep.join(SEARCH_PATH)) or "compute-sanitizer",
    *("--error-exitcode=1", "--report-api-errors=no", "--tool"),
]
TIME_SHARES = (5, 1, 3)
"""Each stage group's share of the time limit. Unused time goes to the later groups."""


class Result(NamedTuple):
    """The outcome of one stage."""

    stage: str
    passed: bool
    seconds: float
    output: str


def get_stages(full: bool) -> list[dict[str, list[str]]]:
    """Each stage's command. The stages of one dict run together, and timings run alone."""
    conformance = [sys.executable, "tests/cuda/hardware/run_conformance.py", *["--full"] * full]
    tests = [
        "tests/cuda/test_kernels.py",
        "tests/cuda/test_casts.py",
        "tests/cuda/test_linear.py",
        "tests/cuda/test_memory.py",
        "tests/cuda/test_op_model.py",
        "tests/cuda/test_range.py",
        "tests/cuda/test_shortcut.py",
    ]
    return [
        {
            "info": [sys.executable, "-m", "phloem", "info"],
            "cuda": [*conformance, "cuda"],
            "cudnn": [*conformance, "cudnn"],
            "tests": [*PYTEST, *tests],
            "memcheck": [*SANITIZER, "memcheck", *PYTEST, tests[0]],
            "racecheck": [*SANITIZER, "racecheck", *PYTEST, tests[0]],
        },
        {"hardware": [*PYTEST, "-s", "tests/cuda/hardware"]},
        {"benchmarks": [*BENCHMARKS, "--suite", "cuda-launch", "cuda"]},
    ]


def make_environment(site: Path) -> dict[str, str]:
    """Variables that make this checkout's plugins discoverable. `site` is an empty directory."""
    projects = [
        ROOT / "core",
        *sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml")),
    ]
    for directory in projects:
        project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        name, version = project["name"], project["version"]
        entry_points = project.get("entry-points", {}).get("phloem", {})
        info = site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        lines = ["[phloem]", *(f"{key} = {module}" for key, module in entry_points.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
    paths = [site, *(directory / "src" for directory in projects), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "OPENBLAS_NUM_THREADS": "1",  # the conformance suite has a process for each core
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PHLOEM_TEST_GPU": "1",
    }


def run_stage(stage: str, command: list[str], variables: dict[str, str], timeout: float) -> Result:
    start = time.monotonic()
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            text=True,
            errors="replace",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    except OSError as error:
        return Result(stage, False, 0, f"cannot run {command[0]}: {error}")
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        output = f"{process.communicate()[0]}\ntimed out after {timeout:.0f} s"
    return Result(stage, process.returncode == 0, time.monotonic() - start, output)


def format_summary(result: Result) -> str:
    return f"{result.stage}: {'passed' if result.passed else 'FAILED'} in {result.seconds:.0f} s"


def main() -> int:
    stage_names = [stage for group in get_stages(False) for stage in group]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(stage_names)}")
    parser.add_argument("--report", type=Path, default=ROOT / "benchmarks/results/cuda.txt")
    parser.add_argument("--full", action="store_true", help="every check on every op and dtype")
    parser.add_argument("--limit", type=float, help="seconds in all (570, or 7200 with --full)")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(stage_names):
        parser.error(
            f"there is no stage called {unknown.pop()!r}: choose from {', '.join(stage_names)}"
        )

    selected = set(arguments.stages or stage_names)
    groups = [
        (group, share)
        for group, share in zip(get_stages(arguments.full), TIME_SHARES, strict=True)
        if selected & group.keys()
    ]
    deadline = time.monotonic() + (arguments.limit or (7200 if arguments.full else 570))
    results: list[Result] = []
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site, ThreadPoolExecutor(len(stage_names)) as pool:
        variables = make_environment(Path(site))
        while groups:
            timeout = (deadline - time.monotonic()) * groups[0][1] / sum(n for _, n in groups)
            running = [
                pool.submit(run_stage, stage, command, variables, timeout)
                for stage, command in groups.pop(0)[0].items()
                if stage in selected
            ]
            for future in as_completed(running):
                results.append(future.result())
                print(format_summary(results[-1]), flush=True)
                sections = [
                    f"\n===== {format_summary(result)}\n{result.output}" for result in results
                ]
                arguments.report.write_text("\n".join([*map(format_summary, results), *sections]))
    print(f"The report is {arguments.report}")
    return int(not all(result.passed for result in results))


if __name__ == "__main__":
    sys.exit(main())
