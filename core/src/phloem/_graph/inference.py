"""The type, dtype and shape that each value of a graph has in the plain function.

An op follows phloem's promotion rules. An operator follows those of the library whose arrays it is
applied to, so it is evaluated on one-element prototypes from that library.
"""

import enum
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from phloem._base.dtypes import DType, is_float, to_native_order
from phloem._base.errors import DTypeError, PhloemError
from phloem._base.shapes import Shape
from phloem._device.host import HOST
from phloem._dispatch.arguments import as_operand, promote_kinds
from phloem._dispatch.operands import ArrayOperand, TensorOperand, TorchOperand
from phloem._graph.graph import Apply, Constant, Input, Node
from phloem._tensor.tensor import Tensor

_LOGICAL_OPERATORS = (operator.and_, operator.or_, operator.invert)


class UntraceableError(Exception):
    """A graph could differ from the plain function, which must therefore run as it is."""


class Library(enum.IntEnum):
    """Whose rules a value's operators follow. An op's result has the greatest of its operands'."""

    PYTHON = 0
    NUMPY_SCALAR = 1
    NUMPY = 2
    TORCH = 3
    DEVICE = 4
    TENSOR = 5


_NUMPY_LIBRARIES = (Library.NUMPY_SCALAR, Library.NUMPY)


class ValueType(NamedTuple):
    """What is known of a value before the graph runs."""

    library: Library
    python_type: type
    dtype: DType
    shape: Shape

    @property
    def is_array(self) -> bool:
        """If not, ops take it as a number, whose dtype does not take part in promotion."""
        return self.library >= Library.NUMPY


class TypedApply(NamedTuple):
    """How the plain function makes a call."""

    function: Callable[..., Any]
    """Takes the node's inputs and then its options."""
    working_dtype: DType
    """The dtype that the operands are converted to."""
    options: dict[str, Any]
    """As the op's rule normalises them."""


class TypedGraph(NamedTuple):
    """A graph's nodes, for one set of input types."""

    nodes: Sequence[Node]
    types: list[ValueType]
    calls: dict[int, TypedApply]

    def get_call(self, index: int) -> Apply:
        """The node at an index that is among `calls`."""
        node = self.nodes[index]
        assert isinstance(node, Apply)
        return node


def get_value_type(value: Any) -> ValueType:
    """The type of an array or a number."""
    operand = as_operand(value)
    if isinstance(operand, ArrayOperand):
        library = Library.NUMPY if operand.locations[:1] == (HOST,) else Library.DEVICE
        if isinstance(operand, TensorOperand | TorchOperand):
            library = Library.TENSOR if isinstance(operand, TensorOperand) else Library.TORCH
        return ValueType(library, type(value), to_native_order(operand.dtype), tuple(operand.shape))
    if isinstance(value, np.generic):
        return ValueType(Library.NUMPY_SCALAR, type(value), value.dtype, ())
    return ValueType(Library.PYTHON, type(value), np.dtype(type(operand)), ())


def infer_types(
    nodes: Sequence[Node], input_types: Sequence[ValueType], uniform_dtype: DType | None = None
) -> TypedGraph:
    """Check every call, and find the type of every node.

    With a `uniform_dtype`, every call works in that dtype, on Tensors, and gives it or booleans.
    """
    graph = TypedGraph(nodes, [], {})
    for index, node in enumerate(nodes):
        if isinstance(node, Input):
            value_type = input_types[node.position]
        elif isinstance(node, Constant):
            value_type = get_value_type(node.number)
        else:
            try:
                value_type, graph.calls[index] = _infer_call(graph, node)
            except PhloemError as error:
                error.add_context(node.op.name)
                raise
        if uniform_dtype is not None:
            if index in graph.calls:
                graph.calls[index] = graph.calls[index]._replace(working_dtype=uniform_dtype)
            if value_type.is_array:
                dtype = value_type.dtype if value_type.dtype.kind == "b" else uniform_dtype
                value_type = ValueType(Library.TENSOR, Tensor, dtype, value_type.shape)
        graph.types.append(value_type)
    return graph


def _infer_call(graph: TypedGraph, node: Apply) -> tuple[ValueType, TypedApply]:
    op, operands = node.op, [graph.types[index] for index in node.inputs]
    shapes = [value.shape if value.is_array else None for value in operands[: len(op.operands)]]
    result_shapes, options = op.infer_shapes(
        shapes, dict(zip(op.options, node.options, strict=True))
    )
    shape = result_shapes[node.output]
    if node.operator in _LOGICAL_OPERATORS and any(value.dtype.kind != "b" for value in operands):
        raise DTypeError("&, | and ~ take booleans: compare the operands first")
    if node.operator in _LOGICAL_OPERATORS and operands[0].library in _NUMPY_LIBRARIES:
        # NumPy reads a Tensor on the right of these, where other operators defer to it.
        operands = [_as_numpy_type(value) for value in operands]
    leader = max(operands, key=lambda value: value.library)
    has_operators = leader.library is not Library.DEVICE or hasattr(leader.python_type, "__add__")
    if node.operator and leader.library is not Library.TENSOR and has_operators:
        library, python_type, dtype, working_dtype = _evaluate_operator(graph, node, operands)
        function = node.operator
    else:
        library, python_type, dtype, working_dtype = _promote_operands(node, operands, options)
        function = op.function
    if op.compares and not any(is_float(value.dtype) for value in operands):
        working_dtype = np.dtype(np.int64)  # exact, even for uint64 against a signed type
    call = TypedApply(function, working_dtype, options)
    return ValueType(library, python_type, dtype, shape), call


def _as_numpy_type(value: ValueType) -> ValueType:
    is_tensor = value.library is Library.TENSOR
    return value._replace(library=Library.NUMPY, python_type=np.ndarray) if is_tensor else value


def _promote_operands(
    node: Apply, operands: Sequence[ValueType], options: dict[str, Any]
) -> tuple[Library, type, DType, DType]:
    """The library, type and dtype of an op's result, and the op's working dtype."""
    op = node.op
    kinds: list[Any] = [
        value.dtype if value.is_array else _get_number_type(value.dtype) for value in operands
    ]
    working_dtype = promote_kinds(op, kinds)
    dtype = op.infer_dtypes(working_dtype, options)[node.output]
    leader = max(operands, key=lambda value: value.library)
    if not leader.is_array:
        return Library.NUMPY_SCALAR, dtype.type, dtype, working_dtype
    python_type = {Library.NUMPY: np.ndarray, Library.TENSOR: Tensor}.get(leader.library)
    if leader.library is Library.TORCH:
        python_type = sys.modules["torch"].Tensor
    return leader.library, python_type or leader.python_type, dtype, working_dtype


def _get_number_type(dtype: DType) -> type:
    return float if is_float(dtype) else bool if dtype.kind == "b" else int


def _evaluate_operator(
    graph: TypedGraph, node: Apply, operands: Sequence[ValueType]
) -> tuple[Library, type, DType, DType]:
    """The library, type and dtype of an operator's result, and the operator's working dtype."""
    assert node.operator is not None
    prototypes = list(map(_make_prototype, operands))
    exponent = graph.nodes[node.inputs[-1]]
    if node.operator is operator.pow and isinstance(exponent, Constant):
        prototypes[-1] = exponent.number  # NumPy has special cases
    result = get_value_type(node.operator(*prototypes))
    promoted = get_value_type(prototypes[0] + prototypes[1]) if node.op.compares else result
    source = next((value for value in operands if value.library is Library.DEVICE), result)
    return source.library, source.python_type, result.dtype, promoted.dtype


def _make_prototype(value: ValueType) -> Any:
    """A 1 that promotes as `value` does. Device arrays are taken to follow NumPy."""
    shape = (1,) * len(value.shape)
    if value.library is Library.DEVICE or value.python_type in (np.ndarray, np.memmap):
        return np.ones(shape, value.dtype)
    if value.library is Library.TORCH:
        torch = sys.modules["torch"]
        if value.python_type in (torch.Tensor, torch.nn.Parameter):
            return torch.ones(shape, dtype=getattr(torch, value.dtype.name), device="cpu")
    elif value.python_type in (bool, int, float, value.dtype.type):
        return value.python_type(1)
    elif issubclass(value.python_type, enum.IntEnum):
        return next(iter(value.python_type))
    raise UntraceableError(f"{value.python_type.__name__} may define its own operators")
