"""The backward rules of `layer_norm` and `rms_norm` that save each row's statistics.

These ops are not public: only `value_and_grad` calls them. Each statistic has the shape of `x`
with a last axis of length 1.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, TypeAlias, cast

from phloem._base.dtypes import DType, as_dtype, compute_dtype
from phloem._dispatch.backward_rules import vjp
from phloem._dispatch.op_definition import ONE, ZERO, declare
from phloem._schema.op import Accuracy, Checked, Op
from phloem._schema.shape_rules import Shapes
from phloem.formula import PerRow, Value
from phloem.ops import reductions
from phloem.ops._row_statistics import (
    RowStatistics,
    compute_centered_statistics,
    compute_input_gradient,
    compute_rms_statistics,
)
from phloem.ops.normalisation import layer_norm, rms_norm

FloatName: TypeAlias = Literal["float32", "float64", "float16", "bfloat16"]
_RMS_STATISTICS = RowStatistics._fields[:3]
_declare = cast(Callable[..., Callable[[Any], Any]], declare)


def _no_exact_definition(m: Any, *arguments: Any) -> NoReturn:
    """The statistics depend on rounding, so only the gradients that result can be checked."""
    raise NotImplementedError("an op that takes or gives row statistics has no exact definition")


def _declare_forward(norm: Any, statistics: tuple[str, ...]) -> Callable[[Any], Any]:
    """Declare the op that gives the result of `norm`, and then `statistics`."""

    def infer_shapes(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
        shape, options = norm.op.rule(norm.op, shapes, options)
        return (shape, *[(*shape[:-1], 1)] * len(statistics)), options | {"keepdims": True}

    def infer_dtypes(dtype: DType, options: Mapping[str, Any]) -> tuple[DType, ...]:
        return (dtype, *[compute_dtype(dtype)] * len(statistics))

    # For an accuracy other than ROUNDED a backend may work in a wider dtype than the statistics are
    # stored in, and then `correction` would not compensate for the rounding of `offset`.
    return _declare(
        _no_exact_definition,
        Accuracy.ROUNDED,
        rule=infer_shapes,
        outputs=("y", *statistics),
        result_dtype=infer_dtypes,
    )


@_declare_forward(layer_norm, RowStatistics._fields)
def layer_norm_with_statistics(
    x: Value, weight: Value = ONE, bias: Value = ZERO, eps: float = 1e-5
) -> tuple[Any, ...]:
    return layer_norm.op.body(x, weight, bias, eps), *compute_centered_statistics(x, eps)


@_declare_forward(rms_norm, _RMS_STATISTICS)
def rms_norm_with_statistics(x: Value, weight: Value = ONE, eps: float = 1e-6) -> tuple[Any, ...]:
    return rms_norm.op.body(x, weight, eps), *compute_rms_statistics(x, eps)[:3]


def _input_gradient_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = shapes[0] or ()
    return shape, options | {"axis": (len(shape) - 1,), "keepdims": True}


def _weight_gradient_rule(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    shape = shapes[0] or ()
    return shape[-1:], {"axis": tuple(range(len(shape) - 1))}


_declare_input_gradient = _declare(
    _no_exact_definition,
    Accuracy.CONDITIONED,
    rule=_input_gradient_rule,
    result_dtype=lambda dtype, options: as_dtype(options.get("dtype", dtype)),
)


@_declare_input_gradient
def layer_norm_grad_from_statistics(
    x: Value,
    dy: Value,
    scale: PerRow,
    factor: PerRow,
    inverse_std: PerRow,
    offset: PerRow,
    correction: PerRow,
    weight: Value = ONE,
    dtype: FloatName = "float32",
) -> Value:
    statistics = RowStatistics(scale, factor, inverse_std, offset, correction)
    return compute_input_gradient(x, dy * weight, statistics)


@_declare_input_gradient
def rms_norm_grad_from_statistics(
    x: Value,
    dy: Value,
    scale: PerRow,
    factor: PerRow,
    inverse_std: PerRow,
    weight: Value = ONE,
    dtype: FloatName = "float32",
) -> Value:
    return compute_input_gradient(x, dy * weight, RowStatistics(scale, factor, inverse_std))


@_declare(_no_exact_definition, Accuracy.CONDITIONED, rule=_weight_gradient_rule)
def norm_grad_weight(
    x: Value, dy: Value, scale: Value, factor: Value, offset: Value = ZERO, correction: Value = ZERO
) -> Any:
    """The sum of `dy` times the normalised `x` over all rows, with no intermediate array."""
    normalized = RowStatistics(scale, factor, factor, offset, correction).normalize_row(x)
    return reductions.sum.op.body(dy * normalized)


def _list_saved_names(statistics: tuple[str, ...]) -> Callable[[frozenset[str]], list[str]]:
    needs = {"x": ["x", "weight", *statistics], "weight": ["x", *statistics], "bias": []}
    return lambda wrt: [name for operand in sorted(wrt) for name in needs[operand]]


@vjp(layer_norm, forward=layer_norm_with_statistics, saves=_list_saved_names(RowStatistics._fields))
def _compute_layer_norm_gradients(
    wrt: frozenset[str],
    dy: Any,
    x: Any,
    weight: Any,
    scale: Any,
    factor: Any,
    inverse_std: Any,
    offset: Any,
    correction: Any,
) -> dict[str, Any]:
    gradients = {"bias": dy}
    if "x" in wrt:
        gradients["x"] = layer_norm_grad_from_statistics(
            x, dy, scale, factor, inverse_std, offset, correction, weight, x.dtype.type.__name__
        )
    if "weight" in wrt:
        gradients["weight"] = norm_grad_weight(x, dy, scale, factor, offset, correction)
    return gradients


@vjp(rms_norm, forward=rms_norm_with_statistics, saves=_list_saved_names(_RMS_STATISTICS))
def _compute_rms_norm_gradients(
    wrt: frozenset[str], dy: Any, x: Any, weight: Any, scale: Any, factor: Any, inverse_std: Any
) -> dict[str, Any]:
    gradients = {}
    if "x" in wrt:
        gradients["x"] = rms_norm_grad_from_statistics(
            x, dy, scale, factor, inverse_std, weight, x.dtype.type.__name__
        )
    if "weight" in wrt:
        gradients["weight"] = norm_grad_weight(x, dy, scale, factor)
    return gradients
