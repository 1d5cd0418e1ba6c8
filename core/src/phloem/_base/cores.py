"""How many cores this process may use."""

import os


def get_core_count() -> int:
    """The cores in this process's affinity mask, or all of them on a system that has none."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
