"""The backward driver, which applies ops' backward rules to Tensors or to a tracer's proxies."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from phloem._base.errors import GradientError
from phloem._base.shapes import Shape
from phloem._dispatch.backward_rules import combine_operand_rules
from phloem._schema.backward_rule import BackwardRule, Source
from phloem._schema.op import Op
from phloem._schema.shape_rules import freeze_option
from phloem._tensor.tensor import Tensor
from phloem.ops import binary


class GradientSlot(Protocol):
    """Where the gradient with respect to one value accumulates."""

    def add(self, gradient: Any) -> None:
        """Add one term."""

    def take(self) -> Any:
        """Remove and return the sum, or None if there was no term."""

    def make_zeros(self, prototype: Any) -> Any:
        """Return a gradient of 0. `prototype` is that of another output of the same call."""


class Accumulator:
    """A `GradientSlot` for a `value` that is never written to, such as a proxy.

    `value` is needed only for an output that may be unused, to give its zeros a shape.
    """

    def __init__(self, value: Any = None) -> None:
        self._value = value
        self._total: Any = None

    def add(self, gradient: Any) -> None:
        self._total = gradient if self._total is None else self._total + gradient

    def take(self) -> Any:
        total, self._total = self._total, None
        return total

    def make_zeros(self, prototype: Any) -> Any:
        return binary.mask_gradient(prototype if self._value is None else self._value, 0)


class BackwardNode:
    """One forward call: what its rule needs, and the slots of its operands and outputs.

    Parameters
    ----------
    op, rule
        The op that was called, and the rule to apply. `rule` may be None if no input has a slot.
    arguments
        All of the op's arguments, by position.
    inputs
        For each operand its slot, or None if it needs no gradient.

    Raises
    ------
    GradientError
        If `rule` has no gradient for an operand that has a slot.
    """

    __slots__ = ("_inputs", "_outputs", "_rule", "_saved", "_signature", "op")

    def __init__(
        self,
        op: Op,
        rule: BackwardRule | None,
        arguments: Sequence[Any],
        inputs: Sequence[GradientSlot | None],
    ) -> None:
        self.op, self._inputs = op, inputs
        self._saved: dict[str, Any] = {}
        self._rule = None
        if wrt := find_wrt(op, inputs):
            if rule is None or not wrt <= rule.operands:
                missing = min(wrt - rule.operands if rule else wrt, key=op.operands.index)
                raise GradientError(
                    f"there is no gradient with respect to `{missing}`: pass its .numpy() to make "
                    "it a constant"
                )
            self._rule, self._signature = rule, rule.get_signature(op, wrt)
            for name, source, index in self._signature.argument_bindings:
                self._saved[name] = self._save_argument(name, source, arguments, index)

    def set_results(self, results: Sequence[Any], outputs: Sequence[GradientSlot | None]) -> None:
        """Give the call's outputs and residuals, and for each output its slot or None."""
        self._outputs = outputs
        if self._rule:
            for name, source, index in self._signature.output_bindings:
                if index >= len(outputs):  # a residual, which nothing else can write to
                    self._saved[name] = results[index]
                elif source is Source.OUTPUT:
                    self._saved[name] = self.save_array(name, results[index])
                else:
                    values = results[: len(outputs)]
                    self._saved[name] = tuple(self.save_array(name, y) for y in values)

    def save_array(self, name: str, value: Any) -> Any:
        """Return what to keep of the operand or result that the rule calls `name`."""
        return value

    def check_saved_arrays(self) -> None:
        """Raise if a saved array no longer has the values that the forward call saw."""

    def propagate_gradients(self) -> None:
        """Take the outputs' gradients, and add each operand's gradient to its slot."""
        op, rule, outputs = self.op, self._rule, self._outputs
        dy = _take_gradients(outputs) if len(outputs) > 1 else outputs[0] and outputs[0].take()
        if rule is None or dy is None:
            return
        self.check_saved_arrays()
        gradients = rule.function(self._signature.wrt, dy, self._saved)
        for position, slot in enumerate(self._inputs):
            if slot is None:
                continue
            name = op.operands[0 if op.variadic else position]
            try:
                gradient = gradients[name][position] if op.variadic else gradients[name]
            except (LookupError, TypeError):
                raise GradientError(
                    f"{op.name}: its backward rule must return a dict with a gradient for `{name}`"
                ) from None
            if gradient is not None:
                slot.add(_mask_zeros(gradient, dy) if name in rule.masked_operands else gradient)

    def _save_argument(
        self, name: str, source: Source, arguments: Sequence[Any], index: int
    ) -> Any:
        op = self.op
        if source is Source.OPERAND:
            if op.variadic:
                return [self.save_array(name, array) for array in arguments[0]]
            return self.save_array(name, arguments[index])
        if source is Source.PARAMETER:
            return freeze_option(arguments[index])
        if source is Source.POSITIONS:
            return [position for position, slot in enumerate(self._inputs) if slot]
        if source is Source.SHAPE and not op.variadic:
            return _get_shape(arguments[index])
        operands = arguments[0] if op.variadic else arguments[: len(op.operands)]
        return [_get_shape(operand) for operand in operands]


def run_backward(nodes: list[BackwardNode]) -> None:
    """Propagate gradients through `nodes`, last to first. Each is removed and freed in turn."""
    while nodes:
        nodes.pop().propagate_gradients()


def get_formula_rule(op: Op) -> BackwardRule | None:
    """Return the rule of the formula `op` to apply to proxies, or None if it has no gradient.

    The usual rule of a reduction may broadcast `dy` as a view, which a formula cannot express.
    """
    if op.reduces and op.gradient:
        return combine_operand_rules(op, op.backward | {op.operands[0]: op.gradient.function})
    rule: BackwardRule | None = op.backward_rule
    return rule


def find_wrt(op: Op, inputs: Sequence[object]) -> frozenset[str]:
    """Return the names of the operands whose entries in `inputs` are true."""
    if op.variadic:
        return frozenset(op.operands if any(inputs) else ())
    return frozenset([op.operands[index] for index, slot in enumerate(inputs) if slot])


def _get_shape(operand: Any) -> Shape:
    return tuple(operand.shape) if hasattr(operand, "shape") else np.shape(operand)


def _take_gradients(outputs: Sequence[GradientSlot | None]) -> tuple[Any, ...] | None:
    """Return the `dy` of a call with several outputs, or None if none of them has a gradient."""
    gradients = [slot and slot.take() for slot in outputs]
    prototype = next((gradient for gradient in gradients if gradient is not None), None)
    if prototype is None:
        return None
    return tuple(
        slot.make_zeros(prototype) if slot and gradient is None else gradient
        for slot, gradient in zip(outputs, gradients, strict=True)
    )


def _mask_zeros(gradient: Any, dy: Any) -> Any:
    """Return `gradient` with 0 where every incoming gradient of an elementwise op is 0."""
    if type(dy) is tuple:
        dy = reduce(lambda a, b: abs(a) + abs(b), (item for item in dy if item is not None))
    already_reduced = type(dy) is Tensor and gradient.shape != dy.shape
    return gradient if gradient is dy or already_reduced else binary.mask_gradient(gradient, dy)
