"""A fallback for a missing or read-only cache directory.

PoCL lists no device unless it can write to its cache, and PyOpenCL raises when it creates its first
kernel. Both read their location from the environment once, when they are loaded.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs


@contextmanager
def redirect_unwritable_caches() -> Iterator[None]:
    """Override the environment within the block, only if a cache directory is not writable."""
    overrides = {} if _are_caches_writable() else _create_overrides()
    previous = {name: os.environ[name] for name in overrides if name in os.environ}
    try:
        os.environ.update(overrides)
        yield
    finally:
        for name in overrides:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _are_caches_writable() -> bool:
    try:
        directories = [platformdirs.user_cache_path(name, name) for name in ("pyopencl", "pytools")]
        pocl_directory = os.environ.get("POCL_CACHE_DIR") or platformdirs.user_cache_path("pocl")
        for directory in (*directories, Path(pocl_directory).absolute()):
            ancestor = next(path for path in (directory, *directory.parents) if path.exists())
            tempfile.TemporaryFile(dir=ancestor).close()
    except (OSError, RuntimeError):  # RuntimeError: there is no home directory
        return False
    return True


def _create_overrides() -> dict[str, str]:
    overrides = {"PYOPENCL_NO_CACHE": "1"}
    with suppress(OSError):  # most GPU drivers need no directory at all
        directory = tempfile.mkdtemp(prefix="phloem-opencl-")
        atexit.register(_remove_directory, directory, os.getpid())
        overrides |= {"POCL_CACHE_DIR": directory, "XDG_CACHE_HOME": directory}
    return overrides


def _remove_directory(directory: str, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # a forked child inherits the exit handler
        shutil.rmtree(directory, ignore_errors=True)
