"""What a traced function gets in place of arrays and numbers."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from phloem._dispatch.interceptor import Interceptor, Proxy
from phloem._graph.bytecode import is_traced_frame
from phloem._schema.function_table import FUNCTIONS
from phloem._schema.op import Op
from phloem._tensor.operators import UFUNCS
from phloem._tensor.tensor import Tensor

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "matmul": "matmul"}
_LOGICAL = {"and": "minimum", "or": "maximum"}
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
_OTHER_OPERATORS = {"pow": "pow", "neg": "neg", "abs": "abs", "invert": "logical_not"}
"""Each table maps the name of a special method to the name of its op."""
_OPERATORS_BY_OP = {
    op_name: getattr(operator, f"__{name}__")
    for name, op_name in (_ARITHMETIC | _LOGICAL | _COMPARISONS).items()
}
_OPS_BY_UFUNC = UFUNCS | {np.bitwise_and: "minimum", np.bitwise_or: "maximum"}
_NO_VALUES = "an array has no values inside `ph.fuse`: use operators and phloem's ops"
_UNSUPPORTED = {
    "bool": "a fused function cannot branch on an array's value: use `ph.where`",
    "rpow": "`ph.fuse` does not support an array as an exponent: use `ph.exp(x * math.log(base))`",
    "getitem setitem iter": "`ph.fuse` does not support indexing: index the array outside it",
    "len": "`ph.fuse` does not support `len(x)`: use `x.shape[0]`",
    "array array_function float int index round": _NO_VALUES,
    "floordiv rfloordiv mod rmod xor rxor": "`ph.fuse` does not support the operators //, % and ^",
    "iadd isub imul itruediv ipow iand ior": (
        "`ph.fuse` does not support in-place updates: write `x = x + y` for `x += y`"
    ),
}
_SAFE_CLASSES = (np.ndarray, Tensor, list)
"""What a proxy may claim as its `__class__`. PyTorch's C++ would act on such a claim and crash."""
_METADATA = ("shape", "ndim", "dtype")
_get_slot = object.__getattribute__


class CallRecorder(Interceptor, Protocol):
    """The tracer, as its proxies see it. `Tracer` describes each member."""

    inputs: list[Any]

    def record_call(self, op: Op, arguments: Sequence[Any], operator: Any = None) -> Any: ...
    def reject_call(self, message: str) -> NoReturn: ...
    def abandon_trace(self) -> NoReturn: ...
    def get_example(self, index: int) -> Any: ...
    def read_attribute(self, index: int, name: str) -> Any: ...


class ValueNeeded(BaseException):
    """The function needs the value of a number argument: `args` are its tracer and its position.

    It is not an `Exception`, so that the function does not catch it by accident.
    """


class NumberProxy:
    """A number argument, for as long as it is only passed to ops."""

    __slots__ = ("_index", "_position", "_tracer")

    def __init__(self, tracer: CallRecorder, index: int, position: int) -> None:
        self._tracer, self._index, self._position = tracer, index, position

    def _request_value(self, *others: Any) -> Any:
        if others and type(others[0]) is ArrayProxy:
            return NotImplemented  # which passes the operator to the array
        raise ValueNeeded(self._tracer, self._position)

    def _compare_number(self, other: Any) -> Any:
        # NumPy converts its scalar to a 0-d array before a comparison with a Tensor.
        is_numpy = isinstance(self._tracer.inputs[self._position], np.generic)
        return self._request_value() if is_numpy else self._request_value(other)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_index", "_position", "_tracer", "_request_value"):
            return _get_slot(self, name)
        raise ValueNeeded(self._tracer, self._position)


for _name in {*vars(int), *vars(float), "__array__", "__str__"}:
    if _name.startswith("__") and _name not in ("__new__", "__getattribute__", "__doc__"):
        _method = (
            NumberProxy._compare_number
            if _name[2:-2] in _COMPARISONS
            else NumberProxy._request_value
        )
        setattr(NumberProxy, _name, _method)


class ArrayProxy(Proxy):
    """An array with no values: an argument, or the result of an op."""

    __slots__ = ("_index", "_interceptor")
    _interceptor: CallRecorder

    def __init__(self, tracer: CallRecorder, index: int) -> None:
        self._interceptor, self._index = tracer, index

    def __getattribute__(self, name: str) -> Any:
        """Have exactly the attributes that the array would, or stop the trace."""
        if name in ("_index", "_interceptor", "_is_boolean"):
            return _get_slot(self, name)
        tracer: CallRecorder = _get_slot(self, "_interceptor")
        caller = sys._getframe(1)
        if not is_traced_frame(caller):
            return (
                tracer.read_attribute(self._index, name)
                if name in _METADATA
                else _get_slot(self, name)
            )
        example = tracer.get_example(self._index)
        is_probe = not {"hasattr", "getattr"}.isdisjoint(caller.f_code.co_names)
        if name in _METADATA and (hasattr(example, name) or not is_probe):  # a list has none
            return tracer.read_attribute(self._index, name)
        if name == "__class__":
            python_type = example if isinstance(example, type) else type(example)
            if python_type not in _SAFE_CLASSES:
                tracer.abandon_trace()
            return python_type
        if not hasattr(example, name):
            raise AttributeError(f"this array has no attribute {name!r}")
        if name in vars(ArrayProxy):
            return _get_slot(self, name)
        if is_probe:
            tracer.abandon_trace()
        return tracer.reject_call(
            f"`ph.fuse` does not support `.{name}`: use phloem's ops, and read only an array's "
            "`shape`, `ndim` and `dtype`"
        )

    def _is_boolean(self) -> bool:
        return bool(self.dtype == np.bool_)

    def __repr__(self) -> str:
        if is_traced_frame(sys._getframe(1)):  # so that `print(x)` shows the real array
            self._interceptor.abandon_trace()
        return "<an array in ph.fuse>"

    def __hash__(self) -> int:
        if is_traced_frame(sys._getframe(1)):  # a dict could have the real array as a key
            self._interceptor.abandon_trace()
        return id(self)

    def __pos__(self) -> "ArrayProxy":
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc not in _OPS_BY_UFUNC or method != "__call__" or options:
            self._interceptor.reject_call(
                f"`ph.fuse` does not support `numpy.{ufunc.__name__}`: use phloem's ops"
            )
        name = _OPS_BY_UFUNC[ufunc]
        return self._interceptor.record_call(FUNCTIONS[name].op, inputs, _OPERATORS_BY_OP[name])

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented  # so that `torch_tensor * proxy` reaches `__rmul__`


def _make_operator(name: str, op_name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def apply_operator(self: ArrayProxy, *others: Any) -> Any:
        if name in _COMPARISONS and (others[0] is None or type(others[0]) is str):
            return NotImplemented
        arguments = (*others, self) if is_reflected else (self, *others)
        return self._interceptor.record_call(FUNCTIONS[op_name].op, arguments, function)

    return apply_operator


def _make_rejection(message: str) -> Callable[..., NoReturn]:
    def reject_use(self: ArrayProxy, *args: Any, **kwargs: Any) -> NoReturn:
        self._interceptor.reject_call(message)

    return reject_use


for _name, _op_name in (_ARITHMETIC | _LOGICAL | _COMPARISONS | _OTHER_OPERATORS).items():
    setattr(ArrayProxy, f"__{_name}__", _make_operator(_name, _op_name))
for _name, _op_name in (_ARITHMETIC | _LOGICAL).items():
    setattr(ArrayProxy, f"__r{_name}__", _make_operator(_name, _op_name, is_reflected=True))
for _names, _message in _UNSUPPORTED.items():
    for _name in _names.split():
        setattr(ArrayProxy, f"__{_name}__", _make_rejection(_message))

PROXY_TYPES = frozenset({ArrayProxy, NumberProxy})
