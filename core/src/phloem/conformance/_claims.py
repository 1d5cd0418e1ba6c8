"""What a backend can run: with a kernel of its own, or by an op's decomposition."""

from typing import Any

import numpy as np

from phloem._backends.interface import Backend
from phloem._backends.selection import SCOPE, use
from phloem._base.dtypes import DType
from phloem._base.errors import DeclinedError, ParameterError
from phloem._device.location import LazyLocation
from phloem._dispatch.decomposition import plan_decomposition
from phloem._dispatch.dispatcher import get_route
from phloem._dispatch.op_functions import select_output
from phloem._schema.op import FIXED_DTYPES, Op
from phloem.conformance._lazy import find_lazy_location
from phloem.conformance._problems import list_variants
from phloem.conformance._sampling import list_samples
from phloem.conformance._trial import pack_operands


def can_run(backend: Backend, op: Op, dtype: DType) -> bool:
    """Whether `backend` alone runs `op` for `dtype`, with a kernel or by the op's decomposition.

    Parameters
    ----------
    backend
        An available backend. For one that is not registered, no device is needed: the answer
        follows from its claims to the steps of the decomposition.
    op
        A structured op's decomposition is tried on its first sample.
    dtype
        The dtype that the call works in.
    """
    if backend.has_kernel(op, dtype):
        return True
    if op.decomposition is None:
        return False
    if not op.structured:
        return all(backend.has_kernel(select_output(op, i), dtype) for i in range(len(op.outputs)))
    first_output = split_outputs(op)[0]
    if not list_samples(first_output):
        return False
    if backend not in SCOPE.get().get_registry().backends.values():
        plan, operands, *_ = _check_example(first_output, dtype, None)
        steps = plan_decomposition(operands, plan.options, plan.placement.call)
        return all(backend.has_kernel(step.call.op, step.call.dtype) for step in steps)
    try:
        _plan_example(backend, first_output, dtype)
    except DeclinedError:
        return False
    return True


def check_settings(backend: Backend, op: Op, dtype: DType) -> None:
    """Raise the `ParameterError` of a bad setting, such as a thread count, ahead of the cases."""
    try:
        _plan_example(backend, op, dtype)
    except ParameterError:
        raise
    except Exception:  # the cases report it
        return


def split_outputs(op: Op) -> list[Op]:
    """An op for each output, which calls `op` whole. Every check of one output applies to it."""
    if len(op.outputs) == 1:
        return [op]
    return [_get_output_view(op, index) for index in range(len(op.outputs))]


def _get_output_view(op: Op, index: int) -> Op:
    key = ("conformance", index)
    if key not in op.derived_ops:

        def make_form(function: Any) -> Any:
            def call_whole_op(*args: Any, out: Any = None, **kwargs: Any) -> Any:
                results = op.function(*args, **kwargs)
                if out is not None:
                    results = function(
                        *args, **kwargs, out=(*results[:index], out, *results[index + 1 :])
                    )
                return results[index]

            return call_whole_op

        view = select_output(op, index)
        view.function = make_form(op.function)
        vars(view.function).update(plain=make_form(vars(op.function)["plain"]))
        op.derived_ops[key] = view
    return op.derived_ops[key]


def _plan_example(backend: Backend, op: Op, dtype: DType) -> None:
    """Plan, but do not run, a small call of `op` on `backend`."""
    lazy = find_lazy_location(backend)
    with use(backend.name):
        _check_example(op, dtype, lazy)


def _check_example(op: Op, dtype: DType, lazy: LazyLocation | None) -> Any:
    shapes: Any = [(2, 2)] * len(op.operands)
    parameters = {"axis": -1, "keepdims": True}
    if op.structured:
        shapes, parameters = list_samples(op)[0].shapes, list_samples(op)[0].parameters
    else:
        parameters |= list_variants(op)[0]
    operands = []
    for (name, role), shape in zip(op.slots(len(shapes)), shapes, strict=True):
        if shape is None:
            operands.append(op.defaults[name])
        else:
            array = np.broadcast_to(np.zeros((), FIXED_DTYPES.get(role, dtype)), shape)
            array = array.copy() if op.accumulates else array  # it writes to an operand
            operands.append(lazy.embed(array) if lazy else array)
    arguments = (
        *pack_operands(op, operands),
        *(parameters[name] for name in op.scalars + op.options),
    )
    return get_route(getattr(op, "parent", op)).check_call(arguments, None, False)
