"""Turns a region of a typed graph into a `Kernel`."""

import operator
from collections.abc import Mapping, Sequence
from keyword import iskeyword
from typing import NamedTuple

from phloem import ops
from phloem._base.dtypes import FLOAT64, DType, is_float
from phloem._dispatch.arguments import as_kernel_number, number_as_array
from phloem._dispatch.operands import Number
from phloem._graph.graph import Constant, Input
from phloem._graph.inference import TypedGraph
from phloem._graph.kernel import Kernel, Reference, Step
from phloem._graph.partition import Region, Use, list_operand_uses
from phloem._graph.precision import Precision
from phloem._schema.op import FIXED_DTYPES
from phloem.formula import Role

_RESERVED_NAMES = ("y", "dy", "out", "position", "shapes", "wrt")  # by forms and backward rules


class KernelInput(NamedTuple):
    """Where a kernel's operand or scalar comes from."""

    node: int
    role: Role | None
    """None for a scalar."""
    rounding: DType | None = None
    """The dtype that a scalar must first be rounded to."""


def round_number(number: Number, dtype: DType) -> float:
    """The value of `dtype` that is nearest to `number`."""
    return float(number_as_array(number, dtype))


def lower_region(
    name: str,
    input_names: Sequence[str],
    graph: TypedGraph,
    precisions: Mapping[int, Precision],
    region: Region,
) -> tuple[Kernel, list[KernelInput]]:
    """The kernel that computes `region`, and its operands and scalars."""
    members = sorted(region.members)
    sources = {use: _list_sources(graph, precisions, region, use) for use in members}
    inputs = sorted(
        dict.fromkeys(x for items in sources.values() for x in items if type(x) is KernelInput),
        key=lambda source: (source.role is None, source.role is not Role.VALUES, source.node),
    )
    references: dict[object, Reference] = {source: index for index, source in enumerate(inputs)}
    steps: list[Step] = []
    for use in members:
        arguments = tuple(x if isinstance(x, str) else references[x] for x in sources[use])
        steps += _make_steps(graph, precisions, use, arguments, len(inputs) + len(steps))
        references[use] = len(inputs) + len(steps) - 1

    def get_name(index: int) -> str:
        node = graph.nodes[index]
        return input_names[node.position] if isinstance(node, Input) else "intermediate"

    arrays = [(source.node, source.role) for source in inputs if source.role]
    names = _make_unique_names([get_name(index) for index, _ in arrays])
    working_dtype, result_dtype = _choose_dtypes(graph, region)
    has_rounded_scalar = any(
        precisions[use.node].rounds_numbers
        and any(type(x) is KernelInput and not (x.role or x.rounding) for x in sources[use])
        for use in members
    )
    kernel = Kernel(
        name,
        tuple(zip(names, (role for _, role in arrays), strict=True)),
        len(inputs) - len(arrays),
        tuple(steps),
        tuple(int(references[use]) for use in region.outputs),
        region.space.keepdims,
        working_dtype,
        result_dtype,
        has_rounded_scalar or any(precisions[use.node].is_pinned for use in members),
    )
    return kernel, inputs


def _list_sources(
    graph: TypedGraph, precisions: Mapping[int, Precision], region: Region, member: Use
) -> list[KernelInput | Use | str]:
    """For each input of a call: an input of the kernel, another member, or a float in hex."""
    node, working_dtype = graph.get_call(member.node), graph.calls[member.node].working_dtype
    sources: list[KernelInput | Use | str] = []
    for use, role in list_operand_uses(node, member.is_per_row):
        operand, value = graph.nodes[use.node], graph.types[use.node]
        is_rounded = precisions[member.node].rounds_numbers and role is not Role.CONDITION
        if isinstance(operand, Constant):
            number = bool(operand.number) if role is Role.CONDITION else operand.number
            if is_rounded:
                number = round_number(number, working_dtype)
            sources.append(float(as_kernel_number(number, FLOAT64)).hex())
        elif use in region.members and role is not Role.PER_CHANNEL:
            sources.append(use)
        elif not value.is_array:
            rounding = working_dtype if is_rounded and working_dtype != region.dtype else None
            if role is Role.CONDITION and value.dtype == FLOAT64 != region.dtype:
                rounding = FIXED_DTYPES[role]  # or a tiny number would become 0
            sources.append(KernelInput(use.node, None, rounding))
        elif use.is_per_row:
            sources.append(KernelInput(use.node, Role.PER_ROW))
        else:
            is_mask = role is Role.VALUES and value.dtype.kind == "b"
            sources.append(KernelInput(use.node, Role.CONDITION if is_mask else role))
    return sources


def _make_steps(
    graph: TypedGraph,
    precisions: Mapping[int, Precision],
    use: Use,
    inputs: tuple[Reference, ...],
    first_reference: int,
) -> list[Step]:
    """The steps that compute a call on floats. The last one gives its result."""
    node, dtype = graph.get_call(use.node), graph.types[use.node].dtype
    step = Step(node.op, inputs, is_float(dtype), use.is_per_row, *node[2:5])
    if node.op is ops.pow.op and isinstance(inputs[1], str):
        base, exponent = inputs[0], float.fromhex(inputs[1])
        square = step._replace(op=ops.mul.op, inputs=(base, base))
        if exponent == 2:
            return [square]
        if exponent == 3 and not precisions[use.node].is_pinned:
            return [square, square._replace(inputs=(first_reference, base))]
        if exponent == 0.5 and graph.calls[use.node].function is operator.pow:
            return [step._replace(op=ops.sqrt.op, inputs=(base,))]  # as in NumPy and PyTorch
    if dtype.kind == "b" and node.op is ops.add.op:
        return [step._replace(op=ops.maximum.op)]
    if dtype.kind in "iu" and node.op in (ops.mul.op, ops.neg.op):  # integers have no -0
        return [step, step._replace(op=ops.add.op, inputs=(first_reference, (0.0).hex()))]
    return [step]


def _choose_dtypes(graph: TypedGraph, region: Region) -> tuple[DType, DType]:
    """The kernel's working dtype, which is 16-bit if every float step's is, and its results'."""
    step_dtypes = {graph.calls[use.node].working_dtype for use in region.members}
    output_dtypes = {graph.types[use.node].dtype for use in region.outputs}
    float_dtypes = set(filter(is_float, step_dtypes))
    float_dtypes.update(filter(is_float, output_dtypes))
    is_uniform = len(float_dtypes) == len(output_dtypes) == 1 and region.dtype != FLOAT64
    working_dtype = float_dtypes.pop() if is_uniform else region.dtype
    return working_dtype, next(filter(is_float, output_dtypes), working_dtype)


def _make_unique_names(names: Sequence[str]) -> list[str]:
    """Identifiers for operands that differ from each other and from the reserved names."""
    unique: list[str] = []
    for name in names:
        if not name.isidentifier() or iskeyword(name) or name.startswith("_"):
            name = "argument"
        while name in unique or name in _RESERVED_NAMES or name.endswith("_shape"):
            name += "_"
        unique.append(name)
    return unique
