"""What an op's definition is evaluated in: mpmath, and numbers that track cancellation."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from phloem._base.errors import BackendError

_HUGE = 2**20


def require_mpmath() -> Any:
    try:
        import mpmath
    except ImportError as error:
        raise BackendError("check needs mpmath: pip install 'phloem-core[check]'") from error
    return mpmath


def _make_operators(
    apply: Callable[[Any, Any], Any], terms: Callable[["Tracked", "Tracked", Any], Any]
) -> tuple[Callable[["Tracked", Any], Any], ...]:
    """An operator and its reflection. `terms(a, b, size)` serves if either argument is inexact."""

    def step(left: Any, right: Any) -> Any:
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return NotImplemented
        a, b = (term if type(term) is Tracked else Tracked(term) for term in (left, right))
        value = apply(a.value, b.value)
        return Tracked(value, abs(value) if a.exact and b.exact else terms(a, b, abs(value)))

    return step, lambda self, other: step(other, self)


class Tracked:
    """A real number, and the size that it would have if no inexact terms had cancelled in it.

    A rounding error is in proportion to `terms`. Inputs are exact, so `1 - x` loses nothing.
    """

    __slots__ = ("exact", "terms", "value")

    def __init__(self, value: Any, terms: Any = None) -> None:
        self.value = value
        self.exact = terms is None
        self.terms = abs(value) if terms is None else terms

    __add__, __radd__ = _make_operators(operator.add, lambda a, b, _: a.terms + b.terms)
    __sub__, __rsub__ = _make_operators(operator.sub, lambda a, b, _: a.terms + b.terms)
    __mul__, __rmul__ = _make_operators(operator.mul, lambda a, b, _: a.terms * b.terms)
    __truediv__, __rtruediv__ = _make_operators(
        operator.truediv, lambda a, b, _: a.terms * b.terms / abs(b.value) ** 2
    )
    __pow__, __rpow__ = _make_operators(operator.pow, lambda a, b, size: size)

    def __float__(self) -> float:
        return float(self.value)

    def __neg__(self) -> "Tracked":
        return Tracked(-self.value, None if self.exact else self.terms)

    def __abs__(self) -> "Tracked":
        return Tracked(abs(self.value), None if self.exact else self.terms)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == get_raw_value(other))

    def __lt__(self, other: object) -> bool:
        return bool(self.value < get_raw_value(other))

    def __le__(self, other: object) -> bool:
        return bool(self.value <= get_raw_value(other))

    def __gt__(self, other: object) -> bool:
        return bool(self.value > get_raw_value(other))

    def __ge__(self, other: object) -> bool:
        return bool(self.value >= get_raw_value(other))


def get_raw_value(number: Any) -> Any:
    return number.value if type(number) is Tracked else number


class PreciseMath:
    """mpmath's functions and constants at one precision, for numbers, `Tracked` ones and rows."""

    def __init__(self, bits: int) -> None:
        self.context = require_mpmath().mp.clone()
        self.context.prec = bits

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.context, name)
        if hasattr(attribute, "_mpf_"):
            return +attribute
        function = {"exp": self._exp, "erfc": self._erfc}.get(name, attribute)

        def apply(x: Any, *others: Any) -> Any:
            if isinstance(x, np.ndarray):
                return np.frompyfunc(apply, 1 + len(others), 1)(x, *others)
            value = function(get_raw_value(x), *map(get_raw_value, others))
            return Tracked(value, abs(value)) if type(x) is Tracked else value

        setattr(self, name, apply)
        return apply

    def _exp(self, x: Any) -> Any:
        context = self.context
        if _HUGE < abs(x) < context.inf:  # mpmath would reach a whole power by repeated squaring
            return context.exp(context.fsub(x, 0.5, exact=True)) * context.exp(0.5)
        return context.exp(x)

    def _erfc(self, x: Any) -> Any:
        context = self.context
        if _HUGE < x < context.inf:  # mpmath overflows, where only the order of magnitude matters
            return self._exp(-x * x) / (x * context.sqrt(context.pi))
        return context.erfc(x)


@cache
def get_precise_math(bits: int) -> PreciseMath:
    return PreciseMath(bits)


class Float64Math:
    """NumPy's float64 functions, and mpmath's for those that it lacks."""

    def __getattr__(self, name: str) -> Any:
        if hasattr(np, name):
            return getattr(np, name)
        return lambda *arguments: np.asarray(
            getattr(get_precise_math(64), name)(*arguments), np.float64
        )
