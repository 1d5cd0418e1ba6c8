"""Runs cases in several processes, since a backend that compiles spends most of its time so.

A faulty kernel can crash its process, or leave a GPU failing every later call. So a case that
raises or crashes there is reported by name, and a new process takes over.
"""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import TypeAlias

from phloem.conformance._cases import Case
from phloem.conformance._trial import Outcome

CaseFactory: TypeAlias = Callable[[], Sequence[Case]]

_GROUPS_PER_PROCESS = 16
_cases: list[Case] = []
"""In a worker."""


def run_cases(
    list_cases: CaseFactory, jobs: int, huge_jobs: int = 1
) -> Iterator[tuple[Case, Outcome]]:
    """Run the cases that `list_cases` gives, in up to `jobs` processes, each of which calls it too.

    No more than `huge_jobs` huge cases run at a time, since each needs gigabytes.
    """
    cases = list_cases()
    huge = [index for index, case in enumerate(cases) if case.check.size == "huge"]
    groups: dict[object, list[int]] = {}  # that share kernels and right answers
    for index, case in sorted(enumerate(cases), key=lambda pair: pair[1].op.elementwise):
        if case.check.size != "huge":
            groups.setdefault((case.op, case.dtype), []).append(index)
    processes = min(jobs, len(groups) // _GROUPS_PER_PROCESS)
    if processes <= 1:
        yield from ((case, case.run()) for case in cases)
        return
    longest_first = [
        *(huge[round_index::huge_jobs] for round_index in range(huge_jobs)),
        *groups.values(),
    ]
    for index, outcome in _run_groups(list_cases, longest_first, processes):
        yield cases[index], outcome


def _run_groups(
    list_cases: CaseFactory, groups: Sequence[Sequence[int]], processes: int
) -> Iterator[tuple[int, Outcome]]:
    """Each case's index and outcome, as they come. One worker runs all of a group."""
    workers, stopped = [_Worker(list_cases) for _ in range(processes)], Event()
    idle: SimpleQueue[_Worker] = SimpleQueue()
    finished: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run_group(indices: Sequence[int]) -> None:
        worker = idle.get()
        for index in indices:
            if not stopped.is_set():
                finished.put((index, worker.run(index)))
        idle.put(worker)

    threads = ThreadPoolExecutor(processes)
    try:
        threads.map(run_group, groups)
        yield from (finished.get() for group in groups for _ in group)
    finally:
        stopped.set()
        threads.shutdown()
        for worker in workers:
            worker.stop()


class _Worker:
    """One process at a time, which starts when there is a case for it."""

    def __init__(self, list_cases: CaseFactory) -> None:
        self._list_cases = list_cases
        self._process: ProcessPoolExecutor | None = None

    def run(self, index: int) -> Outcome:
        try:
            if self._process is None:
                context = multiprocessing.get_context("spawn")
                self._process = ProcessPoolExecutor(
                    1, context, _initialize_worker, (self._list_cases,)
                )
            return self._process.submit(_run_case, index).result()
        except BaseException as error:  # also a case's SystemExit, which must not end this thread
            self.stop()
            return Outcome(failures=["".join(traceback.format_exception(error))])

    def stop(self) -> None:
        if self._process:
            self._process.shutdown()
        self._process = None


def _initialize_worker(list_cases: CaseFactory) -> None:
    _cases.extend(list_cases())


def _run_case(index: int) -> Outcome:
    return _cases[index].run()
