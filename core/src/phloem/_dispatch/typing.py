"""What a type checker knows of the ops' functions."""

from collections.abc import Callable, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    overload,
)

import numpy as np
from numpy.typing import NDArray

from phloem._schema.op import Op
from phloem.formula import Value

if TYPE_CHECKING:
    from phloem._tensor.tensor import Tensor


class _Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


P = ParamSpec("P")
A = TypeVar("A", bound=_Shaped)
Lists = Sequence[Any]


class _Function(Protocol):
    op: Op

    def plain(self, *arguments: Any, out: A, **parameters: Any) -> A: ...


class Unary(_Function, Protocol[P]):
    """An op with one operand. The result is the kind of array that went in."""

    @overload
    def __call__(self, x: float, *args: P.args, **kwargs: P.kwargs) -> np.float64: ...
    @overload
    def __call__(self, x: A, *args: P.args, **kwargs: P.kwargs) -> A: ...
    @overload
    def __call__(self, x: Lists, *args: P.args, **kwargs: P.kwargs) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Any, *args: Any, out: A, **kwargs: Any) -> A: ...

    def pointwise(self, x: A, *args: P.args, **kwargs: P.kwargs) -> A: ...


class Binary(_Function, Protocol[P]):
    """An op with two operands. The result is a Tensor if either is."""

    @overload
    def __call__(self, x: Any, y: "Tensor", /, *args: P.args, **kwargs: P.kwargs) -> "Tensor": ...
    @overload
    def __call__(self, x: A, y: Any, /, *args: P.args, **kwargs: P.kwargs) -> A: ...
    @overload
    def __call__(self, x: Any, y: A, /, *args: P.args, **kwargs: P.kwargs) -> A: ...
    @overload
    def __call__(self, x: Any, y: Any, /, *args: Any, out: A, **kwargs: Any) -> A: ...
    @overload
    def __call__(self, x: Any, y: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def pointwise(self, x: Any, y: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class General(_Function, Protocol):
    """Any other op. The result is a Tensor if an operand is, or else like the first operand."""

    @overload
    def __call__(self, *args: Any, out: A, **kwargs: Any) -> A: ...
    @overload
    def __call__(self, x: Any, y: "Tensor", /, *args: Any, **kwargs: Any) -> "Tensor": ...
    @overload
    def __call__(self, x: A, /, *args: Any, **kwargs: Any) -> A: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def pointwise(self, *args: Any, **kwargs: Any) -> Any: ...


Definer: TypeAlias = Callable[[Callable[..., Any]], General]


class Declarer(Protocol):
    """The decorator that `declare` returns."""

    @overload
    def __call__(self, body: Callable[Concatenate[Value, Value, P], Value]) -> Binary[P]: ...
    @overload
    def __call__(self, body: Callable[Concatenate[Value, P], Value]) -> Unary[P]: ...
