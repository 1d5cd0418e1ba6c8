"""ONNX Runtime, for the forward ops. Weights are constants, which it may pack in advance."""

from collections.abc import Callable

from onnx import TensorProto

from benchmarks.layers.operands import create_inputs
from benchmarks.ops.onnxruntime import create_node_form, prepare_session
from phloem.bench.case import Case, PreparedCall, UnsupportedCaseError
from phloem.bench.onnx_graph import Graph


def _create_reduction_form(name: str) -> Callable[..., str]:
    def add_nodes(g: Graph, x: str, axis: int | tuple[int, ...]) -> str:
        axes = [axis] if isinstance(axis, int) else list(axis)
        return getattr(g, f"Reduce{name}")(x, axes, keepdims=0)

    return add_nodes


def _create_pool_form(op_type: str, **attributes: int) -> Callable[..., str]:
    def add_nodes(g: Graph, x: str, window: int, stride: int = 0, padding: int = 0) -> str:
        geometry = {"strides": [stride or window] * 2, "pads": [padding] * 4}
        return getattr(g, op_type)(x, kernel_shape=[window] * 2, **geometry, **attributes)

    return add_nodes


def _add_conv(g: Graph, x: str, w: str, stride: int = 1, padding: int = 0, groups: int = 1) -> str:
    return g.Conv(x, w, strides=[stride] * 2, pads=[padding] * 4, group=groups)


FORMS: dict[str, Callable[..., str]] = {
    **{
        name: _create_reduction_form(name.title()) for name in ("sum", "mean", "prod", "max", "min")
    },
    "absmax": lambda g, x, axis: _create_reduction_form("Max")(g, g.Abs(x), axis),
    "argmax": create_node_form("ArgMax", keepdims=0),
    "max_pool": _create_pool_form("MaxPool"),
    "avg_pool": _create_pool_form("AveragePool", count_include_pad=1),
    "layer_norm": create_node_form("LayerNormalization"),
    "rms_norm": create_node_form("RMSNormalization", epsilon=1e-6),
    "batch_norm": lambda g, x, mean, var, w, b: g.BatchNormalization(x, w, b, mean, var),
    "lrn": create_node_form("LRN", size=5),
    "less": create_node_form("Less"),
    "less_equal": create_node_form("LessOrEqual"),
    "greater": create_node_form("Greater"),
    "greater_equal": create_node_form("GreaterOrEqual"),
    "equal": create_node_form("Equal"),
    "not_equal": lambda g, a, b: g.Not(g.Equal(a, b)),
    "where": create_node_form("Where"),
    "cast": lambda g, x, dtype: g.Cast(x, to=getattr(TensorProto, dtype.upper())),
    "concat": create_node_form("Concat"),
    "take_along_axis": create_node_form("GatherElements"),
    "embedding": create_node_form("Gather"),
    "cross_entropy": create_node_form("SoftmaxCrossEntropyLoss"),
    "conv": _add_conv,
    "matmul": create_node_form("MatMul"),
}


def prepare_call(case: Case, variant: str) -> PreparedCall:
    if case.op not in FORMS or case.dtype == "bfloat16":
        raise UnsupportedCaseError
    inputs = create_inputs(case)
    graph = Graph(inputs[case.op == "where"].dtype)
    has_weights = case.family in ("norms", "convolution", "matmul") and len(case.shapes[-1]) != 3
    feed_count = 1 if has_weights else len(inputs)
    feeds = {f"input{index}": array for index, array in enumerate(inputs[:feed_count])}
    constants = map(graph.add_constant, inputs[feed_count:])
    return prepare_session(graph, feeds, FORMS[case.op](graph, *feeds, *constants, **case.options))
