"""For which calls a trace holds: the signatures of the arguments, and the captured variables."""

import builtins
import enum
import operator
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter, is_
from types import BuiltinFunctionType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from phloem._dispatch.arguments import as_number, as_operand
from phloem._dispatch.foreign import share_array
from phloem._graph.bytecode import is_library_module, list_literals, summarize_code
from phloem._schema.op import Op
from phloem._tensor.tensor import Tensor

_PURE_CALLABLES = {
    id(value): value
    for value in (
        abs, all, any, bool, callable, dict, divmod, enumerate, float, getattr, hasattr, int,
        isinstance, len, list, max, min, pow, range, reversed, round, str, sum, tuple, zip,
        np.ndarray, Tensor,
    )
}  # fmt: skip
_TYPE_READERS = (type, id, operator.is_, operator.is_not)
_IMMUTABLE_TYPES = (bool, int, float, str, type(None), np.generic, np.dtype)
_NON_ARRAY_TYPES = (*_IMMUTABLE_TYPES, type, tuple)
_LIBRARY_MODULES = ("builtins", "numpy", "ml_dtypes")


def is_constant(value: Any) -> bool:
    """Whether `value` can never change, nor give another result for the same call."""
    kind: Any = type(value)
    if kind is tuple:
        return all(map(is_constant, value))
    if kind is FunctionType:  # `functools.wraps` would copy an op's attributes
        return isinstance(getattr(value, "op", None), Op) and not hasattr(value, "__wrapped__")
    if kind is np.ufunc:
        return not value.__name__.endswith("(vectorized)")  # `np.frompyfunc` calls Python
    if kind is BuiltinFunctionType and value.__module__ in ("math", "_operator"):
        return value not in _TYPE_READERS
    if kind is type and _is_library_class(value) and issubclass(value, np.generic | Exception):
        return True
    if issubclass(kind, enum.Enum | enum.EnumType):
        return _is_simple_enum(value if issubclass(kind, type) else kind)
    is_immutable = issubclass(kind, _IMMUTABLE_TYPES) and not issubclass(kind, np.void)
    return (is_immutable and _is_library_class(kind)) or id(value) in _PURE_CALLABLES


def _is_library_class(kind: type) -> bool:
    """A subclass that is defined elsewhere may have state or methods."""
    return kind.__module__.partition(".")[0] in _LIBRARY_MODULES


def _is_simple_enum(kind: Any) -> bool:
    """Whether an enumeration has constant values and no code of its own."""
    return all(is_constant(member.value) for member in kind) and not any(
        getattr(getattr(attribute, "fget", attribute), "__module__", "enum") != "enum"
        for base in kind.__mro__
        if base.__module__ not in ("enum", "builtins")
        for attribute in vars(base).values()
        if isinstance(attribute, FunctionType | property | classmethod | staticmethod)
    )


def is_number(value: Any) -> bool:
    """Whether `value` is a number whose only properties are its type and its value."""
    kind: Any = type(value)
    return kind is not bool and _is_library_class(kind) and as_number(value) is not None


def is_array(value: Any) -> bool:
    """Whether ops take `value` as an array. A tuple is taken as a constant or a container."""
    kind: Any = type(value)
    if kind is np.ndarray or kind is Tensor or kind is list:
        return True
    if issubclass(kind, _NON_ARRAY_TYPES):
        return False
    if hasattr(kind, "__array__") or hasattr(kind, "__dlpack__"):
        return True
    return share_array(value) is not None


def get_value_signature(value: Any) -> Hashable:
    """A key that two constants share only if nothing but `is` tells them apart."""
    kind: Any = type(value)
    if kind is tuple:
        return tuple(map(get_value_signature, value))
    if kind is float:
        return kind, value.hex()
    return kind, value.tobytes() if issubclass(kind, np.generic) else value


def get_type_signature(value: Any) -> Hashable:
    """What two arguments must share for one trace to serve both, unless it has further guards."""
    kind: Any = type(value)
    if kind is Tensor or kind is np.ndarray:
        return kind, value.dtype, len(value.shape)
    if kind is int or kind is list or value is None:
        return kind, None  # alone, `int` would equal a dtype
    try:
        if hasattr(kind, "__array__"):
            return kind, value.dtype, len(value.shape)
    except AttributeError:
        pass
    if is_number(value):
        return kind, None
    if is_constant(value):
        return get_value_signature(value)
    if is_array(value):
        operand: Any = as_operand(value)
        return kind, operand.dtype, len(operand.shape)
    return kind, None


class Inlined:
    """A callable that, in a trace, only calls `_function`."""

    _function: Callable[..., Any]


def _is_function(value: Any) -> bool:
    """Whether the code of `value` is the user's. Other code is monitored when it runs."""
    if type(value) is FunctionType:
        return not is_library_module(value.__globals__)
    return issubclass(type(value), Inlined)


class _Variables:
    """A dict of variables as attributes, which `attrgetter` reads in one call."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables

    def __getattr__(self, name: str) -> Any:
        return getattr(builtins, name)


class Captures:
    """The variables that a function and the functions that it calls read, as they are now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.literals: dict[int, Any] = {}
        """The constants in their code, by `id`."""
        self.reads_types = self.compares_identity = self.writes_arrays = False
        """As in `CodeSummary`, for any of that code."""
        self._owners = SimpleNamespace()
        self._watched: dict[str, Any] = {}
        """The value at each path from `_owners`."""
        self._visited: set[Any] = set()
        self.is_complete = self._visit_value(function)
        """Whether nothing else affects the function. A dict or an array among them could."""
        # `attrgetter` gives a tuple only for several paths.
        paths = [*self._watched] * (2 if len(self._watched) == 1 else 1) or ["__class__"] * 2
        self._read_values = attrgetter(*paths)
        self._values = tuple([self._watched.get(path, SimpleNamespace) for path in paths])
        self._has_only_code = all(type(value) in (FunctionType, CodeType) for value in self._values)

    def is_current(self) -> bool:
        """Whether every variable still has the value that it had."""
        try:
            values = self._read_values(self._owners)
            if self._has_only_code:  # which `==` compares well enough, and twice as fast
                return values == self._values
            return all(map(is_, values, self._values))
        except Exception:  # a variable was deleted, or is now an array
            return False

    def has_object(self, value: Any) -> bool:
        """Whether the function can reach this very object other than as an argument."""
        return id(value) in self.literals or any(
            value is item
            for watched in self._values
            for item in (watched if type(watched) is tuple else (watched,))
        )

    def add_code(self, codes: Iterable[CodeType]) -> None:
        """Take note of what code that the function runs can do."""
        for summary in map(summarize_code, codes):
            self.reads_types |= summary.reads_types
            self.compares_identity |= summary.compares_identity
            self.writes_arrays |= summary.writes_arrays

    def _visit_value(self, value: Any) -> bool:
        if is_constant(value):
            return True
        if not _is_function(value):
            self.reads_types |= any(value is reader for reader in _TYPE_READERS)
            return False
        if value in self._visited:
            return True
        self._visited.add(value)
        is_inlined = isinstance(value, Inlined)
        names = [name for name in vars(value) if not (is_inlined and name.startswith("_"))]
        is_complete = self._watch_paths(value, names)  # which it may read through a local name
        if is_inlined:
            return self._visit_value(value._function) and is_complete
        return self._visit_function(value) and is_complete

    def _visit_function(self, function: FunctionType) -> bool:
        code, keyword_defaults = function.__code__, function.__kwdefaults__ or {}
        parts = ("__code__", "__defaults__", "__kwdefaults__")
        self._store_values(function, {p: v for p in parts if (v := getattr(function, p))})
        self.add_code([code])
        self.literals.update({id(constant): constant for constant in list_literals(code)})
        module = _Variables(function.__globals__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        paths: dict[Any, list[str]] = {_Variables(keyword_defaults): list(keyword_defaults)}
        summary = summarize_code(code)
        for opname, path in summary.reads:
            name, dot, attributes = path.partition(".")
            if opname == "LOAD_GLOBAL":
                paths.setdefault(module, []).append(path)
            elif name in cells:
                paths.setdefault(name, []).append(f"cell_contents{dot}{attributes}")
        checks = [self._watch_paths(cells.get(key, key), items) for key, items in paths.items()]
        checks += map(self._visit_value, function.__defaults__ or ())
        return all(checks) and not summary.has_side_effects

    def _watch_paths(self, owner: Any, paths: list[str]) -> bool:
        values, is_complete = {}, True
        for path in paths:
            try:
                value = attrgetter(path)(owner)
            except Exception:  # the function may never get there, and if it does, it raises
                is_complete = False
                continue
            is_complete &= self._visit_value(value)
            if _is_function(value) or is_constant(value):  # an array must not be kept alive
                values[path] = value
        self._store_values(owner, values)
        return is_complete

    def _store_values(self, owner: Any, values: dict[str, Any]) -> None:
        """Have `is_current` compare the value at each of these paths from `owner`."""
        name = f"_{len(vars(self._owners))}"
        setattr(self._owners, name, owner)
        self._watched |= {f"{name}.{path}": value for path, value in values.items()}
