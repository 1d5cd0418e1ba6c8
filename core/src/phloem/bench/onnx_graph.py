"""Builds an ONNX graph from Python calls, and runs it in ONNX Runtime."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from phloem import plugin
from phloem.bench.case import PreparedCall


def _create_operators(op_type: str) -> tuple[Any, Any]:
    def apply_operator(a: Any, b: Any) -> Any:
        return getattr((a if isinstance(a, Value) else b).graph, op_type)(a, b)

    return apply_operator, lambda a, b: apply_operator(b, a)


class Value(str):
    """The name of a value in `graph`. Arithmetic on it adds nodes."""

    graph: "Graph"
    __add__, __radd__ = _create_operators("Add")
    __sub__, __rsub__ = _create_operators("Sub")
    __mul__, __rmul__ = _create_operators("Mul")
    __truediv__, __rtruediv__ = _create_operators("Div")


class Graph:
    """Records nodes: `graph.Mul("x", 2)` adds one, and returns the name of its output."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.onnx = import_module("onnx")
        self.dtype, self.element_type = dtype, self.onnx.helper.np_dtype_to_tensor_dtype(dtype)
        self.nodes: list[Any] = []

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        def add_node(*inputs: Any, **attributes: object) -> Value:
            names = [str(x if isinstance(x, str) else self.add_constant(x)) for x in inputs]
            output = f"value{len(self.nodes)}"
            self.nodes.append(self.onnx.helper.make_node(op_type, names, [output], **attributes))
            return self.create_value(output)

        return add_node

    def create_value(self, name: str) -> Value:
        """Return the value of this graph that is called `name`."""
        value = Value(name)
        value.graph = self
        return value

    def add_constant(self, value: Any) -> Value:
        """Add `value` as a constant: a list as int64, and anything else in the graph's dtype."""
        array = np.array(value, np.int64 if isinstance(value, list) else self.dtype)
        return self.Constant(value=self.onnx.numpy_helper.from_array(array))

    def add_step(self, x: str) -> Value:
        """Add the step function, which is 1 where `x` is positive and 0 elsewhere."""
        return self.Cast(self.Greater(x, 0), to=self.element_type)


def create_session(graph: Graph, arrays: Mapping[Any, Any], output: str) -> PreparedCall:
    """Return the call that computes `output` of `graph`, from `arrays` by input name."""
    onnxruntime, helper, output = import_module("onnxruntime"), graph.onnx.helper, str(output)
    feeds = {str(name): array for name, array in arrays.items()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    proto = helper.make_graph(
        graph.nodes, "case", inputs, [helper.make_empty_tensor_value_info(output)]
    )
    model = helper.make_model_gen_version(proto, opset_imports=[helper.make_opsetid("", 23)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = plugin.get_core_count()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return PreparedCall(partial(session.run, [output], feeds), lambda results: results[0])
