"""The script that starts a worker.

`phloem` comes from `sys.path`, which may name another checkout, but `phloem.bench` always comes
from this directory. That works because the package uses only phloem's public names.
"""

import sys
from importlib import import_module, util
from pathlib import Path


def _load_harness() -> None:
    import_module("phloem")
    spec = util.spec_from_file_location("phloem.bench", Path(__file__).with_name("__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = package = util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ in ("__main__", "__mp_main__"):  # the second is a process that a workload spawns
    _load_harness()
if __name__ == "__main__":
    import_module("phloem.bench.worker").serve_requests()
