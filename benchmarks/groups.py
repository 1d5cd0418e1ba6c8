"""The overall results, by group of cases: beside the peers, beside a baseline, and as a chart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from benchmarks.suites import SUITES
from phloem.bench.case import Case, Role
from phloem.bench.report import (
    Result,
    format_mean,
    format_ratio,
    format_table,
    list_implementations,
)

MEMORY_BOUND_FRACTION = 0.85
"""A case that reaches this fraction of a copy's rate is limited by memory bandwidth."""
_GROUP_BY_FAMILY = {
    "elementwise": "Elementwise",
    **dict.fromkeys(
        ("softmax family", "reductions", "norms", "loss"), "Softmax, reductions, norms, loss"
    ),
    "pooling": "Pooling and LRN",
    "fused": "Fused chains",
    "convolution": "Convolution",
    "matmul": "Matrix products",
}

Groups = Mapping[str, Sequence[Result]]


def _get_default_group(case: Case) -> str:
    family = "pooling" if case.op.startswith("lrn") else case.family
    return _GROUP_BY_FAMILY.get(family, "Selection, copies, dropout")


def group_results(results_by_suite: Groups) -> Groups:
    """Return the results of the timed suites by group."""
    groups = defaultdict(list)
    for name, results in results_by_suite.items():
        for result in results if SUITES[name].round_count else ():
            groups[SUITES[name].group or _get_default_group(result.case)].append(result)
    return groups


def _select_with_speedup(groups: Groups) -> Groups:
    """The interfaces are left out, since their cases repeat those of other groups."""
    selected = {label: [result for result in groups[label] if result.speedup] for label in groups}
    selected.pop(SUITES["interfaces"].group, None)
    return {label: results for label, results in selected.items() if results}


def format_peer_comparison(groups: Groups) -> str:
    """Return each group's mean speed-up over the peers, or "" if no peer was timed."""
    rows = []
    for label, results in _select_with_speedup(groups).items():
        rest = [result for result in results if (result.copy_fraction or 0) < MEMORY_BOUND_FRACTION]
        worst = min(rest, key=lambda result: result.speedup, default=None)
        rows.append(
            [
                label,
                len(results),
                format_mean(result.speedup for result in results),
                format_mean(result.get_ratio(Role.PEER, "torch") for result in results),
                len(results) - len(rest),
                format_mean(result.speedup for result in rest),
                sum(result.speedup < 0.9 for result in rest),
                f"{format_ratio(worst.speedup)}, {worst.case}" if worst else "-",
            ]
        )
    header = ["group", "cases", "speed-up", "over PyTorch", "memory-bound", "the rest"]
    table = format_table([*header, "under 0.9x", "worst"], rows)
    return f"## Beside the peers\n\n{table}" if rows else ""


def format_baseline_comparison(groups: Groups) -> str:
    """Return each group's mean time over the baseline's, by interface, or "" with no baseline."""
    rows = []
    for label, results in groups.items():
        for baseline in list_implementations(results, Role.BASELINE):
            subject = replace(baseline, role=Role.SUBJECT).name
            ratios = [
                (1 / speedup, str(result.case))
                for result in results
                if (speedup := result.get_ratio(Role.BASELINE, baseline.name, subject))
            ]
            mean = format_mean((ratio for ratio, _ in ratios), decimals=3)
            worst = f"{format_ratio(max(ratios)[0])}, {max(ratios)[1]}" if ratios else "-"
            rows.append([label, subject, f"{len(ratios)} of {len(results)}", mean, worst])
    table = format_table(["group", "interface", "cases", "time ratio", "worst"], rows)
    legend = "This checkout's time over the baseline's, as a geometric mean: above 1 is slower."
    return f"## Beside the baseline\n\n{legend}\n\n{table}" if rows else ""


def draw_chart(groups: Groups, path: Path) -> None:
    """Save a chart with a row for each group: a bar for its mean, and a tick for each case."""
    from matplotlib import pyplot

    groups = _select_with_speedup(groups)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "phloem"})
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.3 * len(groups)), layout="constrained")
    for row, results in enumerate(groups.values()):
        speedups = [result.speedup for result in results]
        mean = geometric_mean(speedups)
        axes.barh(row, mean - 1, 0.7, left=1, color="#9fd3a8" if mean > 1 else "#f0b5a8")
        axes.plot(speedups, [row] * len(speedups), "|", color="#1f3d28", alpha=0.35, markersize=6)
        axes.annotate(f"{mean:.2f}×", (1.01, row), xycoords=("axes fraction", "data"), va="center")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}×")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed-up over the fastest peer: each case, and the geometric mean")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
