"""How many threads this process may use."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from phloem import ParameterError
from phloem.plugin import get_core_count

MAX_THREADS = 256


@cache
def get_thread_count() -> int:
    """`PHLOEM_NUM_THREADS`, or else as many threads as the affinity mask and CPU quota allow.

    Raises
    ------
    ParameterError
        If `PHLOEM_NUM_THREADS` is not a positive integer.
    """
    setting = os.environ.get("PHLOEM_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise ParameterError(f"PHLOEM_NUM_THREADS is {setting!r}: set it to 1 or more, or unset it")
    if setting:
        return min(int(setting), MAX_THREADS)
    return max(1, int(min(get_core_count(), read_cpu_quota(), MAX_THREADS)))


def read_cpu_quota(root: Path = Path("/")) -> float:
    """The lowest CPU quota, in cores, of this process's control group and its ancestors."""
    quota, mount = math.inf, root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(path.lstrip("/"))
            for directory in (
                mount / controllers / ancestor for ancestor in (group, *group.parents)
            ):
                with suppress(OSError, ValueError):  # absent, or "max"
                    allowed, period = " ".join((directory / f).read_text() for f in files).split()
                    quota = min(quota, int(allowed) / int(period) if int(allowed) > 0 else quota)
    return quota
