"""ONNX Runtime, with one session for each case. ONNX has no gradient ops, so those are graphs."""

from collections.abc import Callable

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from benchmarks.ops.catalog import CEILING, EXPONENT, SCALE, SLOPE, get_keywords
from benchmarks.ops.operands import create_operands
from benchmarks.ops.reference import ERF_SLOPE, NORMAL_PEAK
from phloem.bench.case import Case, PreparedCall, UnsupportedCaseError
from phloem.bench.onnx_graph import Graph, create_session
from phloem.bench.workload import TANH_CUBIC, TANH_SCALE


def create_node_form(op_type: str, *constants: float, **attributes: object) -> Callable[..., str]:
    return lambda g, *inputs, **axis: getattr(g, op_type)(*inputs, *constants, **attributes, **axis)


def _silu_grad(g: Graph, x: str, dy: str) -> str:
    s = g.Sigmoid(x)
    return g.Mul(g.Mul(dy, s), g.Add(g.Mul(x, g.Sub(1, s)), 1))


def _gelu_grad(g: Graph, x: str, dy: str) -> str:
    cdf = g.Add(g.Mul(g.Erf(g.Mul(x, 0.5**0.5)), 0.5), 0.5)
    pdf = g.Mul(g.Exp(g.Mul(g.Mul(x, x), -0.5)), NORMAL_PEAK)
    return g.Mul(dy, g.Add(cdf, g.Mul(x, pdf)))


def _gelu_tanh_grad(g: Graph, x: str, dy: str) -> str:
    square, linear, cubic = g.Mul(x, x), 2 * TANH_SCALE, 2 * TANH_SCALE * TANH_CUBIC
    s = g.Sigmoid(g.Mul(x, g.Add(g.Mul(square, cubic), linear)))
    slope = g.Mul(x, g.Add(g.Mul(square, 3 * cubic), linear))
    return g.Mul(g.Mul(dy, s), g.Add(g.Mul(slope, g.Sub(1, s)), 1))


FORMS: dict[str, Callable[..., str]] = {
    "relu": create_node_form("Relu"),
    "clipped_relu": create_node_form("Clip", 0, CEILING),
    "leaky_relu": create_node_form("LeakyRelu", alpha=SLOPE),
    "elu": create_node_form("Elu"),
    "sigmoid": create_node_form("Sigmoid"),
    "log_sigmoid": lambda g, x: g.Neg(g.Softplus(g.Neg(x))),
    "tanh": create_node_form("Tanh"),
    "softplus": create_node_form("Softplus"),
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),  # the optimiser fuses this pair
    "gelu": create_node_form("Gelu"),
    "gelu_tanh": create_node_form("Gelu", approximate="tanh"),
    "abs": create_node_form("Abs"),
    "neg": create_node_form("Neg"),
    "exp": create_node_form("Exp"),
    "log": create_node_form("Log"),
    "sin": create_node_form("Sin"),
    "cos": create_node_form("Cos"),
    "tan": create_node_form("Tan"),
    "sqrt": create_node_form("Sqrt"),
    "reciprocal": create_node_form("Reciprocal"),
    "erf": create_node_form("Erf"),
    "pow": create_node_form("Pow", EXPONENT),
    "pow_3": create_node_form("Pow", 3),
    "scale": create_node_form("Mul", SCALE),
    "logical_not": lambda g, x: g.Cast(g.Equal(x, 0), to=g.element_type),
    "softmax": create_node_form("Softmax"),
    "log_softmax": create_node_form("LogSoftmax"),
    "logsumexp": lambda g, x, axis: g.ReduceLogSumExp(x, [axis]),
    "add": create_node_form("Add"),
    "sub": create_node_form("Sub"),
    "mul": create_node_form("Mul"),
    "div": create_node_form("Div"),
    "minimum": create_node_form("Min"),
    "maximum": create_node_form("Max"),
    "relu_grad": lambda g, y, dy: g.Mul(dy, g.add_step(y)),
    "clipped_relu_grad": lambda g, x, dy: g.Mul(dy, g.add_step(g.Mul(x, g.Sub(CEILING, x)))),
    "leaky_relu_grad": lambda g, x, dy: g.Mul(dy, g.Clip(g.add_step(x), SLOPE)),
    "elu_grad": lambda g, x, dy: g.Mul(dy, g.Exp(g.Min(x, 0))),
    "sigmoid_grad": lambda g, y, dy: g.Mul(g.Mul(dy, y), g.Sub(1, y)),
    "log_sigmoid_grad": lambda g, x, dy: g.Mul(dy, g.Sigmoid(g.Neg(x))),
    "tanh_grad": lambda g, y, dy: g.Mul(dy, g.Sub(1, g.Mul(y, y))),
    "softplus_grad": lambda g, x, dy: g.Mul(dy, g.Sigmoid(x)),
    "silu_grad": _silu_grad,
    "gelu_grad": _gelu_grad,
    "gelu_tanh_grad": _gelu_tanh_grad,
    "abs_grad": lambda g, x, dy: g.Mul(dy, g.Sign(x)),
    "neg_grad": lambda g, x, dy: g.Neg(dy),
    "exp_grad": lambda g, x, dy: g.Mul(dy, g.Exp(x)),
    "log_grad": lambda g, x, dy: g.Div(dy, x),
    "sin_grad": lambda g, x, dy: g.Mul(dy, g.Cos(x)),
    "cos_grad": lambda g, x, dy: g.Neg(g.Mul(dy, g.Sin(x))),
    "tan_grad": lambda g, x, dy: g.Div(dy, g.Pow(g.Cos(x), 2)),
    "sqrt_grad": lambda g, x, dy: g.Div(g.Mul(dy, 0.5), g.Sqrt(x)),
    "reciprocal_grad": lambda g, x, dy: g.Neg(g.Div(dy, g.Mul(x, x))),
    "erf_grad": lambda g, x, dy: g.Mul(g.Mul(dy, ERF_SLOPE), g.Exp(g.Neg(g.Mul(x, x)))),
    "pow_grad": lambda g, x, dy: g.Mul(g.Mul(dy, EXPONENT), g.Pow(x, EXPONENT - 1)),
    "pow_3_grad": lambda g, x, dy: g.Mul(g.Mul(dy, 3), g.Mul(x, x)),
    "scale_grad": lambda g, x, dy: g.Mul(dy, SCALE),
    "logical_not_grad": lambda g, x, dy: g.Mul(dy, 0),
    "softmax_grad": lambda g, y, dy, axis: g.Mul(y, g.Sub(dy, g.ReduceSum(g.Mul(y, dy), [axis]))),
    "log_softmax_grad": lambda g, y, dy, axis: g.Sub(dy, g.Mul(g.Exp(y), g.ReduceSum(dy, [axis]))),
    "logsumexp_grad": lambda g, x, dy, axis: g.Mul(dy, g.Softmax(x, axis=axis)),
}


def prepare_call(case: Case, variant: str) -> PreparedCall:
    if case.dtype == "bfloat16" or len(case.dtypes) > 1:
        raise UnsupportedCaseError
    feeds = {f"input{index}": array for index, array in enumerate(create_operands(case))}
    graph = Graph(np.dtype(case.dtype))
    return prepare_session(graph, feeds, FORMS[case.op](graph, *feeds, **get_keywords(case)))


def prepare_session(graph: Graph, feeds: dict[str, np.ndarray], output: str) -> PreparedCall:
    """Return the call that runs `graph`, or raise `UnsupportedCaseError` if a kernel is missing."""
    try:
        return create_session(graph, feeds, output)
    except errors.NotImplemented as error:
        raise UnsupportedCaseError from error
