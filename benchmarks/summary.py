"""A suite's section of the report: geometric means, and then the cases."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from phloem.bench.case import Case, Role
from phloem.bench.implementations import PHLOEM
from phloem.bench.report import (
    Result,
    format_cases,
    format_failures,
    format_mean,
    format_ratio,
    format_table,
    list_implementations,
)


def _format_size(size: int) -> str:
    units = ((1 << 20, " M"), (1 << 10, " K"), (1, ""))
    return next(f"{size // unit}{suffix}" for unit, suffix in units if size % unit == 0)


_GROUPINGS: tuple[Callable[[Case], str], ...] = (
    lambda case: f"size {_format_size(case.size)}",
    lambda case: case.family + ", gradients" * ("_grad" in case.op and case.size > 0),
    lambda case: "+".join(case.dtypes),
    lambda case: "broadcast" if case.family == "elementwise" and case.shapes[1:] else case.layout,
)


def format_speedups(results: Sequence[Result]) -> str:
    """Return the mean speed-ups by kind of case and by interface, or "" if no peer was timed."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    groups["all", PHLOEM.name] = list(results)
    for get_label in _GROUPINGS:
        if len({get_label(result.case) for result in results}) > 1:
            for result in results:
                groups[get_label(result.case), PHLOEM.name].append(result)
    for subject in list_implementations(results, Role.SUBJECT):
        if subject.variant:
            groups[subject.name, subject.name] = list(results)
    peers = [peer.name for peer in list_implementations(results, Role.PEER)]
    rows = []
    for (label, subject), members in groups.items():
        speedups, *by_peer = (
            [ratio for result in members if (ratio := result.get_ratio(Role.PEER, peer, subject))]
            for peer in ("", *peers)
        )
        if speedups:
            faster_count = f"{sum(speedup > 1 for speedup in speedups)} of {len(speedups)}"
            cells = [format_mean(speedups), format_ratio(min(speedups)), faster_count]
            rows.append([label, *cells, *map(format_mean, by_peer)])
    header = ["speed-up over", "fastest peer", "worst case", "faster in", *peers]
    return format_table(header, rows) if rows else ""


def _format_metric_maxima(results: Sequence[Result]) -> str:
    maxima: dict[str, tuple[int, Case]] = {}
    for result in results:
        for implementation, measurement in result.measurements.items():
            for metric, value in measurement.metrics.items():
                label = f"{implementation.name}, {metric}"
                if label not in maxima or value > maxima[label][0]:
                    maxima[label] = value, result.case
    rows = [[label, *maximum] for label, maximum in maxima.items()]
    return format_table(["metric", "maximum", "case"], rows) if rows else ""


def _get_sort_key(result: Result) -> float:
    """Lower is worse: the speed-up over the peers or the baseline, or minus the largest metric."""
    metrics = (value for item in result.measurements.values() for value in item.metrics.values())
    return result.speedup or result.get_ratio(Role.BASELINE, "baseline") or -max(metrics, default=0)


def format_section(title: str, results: Sequence[Result], max_rows: int | None = None) -> str:
    """Return the summary, the worst `max_rows` of the cases, and the failures."""
    worst = sorted(results, key=_get_sort_key)[:max_rows]
    parts = [
        f"## {title}",
        format_speedups(results),
        _format_metric_maxima(results),
        format_cases(worst) if worst else "",
        f"The worst {len(worst)} of {len(results)} cases." if 0 < len(worst) < len(results) else "",
        format_failures(results),
    ]
    return "\n\n".join(filter(None, parts))
