"""phloem on NumPy arrays, or through the interface that the variant names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import phloem as ph
from benchmarks.ops.catalog import OPS, get_keywords
from benchmarks.ops.operands import LAYOUTS, create_stored_arrays
from phloem.bench.case import Case, PreparedCall


def get_converters(variant: str) -> tuple[Callable[[Any], Any], Callable[[Any], np.ndarray]]:
    """Return the conversions from a NumPy array to the variant's array type, and back."""
    if variant == "torch":
        from benchmarks.ops.torch import from_torch, to_torch

        return to_torch, from_torch
    return (ph.tensor, ph.Tensor.numpy) if variant == "tensor" else (np.asarray, np.asarray)


def prepare_call(case: Case, variant: str) -> PreparedCall:
    op, (convert, to_numpy) = OPS[case.op], get_converters(variant)
    operands = [LAYOUTS[case.layout].get_view(convert(x)) for x in create_stored_arrays(case)]
    function, keywords = getattr(ph, op.function), op.parameters | get_keywords(case)
    if variant in ("out", "plain"):
        keywords["out"] = np.zeros_like(function(*operands, **keywords))
    form = function.plain if variant == "plain" else function
    return PreparedCall(partial(form, *operands, **keywords), to_numpy)
