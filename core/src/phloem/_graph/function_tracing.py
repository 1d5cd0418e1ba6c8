"""Runs a user's function on proxies, and checks that it could not tell them from its arguments."""

from collections.abc import Callable, Collection, Container
from contextlib import nullcontext
from typing import Any

from phloem._graph.bytecode import call_traced_function, record_executed_code
from phloem._graph.guards import Captures, is_array, is_number
from phloem._graph.inference import UntraceableError
from phloem._graph.tracer import Tracer


def trace_function(
    function: Callable[..., Any],
    tracer: Tracer,
    keywords: Collection[str],
    captures: Captures,
    guarded: Container[int],
    is_pure: bool,
) -> Any:
    """Call `function` with proxies for `tracer.arguments`, and give what it returns.

    Parameters
    ----------
    keywords
        The names of the last arguments.
    guarded
        The positions of the numbers that `function` gets as they are.
    is_pure
        Whether `captures` and the arguments are all that affects `function`. If not, its code is
        monitored as it runs, and it gets every number as it is, so that it is never restarted.

    Raises
    ------
    UntraceableError
        If the graph could differ from the plain function.
    ValueNeeded
        If `function` needs the value of a number that is not among `guarded`.
    """
    _check_code(captures, is_pure)
    arguments = _make_proxies(tracer, captures, guarded if is_pure else None)
    count = len(arguments) - len(keywords)
    kwargs = dict(zip(keywords, arguments[count:], strict=True))
    executed: Collection[Any] = ()
    try:
        with nullcontext(executed) if is_pure else record_executed_code() as executed:
            result = call_traced_function(function, arguments[:count], kwargs)
    finally:  # a wrong branch may also have raised
        captures.add_code(executed)
        _check_code(captures, is_pure)
    if not tracer.is_faithful:
        raise UntraceableError("the function caught an error that only a proxy raises")
    if captures.writes_arrays and any(map(is_array, tracer.inputs[len(arguments) :])):
        raise UntraceableError("the function may write to an array that a kernel reads later")
    return result


def _check_code(captures: Captures, is_pure: bool) -> None:
    """A pure function can reach no array but its arguments, so its proxies answer `is` rightly."""
    if captures.reads_types or (captures.compares_identity and not is_pure):
        raise UntraceableError("the function could see that an argument is a proxy")


def _make_proxies(tracer: Tracer, captures: Captures, guarded: Container[int] | None) -> list[Any]:
    """What the function gets for each argument. If `guarded` is None, no number has a proxy."""
    proxies: dict[int, Any] = {}
    arguments = []
    for position, value in enumerate(tracer.arguments):
        key = id(value) if captures.compares_identity else position
        if key not in proxies:
            proxies[key] = value
            if is_array(value):
                proxies[key] = tracer.add_array(position)
            elif is_number(value) and guarded is not None and position not in guarded:
                is_known_object = captures.compares_identity and captures.has_object(value)
                proxies[key] = value if is_known_object else tracer.add_number(position)
        arguments.append(proxies[key])
    return arguments
