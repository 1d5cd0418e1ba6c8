"""The workload of `expressions`, in each library. A library is imported only when it is used."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

import phloem as ph
from phloem.bench import verification
from phloem.bench.case import Case, Implementation, PreparedCall, UnsupportedCaseError
from phloem.bench.expressions import CHAINS, EXPRESSIONS, Expression
from phloem.bench.inputs import draw_normal
from phloem.bench.onnx_graph import Graph, create_session

TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def create_inputs(case: Case) -> list[Any]:
    """Return the operands of `case`."""
    return [draw_normal(shape, seed, case.dtype) for seed, shape in enumerate(case.shapes)]


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    """Return the call that computes `case` in `implementation`."""
    if implementation.variant or implementation.library not in _PREPARERS:
        raise UnsupportedCaseError
    return _PREPARERS[implementation.library](EXPRESSIONS[case.op], create_inputs(case))


def verify_result(case: Case, result: Any) -> None:
    """Raise `WrongResultError` unless a sample of `result` matches NumPy's in float64."""
    shape = case.shapes[0]
    rows = [verification.sample_rows(np.broadcast_to(x, shape)) for x in create_inputs(case)]
    expected = _prepare_numpy(EXPRESSIONS[case.op], rows).call()
    verification.check_shape_and_dtype(result, (shape[0], *expected.shape[1:]), case.dtype)
    # A reduced result is broadcast along its rows, so that the same rows are sampled.
    actual = verification.sample_rows(np.broadcast_to(result.reshape(shape[0], -1), shape))
    expected = np.broadcast_to(expected.reshape(len(actual), -1), actual.shape)
    verification.check_norm(actual, expected, verification.NORM_TOLERANCES[case.dtype])
    if result.itemsize > 2:
        verification.check_elements(actual, expected, 1e-4 + 1e-3 * abs(expected))


def compute_gelu_tanh(x: Any) -> Any:
    """Return GELU's tanh approximation, computed by NumPy."""
    return 0.5 * x * (1 + np.tanh(x * (TANH_SCALE + TANH_SCALE * TANH_CUBIC * x * x)))


def _rebind_ops(expression: Expression, **functions: Any) -> Expression:
    return FunctionType(expression.__code__, globals() | {"ph": SimpleNamespace(**functions)})


def _prepare_phloem(expression: Expression, arrays: Sequence[Any]) -> PreparedCall:
    function = ph.fuse(expression) if expression in CHAINS.values() else expression
    return PreparedCall(partial(function, *arrays))


def _prepare_numpy(expression: Expression, arrays: Sequence[Any]) -> PreparedCall:
    def compute_softmax(x: Any) -> Any:
        exponentials = np.exp(x - x.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True)

    def compute_layer_norm(x: Any) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)

    function = _rebind_ops(
        expression,
        sigmoid=lambda x: 1 / (1 + np.exp(-x)),
        silu=lambda x: x / (1 + np.exp(-x)),
        gelu=lambda x, approximate: compute_gelu_tanh(x),
        softplus=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
        softmax=compute_softmax,
        layer_norm=compute_layer_norm,
        **{name: getattr(np, name) for name in ("tanh", "sqrt", "mean")},
    )
    return PreparedCall(partial(function, *arrays))


def _prepare_torch(
    expression: Expression, arrays: Sequence[Any], compiled: bool = False
) -> PreparedCall:
    torch, functional = import_module("torch"), import_module("torch.nn.functional")
    function = _rebind_ops(
        expression,
        softmax=lambda x: torch.softmax(x, -1),
        layer_norm=lambda x: functional.layer_norm(x, x.shape[-1:]),
        **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "sqrt", "mean")},
        **{name: getattr(functional, name) for name in ("silu", "gelu", "softplus")},
    )
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False, fullgraph=True)
    tensors = [torch.from_numpy(x).clone() for x in arrays]
    return PreparedCall(partial(function, *tensors), torch.Tensor.numpy)


def _prepare_jax(expression: Expression, arrays: Sequence[Any]) -> PreparedCall:
    jax = import_jax()
    function = _rebind_ops(
        expression,
        layer_norm=jax.nn.standardize,
        gelu=lambda x, approximate: jax.nn.gelu(x, approximate=True),
        **{name: getattr(jax.numpy, name) for name in ("tanh", "sqrt", "mean")},
        **{name: getattr(jax.nn, name) for name in ("sigmoid", "silu", "softplus", "softmax")},
    )
    jitted, operands = jax.jit(function), [jax.numpy.array(x) for x in arrays]
    return PreparedCall(lambda: jitted(*operands).block_until_ready())


def import_jax() -> Any:
    """Return JAX, configured for synchronous calls on the CPU and for float64."""
    jax = import_module("jax")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # saves a thread switch
    return jax


def _prepare_onnxruntime(expression: Expression, arrays: Sequence[Any]) -> PreparedCall:
    graph = Graph(arrays[0].dtype)
    function = _rebind_ops(
        expression,
        silu=lambda x: x * graph.Sigmoid(x),
        layer_norm=lambda x: graph.LayerNormalization(x, np.ones(arrays[0].shape[-1])),
        mean=lambda x, axis: graph.ReduceMean(x, [axis], keepdims=0),
        **{
            name: getattr(graph, name.title())
            for name in ("sigmoid", "tanh", "sqrt", "gelu", "softplus", "softmax")
        },
    )
    feeds = {graph.create_value(f"input{index}"): array for index, array in enumerate(arrays)}
    return create_session(graph, feeds, function(*feeds))


_PREPARERS: dict[str, Callable[[Expression, Sequence[Any]], PreparedCall]] = {
    "phloem": _prepare_phloem,
    "numpy": _prepare_numpy,
    "torch": _prepare_torch,
    "torch.compile": partial(_prepare_torch, compiled=True),
    "jax": _prepare_jax,
    "onnxruntime": _prepare_onnxruntime,
}
