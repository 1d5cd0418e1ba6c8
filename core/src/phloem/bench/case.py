"""What is timed: a `Case`, the `Implementation` that computes it, and the call that they make."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
BatchTimer: TypeAlias = Callable[[int], float]
"""Makes a number of calls, and returns their total time in seconds."""


@dataclass(frozen=True)
class Case:
    """One computation, described without its data, so that each process can create the same."""

    workload: str
    """The module that defines `prepare_case` and `verify_result` for this case."""
    op: str
    shapes: tuple[Shape, ...]
    """The operands' shapes."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    dtypes: tuple[str, ...] = ("float32",)
    """One dtype for all operands, or one for each."""
    layout: str = "contiguous"
    family: str = field(default="", compare=False)
    """The label of the summary row that includes this case."""
    size: int = field(default=0, compare=False)
    """The nominal size that the shapes were derived from, or 0."""
    excluded: tuple[str, ...] = field(default=(), compare=False)
    """The names of implementations that do not run this case."""

    @property
    def dtype(self) -> str:
        """The first operand's dtype."""
        return self.dtypes[0]

    def __str__(self) -> str:
        shapes = dict.fromkeys("x".join(map(str, shape)) or "scalar" for shape in self.shapes)
        options = (
            f"{name}={getattr(value, '__name__', value)}".replace(" ", "")
            for name, value in self.options.items()
        )
        traits = ["+".join(self.dtypes), self.layout]
        non_default = (trait for trait in traits if trait not in (*Case.dtypes, Case.layout))
        return " ".join([self.op, ", ".join(shapes), *options, *non_default])


class Role(enum.Enum):
    """How a report uses an implementation's times."""

    SUBJECT = "phloem from this checkout"
    PEER = "another library; a speed-up is over the fastest peer"
    BASELINE = "phloem from another checkout"
    LIMIT = "a copy of as many bytes as the case reads and writes"


@dataclass(frozen=True)
class Implementation:
    """One column of a report: a library, and the process that runs it."""

    library: str
    role: Role = Role.PEER
    variant: str = ""
    """Selects among the library's interfaces."""
    requires: tuple[str, ...] = ()
    """The modules that must be installed."""
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    shared_process: str = ""
    """Implementations with the same non-empty value run in one process."""
    workload: str = ""
    """A module to use in place of `Case.workload`."""
    source_paths: tuple[Path, ...] = ()
    """Directories that precede `sys.path` in the process."""

    @property
    def name(self) -> str:
        prefix = "baseline" if self.role is Role.BASELINE else self.library
        return f"{prefix}:{self.variant}" if self.variant else prefix


class PreparedCall(NamedTuple):
    """What a workload's `prepare_case` returns, once it has done all work that is not timed."""

    call: Callable[[], Any]
    fetch_result: Callable[[Any], Any] = np.asarray
    """Converts the result of `call` to what the workload's `verify_result` takes."""
    time_batch: BatchTimer | None = None
    """Replaces the default timer, which is the wall clock around repetitions of `call`."""


class UnsupportedCaseError(Exception):
    """The implementation has no kernel for the case."""
