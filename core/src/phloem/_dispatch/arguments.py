"""From whatever a user passes to operands, or to an error that names the parameter at fault."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phloem._base.dtypes import DType, is_float, result_dtype
from phloem._base.errors import (
    DTypeError,
    LocationError,
    ParameterError,
    PhloemError,
    ShapeError,
    format_short_repr,
)
from phloem._device.host import HOST
from phloem._device.location import Array, Location
from phloem._dispatch.foreign import NUMBER_TYPES, convert_array, share_array
from phloem._dispatch.operands import (
    ArrayOperand,
    ConvertedOperand,
    Fetched,
    Number,
    NumberOperand,
    Operand,
)
from phloem._schema.function_table import FUNCTIONS
from phloem._schema.op import FIXED_DTYPES, Op
from phloem._schema.shape_rules import elementwise_rule
from phloem._tensor.tensor import Tensor
from phloem.formula import Role


def gather_operands(op: Op, arguments: Sequence[Any]) -> list[Operand]:
    """The operands and scalars of a call. At least one is an array."""
    count = len(op.operands)
    values = _check_variadic(op, arguments[0]) if op.variadic else arguments[:count]
    slots = op.slots(len(values))
    operands: list[Any] = []
    for (name, _), value in zip(slots, values, strict=True):
        if value is None and name not in op.absent:
            raise DTypeError(f"`{name}` must be an array, got None")
        try:
            operands.append(as_operand(op.absent[name] if value is None else value))
        except PhloemError as error:
            error.add_context(f"`{name}[{len(operands)}]`" if op.variadic else f"`{name}`")
            raise
    only_value_arrays = op.takes_only_values and NUMBER_TYPES.isdisjoint(map(type, operands))
    for position, name in enumerate(op.scalars, count):
        value = arguments[position]
        operands.append(op.checks[name](value) if name in op.checks else as_scalar(name, value))
    if op.compares:
        operands = _make_comparable(operands)
    if only_value_arrays:
        return operands

    broadcasts = op.rule is elementwise_rule
    has_array = any(isinstance(operand, ArrayOperand) for operand in operands)
    for index, (name, role) in enumerate(slots):
        operand = operands[index]
        takes_number = name in op.defaults or (
            has_array and (broadcasts or role is Role.PER_CHANNEL)
        )
        if role in FIXED_DTYPES:
            operands[index] = _as_condition_or_indices(name, role, operand)
        elif not (isinstance(operand, ArrayOperand) or takes_number):
            array = number_as_array(operand, infer_dtype(op, operands))
            operands[index], has_array = NumberOperand(array, HOST), True
    return operands


def gather_targets(
    op: Op, arguments: Sequence[Any], operands: Sequence[Operand], out: Any, plain: bool
) -> tuple[Any, Sequence[ArrayOperand]]:
    """What a call writes to: as the caller knows it, and as an operand for each output."""
    if plain:
        if out is None:
            raise ParameterError("plain never allocates, so it needs an array as `out`")
        for (name, _), operand in zip(op.slots(len(operands)), operands, strict=False):
            if type(operand) is ConvertedOperand:
                raise LocationError(
                    f"plain would have to copy `{name}`, which is not an array: "
                    "pass one, or call the managed form"
                )
    elif out is None and op.accumulates:
        position = op.operands.index(op.overwrites)
        if type(operands[position]) not in (ConvertedOperand, NumberOperand):
            out = arguments[position]
    if out is None:
        return None, ()
    if len(op.outputs) > 1 and not (isinstance(out, tuple) and len(out) == len(op.outputs)):
        raise DTypeError(
            f"`out` must be a tuple of {len(op.outputs)} arrays, for {', '.join(op.outputs)}, "
            f"not {format_short_repr(out)}"
        )
    return out, [
        _as_target(op.get_out_name(index), value)
        for index, value in enumerate(op.unpack_results(out))
    ]


def _as_target(name: str, value: Any) -> ArrayOperand:
    try:
        target = share_array(value)
        if target is None:
            raise DTypeError(
                f"cannot write to the {type(value).__name__} {format_short_repr(value)}: "
                "pass an array or a Tensor"
            )
        target.check_writable()
    except PhloemError as error:
        error.add_context(f"`{name}`")
        raise
    return target


class _OffsetOperand(ArrayOperand):
    """One side of a comparison between uint64 and a signed type, which float64 would round.

    The values beyond the other side's range all compare alike, and the rest, less 1, fit in int64.
    """

    def __init__(self, source: ArrayOperand) -> None:
        self._source, self.rank, self.dtype = source, source.rank, np.dtype(np.int64)
        self.origin, self.shape, self.locations = source.origin, source.shape, source.locations

    def read_array(self, location: Location, fetched: Fetched) -> Array:
        array = self._source.read_array(location, fetched)
        clip, limit = ("maximum", -1) if array.dtype.kind == "i" else ("minimum", 2**63)
        # An unsigned 0 wraps around, and is cast to -1.
        return FUNCTIONS["sub"](FUNCTIONS[clip](array, limit), 1)

    def wrap_result(self, location: Location, result: Array) -> Any:
        return self._source.wrap_result(location, result)


def _make_comparable(operands: list[Any]) -> list[Operand]:
    """The two sides of a comparison, in a form in which one dtype orders them correctly."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, ArrayOperand)]
    kinds = "".join(dtype.kind for dtype in dtypes)
    if kinds in ("iu", "ui") and is_float(np.promote_types(*dtypes)):
        return list(map(_OffsetOperand, operands))
    if kinds in ("b", "i", "u"):
        limits = np.iinfo(np.int64 if kinds == "b" else dtypes[0].type)
        for index, operand in enumerate(operands):
            if type(operand) is int and not limits.min <= operand <= limits.max:
                operands[index] = math.inf if operand > 0 else -math.inf
    return operands


def infer_dtype(op: Op, operands: Sequence[Operand]) -> DType:
    """The dtype that a call's operands promote to."""
    kinds: list[Any] = [
        operand.dtype if isinstance(operand, ArrayOperand) else type(operand)
        for operand in operands
    ]
    return promote_kinds(op, kinds)


def promote_kinds(op: Op, kinds: list[Any]) -> DType:
    """`infer_dtype`, from each array's dtype and each number's type. It overwrites `kinds`.

    Conditions and indices do not take part.
    """
    if not op.takes_only_values:
        for index, role in enumerate(op.roles):
            if role in FIXED_DTYPES:
                kinds[index] = bool
    for name in op.unpromoted:
        kinds[op.operands.index(name)] = bool
    return result_dtype(op.keeps, *(dict.fromkeys(kinds) if op.variadic else kinds))


def _check_variadic(op: Op, arrays: Any) -> Sequence[Any]:
    name = op.operands[0]
    if not isinstance(arrays, list | tuple):
        raise DTypeError(f"{name} must be a list of arrays, not {format_short_repr(arrays)}")
    if not arrays:
        raise ShapeError(f"{name} is empty: pass at least one array")
    return arrays


def _as_condition_or_indices(name: str, role: Role, operand: Operand) -> ArrayOperand:
    if not isinstance(operand, ArrayOperand):
        if role is Role.CONDITION or type(operand) is int:
            return NumberOperand(number_as_array(operand, FIXED_DTYPES[role]), HOST)
        raise DTypeError(f"{name} must be integers, not {format_short_repr(operand)}")
    if role is Role.INDICES and operand.dtype.kind not in "iu" and 0 not in operand.shape:
        raise DTypeError(f"{name} must be integers, not {operand.dtype}: cast them")
    return operand


def as_operand(value: Any) -> Operand:
    """`value` as something to read."""
    kind = type(value)
    if kind is float or kind is int:
        return value  # type: ignore[no-any-return]
    if kind is list:
        return convert_array(value)
    if kind is Tensor:
        value._storage.check_written(value._view_layout)
    operand: Operand | None = share_array(value)
    if operand is None:
        operand = as_number(value)
    return convert_array(value) if operand is None else operand


def as_number(value: object) -> Number | None:
    """`value` as a Python number, if it is a real scalar."""
    if isinstance(value, np.generic):
        if is_float(value.dtype):
            return float(value)
        return value.item() if value.dtype.kind in "biu" else None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        return value if isinstance(value, bool) else int(value)
    return None


def as_kernel_number(number: Number, dtype: DType) -> Number:
    """`number` as a kernel for `dtype` takes it."""
    try:
        return float(number) if is_float(dtype) else dtype.type(number).item()
    except (OverflowError, ValueError):
        raise ParameterError(
            f"{format_short_repr(number)} does not fit in {dtype}: "
            "use a smaller number or a wider dtype"
        ) from None


def number_as_array(number: Number, dtype: DType) -> Any:
    """`number` as a 0-d array. As in arithmetic, a float that is too large becomes infinite."""
    number = as_kernel_number(number, dtype)
    if dtype.kind == "V":  # bfloat16, to which NumPy would round twice
        HOST.assign(np.array(number), array := np.empty((), dtype))
        return array
    if abs(number) < 6e4:  # fits every float type, which saves entering `errstate`
        return np.array(number, dtype)
    with np.errstate(over="ignore"):
        return np.array(number, dtype)


def as_scalar(name: str, value: Any) -> Number:
    """`value` as a Python number, for the scalar argument `name`."""
    number = as_number(value[()] if type(value) is np.ndarray and not value.ndim else value)
    if number is None:
        raise DTypeError(f"{name} must be a real number, not {format_short_repr(value)}")
    return number
