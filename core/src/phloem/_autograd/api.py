"""`value_and_grad`: from a user's arrays to Tensors that a tape tracks, and back."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from phloem._autograd.backward import run_backward
from phloem._autograd.grad_buffer import GradientView
from phloem._autograd.tape import Tape, is_tracked
from phloem._base.dtypes import is_float
from phloem._base.errors import DTypeError, GradientError, ShapeError, format_short_repr
from phloem._device.host import HOST
from phloem._dispatch.arguments import as_number, as_operand
from phloem._dispatch.creation import tensor, zeros
from phloem._dispatch.operands import ArrayOperand, NumberOperand, TensorOperand
from phloem._tensor.storage import Storage
from phloem._tensor.tensor import Tensor


def value_and_grad(function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `function`'s value, and its gradient for the first argument.

    Parameters
    ----------
    function : callable
        Its first argument is a float array, or nested lists, tuples and dicts of them. It gets a
        copy of each as a Tensor, and returns a result with one element.

    Returns
    -------
    callable
        It takes `function`'s arguments and returns `(value, gradients)`. The gradients have the
        structure of the first argument, and each has the kind, shape and dtype of its array.

    Raises
    ------
    DTypeError
        If `function` is not callable. From the returned function: if an array in the first
        argument is not a float, or the result is not an array.
    ShapeError
        From the returned function, if the result does not have exactly one element.
    GradientError
        From the returned function, if a gradient would be lost or an op has none.

    Examples
    --------
    >>> ph.value_and_grad(lambda x: ph.sum(x * x))([1.0, 2.0])
    (array(5.), array([2., 4.]))
    """
    if not callable(function):
        raise DTypeError(
            f"value_and_grad: `function` must be callable, not {format_short_repr(function)}"
        )

    @functools.wraps(function)
    def compute_value_and_grad(argument: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        tape = Tape()
        leaves: list[tuple[ArrayOperand, GradientView]] = []

        def track_leaf(array: Any) -> Tensor:
            copy = tensor(array)
            leaves.append((_get_prototype(array, copy), tape.track_tensor(copy)))
            return copy

        try:
            value = _check_result(function(_map_tree(track_leaf, argument), *args, **kwargs))
            if is_tracked(value):  # `track_tensor` raises if an outer call tracks it
                seed = tensor(1, value.dtype, value._get_location().name)
                tape.track_tensor(value).add(seed.reshape(value.shape) if value.ndim else seed)
        finally:
            nodes = tape.stop_recording()
        run_backward(nodes)

        returned: set[Storage] = set()
        gradients = iter(
            [
                _wrap_like(prototype, _take_gradient(prototype, slot, returned))
                for prototype, slot in leaves
            ]
        )
        prototype = max((leaf[0] for leaf in leaves), key=lambda leaf: leaf.rank, default=None)
        result = _wrap_like(prototype, value) if prototype else value
        return result, _map_tree(lambda _: next(gradients), argument)

    return compute_value_and_grad


def _map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each array. A list of numbers is one array."""
    if isinstance(tree, Mapping):
        return {key: _map_tree(function, value) for key, value in tree.items()}
    if not isinstance(tree, list | tuple) or (isinstance(tree, list) and _holds_numbers(tree)):
        return function(tree)
    items = [_map_tree(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _holds_numbers(tree: Any) -> bool:
    if isinstance(tree, list):
        return bool(tree) and all(map(_holds_numbers, tree))
    return as_number(tree) is not None


def _get_prototype(array: Any, copy: Tensor) -> ArrayOperand:
    """Return the operand whose kind of array the gradient for `array` takes."""
    if not is_float(copy.dtype):
        raise DTypeError(
            f"value_and_grad: {format_short_repr(array)} in the first argument has dtype "
            f"{copy.dtype}, which has no gradient: pass floats, and other data as later arguments"
        )
    if copy._storage.interceptor:
        raise GradientError("value_and_grad cannot be nested: there are no second derivatives")
    operand = as_operand(array)
    return operand if isinstance(operand, ArrayOperand) else NumberOperand(np.array(operand), HOST)


def _check_result(value: Any) -> Tensor:
    if value is None or isinstance(value, tuple | list | dict) or type(value) in (int, float):
        raise DTypeError(
            f"value_and_grad: `function` returned the {type(value).__name__} "
            f"{format_short_repr(value)}: return an op's result unconverted"
        )
    result = value if isinstance(value, Tensor) else tensor(value)
    if result.size != 1:
        raise ShapeError(
            f"value_and_grad: `function` returned shape {result.shape}: reduce it to one number"
        )
    return result


def _take_gradient(prototype: ArrayOperand, slot: GradientView, returned: set[Storage]) -> Tensor:
    """Return a leaf's gradient in a dense storage that is not among `returned`."""
    gradient, layout = slot.take(), slot.layout
    if gradient is None:
        return zeros(layout.shape, slot.buffer.dtype, prototype.locations[-1].name)
    storage = gradient._storage
    is_dense = storage.size == gradient.size and gradient._get_layout().matches(layout)
    if storage in returned or not is_dense:
        return tensor(gradient)
    returned.add(storage)
    return gradient


def _wrap_like(prototype: ArrayOperand, result: Tensor) -> Any:
    if isinstance(prototype, TensorOperand):
        return result
    location = result._get_location()
    return prototype.wrap_result(location, result._read(location))
