"""The process that prepares, verifies and times cases, on pickled requests from a `Runner`."""

import os
import pickle
import time
import timeit
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from queue import SimpleQueue
from threading import Thread
from typing import Any, BinaryIO, TypeAlias

from phloem.bench.case import Case, Implementation, PreparedCall, UnsupportedCaseError
from phloem.bench.timing import time_round
from phloem.bench.verification import Sample

EXIT_TIMEOUT = 10

Probe: TypeAlias = Callable[[Callable[[], object]], dict[str, int]]
"""Measures something other than time. It gets the call, and returns values by label."""


@dataclass
class Measurement:
    """What is known of one implementation on one case."""

    is_supported: bool = True
    failure: str | None = None
    seconds: float | None = None
    metrics: dict[str, int] = field(default_factory=dict)
    sample: Sample | None = None

    @property
    def is_valid(self) -> bool:
        return self.is_supported and self.failure is None


class Worker:
    """Holds the prepared calls of one process. Each public method is a request."""

    def __init__(self) -> None:
        self._prepared: dict[str, PreparedCall] = {}

    def get_process_id(self) -> int:
        """Return the interpreter's ID. On Windows the runner's child may be only a launcher."""
        return os.getpid()

    def prepare_case(
        self, case: Case, implementations: list[Implementation]
    ) -> dict[str, Measurement]:
        """Free the previous case, then compile and verify `case` in each implementation."""
        self._prepared.clear()
        return {item.name: self._prepare_call(case, item) for item in implementations}

    def _prepare_call(self, case: Case, implementation: Implementation) -> Measurement:
        try:
            workload = import_module(implementation.workload or case.workload)
            prepared = workload.prepare_case(case, implementation)
            sample = workload.verify_result(case, prepared.fetch_result(prepared.call()))
        except UnsupportedCaseError:
            return Measurement(is_supported=False)
        except Exception as error:
            return Measurement(failure=_format_error(error))
        self._prepared[implementation.name] = prepared
        return Measurement(sample=sample)

    def time_round(self, name: str, budget: float) -> float:
        """Return the seconds per call of the implementation `name`, in one round."""
        prepared = self._prepared[name]
        return time_round(prepared.time_batch or timeit.Timer(prepared.call).timeit, budget)

    def run_probe(self, name: str, probe: Probe) -> dict[str, int]:
        """Return what `probe` measures on the call of the implementation `name`."""
        return probe(self._prepared[name].call)


class WorkerError(Exception):
    """A request raised, or the worker's process exited."""


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _read_requests(stream: BinaryIO, requests: SimpleQueue[Any]) -> None:
    """Runs on its own thread, so that even a worker that hangs in a call ends with its runner."""
    try:
        while True:
            requests.put(pickle.load(stream))
    except EOFError:
        pass
    except Exception:
        traceback.print_exc()
    requests.put(None)
    time.sleep(EXIT_TIMEOUT)
    os._exit(1)


def serve_requests() -> None:
    """Answer requests from standard input until it is closed."""
    # The pipes move to private descriptors, which no library or child process reads or writes.
    stream, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    worker, requests = Worker(), SimpleQueue[Any]()
    Thread(target=_read_requests, args=[stream, requests], daemon=True).start()
    for method, arguments in iter(requests.get, None):
        try:
            response = getattr(worker, method)(*arguments)
        except Exception as error:
            response = WorkerError(_format_error(error))
        pickle.dump(response, responses)
        responses.flush()
