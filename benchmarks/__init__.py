"""The suites that time phloem beside its peers. Start with `python -m benchmarks --help`.

The harness is `phloem.bench`, whose docstring describes a workload. This package has the workloads.

- To add an op, add a line to `ops/catalog.py`, `ops/reference.py` and each adapter in `ops/`.
- To add a suite, add a `Suite` to `suites.py`.
- To add a library, define its `Implementation`, list it in the suites that it should run, and
  write an adapter, such as `models/LIBRARY.py`, for each of their workloads.
"""
