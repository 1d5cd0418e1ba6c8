"""The op of each kernel, and the bound on the memory that such ops keep."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from phloem._base.bounded_cache import BoundedCache
from phloem._dispatch.op_functions import make_forms
from phloem._graph.gradient import make_backward_rule
from phloem._graph.kernel import Kernel
from phloem._schema.op import Accuracy, Checked, Kind, Op
from phloem._schema.shape_rules import Shapes

_OP_BYTES, _STEP_BYTES = 256 << 10, 16 << 10
"""Estimates of the plans, formulas and machine code of one op."""
COMPILED_OPS: BoundedCache[Op, Op] = BoundedCache(128 << 20, on_evict=Op.clear_caches)
"""The ops that may hold compiled kernels. An evicted op still works: it compiles them again."""
_OPS: weakref.WeakValueDictionary[Kernel, Op] = weakref.WeakValueDictionary()


@dataclass(eq=False, repr=False, kw_only=True)
class FusedOp(Op):
    """An op whose formula is that of a kernel's steps."""

    kernel: Kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return get_fused_op, (self.kernel,)


def get_fused_op(kernel: Kernel) -> Op:
    """The one op of `kernel`, however many functions compile to it."""
    return _OPS.get(kernel) or _OPS.setdefault(kernel, _make_fused_op(kernel))


def _make_fused_op(kernel: Kernel) -> Op:
    names, roles = zip(*kernel.operands, strict=True)
    outputs = kernel.output_steps
    output_names = tuple(f"_y{index}" for index in range(len(outputs))) if outputs[1:] else ("y",)
    op = FusedOp(
        name=f"fuse({kernel.name})",  # so that a backend that knows ops by name is not misled
        family="fused",
        kind=Kind.ELEMENTWISE if all(step.op.elementwise for step in kernel.steps) else Kind.ROWS,
        operands=names,
        roles=roles,
        variadic=False,
        scalars=tuple(f"_{index}" for index in range(kernel.scalar_count)),
        checks={},
        options=(),
        outputs=output_names,
        defaults={},
        absent={},
        choices={},
        body=kernel.record_formula,
        rule=_check_shapes,
        exact=kernel.record_formula,
        # For any other accuracy a backend may compute in a wider dtype.
        accuracy=Accuracy.ROUNDED if kernel.needs_exact_dtype else Accuracy.CONDITIONED,
        result_dtype=lambda dtype, options: tuple(
            [dtype if step.is_float else np.dtype(bool) for step in outputs]
        ),
        fixed_dtypes=(kernel.result_dtype, kernel.working_dtype),
        # An operand that has the shape of a per-row output may be read by every row.
        in_place=not any(step.is_per_row for step in outputs),
        kernel=kernel,
    )
    op.function = make_forms(op)
    op.backward_rule = make_backward_rule(kernel, op.scalars, get_fused_op)
    return op


def _check_shapes(op: Op, shapes: Shapes, options: dict[str, Any]) -> Checked:
    """The shape rule. Every new plan starts here, so this is where an op is charged for."""
    assert isinstance(op, FusedOp)
    if op not in COMPILED_OPS:
        COMPILED_OPS.put(op, op, _OP_BYTES + _STEP_BYTES * len(op.kernel.steps))
    return op.kernel.infer_shapes(shapes)
