"""Groups the calls of a typed graph into kernels.

A kernel visits one index space, and reduces along one set of axes. It grows backwards from its
outputs. A call that does not fit becomes one of its inputs, and so an output of an earlier step.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from phloem._base.dtypes import FLOAT32, FLOAT64, DType, is_float
from phloem._base.shapes import Shape, reduced_shape
from phloem._graph.graph import Apply, find_ancestors
from phloem._graph.inference import Library, TypedGraph
from phloem._graph.precision import Precision
from phloem.formula import Role


class Space(NamedTuple):
    """The indices that a kernel visits."""

    shape: Shape
    axes: tuple[int, ...] | None = None
    """Those that rows lie along. None for an elementwise kernel."""
    keepdims: bool = False
    """How the operands and outputs with one value for each row are laid out."""


class Use(NamedTuple):
    """A node as a kernel needs it: a value for each element, or for each row."""

    node: int
    is_per_row: bool


class Region(NamedTuple):
    """The calls that one kernel makes."""

    outputs: tuple[Use, ...]
    members: set[Use]
    inputs: set[int]
    dtype: DType
    """What it computes in: float32 or float64."""
    space: Space


def list_operand_uses(node: Apply, is_per_row: bool) -> list[tuple[Use, Role | None]]:
    """How a call needs each of its inputs, with that input's role, or None for a scalar."""
    roles = [*node.op.roles, *[None] * len(node.op.scalars)]
    inherited = is_per_row and node.op.elementwise
    return [
        (Use(operand, inherited or role is Role.PER_ROW), role)
        for operand, role in zip(node.inputs, roles, strict=True)
    ]


def partition_graph(
    graph: TypedGraph, precisions: Mapping[int, Precision], outputs: Sequence[int]
) -> list[Region | int]:
    """The steps that compute `outputs`, in order: kernels, and the calls that stay unfused."""
    partitioner = _Partitioner(graph, precisions)
    pending = graph.calls.keys() & set(outputs)
    steps: list[Region | int] = []
    while pending:
        root = max(pending)
        pending.remove(root)
        region = partitioner.grow_region([root])
        if region is None:
            steps.append(root)
            pending |= graph.calls.keys() & set(graph.get_call(root).inputs)
            continue
        for other in sorted(pending, reverse=True):
            if merged := partitioner.merge_output(region, other):
                region = merged
                pending.remove(other)
        order = {index: position for position, index in enumerate(outputs)}
        by_position = sorted(region.outputs, key=lambda use: order.get(use.node, -1))
        steps.append(region._replace(outputs=tuple(by_position)))
        pending |= graph.calls.keys() & region.inputs
    return steps[::-1]


class _Partitioner:
    def __init__(self, graph: TypedGraph, precisions: Mapping[int, Precision]) -> None:
        self._graph, self._precisions = graph, precisions

    def merge_output(self, region: Region, index: int) -> Region | None:
        """`region` with one more output, unless that would store or repeat more work."""
        separate = self.grow_region([index])
        merged = separate and self.grow_region([index, *(use.node for use in region.outputs)])
        if separate is None or merged is None:
            return None
        computed = self._graph.calls.keys() & merged.inputs
        needed_earlier = find_ancestors(self._graph.nodes, computed)
        if any(use.node in needed_earlier for use in merged.outputs):
            return None
        return merged if computed <= region.inputs | separate.inputs else None

    def grow_region(self, roots: Sequence[int]) -> Region | None:
        """The largest kernel whose outputs are `roots`, if there is one."""
        graph, precisions = self._graph, self._precisions
        if not self._can_store_together(roots):
            return None
        reachable = precisions.keys() & find_ancestors(graph.nodes, roots, precisions.__contains__)
        is_wide = any(precisions[index].dtype == FLOAT64 for index in reachable)
        pinned = [precisions[index].dtype for index in roots if precisions[index].is_pinned]
        dtype = pinned[0] if pinned else FLOAT64 if is_wide else FLOAT32
        for space in dict.fromkeys(self._list_spaces(roots, reachable)):
            if region := self._fill_space(roots, space, dtype):
                return region
        return None

    def _can_store_together(self, roots: Sequence[int]) -> bool:
        """A kernel's outputs are arrays of one library, and hold booleans or one float dtype."""
        types = [self._graph.types[index] for index in roots]
        dtypes = {value.dtype for value in types if value.dtype.kind != "b"}
        return (
            all(index in self._precisions for index in roots)
            and len({_get_array_library(self._graph, index) for index in roots}) == 1
            and len(dtypes) <= 1
            and all(map(is_float, dtypes))
        )

    def _list_spaces(self, roots: Sequence[int], reachable: set[int]) -> Iterator[Space]:
        """The spaces of the row ops that `roots` depend on, and then that of no row op."""
        graph = self._graph
        if all(is_float(graph.types[index].dtype) for index in roots):
            for index in sorted(reachable, reverse=True):
                node, options = graph.get_call(index), graph.calls[index].options
                if not node.op.elementwise:
                    for keepdims in options.get("keepdims", False), True, False:
                        yield Space(graph.types[node.inputs[0]].shape, options["axis"], keepdims)
        yield Space(graph.types[roots[0]].shape)

    def _fill_space(self, roots: Sequence[int], space: Space, dtype: DType) -> Region | None:
        graph = self._graph
        row_shape = reduced_shape(space.shape, space.axes or (), space.keepdims)
        outputs = []
        for index in roots:
            node, shape = graph.get_call(index), graph.types[index].shape
            use = Use(index, shape != space.shape or node.op.reduced_outputs[node.output])
            if (use.is_per_row and shape != row_shape) or not self._fits_space(use, space, dtype):
                return None
            outputs.append(use)
        members, inputs, pending = set(outputs), set(), list(outputs)
        while pending:
            index, is_per_row = pending.pop()
            for use, role in list_operand_uses(graph.get_call(index), is_per_row):
                if role is Role.PER_CHANNEL or not self._fits_space(use, space, dtype):
                    inputs.add(use.node)
                elif use not in members:
                    members.add(use)
                    pending.append(use)
        has_rows = not all(graph.get_call(use.node).op.elementwise for use in members)
        library = max(graph.types[index].library for index in inputs)  # that of a kernel's results
        if has_rows != (space.axes is not None) or library != _get_array_library(graph, roots[0]):
            return None
        return Region(tuple(outputs), members, inputs, dtype, space)

    def _fits_space(self, use: Use, space: Space, dtype: DType) -> bool:
        graph, precision = self._graph, self._precisions.get(use.node)
        if precision is None or (
            precision.dtype != dtype and (precision.is_pinned or dtype != FLOAT64)
        ):
            return False
        node, options = graph.get_call(use.node), graph.calls[use.node].options
        op, shape = node.op, graph.types[node.inputs[0]].shape
        if Role.PER_CHANNEL in op.roles and (use.is_per_row or shape != space.shape):
            return False
        if op.elementwise:  # a per-row operand is converted to `dtype`, which could make it 0
            return not use.is_per_row or all(
                graph.types[operand].dtype.kind == "b"
                for operand, role in zip(node.inputs, op.roles, strict=False)
                if role is Role.CONDITION
            )
        axes, keepdims = options["axis"], options.get("keepdims", False)
        if (shape, axes) != space[:2] or (op.per_row and keepdims != space.keepdims):
            return False
        if not op.reduced_outputs[node.output]:
            return not use.is_per_row
        return keepdims == space.keepdims if use.is_per_row else broadcasts_to_rows(axes, keepdims)


def _get_array_library(graph: TypedGraph, index: int) -> Library:
    """A kernel gives a 0-d array for a NumPy scalar."""
    return max(graph.types[index].library, Library.NUMPY)


def broadcasts_to_rows(axes: Sequence[int], keepdims: bool) -> bool:
    """Whether broadcasting a reduction's result gives each element the value of its row."""
    return keepdims or tuple(axes) == tuple(range(len(axes)))
