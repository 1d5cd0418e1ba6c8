"""An op's backward rule, and the values that it saves from the forward call."""

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from phloem._base.errors import DTypeError
from phloem._schema.op import Op


class Source(enum.Enum):
    """Where a value that a backward rule names comes from."""

    OPERAND = enum.auto()
    PARAMETER = enum.auto()
    """A scalar or an option."""
    OUTPUT = enum.auto()
    """One of the op's outputs, or a residual."""
    ALL_OUTPUTS = enum.auto()
    SHAPE = enum.auto()
    ALL_SHAPES = enum.auto()
    POSITIONS = enum.auto()
    """The indices of the operands that need a gradient."""


class Binding(NamedTuple):
    """One saved value: its name in the rule, and its index among the arguments or the outputs."""

    name: str
    source: Source
    source_index: int = 0


class Signature(NamedTuple):
    """What a rule takes in the calls in which the operands `wrt` need a gradient."""

    wrt: frozenset[str]
    argument_bindings: tuple[Binding, ...]
    output_bindings: tuple[Binding, ...]


@dataclass(eq=False)
class BackwardRule:
    """The vector-Jacobian product of one op, for all of its operands."""

    function: Callable[[frozenset[str], Any, dict[str, Any]], Mapping[str, Any]]
    """`function(wrt, dy, saved)` gives the gradient of each operand in `wrt`, by name."""
    operands: frozenset[str]
    """The operands that have a gradient."""
    get_saved_names: Callable[[frozenset[str]], Iterable[str]]
    """The keys of `saved`, given `wrt`."""
    forward: Op | None = None
    """The op that computes the outputs and then the residuals, if the rule has residuals."""
    masked_operands: frozenset[str] = frozenset()
    """The operands whose gradients the driver sets to 0 where `dy` is 0."""
    when: Callable[[Mapping[str, Any]], bool] | None = None
    """Given a call's normalised options, whether `forward` should replace an op with a rule."""
    _signatures: dict[frozenset[str], Signature] = field(init=False, default_factory=dict)

    def get_signature(self, op: Op, wrt: frozenset[str]) -> Signature:
        """Return what this rule of `op` saves for the gradients of the operands `wrt`."""
        signature = self._signatures.get(wrt)
        if signature is None:
            names = dict.fromkeys(self.get_saved_names(wrt))
            bindings = [bind_name(op, name, self.forward) for name in names]
            outputs = [b for b in bindings if b.source in (Source.OUTPUT, Source.ALL_OUTPUTS)]
            arguments = [binding for binding in bindings if binding not in outputs]
            signature = self._signatures[wrt] = Signature(wrt, tuple(arguments), tuple(outputs))
        return signature


def bind_name(op: Op, name: str, forward: Op | None = None) -> Binding:
    """Resolve a parameter of a backward rule of `op`, or raise `DTypeError`."""
    arguments, outputs = (*op.operands, *op.scalars, *op.options), (forward or op).outputs
    if name in arguments:
        source = Source.OPERAND if name in op.operands else Source.PARAMETER
        return Binding(name, source, arguments.index(name))
    if name in outputs:
        return Binding(name, Source.OUTPUT, outputs.index(name))
    if name == "y":
        return Binding(name, Source.ALL_OUTPUTS if op.outputs[1:] else Source.OUTPUT)
    if name.endswith("_shape") and name.removesuffix("_shape") in op.operands:
        return Binding(name, Source.SHAPE, op.operands.index(name.removesuffix("_shape")))
    if name in ("shapes", "positions"):
        return Binding(name, Source.ALL_SHAPES if name == "shapes" else Source.POSITIONS)
    raise DTypeError(
        f"the gradient of {op.name} takes `{name}`, which nothing provides: use `dy`, "
        f"the result `y`, or the names of {op.name}'s own arguments"
    )
