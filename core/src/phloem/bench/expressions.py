"""The ops and chains of `phloem bench`. A peer runs the same code, with `ph` rebound."""

from collections.abc import Callable
from typing import Any, TypeAlias

import phloem as ph
from phloem.bench.case import Case, Shape

Expression: TypeAlias = Callable[..., Any]

OPS: dict[str, Expression] = {
    "sigmoid": lambda x: ph.sigmoid(x),
    "tanh": lambda x: ph.tanh(x),
    "softmax": lambda x: ph.softmax(x),
    "layer_norm": lambda x: ph.layer_norm(x),
}
CHAINS: dict[str, Expression] = {
    "bias_gelu": lambda x, bias: ph.gelu(x + bias, approximate="tanh") * 0.5,
    "swiglu": lambda x, gate: ph.silu(gate) * x,
    "mish": lambda x: x * ph.tanh(ph.softplus(x)),
    "lstm_cell": lambda c, g, gate: ph.sigmoid(gate) * c + ph.sigmoid(1 - gate) * ph.tanh(g),
    "adam_step": lambda p, g, v: p - 0.1 * g / (ph.sqrt(v * v * 0.999 + g * g * 0.001) + 1e-8),
    "masked_softmax": lambda x, mask: ph.softmax(x * 0.125 + mask),
    "residual_norm": lambda x, skip: ph.layer_norm(x + skip),
    "squared_error": lambda x, target: ph.mean((x - target) * (x - target), -1),
}
EXPRESSIONS = OPS | CHAINS


def create_expression_case(name: str, shape: Shape, second_shape: Shape | None = None) -> Case:
    """Return the case of `EXPRESSIONS[name]`. Its second operand may have another shape."""
    shapes = (shape, second_shape or shape, shape)[: EXPRESSIONS[name].__code__.co_argcount]
    return Case("phloem.bench.workload", name, shapes, family="fused" if name in CHAINS else "ops")
