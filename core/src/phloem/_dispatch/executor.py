"""Carries out a plan: brings the operands to the kernel, runs it, and delivers the results."""

import time
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from phloem._backends.call import Call
from phloem._backends.interface import Decline, Launch
from phloem._backends.selection import SCOPE
from phloem._backends.trace_log import KernelRun
from phloem._base.dtypes import DType, compute_dtype
from phloem._base.errors import GradientError, IndexingError, ParameterError
from phloem._base.layout import inverse, memory_order
from phloem._base.shapes import Shape
from phloem._device.host import HOST
from phloem._device.location import Aliasing, Array, LazyLocation, Location
from phloem._dispatch.arguments import as_kernel_number, number_as_array
from phloem._dispatch.decomposition import run_decomposition
from phloem._dispatch.operands import ArrayOperand, Fetched, Operand, TensorOperand, TorchOperand
from phloem._dispatch.placement import make_declined_error
from phloem._dispatch.plan import Plan
from phloem._dispatch.staging import (
    convert_array,
    find_incompatibility,
    find_output_incompatibility,
)
from phloem._dispatch.writes import assign_target, write_targets
from phloem._tensor.transfer import embed_array, move_array
from phloem.formula import Role

DirectCall: TypeAlias = tuple[list[Any], Array]
"""The inputs and the packed outputs of a kernel that took every argument as the caller gave it."""
_Allocator: TypeAlias = Callable[[Shape, DType], Array]
_NO_LAUNCH = Launch(lambda: None, atomic=True)


def execute_plan(
    plan: Plan, operands: Sequence[Operand], targets: Sequence[ArrayOperand]
) -> tuple[list[Any], DirectCall | None]:
    """The results, which are none if they went to `targets`, and the call if it was direct."""
    call = plan.placement.call
    location = call.location
    fetched: Fetched = {}
    direct = None
    if location is not HOST and isinstance(location, LazyLocation):
        return _build_lazy_results(plan, location, operands), None
    if "bounds" in call.options:
        check_indices(call, operands, fetched if location is HOST else {})
    if plan.placement.kernel is None:
        results = run_decomposition(call, operands, plan.options, plan.result_dtypes, fetched)
        opened = _open_targets(targets, location, fetched)
    else:
        inputs, arrays, unchanged = _read_inputs(plan, operands, fetched)
        opened = _open_targets(targets, location, fetched) if targets else []
        if targets and all(
            target_location is location and not find_output_incompatibility(plan, i, out, arrays)
            for i, (target_location, out) in enumerate(opened)
        ):
            outputs = [out for _, out in opened]
            _launch_kernel(plan, inputs, outputs, targets)
            return [], (inputs, outputs[0]) if unchanged and len(outputs) == 1 else None
        source = operands[plan.prototype]
        for_torch = type(source) is TorchOperand and not targets and location in source.locations
        allocate = location.allocate_for_torch if for_torch else location.empty
        results = _compute_results(plan, inputs, arrays, allocate)
        direct = (inputs, call.op.pack_results(results)) if unchanged else None
    if targets:
        moved = [
            move_array(location, *pair)
            for pair in zip(results, (a for a, _ in opened), strict=True)
        ]
        for target, result, (target_location, out) in zip(targets, moved, opened, strict=True):
            assign_target(target, target_location, result, out)
        return [], None
    prototype: Any = operands[plan.prototype]
    return [prototype.wrap_result(location, result) for result in results], direct


def _read_inputs(
    plan: Plan, operands: Sequence[Operand], fetched: Fetched
) -> tuple[list[Any], list[Array], bool]:
    """The kernel's operands and scalars, the arrays among them, and whether none was converted."""
    call = plan.placement.call
    location, dtypes = call.location, call.dtypes
    inputs, arrays, unchanged = [], [], True
    for index, operand in enumerate(operands):
        if isinstance(operand, ArrayOperand):
            value = operand.read_array(location, fetched)
            if find_incompatibility(plan, value, dtypes[index]):
                value, unchanged = convert_array(plan, value, dtypes[index]), False
            arrays.append(value)
        else:
            value = _convert_number(call, index, operand)
            unchanged = unchanged and not _rounds_numbers(call)
        inputs.append(value)
    return inputs, arrays, unchanged


def _rounds_numbers(call: Call) -> bool:
    """A 16-bit array that holds 0.1 equals 0.1, although its arithmetic is in float32."""
    return call.result_dtypes[0].kind == "b" and compute_dtype(call.dtype) != call.dtype


def _convert_number(call: Call, index: int, number: Any) -> Any:
    if call.op.checks and index >= len(call.shapes):
        return number
    if _rounds_numbers(call):
        return float(number_as_array(number, call.dtype))
    return as_kernel_number(number, call.dtype)


def _open_targets(
    targets: Sequence[ArrayOperand], location: Location, fetched: Fetched
) -> list[tuple[Location, Array]]:
    opened = [target.open_array(location, fetched) for target in targets]
    for (i, (location_a, a)), (j, (location_b, b)) in combinations(enumerate(opened), 2):
        has_elements = 0 not in a.shape + b.shape
        if (
            has_elements
            and location_a is location_b
            and location_a.aliasing(a, b) is not Aliasing.NONE
        ):
            raise ParameterError(f"`out[{i}]` and `out[{j}]` share memory: pass separate arrays")
    return opened


def _compute_results(
    plan: Plan, inputs: Sequence[Any], arrays: Sequence[Array], allocate: _Allocator
) -> list[Array]:
    """The results, in new arrays."""
    call = plan.placement.call
    results = []
    for index, dtype in enumerate(call.result_dtypes):
        shape = call.result_shapes[index]
        source = _find_layout_source(call, shape, inputs, arrays)
        if source is None or source.flags.c_contiguous:
            results.append(allocate(shape, dtype))
        else:
            order = memory_order(source)
            permuted = allocate(tuple([shape[axis] for axis in order]), dtype)
            results.append(permuted.transpose(inverse(order)))
    _launch_kernel(plan, inputs, results, ())
    if call.result_dtypes == plan.result_dtypes:
        return results
    return [
        result if result.dtype == dtype else convert_array(plan, result, dtype)
        for result, dtype in zip(results, plan.result_dtypes, strict=True)
    ]


def _find_layout_source(
    call: Call, shape: Shape, inputs: Sequence[Any], arrays: Sequence[Array]
) -> Array | None:
    """The operand whose order of axes in memory a result takes, so that one pass serves both."""
    op = call.op
    if op.structured:
        arrays = [inputs[op.operands.index(op.follows)]] if op.follows else []
    for array in arrays:
        matches = len(array.shape) == len(shape) if op.structured else array.shape == shape
        if matches and 0 not in array.strides:
            return array
    return None


def _launch_kernel(
    plan: Plan, inputs: Sequence[Any], outputs: Sequence[Array], targets: Sequence[ArrayOperand]
) -> None:
    """Fill `outputs`, which are new arrays unless they belong to `targets`."""
    placement = plan.placement
    call, kernel = placement.call, placement.kernel
    assert kernel is not None
    start = time.perf_counter()
    launch = _NO_LAUNCH
    if 0 not in call.result_shape or any(0 not in shape for shape in call.other_result_shapes):
        launch = placement.backend.bind(kernel, [*inputs, *plan.options, *outputs])
    write_targets(targets, call.location, launch)
    _log_call(plan, start)


def _build_lazy_results(plan: Plan, lazy: LazyLocation, operands: Sequence[Operand]) -> list[Array]:
    backend, call, kernel = plan.placement[:3]
    if any(isinstance(item, TensorOperand) and item.origin.interceptor for item in operands):
        raise GradientError(f"gradients cannot follow a lazy array on {lazy}: {lazy.remedy}")
    fetched: Fetched = {}
    if kernel is None:
        return run_decomposition(call, operands, plan.options, plan.result_dtypes, fetched)

    def cast_lazily(array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else lazy.cast(array, dtype)

    def read_input(index: int, operand: Operand) -> Any:
        if not isinstance(operand, ArrayOperand):
            return _convert_number(call, index, operand)
        if lazy in operand.locations:
            return cast_lazily(operand.read_array(lazy, fetched), call.dtypes[index])
        return cast_lazily(embed_array(operand.read_array(HOST, fetched), lazy), call.dtypes[index])

    inputs = [read_input(*pair) for pair in enumerate(operands)]
    start = time.perf_counter()
    try:
        results = call.op.unpack_results(kernel(*inputs, *plan.options))
    except Decline as decline:
        raise make_declined_error(lazy.remedy, {backend.name: str(decline)}) from None
    _log_call(plan, start)
    return list(map(cast_lazily, results, plan.result_dtypes))


def check_indices(call: Call, operands: Sequence[Any], fetched: Fetched) -> None:
    """Raise if an index is out of range. They are read on the host, wherever the op runs."""
    position = call.op.roles.index(Role.INDICES)
    indices = operands[position].read_array(HOST, fetched)
    allowed, ignored = call.options["bounds"]
    low, stop = allowed.start, allowed.stop
    unsigned = indices.view(np.uint64) if indices.dtype == np.int64 else indices
    if unsigned.dtype.kind != "u":
        unsigned = indices.astype(np.uint64)
    if np.maximum.reduce(unsigned, None, initial=0) < stop:  # a negative index counts as huge
        return
    invalid = (indices < low) | (indices >= stop)
    if ignored is not None:
        invalid &= indices != ignored
    if invalid.any():
        index = np.argwhere(invalid)[0].tolist()
        raise IndexingError(
            f"{call.op.operands[position]} holds {indices[tuple(index)]} at {index}, but there are "
            f"{stop} to pick from: use {low} to {stop - 1}"
            + ("" if ignored is None else f", or {ignored} to ignore it")
        )


def _log_call(plan: Plan, start: float) -> None:
    for log in SCOPE.get().logs:
        backend, call = plan.placement[:2]
        elapsed = time.perf_counter() - start
        log.calls.append(KernelRun(call.op.name, backend.name, plan.result_dtypes[0], elapsed))
