"""phloem on NumPy arrays, or on the array type that the variant names."""

from functools import partial

import phloem as ph
from benchmarks.layers.operands import create_arguments
from benchmarks.ops.phloem import get_converters
from phloem.bench.case import Case, PreparedCall, UnsupportedCaseError


def prepare_call(case: Case, variant: str) -> PreparedCall:
    function, (operands, options) = getattr(ph, case.op), create_arguments(case)
    if variant in ("out", "plain") or (variant and "out" in options):
        raise UnsupportedCaseError
    convert, to_numpy = get_converters(variant)
    operands = [list(map(convert, x)) if function.op.variadic else convert(x) for x in operands]
    return PreparedCall(
        partial(function, *operands, **options),
        lambda result: to_numpy(result[0] if isinstance(result, tuple) else result),
    )
