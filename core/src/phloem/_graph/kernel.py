"""A fused kernel as hashable data, from which its formula and its shape rule follow."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from phloem._base.dtypes import DType
from phloem._base.errors import FusionError, PhloemError
from phloem._base.shapes import Shape, reduced_shape
from phloem._graph.partition import broadcasts_to_rows
from phloem._schema.op import Op
from phloem._schema.shape_rules import Shapes
from phloem.formula import Role, Value, where

T = TypeVar("T")
Reference: TypeAlias = int | str
"""An index among a kernel's operands, scalars and steps, in that order, or a float in hex."""


class ShapeConflictError(FusionError):
    """Each step accepts these shapes, but they need another partition than the kernel's."""


class Step(NamedTuple):
    """One result of one call of an op."""

    op: Op
    inputs: tuple[Reference, ...]
    is_float: bool
    """If not, its floats stand for booleans or integers, which have no gradient."""
    is_per_row: bool
    """Whether it is laid out as a reduction's result. If not, it broadcasts to the elements."""
    options: tuple[Any, ...] = ()
    signature: Hashable = ()
    output: int = 0

    def get_options(self) -> dict[str, Any]:
        """The options by name, as the caller gave them."""
        return dict(zip(self.op.options, self.options, strict=True))

    def get_arguments(self, values: Sequence[T], from_number: Callable[[float], T]) -> list[T]:
        """The operands and scalars, given the value of each reference."""
        return [
            from_number(float.fromhex(item)) if isinstance(item, str) else values[item]
            for item in self.inputs
        ]


class Kernel(NamedTuple):
    """Equal kernels share one op, and so their machine code."""

    name: str
    operands: tuple[tuple[str, Role], ...]
    scalar_count: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    """References to steps."""
    keepdims: bool
    """How the operands and outputs with one value for each row are laid out."""
    working_dtype: DType
    result_dtype: DType
    """That of the outputs that are not boolean."""
    needs_exact_dtype: bool
    """Whether a comparison would notice if a backend computed in more than `working_dtype`."""

    @property
    def input_count(self) -> int:
        """The reference to the first step."""
        return len(self.operands) + self.scalar_count

    @property
    def output_steps(self) -> list[Step]:
        """The step that gives each output."""
        return [self.steps[reference - self.input_count] for reference in self.outputs]

    def evaluate_steps(
        self,
        inputs: Sequence[T],
        from_number: Callable[[float], T],
        apply_step: Callable[[Step, list[T]], T],
    ) -> list[T]:
        """The value of each reference."""
        values = list(inputs)
        for step in self.steps:
            values.append(apply_step(step, step.get_arguments(values, from_number)))
        return values

    def record_formula(self, *inputs: Value) -> Any:
        """The formula of each output: those of the steps, composed."""
        recorder = inputs[0].recorder
        element = next(value for value in inputs if value.node.varies)

        def spread_over_row(value: Value) -> Value:
            return value if value.node.varies else where(element == 0, value, value)

        def apply_step(step: Step, arguments: list[Value]) -> Value:
            op = step.op
            if not op.elementwise:
                for position, role in enumerate(op.roles):
                    if role is Role.VALUES and op.operands[position] not in op.defaults:
                        arguments[position] = spread_over_row(arguments[position])
            options = step.get_options()
            results = op.body(*arguments, **{name: options[name] for name in op.choices})
            node = op.unpack_results(results)[step.output].node
            # An op that needs only an operand's shape must not make the kernel compute it.
            if node.primitive == "where" and node.arguments[1] is node.arguments[2]:
                node = node.arguments[1]
            return Value(node, recorder)

        values = self.evaluate_steps(
            inputs, lambda number: Value(recorder.node(number), recorder), apply_step
        )
        return _pack_outputs(
            values[reference] if step.is_per_row else spread_over_row(values[reference])
            for reference, step in zip(self.outputs, self.output_steps, strict=True)
        )

    def infer_shapes(self, shapes: Shapes) -> tuple[Any, dict[str, Any]]:
        """Apply each step's rule, and check that all steps still share one index space."""
        spaces: set[Shape] = set()
        row_axes: set[tuple[int, ...]] = set()

        def apply_step(step: Step, arguments: list[Shape | None]) -> Shape:
            op = step.op
            try:
                results, options = op.infer_shapes(
                    arguments[: len(op.operands)], step.get_options()
                )
            except PhloemError as error:
                error.add_context(op.name)
                raise
            if not op.elementwise or Role.PER_CHANNEL in op.roles:
                spaces.add(arguments[0] or ())
            if not op.elementwise:
                axes, keepdims = options["axis"], options.get("keepdims", False)
                row_axes.add(axes)
                is_broadcast = op.reduced_outputs[step.output] and not step.is_per_row
                if is_broadcast and not broadcasts_to_rows(axes, keepdims):
                    raise ShapeConflictError(f"{op.name}'s result does not broadcast to its rows")
            return results[step.output]

        values = self.evaluate_steps(
            [*shapes, *[None] * self.scalar_count], lambda _: None, apply_step
        )
        results = [values[reference] or () for reference in self.outputs]
        pairs = list(zip(results, self.output_steps, strict=True))
        spaces.update(shape for shape, step in pairs if not step.is_per_row)
        axes = min(row_axes, default=())
        row_shape = reduced_shape(min(spaces), axes, self.keepdims)
        if max(len(spaces), len(row_axes)) > 1 or any(
            step.is_per_row and shape != row_shape for shape, step in pairs
        ):
            raise ShapeConflictError(f"operands of shapes {shapes} need more than one kernel")
        options = {"axis": axes, "keepdims": self.keepdims} if row_axes else {}
        return _pack_outputs(results), options


def _pack_outputs(outputs: Any) -> Any:
    first, *others = outputs
    return (first, *others) if others else first
