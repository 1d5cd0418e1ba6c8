"""What is known of an op, and of one call to it."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from phloem._base.dtypes import FLOAT64, DType
from phloem._base.errors import DTypeError
from phloem._base.fork_safety import cached_property
from phloem._base.shapes import Shape
from phloem.formula import Formula, Recorder, Role

Checked: TypeAlias = tuple[Any, dict[str, Any]]
"""The result's shape, or a tuple with each output's, and the normalised options."""
Rule: TypeAlias = Callable[["Op", Sequence[Shape | None], dict[str, Any]], Checked]

FIXED_DTYPES: dict[Role, DType] = {Role.CONDITION: np.dtype(bool), Role.INDICES: np.dtype("int64")}
"""The dtypes in which kernels get the operands that do not hold values."""


class Accuracy(enum.Enum):
    """How close to the exact value an op's result must be."""

    ROUNDED = "correctly rounded"
    ULP = "4 ULP"
    RELATIVE = "relative error of 3e-5 (float32) or 1e-12 (float64), plus one subnormal step"
    CONDITIONED = "as RELATIVE, apart from the cancellation that the inputs force"


class Kind(enum.Enum):
    """What a backend must have to run an op."""

    ELEMENTWISE = "a formula of the operands' elements at one index"
    ROWS = "a formula that also reduces rows, which lie along the option `axis`"
    STRUCTURED = "a kernel of its own"


class Known(NamedTuple):
    """A call whose result is pinned: the exact definition is silent, or others get it wrong."""

    arguments: tuple[Any, ...]
    result: Any


class Bounds(NamedTuple):
    """The option `bounds`, of an op that takes indices: each is `ignored`, or in `allowed`."""

    allowed: range
    ignored: int | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Op:
    """The one declaration of an op. Its arguments are `operands`, `scalars`, then `options`."""

    name: str
    family: str
    """The module that declares it. It groups ops in listings, and has no other effect."""
    kind: Kind
    operands: tuple[str, ...]
    """The array arguments."""
    roles: tuple[Role, ...]
    """What each operand holds."""
    variadic: bool
    """Whether the one operand is a list of arrays. A kernel gets them one by one."""
    scalars: tuple[str, ...]
    """Numbers that reach a kernel only when it runs."""
    checks: Mapping[str, Callable[[Any], Any]]
    """For scalars that have invalid values: raises, or returns what the kernel gets."""
    options: tuple[str, ...]
    """Arguments that a kernel may be specialised on."""
    outputs: tuple[str, ...] = ("y",)
    """The results' names. With several, the op gives a tuple, as do `body`, `exact` and `rule`."""
    defaults: Mapping[str, Any]
    absent: Mapping[str, int]
    """The number that stands in for each operand that may be None."""
    choices: Mapping[str, tuple[Any, ...]]
    """The allowed values of those options that have only a few."""
    body: Callable[..., Any]
    """The formula, or for a structured op the same as `exact`."""
    rule: Rule
    """Checks shapes and options. Returns the result's shape and the options, normalised."""
    exact: Callable[..., Any]
    """The textbook definition. For a formula it is `exact(m, *arguments)`, with `m` a namespace
    of exact functions. For a structured op it takes the op's arguments, as float64 arrays."""
    accuracy: Accuracy
    keeps: str = ""
    """The dtype kinds ("biu") on which the op is exact, and which it therefore works in."""
    result_dtype: Callable[[DType, Mapping[str, Any]], Any] = lambda dtype, options: dtype
    """From the dtype that it works in and the options: one dtype, or one for each output."""
    unpromoted: tuple[str, ...] = ()
    """Operands that are computed with but do not widen the result, such as float32 class indices
    next to float16 values."""
    fixed_dtypes: tuple[DType, DType] | None = None
    """If set, what operands of any dtypes promote to, and the dtype that kernels work in."""
    compares: bool = False
    """Whether it only compares its two operands, so that integers may be recoded in order."""
    overwrites: str | None = None
    """The operand that `.pointwise` writes to, if there is that form."""
    in_place: bool = True
    """Whether a kernel's `out` may be one of its operands. If not, it shares no memory."""
    follows: str | None = None
    """For a structured op, the operand whose order of axes in memory a new result takes."""
    accumulates: bool = False
    """Whether the managed form, too, writes to `overwrites` unless it is given `out`."""
    decomposition: Callable[..., Any] | None = None
    """The op in terms of other ops, for backends that have no kernel: see `decompose`."""
    terms: Callable[..., Any] | None = None
    """For a structured op whose terms may cancel, their total size, given the op's arguments."""
    known: Sequence[Known] = ()
    samples: Sequence[Mapping[str, Any]] = ()
    """Values of scalars and options that are worth testing, besides the defaults."""
    gradient: "Op | None" = None
    forward: "Op | None" = None
    """The op that this one is the gradient of."""
    backward: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The functions that `derive` was given, by operand."""
    backward_rule: Any = None
    """The `BackwardRule` for the gradients of all operands, from `vjp` or from `backward`."""
    residual_rule: Any = None
    """A rule that saves residuals, which the tape prefers where their op runs as well."""
    function: Callable[..., Any] = field(init=False)
    """The function that users call."""
    routes: dict[object, Any] = field(init=False, default_factory=dict)
    """The dispatcher's state for this op, under each selection."""
    derived_ops: dict[object, "Op"] = field(init=False, default_factory=dict)
    """Ops that were made from this one, and are freed with it."""
    _formulas: dict[object, Formula] = field(init=False, default_factory=dict)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.function, "op")  # and a function pickles by its name

    @cached_property
    def elementwise(self) -> bool:
        return self.kind is Kind.ELEMENTWISE

    @cached_property
    def structured(self) -> bool:
        return self.kind is Kind.STRUCTURED

    @cached_property
    def per_row(self) -> tuple[str, ...]:
        """The operands that hold one value for each row."""
        return tuple(name for name, role in self._slots if role is Role.PER_ROW)

    @cached_property
    def takes_only_values(self) -> bool:
        """Whether no operand is a condition or indices."""
        return FIXED_DTYPES.keys().isdisjoint(self.roles)

    @cached_property
    def reduced_outputs(self) -> tuple[bool, ...]:
        """For each output, whether it is a formula's with one value for each row."""
        if self.kind is not Kind.ROWS:
            return (False,) * len(self.outputs)
        return tuple(not result.varies for result in self.formula(FLOAT64).results)

    @cached_property
    def array_roles(self) -> tuple[Role, ...]:
        """What each operand holds, and then each output."""
        outputs = [Role.PER_ROW if reduced else Role.VALUES for reduced in self.reduced_outputs]
        return (*self.roles, *outputs)

    @cached_property
    def reduces(self) -> bool:
        """Whether this is a formula whose outputs all have one value for each row."""
        return all(self.reduced_outputs)

    @cached_property
    def uses_row_index(self) -> bool:
        """Whether this is a formula that needs the primitive "row_index"."""
        return self.kind is Kind.ROWS and self.formula(FLOAT64).row_index is not None

    @cached_property
    def _slots(self) -> list[tuple[str, Role]]:
        return list(zip(self.operands, self.roles, strict=True))

    @cached_property
    def repeatable(self) -> bool:
        """Whether a `Shortcut` may repeat its calls: the dispatcher has no part in each one, but
        for checking indices."""
        return not (self.variadic or self.accumulates or self.checks)

    def slots(self, count: int) -> list[tuple[str, Role]]:
        """The name and role of each operand, in a call that has `count` of them."""
        return self._slots * (count if self.variadic else 1)

    def infer_shapes(
        self, shapes: Sequence[Shape | None], options: dict[str, Any]
    ) -> tuple[tuple[Shape, ...], dict[str, Any]]:
        """Apply `rule`: each output's shape, and the normalised options."""
        result, options = self.rule(self, shapes, options)
        return tuple(self.unpack_results(result)), options

    def infer_dtypes(self, dtype: DType, options: Mapping[str, Any]) -> tuple[DType, ...]:
        """Each output's dtype, in a call that works in `dtype`."""
        result = self.result_dtype(dtype, options)
        return result if type(result) is tuple else (result,) * len(self.outputs)

    def pack_results(self, results: Sequence[Any]) -> Any:
        """What the op returns, given a value for each output."""
        return tuple(results) if self.outputs[1:] else results[0]

    def unpack_results(self, result: Any) -> Sequence[Any]:
        """The inverse of `pack_results`."""
        return result if self.outputs[1:] else (result,)

    def get_out_name(self, index: int) -> str:
        """How errors name the array that the caller gives for output `index`."""
        return f"out[{index}]" if self.outputs[1:] else "out"

    def formula(self, dtype: DType, options: Mapping[str, Any] = {}) -> Formula:
        """The op's formula for `dtype`. Calls that can share a kernel get the same object."""
        chosen = tuple(
            [
                (name, options.get(name, self.defaults.get(name, allowed[0])))
                for name, allowed in self.choices.items()
            ]
        )
        key = (dtype == FLOAT64, chosen)
        return self._formulas.get(key) or self._formulas.setdefault(
            key, _record_formula(self, *key)
        )

    def clear_caches(self) -> None:
        """Free this op's plans, formulas and compiled kernels. A later call makes them again."""
        self.routes.clear()
        for derived in list(self.derived_ops.values()):
            derived.clear_caches()
        for formula in list(self._formulas.values()):
            formula.cache.clear()
        self._formulas.clear()


def _record_formula(op: Op, double: bool, chosen: tuple[tuple[str, Any], ...]) -> Formula:
    recorder = Recorder(double)
    inputs = [recorder.input(varies=role is not Role.PER_ROW) for role in op.roles]
    inputs += [recorder.input(varies=False) for _ in op.scalars]
    result = op.body(*inputs, **dict(chosen))
    if isinstance(result, tuple) != (len(op.outputs) > 1) or (
        isinstance(result, tuple) and len(result) != len(op.outputs)
    ):
        raise DTypeError(f"{op.name}'s formula must return a value for each of {op.outputs}")
    first, *others = (value.node for value in op.unpack_results(result))
    return Formula(tuple(value.node for value in inputs), first, other_results=tuple(others))
