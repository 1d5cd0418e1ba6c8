"""How the dispatcher hands a call to a gradient tape or a tracer, without importing either."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from phloem._schema.op import Op
from phloem._tensor.tensor import Tensor


class CallRunner(Protocol):
    """The dispatcher, as an interceptor sees it. Neither method intercepts the call again."""

    op: Op

    def run_call(self, arguments: tuple[Any, ...], out: Any, plain: bool) -> Any:
        """Run the call and return its result."""

    def check_call(self, arguments: tuple[Any, ...], out: Any, plain: bool) -> Any:
        """Raise what the call would, write nothing, and return its `CheckedCall`."""


class Interceptor(Protocol):
    """Takes over each call on a `Proxy`, or on a Tensor whose storage has it as `interceptor`."""

    def intercept_call(
        self, route: CallRunner, arguments: tuple[Any, ...], out: Any, plain: bool
    ) -> Any:
        """The result of the call of `route.op`, which `route.run_call` would compute."""

    def intercept_copy(
        self, source: Any, target: Tensor | None, copy: Callable[[], Tensor]
    ) -> Tensor:
        """The result of `copy`, which copies `source` into `target`, or into a new Tensor."""


class Proxy:
    """An array with no values, whose calls all go to its interceptor."""

    __slots__ = ()
    _interceptor: Interceptor


def find_interceptor(values: Iterable[Any]) -> Interceptor | None:
    """The interceptor of any of `values`. A proxy's comes before a Tensor's."""
    interceptor: Interceptor | None = None
    for value in values:
        kind = type(value)
        if kind is Tensor:
            if not value._lazy_storage:
                interceptor = interceptor or value._shared_storage.interceptor
        elif Proxy in kind.__mro__:
            interceptor = value._interceptor
            break
    return interceptor
