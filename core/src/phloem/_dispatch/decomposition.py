"""Ops that are written in other ops: planning one without its data, and running it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from phloem._backends.call import Call
from phloem._base.dtypes import DType
from phloem._base.errors import DTypeError, ShapeError
from phloem._base.layout import Layout, memory_order
from phloem._base.shapes import Shape
from phloem._device.location import Aliasing, Array, LazyLocation, Location
from phloem._dispatch.interceptor import CallRunner
from phloem._dispatch.operands import ArrayOperand, Fetched, Operand, TensorOperand
from phloem._dispatch.placement import Placement
from phloem._schema.op import Op
from phloem._tensor.storage import Storage
from phloem._tensor.tensor import Tensor, adopt_array
from phloem._tensor.transfer import copy_array


class _MetaLocation(Location):
    """Holds arrays that have a shape and a dtype but no values. It stands for another location."""

    def __init__(self, represents: Location) -> None:
        self.name, self.represents = represents.name, represents

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.view(np.empty(1, dtype), Layout.contiguous(shape))

    def view(self, buffer: Array, layout: Layout) -> Array:
        strides = [stride * buffer.itemsize for stride in layout.strides]
        base = np.empty(1, f"u{buffer.itemsize}")
        return np.lib.stride_tricks.as_strided(base, layout.shape, strides).view(buffer.dtype)

    def assign(self, source: Array, target: Array) -> None:
        pass

    upload = assign

    def download(self, source: Array, target: Array) -> NoReturn:
        raise DTypeError("a decomposition cannot read an array's values: use ph.where")

    def address(self, array: Array) -> int:
        return 0

    def aliasing(self, a: Array, b: Array) -> Aliasing:
        return Aliasing.NONE


class _StepPlanner:
    """The interceptor of meta Tensors: it plans each call, and runs none."""

    def __init__(self, location: Location) -> None:
        self.calls: list[Any] = []
        """The `CheckedCall` of each step."""
        self.inputs: list[Any] = []
        """What the decomposition got in place of the operands."""
        self._location = _MetaLocation(location)
        self._storages: list[Storage] = []

    def plan_calls(self, operands: Sequence[Operand], options: Sequence[Any], call: Call) -> None:
        """Run the decomposition of `call.op` on meta Tensors, and check its results' shapes."""
        self.inputs = [
            self._make_tensor(item.shape, item.dtype.newbyteorder("="))
            if isinstance(item, ArrayOperand)
            else item
            for item in operands
        ]
        try:
            results = call_decomposition(call.op, self.inputs, options)
        finally:
            for storage in self._storages:
                storage.interceptor = None
        shapes = tuple(getattr(result, "shape", None) for result in results)
        if shapes != call.result_shapes:
            raise ShapeError(f"its decomposition gives shapes {shapes}, not {call.result_shapes}")

    def _make_tensor(self, shape: Shape, dtype: DType) -> Tensor:
        return self._intercept(adopt_array(self._location, self._location.empty(shape, dtype)))

    def _intercept(self, tensor: Tensor) -> Tensor:
        if (storage := tensor._storage).interceptor is None:
            self._storages.append(storage)
            storage.interceptor = self
        return tensor

    def _record_write(self, target: Tensor) -> Tensor:
        """Let later steps be planned on `target`, such as a `ph.empty` that a loop fills."""
        if not target._storage.is_written(target._view_layout):
            target._storage.commit_write(target._get_location(), target._view_layout)
        return self._intercept(target)

    def intercept_call(
        self, route: CallRunner, arguments: tuple[Any, ...], out: Any, plain: bool
    ) -> Any:
        checked = route.check_call(arguments, out, False)
        self.calls.append(checked)
        for target in checked.targets:
            if type(target) is TensorOperand:
                self._record_write(target.tensor)
        if checked.out is not None:
            return checked.out
        pairs = zip(
            checked.plan.placement.call.result_shapes, checked.plan.result_dtypes, strict=True
        )
        return route.op.pack_results([self._make_tensor(*pair) for pair in pairs])

    def intercept_copy(
        self, source: Any, target: Tensor | None, copy: Callable[[], Tensor]
    ) -> Tensor:
        return self._intercept(copy()) if target is None else self._record_write(target)


def resolve_meta_locations(operands: Sequence[Operand]) -> None:
    """Let each operand at a meta location be planned as if it were at the real one."""
    for operand in operands:
        if type(operand) is TensorOperand and type(meta := operand.locations[-1]) is _MetaLocation:
            operand.locations = (meta.represents,)


def plan_decomposition(
    operands: Sequence[Operand], options: Sequence[Any], call: Call
) -> tuple[Placement, ...]:
    """The calls that the decomposition of `call.op` makes. Raises `DeclinedError` as they would."""
    planner = _StepPlanner(call.location)
    planner.plan_calls(operands, options, call)
    placements = [checked.plan.placement for checked in planner.calls]
    return tuple(step for placement in placements for step in placement.steps or [placement])


def list_converted_operands(
    operands: Sequence[Operand], options: Sequence[Any], call: Call
) -> Iterator[tuple[int, Shape, DType]]:
    """Each conversion of an operand, or of a view of one, by a step of `call`'s decomposition.

    It yields the operand's index, and the shape and dtype of the copy.
    """
    planner = _StepPlanner(call.location)
    planner.plan_calls(operands, options, call)
    indices = {x._storage: i for i, x in enumerate(planner.inputs) if type(x) is Tensor}
    for plan, step_operands, *_ in planner.calls:
        step = plan.placement
        converted: Iterable[tuple[int, Shape, DType]] = (
            list_converted_operands(step_operands, plan.options, step.call)
            if step.kernel is None
            else [
                (index, item.shape, dtype)
                for index, (item, dtype) in enumerate(
                    zip(step_operands, step.call.dtypes, strict=False)
                )
                if type(item) is TensorOperand and item.dtype != dtype
            ]
        )
        for index, shape, dtype in converted:
            item = step_operands[index]
            if type(item) is TensorOperand and item.origin in indices:
                yield indices[item.origin], shape, dtype


def run_decomposition(
    call: Call,
    operands: Sequence[Operand],
    options: Sequence[Any],
    dtypes: Sequence[DType],
    fetched: Fetched,
) -> list[Array]:
    """The results, in `dtypes`, as dense arrays at `call.location` that share no memory."""
    location = call.location
    if isinstance(location, LazyLocation):
        inputs = [
            item.read_array(location if location in item.locations else item.locations[0], fetched)
            if isinstance(item, ArrayOperand)
            else item
            for item in operands
        ]
        results = call_decomposition(call.op, inputs, options)
        return [
            result if result.dtype == dtype else location.cast(result, dtype)
            for result, dtype in zip(results, dtypes, strict=True)
        ]
    inputs = [
        _borrow_tensor(item, location, fetched) if isinstance(item, ArrayOperand) else item
        for item in operands
    ]
    used = {item._storage for item in inputs if type(item) is Tensor}
    arrays = []
    for result, dtype in zip(call_decomposition(call.op, inputs, options), dtypes, strict=True):
        storage, array = result._storage, result._read(location)
        is_new = storage not in used and storage.size == result.size and result.dtype == dtype
        arrays.append(array if is_new and _is_dense(array) else copy_array(location, array, dtype))
        used.add(storage)
    return arrays


def _borrow_tensor(operand: ArrayOperand, location: Location, fetched: Fetched) -> Tensor:
    """A Tensor with no interceptor, which shares the operand's memory if its layout allows."""
    array = operand.read_array(location, fetched)
    if isinstance(operand, TensorOperand):
        buffer = adopt_array(location, fetched[id(operand.origin)])
        return buffer._make_view(operand.tensor._get_layout())
    if not (location.is_regular(array) and _is_dense(array)):
        array = copy_array(location, array, array.dtype.newbyteorder("="))
    return adopt_array(location, array)


def _is_dense(array: Array) -> bool:
    """Whether `array` is C-contiguous once its axes are permuted, as `adopt_array` requires."""
    return bool(array.flags.c_contiguous or array.transpose(memory_order(array)).flags.c_contiguous)


def call_decomposition(op: Op, inputs: Sequence[Any], options: Sequence[Any]) -> Sequence[Any]:
    """Each output of `op`'s decomposition, given its flattened operands and its scalars."""
    assert op.decomposition is not None
    if op.variadic:
        count = len(inputs) - len(op.scalars)
        inputs = [inputs[:count], *inputs[count:]]
    return op.unpack_results(op.decomposition(*inputs, *options))
