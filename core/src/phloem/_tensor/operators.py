"""Python's operators as ops, for Tensors and for the proxies that `fuse` traces."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from phloem._base.errors import DTypeError, format_short_repr
from phloem._schema.function_table import FUNCTIONS

T = TypeVar("T")
UFUNCS = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "div",
    np.matmul: "matmul",
    np.less: "less",
    np.less_equal: "less_equal",
    np.greater: "greater",
    np.greater_equal: "greater_equal",
    np.equal: "equal",
    np.not_equal: "not_equal",
}
"""What NumPy calls when its array is on the left of an operator."""


def _make_operator(name: str) -> Callable[[T, Any], T]:
    return lambda self, other: FUNCTIONS[name](self, other)


def _make_reflected_operator(name: str) -> Callable[[T, Any], T]:
    return lambda self, other: FUNCTIONS[name](other, self)


def _make_comparison(name: str) -> Callable[[Any, Any], Any]:
    def compare_operands(self: Any, other: Any) -> Any:
        if other is None or issubclass(type(other), str):  # `isinstance` would inspect a proxy
            return NotImplemented
        return FUNCTIONS[name](self, other)

    return compare_operands


def is_boolean(value: Any) -> bool:
    """Whether `value` is a bool, or any library's array of them."""
    if isinstance(value, Operators):
        return value._is_boolean()
    return isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")


def _call_logical_op(name: str, *operands: Any) -> Any:
    for operand in operands:
        if not is_boolean(operand):
            raise DTypeError(
                f"&, | and ~ take booleans, not {format_short_repr(operand)}: compare it first"
            )
    return FUNCTIONS[name](*operands)


class Operators:
    """A base class that implements each operator by calling the op of that name."""

    __slots__ = ()

    def _is_boolean(self) -> bool:
        raise NotImplementedError

    __add__, __radd__ = _make_operator("add"), _make_reflected_operator("add")
    __sub__, __rsub__ = _make_operator("sub"), _make_reflected_operator("sub")
    __mul__, __rmul__ = _make_operator("mul"), _make_reflected_operator("mul")
    __truediv__, __rtruediv__ = _make_operator("div"), _make_reflected_operator("div")
    __matmul__, __rmatmul__ = _make_operator("matmul"), _make_reflected_operator("matmul")
    __eq__, __ne__ = _make_comparison("equal"), _make_comparison("not_equal")
    __lt__, __le__ = _make_comparison("less"), _make_comparison("less_equal")
    __gt__, __ge__ = _make_comparison("greater"), _make_comparison("greater_equal")
    __hash__ = object.__hash__

    def __pow__(self, exponent: float) -> Self:
        result: Self = FUNCTIONS["pow"](self, exponent)
        return result

    def __neg__(self) -> Self:
        result: Self = FUNCTIONS["neg"](self)
        return result

    def __abs__(self) -> Self:
        result: Self = FUNCTIONS["abs"](self)
        return result

    def __and__(self, other: Any) -> Any:
        return _call_logical_op("minimum", self, other)

    def __or__(self, other: Any) -> Any:
        return _call_logical_op("maximum", self, other)

    def __invert__(self) -> Any:
        return _call_logical_op("logical_not", self)

    __rand__, __ror__ = __and__, __or__
