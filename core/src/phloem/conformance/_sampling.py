"""From a structured op's samples to calls with data, and their answers from its definition."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from phloem._backends.selection import SCOPE
from phloem._base.dtypes import DType, as_dtype, compute_dtype, is_float
from phloem._base.errors import DTypeError, ParameterError, PhloemError
from phloem._base.shapes import Shape
from phloem._schema.op import Accuracy, Op
from phloem.conformance._accuracy import get_cancellation_unit, make_expected
from phloem.conformance._formats import Array, get_format, round_once, to_float64, wrap_to_dtype
from phloem.conformance._problems import as_operand, draw_moderate_values
from phloem.conformance._trial import Problem, Trial, pack_operands
from phloem.formula import Role

Draw: TypeAlias = Callable[[Shape, bool], Array]
"""Values for an operand of that shape. The flag says whether it is the op's data, not a weight."""

_LARGE = 20_000  # elements
_TRIES = 10_000
_STEPS = 4  # what a few subnormal terms may lose between them


@cache
def find_primal(op: Op) -> tuple[Op, str] | None:
    """The op that `op` is a gradient of, and the operand that it is the gradient for."""
    if op.forward:
        return op.forward, op.forward.operands[0]
    for other in SCOPE.get().get_registry().ops.values():
        for name, rule in other.backward.items():
            if rule is op.function:
                return other, name
    return None


class Sample:
    """A call of a structured op, without its data. Raises if the op refuses it.

    `arguments` has a shape for each operand, and the other arguments. For a gradient it may be a
    call of the forward op.
    """

    def __init__(self, op: Op, arguments: Mapping[str, Any]) -> None:
        self.op, self.arguments = op, arguments
        known = {**op.defaults, **arguments}
        if (source := find_primal(op)) and not op.samples:
            known |= {f"{name}_shape": arguments.get(name) for name in source[0].operands}
            known["dy"] = Sample(source[0], arguments).result_shape
        self.shapes: Sequence[Shape | None] = [
            known[name] if name in arguments or name == "dy" else None for name in op.operands
        ]
        if op.variadic:
            self.shapes = arguments[op.operands[0]]
        self.parameters = {name: known[name] for name in op.scalars + op.options}
        options = {name: known[name] for name in op.options}
        self.result_shape: Shape
        self.result_shape, self._checked = op.rule(op, self.shapes, options)
        self.slots = op.slots(len(self.shapes))
        sizes = [math.prod(shape or ()) for shape in (*self.shapes, self.result_shape)]
        self.size = min(sizes) and max(sizes)
        """The elements of its largest array, or 0 if one is empty."""
        self.is_large = self.size > _LARGE
        self.is_long: bool = self.size > _LARGE * sizes[-1]
        """Whether each result has very many terms."""

    def can_overwrite(self, dtype: DType) -> bool:
        """Whether the result is like an operand."""
        pairs = zip(self.shapes, self.slots, strict=True)
        return (
            self.result_shape
            in [shape for shape, (_, role) in pairs if shape and role is Role.VALUES]
            and self.op.result_dtype(dtype, self.parameters) == dtype
        )

    def find_data_operands(self) -> list[int]:
        """The operands that hold the forward op's input, or `dy`."""
        first = (find_primal(self.op) or (self.op,))[0].operands[0]
        return [index for index, (name, _) in enumerate(self.slots) if name in (first, "dy")]

    def draw_operands(self, random: np.random.Generator, dtype: DType, draw: Draw) -> list[Any]:
        operands: list[Any] = []
        for index, (shape, (_, role)) in enumerate(zip(self.shapes, self.slots, strict=True)):
            if shape is None:
                operands.append(None)
            elif role is Role.INDICES:
                operands.append(self._draw_indices(random, shape))
            else:
                values = np.asarray(draw(shape, index in self.find_data_operands()))
                operands.append(as_operand(role, values, dtype) if is_float(dtype) else values)
        return operands

    def _draw_indices(self, random: np.random.Generator, shape: Shape) -> Array:
        """Any that are allowed, and more often those at the ends and the one that is ignored."""
        allowed, ignored = self._checked["bounds"]
        special = [*allowed[:1], *allowed[-1:], *[ignored] * (ignored is not None)] or [0]
        chosen = random.choice(special, shape)
        if not allowed:
            return np.asarray(chosen, np.int64)
        anywhere = random.integers(allowed.start, allowed.stop, shape)
        return np.where(random.random(shape) < 0.4, chosen, anywhere).astype(np.int64)

    def make_problem(self, trial: Trial, round_index: int, repeated: bool = False) -> Problem:
        """A call on ordinary values, which are mostly negative in the second round."""
        sign = -1 if round_index else 1
        operands = self.draw_operands(
            trial.random,
            trial.dtype,
            lambda shape, _: sign * draw_moderate_values(trial.random, shape),
        )
        if repeated:
            operands = [np.broadcast_to(x[:1], x.shape) if np.ndim(x) else x for x in operands]
        return self.make_problem_from(trial, operands)

    def make_problem_from(
        self, trial: Trial, operands: Sequence[Any], moderate: bool = True
    ) -> Problem:
        """The call on `operands`, with its answer."""
        dtype = trial.result_dtype(self.parameters)
        if is_float(trial.dtype):
            value = self.evaluate(operands)
            expected = self.make_expected(value, self.compute_term_sizes(operands), trial.dtype)
        else:
            value = self.evaluate(operands, lambda x: np.array(x.astype(object) + 0, object))
            expected = (
                make_expected(round_once(value, dtype))
                if is_float(dtype)
                else wrap_to_dtype(value, dtype)
            )
        return Problem(tuple(operands), self.parameters, expected, moderate)

    @np.errstate(all="ignore")
    def evaluate(
        self,
        operands: Sequence[Any],
        convert: Callable[[Array], Array] = to_float64,
        definition: Callable[..., Any] | None = None,
    ) -> Array:
        op, arguments = self.op, []
        for (name, role), value in zip(self.slots, operands, strict=True):
            if value is None:
                value = op.absent.get(name, op.defaults[name])
                value = value if convert is to_float64 else int(value)
            elif role is Role.VALUES:
                value = convert(np.asarray(value))
            arguments.append(value)
        return np.asarray(
            (definition or op.exact)(*pack_operands(op, arguments), *self.parameters.values())
        )

    def compute_term_sizes(self, operands: Sequence[Any]) -> Array | float:
        """The size that each result would have if none of its terms cancelled."""
        op = self.op
        if definition := op.terms:
            return self.evaluate(operands, definition=definition)
        if op.accuracy is not Accuracy.CONDITIONED or not (linear := _find_linear_operands(op)):
            return 0
        pairs = zip(self.slots, operands, strict=True)
        sizes = [abs(x) if name in linear and x is not None else x for (name, _), x in pairs]
        return np.asarray(np.abs(self.evaluate(sizes)))

    @np.errstate(all="ignore")
    def make_expected(self, value: Array, terms: Array | float, working: DType) -> Array:
        """What may be given for the exact `value`, by an op that works in `working`."""
        dtype = self.op.result_dtype(working, self.parameters)
        if dtype.kind in "iu":
            return np.asarray(value).astype(dtype)
        value = to_float64(value)
        if dtype.kind == "b":
            return make_expected(value != 0)
        if self.op.accuracy is Accuracy.ROUNDED:
            return make_expected(
                value if dtype == working else round_once(value, dtype), signed=True
            )
        slack = np.nan_to_num(terms, posinf=0) * get_cancellation_unit(dtype)
        return make_expected(
            value, slack + (value != 0) * _STEPS * get_format(compute_dtype(dtype)).step
        )


@cache
def _find_linear_operands(op: Op) -> set[str]:
    """The operands along which the definition is a straight line, in its first few samples."""
    random = np.random.default_rng(0)
    linear = {name for name, role in op.slots(1) if role is Role.VALUES}
    for sample in list_samples(op)[:3]:
        operands = sample.draw_operands(
            random, as_dtype(float), lambda s, _: draw_moderate_values(random, s)
        )
        for index, (name, _) in enumerate(sample.slots):
            if name in linear and (x := operands[index]) is not None:
                a, b = draw_moderate_values(random, x.shape), draw_moderate_values(random, x.shape)
                low, middle, high = (
                    sample.evaluate([*operands[:index], point, *operands[index + 1 :]])
                    for point in (a, (a + b) / 2, b)
                )
                if not np.allclose(middle, (low + high) / 2, 1e-10, 1e-10):
                    linear.remove(name)
    return linear


def is_multilinear(op: Op) -> bool:
    """Whether `op` sums products of its operands' elements."""
    linear = _find_linear_operands(op) if op.accuracy is Accuracy.CONDITIONED else set()
    return len(linear) > 1 and linear == set(op.operands) and not op.forward


def _get_declared_samples(op: Op) -> Sequence[Mapping[str, Any]]:
    source = find_primal(op)
    return op.samples or (source[0].samples if source else ())


def _has_range(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_range, value))
    return isinstance(value, range)


@cache
def list_samples(op: Op) -> list[Sample]:
    """The op's samples that leave nothing to chance."""
    samples = []
    for arguments in _get_declared_samples(op):
        if not _has_range([*arguments.values()]):
            with suppress(*[DTypeError] * ("bfloat16" in arguments.values())):  # without ml_dtypes
                samples.append(Sample(op, arguments))
    return samples


def list_random_samples(op: Op) -> list[Mapping[str, Any]]:
    """The op's samples that have a `range` in them."""
    return [
        arguments for arguments in _get_declared_samples(op) if _has_range([*arguments.values()])
    ]


def draw_sample(op: Op, arguments: Mapping[str, Any], random: np.random.Generator) -> Sample:
    """A call that the op accepts, with a number from each `range` in `arguments`."""

    def choose(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(choose, value))
        return value[int(random.integers(len(value)))] if isinstance(value, range) else value

    for _ in range(_TRIES):
        with suppress(PhloemError):
            return Sample(op, {name: choose(value) for name, value in arguments.items()})
    raise ParameterError(f"{op.name} refused {_TRIES} calls drawn from its sample {arguments}")
