"""Cross-entropy and its gradient in one launch, from core's row formulas.

Core's decomposition takes three calls. Here a sum over the batch is one more stage, for which a
bounded number of items each publish a partial sum.
"""

from collections.abc import Sequence
from functools import cache
from math import inf

from phloem import formula as f
from phloem.formula import Formula, Node, Recorder
from phloem.plugin import (
    Backend,
    Call,
    Decline,
    Loop,
    Loops,
    ceil_div,
    compute_row_loss,
    compute_row_loss_gradient,
    merged,
)
from phloem_simd.codegen.ir import F64, I1, I32, Value, Variable
from phloem_simd.codegen.math.exponential import EXP_SCALE_EXPONENTS
from phloem_simd.codegen.vectors import INDICES, Format, Span, fold_vector, get_format
from phloem_simd.kernels.formula_kernels import cache_kernel, estimate_formula_cost
from phloem_simd.kernels.loop_nest import merge_loops
from phloem_simd.kernels.reduction.generator import ItemGenerator
from phloem_simd.kernels.reduction.groups import Grid, Group, locate_group
from phloem_simd.kernels.reduction.partition import RowWorkload, Variant, plan_partition
from phloem_simd.runtime.task_abi import CompiledTask, Task

_MAX_ITEMS = 256
_PARTIAL_SUM_COUNT = 3 * _MAX_ITEMS
"""The float64s at the start of the scratch space: each item's count, loss and downscaled loss."""
_DOWNSCALE = 2.0**-60
_IGNORED = -1
"""What the formulas get in place of an ignored target, which a float may not hold exactly."""


def _apply_scaled_exp(x: f.Value) -> tuple[f.Value, float]:
    """This backend's exponential scales its result at no cost."""
    return x.recorder.apply("scaled_exp", (x,)), 2.0 ** f.by_precision(x, *EXP_SCALE_EXPONENTS)


@cache
def _record_formula(is_gradient: bool, is_double: bool, sums_batch: bool) -> Formula:
    """The inputs are the logits and the target, and for a gradient `dy` and its divisor."""
    recorder = Recorder(is_double)
    inputs = [recorder.input(varies=index == 0) for index in range(4 if is_gradient else 2)]
    x, target = inputs[:2]
    if is_gradient:
        dy = inputs[2] / inputs[3]
        result = compute_row_loss_gradient(x, target, _IGNORED, dy, _apply_scaled_exp)
    else:
        result = compute_row_loss(x, target, _IGNORED, sums_batch, _apply_scaled_exp)
    return Formula(tuple(value.node for value in inputs), result.node)


def prepare_kernel(call: Call, backend: Backend) -> None:
    """Raise `Decline` if the row index would be inexact. The decomposition then uses float64."""
    max_classes = 2**31 if get_format(call.dtype).computed == F64 else 2**24
    if len(call.options["bounds"].allowed) > max_classes:
        raise Decline(f"takes at most {max_classes} classes in {call.dtype}")


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """Return the launch of `call` for arrays with these byte `strides`."""
    format, is_gradient = get_format(call.dtype), call.op.forward is not None
    reduction = call.options["reduction"]
    sums_batch = reduction == "mean" if is_gradient else reduction != "none"
    formula = _record_formula(is_gradient, format.computed == F64, sums_batch)
    numbers = tuple(shape is None for shape in call.shapes)
    varying = [True, *[False] * (len(strides) - 2), is_gradient]
    workload = RowWorkload(
        varying, len(formula.passes), estimate_formula_cost(formula), is_gradient
    )
    partition = plan_partition(format, _make_loops(call, strides, varying), workload)

    part_count = partition.groups * partition.segments
    parts_per_item = max(1, ceil_div(part_count, _MAX_ITEMS))
    item_count = max(1, ceil_div(part_count, parts_per_item))
    fields = {
        "part_count": part_count,
        "parts_per_item": parts_per_item,
        "item_count": item_count,
        "is_mean": reduction == "mean",
        "ignore_index": call.options["ignore_index"],
    }
    row_scratch_bytes = partition.get_scratch_bytes(sum(map(len, formula.passes)))
    return _compile_kernel(formula, format, numbers, partition.variant, sums_batch).pack_launch(
        {**partition.fields, **fields},
        items=item_count,
        work=partition.work,
        stages=(len(formula.passes) + 1 if partition.variant.split else 1) + sums_batch,
        scratch_bytes=8 * _PARTIAL_SUM_COUNT + row_scratch_bytes,
    )


def _make_loops(call: Call, strides: Sequence[Sequence[int]], varying: Sequence[bool]) -> Loops:
    """Arrays that are not `varying` lack the class axis, or are 0-d."""
    shape, axis = call.shapes[0] or (), call.options["axis"]
    itemsizes = [call.dtype.itemsize] * len(strides)
    itemsizes[1] = call.dtypes[1].itemsize
    aligned_strides = []
    for byte_strides, itemsize, varies in zip(strides, itemsizes, varying, strict=True):
        aligned = [stride // itemsize for stride in byte_strides]
        if not varies:
            aligned = [*aligned[:axis], 0, *aligned[axis:]] if aligned else [0] * len(shape)
        aligned_strides.append(aligned)
    nest = list(map(Loop, shape, zip(*aligned_strides, strict=True)))
    classes = nest.pop(axis)
    return Loops(tuple(merge_loops(nest, 0)), merged([classes]))


class _LossGenerator(ItemGenerator):
    """Converts targets to floats. With `loss_sums`, it sums the losses and does not store them."""

    loss_sums: tuple[Variable, Variable] | None = None
    """The sum of the losses, and that of the losses times `_DOWNSCALE`."""

    def load_row_operand(self, node: Node, span: Span) -> Value:
        value = super().load_row_operand(node, span)
        if node is not self.formula.inputs[1]:
            return value
        target = (value == self.task.load_field("ignore_index")).select(_IGNORED, value)
        return target.convert_to(I32).convert_to(self.format.computed)

    def store_row_output(self, span: Span, value: Value, output: Grid) -> None:
        if self.loss_sums is None or span.mask is None:
            super().store_row_output(span, value, output)
            return
        # Decode: -1 is an ignored row, and any other negative value is `-loss / 2`.
        encoded = (span.mask & (value != -1)).select(value, 0).convert_to(F64)
        factor = (encoded < 0).select(-2, encoded.constant_like(1))
        self.loss_sums[0].value += encoded * factor
        self.loss_sums[1].value += encoded * (factor * _DOWNSCALE)


@cache_kernel
def _compile_kernel(
    formula: Formula, format: Format, numbers: tuple[bool, ...], variant: Variant, sums_batch: bool
) -> CompiledTask:
    """With `sums_batch`, a gradient counts the targets in a first stage, and a loss ends with one
    that adds the partial sums."""
    task, is_gradient = Task(format, numbers), formula.result.varies
    code, streaming = task.code, task.load_field("streaming").convert_to(I1)
    partial_sums = [task.scratch.offset_by(i * _MAX_ITEMS) for i in range(3)]
    task.scratch = task.scratch.offset_by(_PARTIAL_SUM_COUNT)
    formats = [format] * len(task.arrays)
    formats[1] = INDICES
    scalars = {formula.inputs[index]: number for index, number in task.numbers.items()}
    stage = task.stage - int(is_gradient and sums_batch)
    last_row_stage = len(formula.passes) if variant.split else 0
    summing_stage = -1 if is_gradient else last_row_stage

    if is_gradient:
        divisor = Variable(code.make_constant(F64, 1))
        with code.if_then(sums_batch), code.if_then(stage >= 0):
            divisor.value = _add_partial_sums(task, partial_sums[0])
        scalars[formula.inputs[3]] = divisor.value.convert_to(format.computed)
    elif sums_batch:
        with code.if_then(stage > last_row_stage):
            with code.if_then(task.first == 0):
                _store_total(task, format, *partial_sums)
            code.emit_return()

    with code.for_range(task.first, task.last) as item:
        count, loss_sum, downscaled_sum = sums = [
            Variable(code.make_constant(F64(format.lanes), 0)) for _ in partial_sums
        ]
        start = item * task.load_field("parts_per_item")
        stop = (start + task.load_field("parts_per_item")).min(task.load_field("part_count"))
        with code.for_range(start, stop) as part:
            group, grids = locate_group(task, formats, variant, part)
            if sums_batch:
                is_first_segment = (
                    part % task.load_field("segments") == 0 if variant.split else True
                )
                with code.if_then((stage == summing_stage) & is_first_segment):
                    _count_targets(group, grids[1], count)
            with code.if_then(stage >= 0):
                generator = _LossGenerator(formula, variant, group, grids, scalars, part, stage)
                generator.loss_sums = (loss_sum, downscaled_sum) if sums_batch else None
                generator.emit_item(streaming)
        with code.if_then(sums_batch), code.if_then(stage == summing_stage):
            for array, lane_sums in zip(partial_sums, sums, strict=True):
                array[item] = fold_vector(lane_sums.value, Value.__add__).get_lane(0)
    task.emit_store_fence(streaming)
    return task.compile()


def _store_total(
    task: Task, format: Format, counts: Value, losses: Value, downscaled: Value
) -> None:
    divisor = task.load_field("is_mean").convert_to(I1).select(_add_partial_sums(task, counts), 1)
    total = _add_partial_sums(task, losses) / divisor
    rescaled = _add_partial_sums(task, downscaled) / (divisor * _DOWNSCALE)
    total = (total == inf).select(rescaled, total).convert_to(format.computed)
    task.arrays[-1].store(format.narrow_computed(total.splat(format.lanes)).get_lane(0))


def _count_targets(group: Group, targets: Grid, count: Variable) -> None:
    for span in map(group.mask_span, group.iterate_spans()):
        values = targets.get_column(span.start.constant_like(0)).load(span)
        is_counted = (values != group.task.load_field("ignore_index")) & span.mask
        count.value += is_counted.select(count.value.constant_like(1), 0)


def _add_partial_sums(task: Task, partial_sums: Value) -> Value:
    total = Variable(task.code.make_constant(F64, 0))
    with task.code.for_range(0, task.load_field("item_count")) as item:
        total.value += partial_sums[item]
    return total.value
