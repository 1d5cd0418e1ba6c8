"""The formula language's primitives, in NumPy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from phloem.formula import Formula, Node, evaluate
from phloem.plugin import Accuracy, Call, DType, compute_dtype, is_float
from phloem_native import trigonometry

DOWNSCALE = 2.0**-60
"""A factor that keeps the sum of any number of float64 values from overflowing."""


def _compute_power(x: Any, exponent: Any) -> Any:
    # NumPy takes a square root for the number 0.5, which differs from C at -0 and -inf.
    return np.power(np.where(x == -np.inf, np.inf, x + 0) if exponent == 0.5 else x, exponent)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "constant": lambda value: value,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "muladd": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": np.copysign,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "tanh": np.tanh,
    "pow": _compute_power,
    "row_max": lambda x: np.max(x, axis=-1, keepdims=True, initial=-np.inf),
    "row_maximum": lambda x: np.max(x, axis=-1, keepdims=True),
    "row_minimum": lambda x: np.min(x, axis=-1, keepdims=True),
    "row_sum": lambda x: np.sum(x, axis=-1, keepdims=True),  # pairwise, as rows are contiguous
    "row_product": lambda x: np.prod(x, axis=-1, keepdims=True),
}


def get_lowest_value(dtype: DType) -> Any:
    """Return the identity of `maximum` in `dtype`."""
    return -np.inf if is_float(dtype) else False if dtype.kind == "b" else np.iinfo(dtype).min


def get_working_dtype(call: Call) -> DType:
    """Return the evaluation dtype. NumPy's float32 functions use up most of the error bound."""
    if is_float(call.dtype) and call.op.accuracy is not Accuracy.ROUNDED:
        return np.dtype(np.float64)
    return compute_dtype(call.dtype)


def convert_scalar(call: Call, value: Any, working_dtype: DType) -> Any:
    """Round a number as other backends do, and then widen it to `working_dtype`."""
    return working_dtype.type(compute_dtype(call.dtype).type(value))


def evaluate_results(
    formula: Formula, primitives: Mapping[str, Any], inputs: Mapping[Node, Any]
) -> list[Any]:
    """Return each result of `formula`. Storing one of them in an operand changes no other."""
    results = evaluate(formula.results, primitives, inputs)
    if len(results) == 1:
        return results
    pairs = zip(formula.results, results, strict=True)
    return [np.copy(result) if node in inputs else result for node, result in pairs]
