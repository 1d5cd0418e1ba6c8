"""Row formulas. `partition` plans a call, and `generator` generates its code."""

from phloem.formula import Formula, walk
from phloem.plugin import Backend, Call, Decline, Loops
from phloem_simd.kernels.formula_kernels import Signature, cache_on_formula, estimate_formula_cost
from phloem_simd.kernels.reduction.analysis import (
    find_reusable_value,
    get_last_varying_output,
    get_passes,
    get_stage_count,
    is_uniform,
)
from phloem_simd.kernels.reduction.generator import compile_kernel
from phloem_simd.kernels.reduction.partition import RowWorkload, plan_partition

_MAX_REDUCTIONS = 32
"""Each may add a pass that repeats the work of the passes before it."""
_MAX_ROW_VALUES = 512
"""Each takes up to 8 KiB of the kernel stack."""


def prepare_kernel(call: Call, backend: Backend) -> None:
    """Raise `Decline` if the formula of `call` is too large."""
    if reason := _get_decline_reason(call.formula):
        raise Decline(f"takes at most {reason}: fuse fewer ops")


@cache_on_formula
def _get_decline_reason(formula: Formula) -> str:
    if sum(map(len, formula.passes)) > _MAX_REDUCTIONS:
        return f"{_MAX_REDUCTIONS} reductions of a row"
    arguments = {a for node in walk(formula.results) if node.varies for a in node.arguments}
    count = sum(is_uniform(node) and node.primitive != "constant" for node in arguments)
    return f"{_MAX_ROW_VALUES} values for each row" if count > _MAX_ROW_VALUES else ""


@cache_on_formula
def _describe_workload(formula: Formula, signature: Signature) -> RowWorkload:
    operands = zip(formula.inputs, signature.numbers, strict=True)
    varying = [node.varies for node, is_number in operands if not is_number]
    varying += [node.varies for node in formula.results]
    output_count = len(formula.results)
    buffer = signature.formats[get_last_varying_output(formula) - output_count]
    return RowWorkload(
        varying,
        len(get_passes(formula)),
        estimate_formula_cost(formula),
        find_reusable_value(formula) is not None,
        output_count,
        output_is_exact=buffer == signature.format,
    )


def build_launch(call: Call, nest: Loops) -> bytes:
    """The packed launch of `call` for the loops `nest`."""
    formula, signature = call.formula, Signature.from_call(call)
    workload = _describe_workload(formula, signature)
    partition = plan_partition(signature.format, nest, workload)
    return compile_kernel(formula, signature, partition.variant).pack_launch(
        partition.fields,
        items=partition.groups * partition.segments,
        work=partition.work,
        stages=get_stage_count(formula) if partition.variant.split else 1,
        scratch_bytes=partition.get_scratch_bytes(sum(map(len, formula.passes))),
    )
