"""Verifies a result against the `native` backend's."""

import numpy as np
from threadpoolctl import threadpool_limits

import phloem as ph
from benchmarks.adapters import prepare_case as prepare_case
from benchmarks.layers.comparison import compare_results
from benchmarks.layers.operands import create_arguments
from phloem.bench.case import Case
from phloem.bench.verification import NORM_TOLERANCES, check_shape_and_dtype


def verify_result(case: Case, result: np.ndarray) -> None:
    operands, options = create_arguments(case)
    # BLAS's threads would still be spinning in the first round.
    with ph.use("native"), threadpool_limits(1, "blas"):
        op = getattr(ph, case.op).op
        outputs = op.function(*operands, **options)
    expected = np.asarray(outputs[0] if isinstance(outputs, tuple) else outputs)
    check_shape_and_dtype(result, expected.shape, expected.dtype)
    compare_results(case, result.astype(float), expected.astype(float), NORM_TOLERANCES[case.dtype])
