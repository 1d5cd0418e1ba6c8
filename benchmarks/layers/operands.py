"""Random operands for a case, and the arguments that phloem's op makes of them."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

import phloem as ph
from phloem.bench.case import Case, Shape
from phloem.bench.inputs import draw_normal


def get_forward_name(case: Case) -> str:
    """Return the name of the case's op, or of the op that it is a gradient or a variant of."""
    return case.op.partition("_grad")[0].partition("_with_")[0]


def get_gradient_index(case: Case) -> int | None:
    """Return the index of the forward operand whose gradient the case computes, or None."""
    return int(case.op.endswith("_filter")) if "_grad" in case.op else None


def _draw_array(case: Case, shape: Shape, seed: int) -> np.ndarray:
    values = draw_normal(shape, seed, case.dtype)
    if case.layout == "channels last" and len(shape) == 4:
        return values.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    return values


@lru_cache(maxsize=1)
def create_inputs(case: Case) -> list[np.ndarray]:
    """Return the forward op's operands, the same in every process."""
    arrays = [_draw_array(case, shape, seed) for seed, shape in enumerate(case.shapes)]
    name = get_forward_name(case)
    if name in ("cross_entropy", "embedding", "take_along_axis"):
        index_count = case.shapes[0][name != "embedding"]
        arrays[1] = np.random.default_rng(0).integers(index_count, size=case.shapes[1])
    elif name == "where":
        arrays[0] = arrays[0] > 0
    elif name == "batch_norm":
        arrays[2] = abs(arrays[2]) + arrays[2].dtype.type(0.5)
    elif name == "prod":
        arrays[0] = np.exp(arrays[0] / math.sqrt(arrays[0].size)).astype(case.dtype)
    elif name == "contiguous":
        arrays[0] = arrays[0].T
    return arrays


@lru_cache(maxsize=1)
def create_output_gradient(case: Case) -> np.ndarray:
    """Return `dy`, which has the shape and dtype of the forward op's result."""
    y = np.asarray(getattr(ph, get_forward_name(case))(*create_inputs(case), **case.options))
    return _draw_array(case, y.shape, 9).astype(y.dtype, copy=False)


def arrange_gradient_arguments(
    case: Case, inputs: list[Any], dy: Any, y: Any = None
) -> tuple[list[Any], dict[str, Any]]:
    """Return the operands and options of phloem's gradient op, from those of its forward op."""
    op, index = getattr(ph, case.op).op, get_gradient_index(case)
    if get_forward_name(case) == "conv":
        return [inputs[1 - index], dy], {**case.options, op.options[0]: case.shapes[index]}
    remaining, named = iter(inputs), {"dy": dy, "y": y}
    operands = [named[name] if name in named else next(remaining) for name in op.operands]
    return operands, {k: v for k, v in case.options.items() if k in op.scalars + op.options}


def create_arguments(case: Case) -> tuple[list[Any], dict[str, Any]]:
    """Return the operands and options of phloem's op."""
    op, inputs = getattr(ph, case.op).op, create_inputs(case)
    if op.accumulates:  # with `out`, so that each call starts from the same operands
        return inputs, {**case.options, "out": np.empty_like(inputs[-1])}
    if get_gradient_index(case) is None:
        return [inputs] if op.variadic else inputs, dict(case.options)
    if case.op == "max_pool_grad_from_indices":
        indices = ph.max_pool_with_indices(*inputs, **case.options)[1]
        return [create_output_gradient(case), indices], {**case.options, "x_shape": case.shapes[0]}
    return arrange_gradient_arguments(case, inputs, create_output_gradient(case))
