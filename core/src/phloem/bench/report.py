"""Results as Markdown tables, in ASCII and aligned for a terminal."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from phloem.bench.case import Case, Implementation, Role
from phloem.bench.implementations import PHLOEM
from phloem.bench.runner import Measurements


@dataclass(frozen=True)
class Result:
    """One case's measurements."""

    case: Case
    measurements: Measurements

    def get_ratio(self, role: Role, name: str = "", subject: str = PHLOEM.name) -> float | None:
        """Return the shortest time with `role` (and `name`, if given) over that of `subject`."""
        timed = {item: value.seconds for item, value in self.measurements.items() if value.seconds}
        subject_seconds = [timed[item] for item in timed if item.name == subject]
        others = [timed[item] for item in timed if item.role is role and name in ("", item.name)]
        return min(others) / subject_seconds[0] if others and subject_seconds else None

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over phloem's."""
        return self.get_ratio(Role.PEER)

    @property
    def copy_fraction(self) -> float | None:
        """The rate at which phloem moves the case's bytes, as a fraction of a copy's."""
        return self.get_ratio(Role.LIMIT)


def list_implementations(results: Iterable[Result], role: Role | None) -> list[Implementation]:
    """Return the implementations in `results` that have `role`, or any role if it is None."""
    implementations = dict.fromkeys(item for result in results for item in result.measurements)
    return [item for item in implementations if role in (None, item.role)]


def format_duration(seconds: float | None) -> str:
    """Return `seconds` to three significant digits, with a unit."""
    if seconds is None:
        return "-"
    unit, scale = ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_ratio(ratio: float | None, decimals: int = 2) -> str:
    """Return `ratio` as a factor, or a dash if it is None."""
    return "-" if ratio is None else f"{ratio:.{decimals}f}x"


def format_mean(ratios: Iterable[float | None], decimals: int = 2) -> str:
    """Return the geometric mean of the `ratios` that are not None."""
    present = list(filter(None, ratios))
    return format_ratio(geometric_mean(present) if present else None, decimals)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table whose first column is aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    first_width, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first_width, *("-" * (width - 1) + ":" for width in widths)])
    padded = ([row[0].ljust(first_width), *map(str.rjust, row[1:], widths)] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


_RATIO_COLUMNS: dict[str, Callable[[Result], str]] = {
    "speed-up": lambda result: format_ratio(result.speedup),
    "over baseline": lambda result: format_ratio(result.get_ratio(Role.BASELINE, "baseline")),
    "of a copy's rate": lambda result: (
        f"{result.copy_fraction:.0%}" if result.copy_fraction else "-"
    ),
}


def format_cases(results: Sequence[Result]) -> str:
    """Return a table with a row for each result. Columns that have no value are left out."""
    rows = []
    for result in results:
        named = {item.name: value for item, value in result.measurements.items()}
        row = {name: format_duration(measurement.seconds) for name, measurement in named.items()}
        row |= {label: format_cell(result) for label, format_cell in _RATIO_COLUMNS.items()}
        for name, measurement in named.items():
            row |= {f"{name}, {label}": str(value) for label, value in measurement.metrics.items()}
        rows.append({"case": str(result.case), **row})
    labels = dict.fromkeys(label for row in rows for label in row)
    header = [label for label in labels if any(row.get(label, "-") != "-" for row in rows)]
    return format_table(header, ([row.get(label, "-") for label in header] for row in rows))


def format_failures(results: Iterable[Result]) -> str:
    """Return a list of the implementations that failed and why, or "" if none did."""
    lines = [
        f"- {implementation.name}, {result.case}: {measurement.failure}"
        for result in results
        for implementation, measurement in result.measurements.items()
        if measurement.failure
    ]
    return "\n".join(["Not timed:\n", *lines]) if lines else ""


def has_phloem_failure(results: Iterable[Result]) -> bool:
    """Return whether this checkout's phloem raised or gave a wrong result in any case."""
    return any(
        implementation.role is Role.SUBJECT and measurement.failure
        for result in results
        for implementation, measurement in result.measurements.items()
    )
