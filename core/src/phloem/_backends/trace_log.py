"""What `ph.trace` records."""

from dataclasses import dataclass, field
from typing import NamedTuple

from phloem._base.dtypes import DType


class KernelRun(NamedTuple):
    """One call. `time` is in seconds, on the host: a GPU's kernel may finish later."""

    op: str
    backend: str
    dtype: DType
    time: float


class Transfer(NamedTuple):
    """One copy between locations."""

    source: str
    target: str
    nbytes: int


@dataclass
class Log:
    """What happened in a `trace` block, in order."""

    calls: list[KernelRun] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
