"""Measurements of memory, which a worker makes on a call after timing it."""

import re
import sys
import tracemalloc
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import phloem as ph


def _get_windows_counters() -> Any:
    return import_module("psutil").Process().memory_info()


def _get_posix_counters() -> Any:
    """psutil has neither the page faults on Linux nor the peak on any POSIX system."""
    resource = import_module("resource")
    return resource.getrusage(resource.RUSAGE_SELF)


def _count_page_faults() -> int:
    if sys.platform == "win32":
        return _get_windows_counters().num_page_faults
    return _get_posix_counters().ru_minflt


def measure_allocation(call: Callable[[], object]) -> dict[str, int]:
    """Return the peak bytes from Python and NumPy, and page faults, which show compiled code's."""
    call()
    ph.empty_cache()  # a temporary from the caching allocator would not be counted
    tracemalloc.start()
    initial_faults = _count_page_faults()
    call()
    fault_count = _count_page_faults() - initial_faults
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"bytes": peak_bytes, "page faults": fault_count}


def measure_peak_memory(call: Callable[[], object]) -> dict[str, int]:
    """Return the peak resident memory of the process, which has already run `call`."""
    if sys.platform == "win32":
        peak_bytes = _get_windows_counters().peak_wset
    elif sys.platform == "linux":  # where ru_maxrss may be the parent's
        peak_bytes = 1024 * int(
            re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )
    else:
        peak_bytes = _get_posix_counters().ru_maxrss
    return {"peak MiB": peak_bytes >> 20}
