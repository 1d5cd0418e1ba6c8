"""NumPy, with SciPy's special functions."""

from functools import partial

import numpy as np

from benchmarks.ops.catalog import get_keywords
from benchmarks.ops.operands import create_operands
from benchmarks.ops.reference import FORMULAS
from phloem.bench.case import Case, PreparedCall


def prepare_call(case: Case, variant: str) -> PreparedCall:
    operands, formula, keywords = create_operands(case), FORMULAS[case.op], get_keywords(case)
    if operands[0].itemsize > 2 or formula in vars(np).values():  # a ufunc converts in its loop
        return PreparedCall(partial(formula, *operands, **keywords))

    def compute_in_float32() -> np.ndarray:  # NumPy emulates 16-bit arithmetic, so convert once
        widened = [operand.astype(np.float32) for operand in operands]
        return formula(*widened, **keywords).astype(case.dtype)

    return PreparedCall(compute_in_float32)
