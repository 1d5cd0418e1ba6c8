"""`fuse`: a Python function of ops, as one op.

Pickles name `phloem._fuse.Fused`, so that class must not move.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from phloem._base.errors import (
    DTypeError,
    FusionError,
    ParameterError,
    format_short_repr,
)
from phloem._graph.call_cache import CallCache
from phloem._graph.guards import Inlined, is_constant
from phloem._graph.kernel import ShapeConflictError
from phloem._graph.program import Program


class Fused(Inlined):
    """What `fuse` returns. It is called like the function, and also takes `out`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._cache = CallCache(function)
        if "out" in self._cache.parameters and not is_constant(function):
            raise ParameterError(
                "fuse: `function` has a parameter `out`, which is reserved for results: rename it"
            )

    def __repr__(self) -> str:
        return f"<fused {self._cache.name}>"

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        function, arguments = self._cache.resolve_call(args, kwargs)
        try:
            return function(*arguments, out=out)
        except ShapeConflictError:
            function, arguments = self._cache.resolve_conflict(args, kwargs)
        return function(*arguments, out=out)

    def plain(self, /, *args: Any, out: Any, **kwargs: Any) -> Any:
        """The call, raising `LocationError` rather than copy or allocate an array."""
        function, arguments = self._cache.resolve_call(args, kwargs, True)
        try:
            return function.plain(*arguments, out=out)
        except ShapeConflictError:
            function, arguments = self._cache.resolve_conflict(args, kwargs)
        return function.plain(*arguments, out=out)

    def pointwise(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The call, overwriting its first argument `x`."""
        function, arguments = self._cache.resolve_call((x, *args), kwargs)
        try:
            return function(*arguments, out=x)
        except ShapeConflictError:
            function, arguments = self._cache.resolve_conflict((x, *args), kwargs)
        return function(*arguments, out=x)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        target: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            target = getattr(target, part, None)
        return name if target is self else (Fused, (self._function,))

    def resolve_last_op(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, plain: bool
    ) -> tuple[Any, Sequence[Any], Any]:
        """The last op that a call runs, its arguments and its `out`. Earlier steps are run."""
        program, inputs = self._cache.resolve_program(args, kwargs)
        call = program.bind_last_op(inputs, out, plain) if type(program) is Program else None
        if call is None:
            raise FusionError(
                f"explain: {self!r} does not end in a kernel for these arguments: use `ph.trace`"
            )
        return call


def fuse(function: Callable[..., Any]) -> Fused:
    """Turn a function of elementwise and row ops into one op, which makes one pass over memory.

    Parameters
    ----------
    function
        Takes arrays and numbers, and returns an array or a tuple of arrays.

    Returns
    -------
    Fused
        Gives the result of `function`, apart from fewer roundings, or raises `FusionError`. Like
        any other op it has `out=`, `.plain`, `.pointwise` and a gradient.

    Raises
    ------
    DTypeError
        If `function` is not callable.
    ParameterError
        If `function` has a parameter named `out`.

    Examples
    --------
    >>> masked = ph.fuse(lambda x, scale, mask: ph.softmax(x * scale + mask))
    >>> masked([[1.0, 1.0, 5.0]], 0.125, [0, 0, -np.inf])
    array([[0.5, 0.5, 0. ]])
    """
    if not callable(function):
        raise DTypeError(f"fuse: `function` must be callable, got {format_short_repr(function)}")
    return Fused(function)
