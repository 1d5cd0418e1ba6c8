"""Measures a case in several implementations, in interleaved rounds and separate processes."""

import math
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

from phloem.bench.case import Case, Implementation, Role
from phloem.bench.verification import WrongResultError, check_elements
from phloem.bench.worker import EXIT_TIMEOUT, Measurement, Probe, WorkerError

Measurements: TypeAlias = dict[Implementation, Measurement]

# The first two slow OpenBLAS. Without cached bytecode, an editable install starts slowly.
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


class WorkerProcess:
    """The runner's end of one `Worker`."""

    def __init__(self, implementation: Implementation) -> None:
        inherited = {name: os.environ[name] for name in os.environ.keys() - UNSET_VARIABLES}
        directories = [*implementation.source_paths, *map(Path, sys.path)]
        paths = os.pathsep.join(str(directory.absolute()) for directory in directories)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("bootstrap.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**inherited, **implementation.environment, "PYTHONPATH": paths},
            process_group=0,  # POSIX sends SIGHUP to a suspended group whose parent has died
        )
        self.is_suspended = False

    @cached_property
    def _handle(self) -> Any:
        return import_module("psutil").Process(self.call_method("get_process_id"))

    def suspend_process(self) -> None:
        """Suspend the process until its next request, because idle thread pools spin."""
        if not self.is_suspended and self.process.poll() is None:
            self._handle.suspend()
            self.is_suspended = True

    def _resume_process(self) -> None:
        if self.is_suspended and self.process.poll() is None:
            self._handle.resume()
        self.is_suspended = False

    def send_request(self, method: str, *arguments: object) -> None:
        """Start a method of the `Worker`."""
        self._resume_process()
        with suppress(OSError):  # the process has exited, which `receive_response` reports
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()

    def receive_response(self) -> Any:
        """Return the result of the pending request, or raise `WorkerError`."""
        try:
            response = pickle.load(self.process.stdout)
        except EOFError:
            response = WorkerError(f"the process exited with status {self.process.wait()}")
        if isinstance(response, WorkerError):
            raise response
        return response

    def call_method(self, method: str, *arguments: object) -> Any:
        """Run a method of the `Worker`, and return its result or raise `WorkerError`."""
        self.send_request(method, *arguments)
        return self.receive_response()

    def close(self) -> None:
        """Let the process run its exit handlers, and kill it after `EXIT_TIMEOUT` seconds."""
        self._resume_process()
        try:
            self.process.communicate(timeout=EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.communicate()


@dataclass
class Runner:
    """Owns the worker processes. More than one at a time needs psutil, to suspend the idle ones."""

    round_count: int = 3
    budget: float = 0.01
    """Seconds for each implementation in each round."""
    probe: Probe | None = None
    _workers: dict[str, WorkerProcess] = field(default_factory=dict, init=False)

    def measure_case(self, case: Case, implementations: Sequence[Implementation]) -> Measurements:
        """Verify and time `case`. A time is that of the fastest round, as noise only adds time."""
        measurements = self._prepare_case(case, implementations)
        _compare_samples(measurements)
        for round_index in range(self.round_count):
            selected = self._select_for_round(measurements, round_index)
            for implementation in selected[:: -1 if round_index % 2 else 1]:
                with _record_failure(measurement := measurements[implementation]):
                    seconds = self._call_alone(implementation, "time_round", self.budget)
                    measurement.seconds = min(seconds, measurement.seconds or math.inf)
        for implementation, measurement in measurements.items():
            if self.probe and measurement.is_valid:
                with _record_failure(measurement):
                    measurement.metrics = self._call_alone(implementation, "run_probe", self.probe)
        return measurements

    def _prepare_case(self, case: Case, implementations: Sequence[Implementation]) -> Measurements:
        """All processes prepare concurrently, since that is not timed."""
        measurements = {item: Measurement(is_supported=False) for item in implementations}
        self._close_workers(exited_only=True)
        by_worker = defaultdict(list)
        for implementation in implementations:
            if implementation.name not in case.excluded:
                by_worker[self._get_worker(implementation)].append(implementation)
        for worker, members in by_worker.items():
            worker.send_request("prepare_case", case, members)
        for worker, members in by_worker.items():
            try:
                by_name = worker.receive_response()
            except WorkerError as error:
                by_name = {member.name: Measurement(failure=str(error)) for member in members}
            measurements |= {member: by_name[member.name] for member in members}
        return measurements

    def _select_for_round(self, measurements: Measurements, index: int) -> list[Implementation]:
        """Skip a peer that is both slow and far behind the fastest, since it decides nothing."""
        peer_seconds = {
            implementation: measurement.seconds
            for implementation, measurement in measurements.items()
            if implementation.role is Role.PEER and measurement.seconds
        }
        # One round may be an outlier, so the threshold after the first is higher.
        min_cutoff = max(self.budget, 0.3 if index == 1 else 0)
        cutoff = max(2 * min(peer_seconds.values(), default=0), min_cutoff)
        return [
            implementation
            for implementation, measurement in measurements.items()
            if measurement.is_valid and peer_seconds.get(implementation, 0) <= cutoff
        ]

    def _call_alone(self, implementation: Implementation, method: str, argument: object) -> Any:
        active = self._get_worker(implementation)
        for worker in self._workers.values():
            if worker is not active:
                worker.suspend_process()
        return active.call_method(method, implementation.name, argument)

    def _get_worker(self, implementation: Implementation) -> WorkerProcess:
        key = implementation.shared_process or implementation.name
        if key not in self._workers:
            self._workers[key] = WorkerProcess(implementation)
        return self._workers[key]

    def _close_workers(self, exited_only: bool) -> None:
        for key, worker in list(self._workers.items()):
            if not exited_only or worker.process.poll() is not None:
                self._workers.pop(key).close()

    def close(self) -> None:
        """End the worker processes. A later case starts new ones."""
        self._close_workers(exited_only=False)


@contextmanager
def _record_failure(measurement: Measurement) -> Iterator[None]:
    try:
        yield
    except (WorkerError, WrongResultError) as error:
        measurement.failure, measurement.seconds = str(error), None


def _compare_samples(measurements: Measurements) -> None:
    """Compare each sample with the first that is not from this checkout's phloem, if any."""
    ordered = sorted(measurements, key=lambda implementation: implementation.role is Role.SUBJECT)
    reference = None
    for measurement in map(measurements.__getitem__, ordered):
        if measurement.sample is not None:
            reference = reference or measurement.sample
            with _record_failure(measurement):
                check_elements(measurement.sample.values, *reference)
