"""The models' inputs. There is no reference: the libraries' results are compared with each other.

An adapter defines `prepare_OP(*inputs, **options)` for each model that its library runs.
"""

from typing import Any

import numpy as np

from benchmarks.adapters import import_adapter
from phloem.bench.case import Case, Implementation, PreparedCall, UnsupportedCaseError
from phloem.bench.verification import Sample


def _create_inputs(case: Case) -> list[Any]:
    rng, shape = np.random.default_rng(0), case.shapes[0]
    if case.op.startswith("gpt2"):
        return [rng.integers(50_000, size=shape).tolist()]
    if case.op == "digits_training":
        return [rng.random(shape, np.float32), rng.integers(10, size=shape[0])]
    return [rng.standard_normal(shape, np.float32)]


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    prepare_model = getattr(import_adapter(case, implementation), f"prepare_{case.op}", None)
    if prepare_model is None or implementation.variant:
        raise UnsupportedCaseError
    return prepare_model(*_create_inputs(case), **case.options)


def verify_result(case: Case, result: np.ndarray) -> Sample:
    values = result.ravel()[:1000].astype(float)
    return Sample(values, 1e-3 * abs(values).max())
