"""The right answers, from each op's definition: never from its formula, nor from a backend."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from phloem._base.dtypes import DType, compute_dtype, is_float
from phloem._schema.op import Accuracy, Op
from phloem.conformance._accuracy import (
    EXPECTED,
    get_cancellation_unit,
    get_relative_tolerance,
    make_expected,
)
from phloem.conformance._arithmetic import Float64Math, Tracked, get_precise_math, get_raw_value
from phloem.conformance._formats import Array, get_format, round_to_dtype, to_float64
from phloem.formula import Role

# A definition is evaluated at the first two precisions, and at the last if they disagree or give 0.
# That one can add the smallest float64 to the largest.
_BITS = (96, 160, 2240)
_AGREEMENT = 2.0**-64
_NAN_SUBSTITUTES = (-2.0, 0.0, 0.5, 2.0)
_SHORT_ROW = 4


class Answer(NamedTuple):
    """One element of `EXPECTED`."""

    value: float
    residual: float = 0
    slack: float = 0
    signed: bool = False


_UNSPECIFIED = Answer(math.nan, slack=math.inf)


class Oracle:
    """The definition of one op, with its parameters fixed, for operands of one dtype."""

    def __init__(self, op: Op, dtype: DType, parameters: Mapping[str, Any]) -> None:
        self.op = op
        self.dtype = dtype
        self.parameters = parameters
        arguments = {**op.defaults, **parameters}
        self._scalars = [
            float(round_to_dtype(arguments[name], compute_dtype(dtype))) for name in op.scalars
        ]
        self._options = [arguments[name] for name in op.options if name not in ("axis", "keepdims")]
        self._unit = get_cancellation_unit(dtype)
        self._cancels = op.accuracy is Accuracy.CONDITIONED
        self._selects = Role.CONDITION in op.roles or not is_float(
            op.result_dtype(dtype, arguments)
        )

    def evaluate_elements(self, operands: Sequence[Any]) -> Array:
        """What an elementwise op must give for `operands`, which broadcast."""
        arrays = np.broadcast_arrays(*map(to_float64, operands))
        points = zip(*(array.ravel().tolist() for array in arrays), strict=True)
        return np.array(list(map(self._evaluate_element, points)), EXPECTED).reshape(
            arrays[0].shape
        )

    def evaluate_row(self, operands: Sequence[Array], moderate: bool = False) -> Array:
        """What a row op must give for one row. float64 will do for a long, `moderate` one."""
        arrays = [to_float64(operand) for operand in operands]
        if moderate and arrays[0].size > _SHORT_ROW:
            with np.errstate(all="ignore"):
                value = self.op.exact(Float64Math(), *arrays, *self._scalars, *self._options)
            # The terms of such a row are of one size, so its largest result stands for them.
            terms = np.max(np.abs(value), initial=0, where=np.isfinite(value))
            return make_expected(value, self._cancels * get_relative_tolerance(self.dtype) * terms)
        shape = () if self.op.reduces else arrays[0].shape
        results = np.broadcast_to(np.asarray(self._evaluate_converged(arrays), object), shape)
        return np.array(list(map(self._make_answer, results.flat)), EXPECTED).reshape(results.shape)

    def differentiate(self, x: Array, dy: Array, *others: Array) -> Array:
        """The gradient of `(dy * op(x, *others)).sum()` by finite differences, for one row."""
        context = get_precise_math(_BITS[-1] // 4).context
        step = context.ldexp(1, -100)

        def compute_total(index: tuple[int, ...], shift: Any) -> Any:
            moved = to_float64(x).astype(object)
            moved[index] += shift
            y = self._evaluate(context.prec, [moved, *map(to_float64, others)])
            return np.sum(y * to_float64(dy).astype(object))

        changes = [
            compute_total(index, step) - compute_total(index, -step)
            for index in np.ndindex(x.shape)
        ]
        return np.reshape([_round_to_float64(change / (2 * step)) for change in changes], x.shape)

    @np.errstate(all="ignore")
    def _evaluate(self, bits: int, operands: Sequence[Any], track: bool = False) -> Any:
        m = get_precise_math(bits)

        def convert_number(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return np.frompyfunc(convert_number, 1, 1)(value)
            return Tracked(m.context.mpf(value)) if track else m.context.mpf(value)

        try:
            return self.op.exact(
                m, *map(convert_number, (*operands, *self._scalars)), *self._options
            )
        except ZeroDivisionError:
            return m.context.nan

    def _evaluate_converged(self, operands: Sequence[Any]) -> Any:
        """The definition's value, at a precision that it no longer depends on."""
        rough = self._evaluate(_BITS[0], operands)
        fine = self._evaluate(_BITS[1], operands, self._cancels)
        pairs = zip(np.ravel(rough), np.ravel(fine), strict=False)
        if all(_have_converged(a, get_raw_value(b)) for a, b in pairs):
            return fine
        return self._evaluate(_BITS[2], operands, self._cancels)

    def _make_answer(self, result: Any) -> Answer:
        exact = get_raw_value(result)
        value = _round_to_float64(exact)
        if not math.isfinite(value):
            return Answer(value)
        slack = _round_to_float64(result.terms * self._unit) if type(result) is Tracked else 0
        if self.op.reduces and slack and result.terms > get_format(self.dtype).largest:
            return _UNSPECIFIED  # a partial sum may overflow
        signed = self.op.elementwise and not self._cancels and exact != 0
        return Answer(
            value, _round_to_float64(exact - value), slack if slack < math.inf else 0, signed
        )

    def _evaluate_element(self, point: Sequence[float]) -> Answer:
        if self._selects:  # nothing is rounded, and NaN is a value like any other
            return Answer(float(self.op.exact(math, *point)), signed=True)
        if any(map(math.isnan, point)):
            return self._evaluate_with_nan(point)
        result = self._evaluate_converged(point)
        answer = self._make_answer(result)
        edges = [index for index, x in enumerate(point) if x == 0 or math.isinf(x)]
        if not edges or _is_complex(get_raw_value(result)):
            return answer
        if math.isnan(answer.value):
            return self._evaluate_limit(point, edges[0]) if len(edges) == 1 else _UNSPECIFIED
        if (
            get_raw_value(result) == 0 and len(edges) == 1
        ):  # mpmath has no -0, but the limit has a side
            side = self._evaluate_limit(point, edges[0])
            return answer._replace(value=math.copysign(0, side.value), signed=side.signed)
        return answer

    def _evaluate_limit(self, point: Sequence[float], index: int) -> Answer:
        """The limit as one operand nears its zero or infinity. Where there is none, anything."""
        context, answers = get_precise_math(_BITS[1]).context, []
        for power in (1100, 1200) if point[index] else (-(10**5), -(10**6)):
            near = context.ldexp(math.copysign(1, point[index]), power)
            moved = [*point[:index], near, *point[index + 1 :]]
            answers.append(self._make_answer(self._evaluate(_BITS[1], moved, self._cancels)))
        return answers[1] if answers[0].value == answers[1].value else _UNSPECIFIED

    def _evaluate_with_nan(self, point: Sequence[float]) -> Answer:
        """NaN, unless the result does not depend on the NaN, or a known value says otherwise."""
        for arguments, result in self.op.known:
            if np.isnan(arguments[0]).any() and not np.isnan(result).any():
                return _UNSPECIFIED
        trials = (
            [stand_in if math.isnan(x) else x for x in point] for stand_in in _NAN_SUBSTITUTES
        )
        results = {repr(_round_to_float64(self._evaluate(_BITS[0], trial))) for trial in trials}
        return Answer(math.nan) if len(results) > 1 else _UNSPECIFIED


def _is_complex(number: Any) -> bool:
    return hasattr(number, "_mpc_")


def _have_converged(rough: Any, fine: Any) -> bool:
    if _is_complex(fine) or fine != fine:
        return True
    if rough == fine:
        return bool(fine != 0)
    return bool(abs(rough - fine) <= abs(fine) * _AGREEMENT)


def _round_to_float64(number: Any) -> float:
    """The nearest float64. mpmath's own conversion rounds a subnormal twice."""
    if _is_complex(number):
        return math.nan
    value = float(number)
    if isinstance(number, int | float) or not number or not abs(value) < 2.0**-1021:
        return value
    steps = int(number.context.nint(number.context.ldexp(number, 1074))) if value else 0
    return math.copysign(math.ldexp(steps, -1074), -1 if number < 0 else 1)
