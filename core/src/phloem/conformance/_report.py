"""Runs a backend's cases, and prints what they found."""

import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from phloem._base.dtypes import as_dtype
from phloem._base.errors import DTypeError
from phloem.conformance._cases import Case, cases
from phloem.conformance._jobs import run_cases
from phloem.conformance._trial import Difference, Outcome

_FAILURES_SHOWN = 3


def main(
    backend: str,
    full: bool = False,
    *,
    ops: Iterable[str] | None = None,
    dtypes: Iterable[str] | None = None,
    large: bool = True,
    jobs: int = 1,
) -> int:
    """Run cases and print a report.

    Parameters
    ----------
    backend, full, ops, dtypes, large
        As for `cases`, whose errors it raises.
    jobs
        How many processes share the cases.

    Returns
    -------
    int
        0 if they pass, and otherwise 1.
    """
    choose = partial(cases, backend, full, ops=ops, dtypes=dtypes, large=large)
    return report(backend, run_cases(choose, jobs))


def report(backend: str, found: Iterable[tuple[Case, Outcome]]) -> int:
    """Print each failure as it comes, and then a summary.

    Parameters
    ----------
    backend
        The name to print.
    found
        Each case with its outcome.

    Returns
    -------
    int
        0 if they pass, and otherwise 1.
    """
    start = time.perf_counter()
    results = []
    for case, outcome in found:
        results.append((case, outcome))
        if outcome.failures:
            _print_failures(case, outcome.failures)
    _print_differences(results)
    _print_gaps(results)

    failed = sum(bool(outcome.failures) for _, outcome in results)
    passed = sum(bool(outcome.calls and not outcome.failures) for _, outcome in results)
    print(
        f"{backend}: {passed} cases passed, {failed} failed, {len(results) - passed - failed} "
        f"declined ({sum(outcome.calls for _, outcome in results)} calls of "
        f"{len({case.op for case, _ in results})} ops in {time.perf_counter() - start:.1f} s)"
    )
    if not passed and not failed:
        print(f"{backend} {'ran' if results else 'claims'} nothing here, so it does not pass")
    return int(failed > 0 or passed == 0)


def _print_failures(case: Case, failures: Sequence[str]) -> None:
    lines = list(dict.fromkeys(failures))[:_FAILURES_SHOWN]
    if len(failures) > len(lines):
        lines.append(f"and {len(failures) - len(lines)} more")
    print(f"FAILED {case.op.name}, {case.dtype}, {case.check.name}")
    print(textwrap.indent("\n".join(lines), "  "), flush=True)


def _print_differences(results: Sequence[tuple[Case, Outcome]]) -> None:
    by_claim: dict[str, list[Difference]] = {}
    for case, outcome in results:
        for difference in outcome.differences:
            by_claim.setdefault(f"{case.op.name}, {case.dtype}", []).append(difference)
    if by_claim:
        print("This backend is approximate. Its results outside the stated accuracy:")
    for claim, differences in by_claim.items():
        print(f"  {claim}: {sum(difference.elements for difference in differences)} results")
        print(f"    {max(differences, key=lambda item: item.ulps).example}")


def _print_gaps(results: Sequence[tuple[Case, Outcome]]) -> None:
    """What went untested."""
    reasons = Counter(reason for _, outcome in results for reason in outcome.declines)
    for reason, count in reasons.most_common():
        print(f"{count} calls were declined by {reason}")
    tried = {
        (case.op, case.dtype) for case, outcome in results if outcome.calls or outcome.failures
    }
    for op, dtype in dict.fromkeys((case.op, case.dtype) for case, _ in results):
        if (op, dtype) not in tried:
            print(f"{op.name} for {dtype} went untested: it is claimed, but always declined")
    try:
        as_dtype("bfloat16")
    except DTypeError as error:
        print(f"bfloat16 went untested: {error}")
