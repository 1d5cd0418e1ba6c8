"""One thing to test, for whichever ops and dtypes it applies to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from phloem._base.dtypes import DType, is_float
from phloem._schema.op import Kind, Op
from phloem.conformance._trial import Trial

Size: TypeAlias = Literal["small", "large", "exhaustive", "huge"]


@dataclass(frozen=True)
class Check:
    """With an op and a dtype that a backend claims, a check makes a case."""

    name: str
    run: Callable[[Trial], None]
    applies: Callable[[Op, DType], bool] = lambda op, dtype: is_float(dtype)
    reach: Literal["claims", "ops", "kinds"] = "kinds"
    """What the default run takes it through: every claim, every op, or every kind of signature."""
    size: Size = "small"
    """The last two are left to the full run, in which a huge one still has only its `reach`."""
    on_buffers: bool = False
    """Whether it is about how arrays lie in memory, and so does not apply to lazy ones."""


def on_elements(op: Op, dtype: DType) -> bool:
    return is_float(dtype) and op.elementwise


def on_rows(op: Op, dtype: DType) -> bool:
    return is_float(dtype) and op.kind is Kind.ROWS


def on_formulas(op: Op, dtype: DType) -> bool:
    return is_float(dtype) and not op.structured


def on_structured(op: Op, dtype: DType) -> bool:
    return is_float(dtype) and op.structured
