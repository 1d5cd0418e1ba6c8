"""The tape: the interceptor that records the calls on the Tensors that `value_and_grad` tracks.

A tracked Tensor's storage has a `GradBuffer`. A call with no tracked Tensor never reaches the tape.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, TypeAlias

from phloem._autograd.backward import BackwardNode, find_wrt
from phloem._autograd.grad_buffer import GradBuffer, GradientView
from phloem._autograd.snapshots import Snapshots
from phloem._base.dtypes import is_float
from phloem._base.errors import GradientError, PhloemError
from phloem._base.layout import Layout
from phloem._device.location import LazyLocation
from phloem._dispatch.arguments import as_number
from phloem._dispatch.creation import tensor
from phloem._dispatch.decomposition import call_decomposition
from phloem._dispatch.dispatcher import CheckedCall, get_route
from phloem._dispatch.executor import check_indices
from phloem._dispatch.interceptor import CallRunner
from phloem._dispatch.operands import ArrayOperand, TensorOperand
from phloem._schema.backward_rule import BackwardRule
from phloem._schema.op import Op
from phloem._tensor.storage import Storage
from phloem._tensor.tensor import Tensor
from phloem.formula import Role
from phloem.ops.layout import contiguous

_Slots: TypeAlias = Sequence[GradientView | None]


def is_tracked(value: object) -> bool:
    """Return whether `value` is a Tensor whose calls a tape records."""
    return (
        type(value) is Tensor
        and not value._lazy_storage
        and value._shared_storage.grad_buffer is not None
    )


class _TapeNode(BackwardNode):
    """A call on Tensors, which may be overwritten after it has saved them."""

    __slots__ = ("_tape", "_versions")

    def __init__(
        self,
        tape: "Tape",
        op: Op,
        rule: BackwardRule | None,
        arguments: Sequence[Any],
        inputs: _Slots,
    ) -> None:
        self._tape = tape
        self._versions: list[tuple[str, Storage, int]] = []
        super().__init__(op, rule, arguments, inputs)

    def save_array(self, name: str, value: Any) -> Any:
        if type(value) is Tensor:
            storage = value._storage
            if storage.interceptor is self._tape or self._tape.watch_storage(storage):
                self._versions.append((name, storage, storage.writes))
                return value
        if value is None or as_number(value) is not None:
            return value
        return self._tape.snapshots.copy_constant(value)

    def check_saved_arrays(self) -> None:
        for name, storage, write_count in self._versions:
            if storage.writes != write_count:
                label = "result" if name == "y" and name not in self.op.operands else f"`{name}`"
                raise GradientError(
                    f"{self.op.name}: its gradient needs its {label}, "
                    "which was overwritten in place: write to a new tensor instead"
                )


class Tape:
    """Records one call of a differentiated function."""

    def __init__(self) -> None:
        self.snapshots = Snapshots()
        self._nodes: list[BackwardNode] = []
        self._tracked: list[weakref.ref[Storage]] = []
        self._watched: list[Storage] = []

    def track_tensor(self, value: Tensor, role: Role = Role.VALUES) -> GradientView:
        """Record the calls on `value`'s storage from now on, and return the slot of `value`."""
        storage = value._storage if value._lazy_storage else value._shared_storage
        if storage.grad_buffer is None:
            if storage.get_lease_location():
                raise GradientError(
                    "an array that can write to this tensor is alive, so its gradient cannot be "
                    "tracked: delete that array first"
                )
            self._tracked.append(weakref.ref(storage))
            storage.grad_buffer = GradBuffer(storage.size, storage.dtype)
            storage.interceptor = self
        elif storage.interceptor is not self:
            raise GradientError(
                "these tensors are tracked by two calls of value_and_grad, which cannot be "
                "nested: use .numpy() to make one a constant"
            )
        layout = value._view_layout or Layout.contiguous(storage.shape)
        return GradientView(storage.grad_buffer, layout, role)

    def watch_storage(self, storage: Storage) -> bool:
        """Make `storage` count every write, as a tracked one does. Return False if it cannot."""
        if storage.get_lease_location():
            return False
        storage.watch(+1)
        self._watched.append(storage)
        return True

    def stop_recording(self) -> list[BackwardNode]:
        """Release every Tensor, and return the recorded calls in order."""
        for reference in self._tracked:
            if storage := reference():
                storage.grad_buffer = storage.interceptor = None
        for storage in self._watched:
            storage.watch(-1)
        nodes, self._nodes, self._watched, self.snapshots = self._nodes, [], [], Snapshots()
        return nodes

    def intercept_call(
        self, route: CallRunner, arguments: tuple[Any, ...], out: Any, plain: bool
    ) -> Any:
        op = route.op
        rule, residual_rule = op.backward_rule, op.residual_rule
        has_rule = True
        if residual_rule or op.decomposition:
            wrt = find_wrt(op, list(map(is_tracked, _list_operands(op, arguments))))
            has_rule = wrt <= (rule.operands if rule else frozenset())
        if out is not None or plain or op.accumulates or not has_rule:
            return self._record_checked_call(route, arguments, out, plain, has_rule)
        if residual_rule and (results := _run_with_residuals(route, residual_rule, arguments)):
            rule, result = residual_rule, op.pack_results(results[: len(op.outputs)])
        else:
            result = route.run_call(arguments, None, False)
            results = op.unpack_results(result)
        if any(outputs := self._list_output_slots(op, results)):
            node = _TapeNode(self, op, rule, arguments, self._list_input_slots(op, arguments))
            self._append_node(node, results, outputs)
        return result

    def intercept_copy(
        self, source: Any, target: Tensor | None, copy: Callable[[], Tensor]
    ) -> Tensor:
        if target is not None:
            self._track_target(target)
        result = copy()
        if is_float(result.dtype):
            op = contiguous.op  # whose rule, the identity, also serves a broadcast and a cast
            inputs = self._list_input_slots(op, [source])
            node = BackwardNode(op, op.backward_rule, [source], inputs)
            self._append_node(node, [result], [self.track_tensor(result)])
        return result

    def _track_target(self, target: Any) -> None:
        """Track an array that is about to be written, or raise before the write."""
        if type(target) is not Tensor:
            raise GradientError(
                "writing to this array would cut the result off from its gradient: pass a Tensor "
                "as `out`, or omit `out`"
            )
        if is_float(target.dtype):
            self.track_tensor(target)

    def _list_input_slots(self, op: Op, arguments: Sequence[Any]) -> _Slots:
        pairs = (
            zip(arguments[0], cycle(op.roles))
            if op.variadic
            else zip(arguments, op.roles, strict=False)
        )
        return [self.track_tensor(x, role) if is_tracked(x) else None for x, role in pairs]

    def _list_output_slots(self, op: Op, results: Sequence[Tensor]) -> _Slots:
        if len(results) == 1:
            return [self.track_tensor(results[0]) if is_float(results[0].dtype) else None]
        outputs = results[: len(op.outputs)]
        return [self.track_tensor(y) if is_float(y.dtype) else None for y in outputs]

    def _append_node(self, node: BackwardNode, results: Sequence[Tensor], outputs: _Slots) -> None:
        node.set_results(results, outputs)
        self._nodes.append(node)

    def _record_checked_call(
        self, route: CallRunner, arguments: tuple[Any, ...], out: Any, plain: bool, has_rule: bool
    ) -> Any:
        """Record a call that may write to its operands, or that `op.backward_rule` cannot serve."""
        op, checked = route.op, route.check_call(arguments, out, plain)
        if not any(map(is_float, checked.plan.result_dtypes)):
            return route.run_call(arguments, out, plain)
        if checked.out is not None:
            for target in op.unpack_results(checked.out):
                self._track_target(target)
        rule = op.backward_rule if has_rule else op.residual_rule
        if not (has_rule or rule):
            return self._record_decomposition(op, checked)
        inputs = self._list_input_slots(op, arguments)
        node = _TapeNode(self, op, rule, arguments, inputs)  # it saves before `out` is written
        results: Sequence[Any] = ()
        if rule and rule.forward:
            results = get_route(rule.forward).run_call(arguments, None, False)
        if checked.out is not None or not results:
            outputs = op.unpack_results(route.run_call(arguments, out, plain))
            results = (*outputs, *results[len(outputs) :])
        self._append_node(node, results, self._list_output_slots(op, results))
        return op.pack_results(results[: len(op.outputs)]) if checked.out is None else checked.out

    def _record_decomposition(self, op: Op, checked: CheckedCall) -> Any:
        """Run the decomposition of `op` on the tracked Tensors, so that its calls are recorded."""
        plan, operands = checked.plan, checked.operands
        call = plan.placement.call
        if isinstance(lazy := call.location, LazyLocation):
            raise GradientError(f"gradients cannot be tracked on {lazy}: {lazy.remedy}")
        if "bounds" in call.options:
            check_indices(call, operands, {})
        inputs = [self._wrap_operand(operand) for operand in operands]
        results = call_decomposition(op, inputs, plan.options)
        storages = {value._storage for value in inputs if type(value) is Tensor}
        outputs = []
        for result, dtype in zip(results, plan.result_dtypes, strict=True):
            is_new = result._storage not in storages and result.dtype == dtype
            outputs.append(result if is_new else tensor(result, dtype))
            storages.add(result._storage)
        if checked.out is None:
            return op.pack_results(outputs)
        for target, output in zip(op.unpack_results(checked.out), outputs, strict=True):
            target[...] = output
        return checked.out

    def _wrap_operand(self, operand: Any) -> Any:
        if isinstance(operand, TensorOperand):
            return operand.tensor
        if isinstance(operand, ArrayOperand):
            return self.snapshots.copy_constant(operand.origin)
        return operand


def _list_operands(op: Op, arguments: Sequence[Any]) -> Sequence[Any]:
    """Return the operands of a call that has not been checked yet."""
    is_list = op.variadic and isinstance(arguments[0], list | tuple)
    operands: Sequence[Any] = arguments[0] if is_list else arguments[: len(op.operands)]
    return operands


def _run_with_residuals(route: CallRunner, rule: BackwardRule, arguments: tuple[Any, ...]) -> Any:
    """Return the outputs and residuals of a call, or None if `route.op` itself should run."""
    assert rule.forward is not None
    forward_route = get_route(rule.forward)
    if results := forward_route.run_shortcut([*arguments, None], False):
        return results
    try:
        checked = forward_route.check_call(arguments, None, False)
    except PhloemError:  # if the arguments are invalid, the op itself raises, under its own name
        return None
    placement = checked.plan.placement
    if rule.when and not rule.when(placement.call.options):
        return None
    if placement.rejection_reasons:  # a preferred backend may have a kernel for the op alone
        original = route.check_call(arguments, None, False).plan.placement
        if placement.backend is not original.backend or (original.kernel and not placement.kernel):
            return None
    return forward_route.run_checked_call(arguments, checked)
