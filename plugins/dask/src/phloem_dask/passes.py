"""Any formula on rows that span chunks, a pass at a time.

Each reduction of the formula becomes a separate op, which a worker's backend compiles like any
other. Its results on the chunks are combined into one total for each row, which later passes take
as an operand. Only totals travel between workers.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import phloem as ph
from phloem.formula import (
    PRIMITIVES,
    REDUCTIONS,
    Condition,
    Formula,
    Node,
    PerRow,
    Value,
    evaluate,
    walk,
)
from phloem.plugin import (
    Accuracy,
    Array,
    Call,
    DType,
    Op,
    Role,
    Shape,
    compute_dtype,
    declare,
    reduced_shape,
)
from phloem_dask.chunks import (
    cast_array,
    create_index_array,
    da,
    is_lazy,
    map_chunks,
    reduce_chunks,
    reduce_tree,
)
from phloem_dask.labels import Labels, label_formula

_COMBINERS = {
    "row_max": ph.max,
    "row_maximum": ph.max,
    "row_minimum": ph.min,
    "row_sum": ph.sum,
    "row_product": ph.prod,
}
_ROW_TEMPLATE = Node("input")
"""An unused operand that gives its shape to a per-row result that depends on no reduction."""


class Subformula(NamedTuple):
    """One node of an op's formula, in a picklable form."""

    op: Op
    dtype: DType
    choices: tuple[tuple[str, Any], ...]
    node_index: int
    """In the order of `walk`."""

    @property
    def formula(self) -> Formula:
        return self.op.formula(self.dtype, dict(self.choices))

    @property
    def node(self) -> Node:
        return walk(self.formula.results)[self.node_index]

    @property
    def reads_rows(self) -> bool:
        """Whether it reads the rows' elements. If not, it only combines per-row values."""
        return self.node.varies or self.node.primitive in REDUCTIONS

    def list_operands(self) -> list[Node]:
        """Return the op's operands, then the row index and the earlier totals that it needs."""
        node, inputs = self.node, self.formula.inputs[: len(self.op.operands)]

        def is_precomputed(other: Node) -> bool:
            is_total = other.primitive in REDUCTIONS and other is not node
            return is_total or other.primitive == "row_index"

        precomputed = list(filter(is_precomputed, walk([node], is_precomputed)))
        if self.reads_rows:
            return [*inputs, *precomputed]
        return [*(other for other in inputs if not other.varies), *(precomputed or [_ROW_TEMPLATE])]


def reduce_across_chunks(call: Call, arguments: Sequence[Any]) -> list[Array]:
    """Return each result of `call` in the dtype of the arithmetic, with reduced axes kept."""
    op, axes, rank = call.op, call.options["axis"], len(call.space)
    dtype = compute_dtype(call.dtype)
    if any(node.primitive == "row_product" for node in walk(call.formula.results)):
        dtype = np.dtype("float64")  # one chunk's product could overflow or underflow
    choices = {name: call.options[name] for name in op.choices}
    formula = op.formula(dtype, choices)
    nodes, labels = walk(formula.results), label_formula(call, ()).operands
    known = {}
    for node, value, role, spans in zip(formula.inputs, arguments, op.roles, labels, strict=False):
        value = value if role is Role.CONDITION else cast_array(value, dtype)
        known[node] = _expand_axes(value, spans, rank)
    if formula.row_index:
        known[formula.row_index] = _build_row_index(call, list(known.values()), dtype)
    if not all(result.varies or result.depth for result in formula.results):
        known[_ROW_TEMPLATE] = da.zeros(reduced_shape(call.space, axes, True), dtype=dtype)
    length = math.prod(call.space[axis] for axis in axes)
    numbers = (*arguments[len(op.operands) : len(formula.inputs)], float(length))

    def map_subformula(node: Node) -> Array:
        subformula = Subformula(op, dtype, tuple(choices.items()), nodes.index(node))
        operands = [known[operand] for operand in subformula.list_operands()]
        task_arguments = [subformula, axes, numbers, *operands]
        return reduce_chunks(
            _compute_subformula, task_arguments, () if node.varies else axes, dtype
        )

    for node in nodes:
        if node.primitive in REDUCTIONS:
            known[node] = reduce_tree(_COMBINERS[node.primitive], map_subformula(node), axes)
    return [known[n] if n.primitive in REDUCTIONS else map_subformula(n) for n in formula.results]


def _build_row_index(call: Call, operands: Sequence[Any], dtype: DType) -> Array:
    """Return each element's index in its row, with length 1 along the other axes."""
    axes, space = call.options["axis"], call.space
    arrays = list(filter(is_lazy, operands))
    sources = [next(x for x in arrays if x.shape[axis] == space[axis]) for axis in axes]
    arguments = [[space[axis] for axis in axes], dtype, *map(create_index_array, sources, axes)]
    labels = [(), (), *((axis,) for axis in axes)]
    row_index = map_chunks(_compute_row_index, arguments, labels, axes, dtype)
    return _expand_axes(row_index, axes, len(space))


def _compute_row_index(row_shape: Shape, dtype: DType, *axis_indices: Any) -> Any:
    return np.ravel_multi_index(np.ix_(*axis_indices), row_shape).astype(dtype)


def _expand_axes(operand: Any, labels: Labels, rank: int) -> Any:
    """Give `operand` all the axes of the call, so that it broadcasts by NumPy's rule."""
    if not is_lazy(operand):
        return operand
    return operand[tuple(slice(None) if axis in labels else None for axis in range(rank))]


def _compute_subformula(
    subformula: Subformula, axes: Shape, numbers: Sequence[float], *operands: Any
) -> Any:
    cache, key = subformula.op.derived_ops, (__name__, *subformula[1:])  # freed with the op
    op = cache.get(key) or cache.setdefault(key, _declare_subformula(subformula).op)
    return op.function(*operands, *numbers, *([axes] if subformula.reads_rows else []))


def _declare_subformula(subformula: Subformula) -> Any:
    """Declare an op that takes the operands, the scalars, the row length and, for rows, `axis`."""
    formula, operands = subformula.formula, subformula.list_operands()
    inputs = [*operands, *formula.inputs[len(subformula.op.operands) :]]

    def record_formula(*values: Value) -> Value:
        *arguments, length = values

        def apply_primitive(primitive: str, *terms: Any) -> Value:
            return length.recorder.apply(primitive, terms)

        primitives: dict[str, Any] = {name: partial(apply_primitive, name) for name in PRIMITIVES}
        primitives |= {"constant": lambda number: number, "row_length": lambda _: length}
        known = dict(zip(inputs, arguments, strict=True))
        return evaluate([subformula.node], primitives, known)[0]

    def get_annotation(node: Node) -> Any:
        if dict(zip(formula.inputs, subformula.op.roles, strict=False)).get(node) is Role.CONDITION:
            return Condition
        return PerRow if subformula.reads_rows and not node.varies else Value

    types = {f"operand{index}": get_annotation(node) for index, node in enumerate(operands)}
    types |= {f"number{index}": float for index in range(len(subformula.op.scalars) + 1)}
    types |= {"axis": tuple} if subformula.reads_rows else {}
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(n, positional, annotation=t) for n, t in types.items()]
    record_formula.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    record_formula.__name__ = f"part of {subformula.op.name}"
    # For any other accuracy a backend may work in a wider dtype than the totals are kept in, and
    # then no element would equal its row's maximum.
    rule = _infer_shape if subformula.reads_rows else None
    return declare(lambda m, *_: NotImplemented, Accuracy.ROUNDED, rule=rule)(record_formula)


def _infer_shape(
    op: Op, shapes: Sequence[Shape | None], options: Mapping[str, Any]
) -> tuple[Shape, dict[str, Any]]:
    space = np.broadcast_shapes(*filter(None, shapes))
    shape = reduced_shape(space, options["axis"], True) if op.reduces else space
    return shape, {**options, "keepdims": True}
