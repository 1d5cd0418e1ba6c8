"""Verifies a sample of a result against NumPy's in float64."""

import numpy as np

from benchmarks.adapters import prepare_case as prepare_case
from benchmarks.ops.catalog import OPS, get_keywords
from benchmarks.ops.operands import create_operands, get_reduced_shape
from benchmarks.ops.reference import FORMULAS
from phloem.bench.case import Case
from phloem.bench.verification import check_elements, check_shape_and_dtype, sample_rows

# Wide enough to accept a fast, less accurate peer, and narrow enough to reject another function.
TOLERANCES = {"float64": 1e-7, "float32": 5e-5, "float16": 2e-2, "bfloat16": 1.5e-1}
ROW_TOLERANCES = TOLERANCES | {"float32": 5e-3}  # some peers sum long rows sequentially


def verify_result(case: Case, result: np.ndarray) -> None:
    shape, dtype = case.shapes[0], np.result_type(*case.dtypes)
    check_shape_and_dtype(
        result, get_reduced_shape(case) if case.op == "logsumexp" else shape, dtype
    )
    per_row, keywords = OPS[case.op].per_row, get_keywords(case)

    def sample_array(array: np.ndarray) -> np.ndarray:
        array = np.broadcast_to(array, shape)
        return sample_rows(
            np.moveaxis(array, keywords["axis"], -1) if per_row else array[..., None]
        )

    operands = map(sample_array, create_operands(case))
    expected = FORMULAS[case.op](*operands, **dict.fromkeys(keywords, -1))
    tolerance = (ROW_TOLERANCES if per_row else TOLERANCES)[dtype.name]
    allowed_error = tolerance * (abs(expected) + abs(expected).mean())
    check_elements(sample_array(result), expected, allowed_error)
