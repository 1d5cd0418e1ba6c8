"""Decorators that turn a function into an op.

The function's annotations say what each argument is. A `Value` or `Values`, with or without a
`Role`, is an operand. A `float` of a formula is a scalar, as is a number annotated with a function
that checks it. Anything else is an option.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
    get_origin,
)

from numpy.typing import NDArray

from phloem._base.dtypes import FLOAT64, DType
from phloem._base.errors import DTypeError, format_short_repr
from phloem._dispatch.backward_rules import derive, propagate_zero_gradient
from phloem._dispatch.op_functions import make_forms
from phloem._dispatch.typing import Declarer, Definer
from phloem._schema.op import Accuracy, Kind, Known, Op, Rule
from phloem._schema.shape_rules import elementwise_rule, rowwise_rule
from phloem.formula import Role, Value

F = TypeVar("F", bound=Callable[..., Any])
Values: TypeAlias = Annotated[NDArray[Any], Role.VALUES]
Indices: TypeAlias = Annotated[NDArray[Any], Role.INDICES]
Cases: TypeAlias = Sequence[tuple[tuple[Any, ...], Any]]


class _Absent(NamedTuple):
    number: int  # which, unlike a float, leaves integer operands as they are


ONE: Any = _Absent(1)
"""As an operand's default: users may pass None or nothing, and kernels then get this number."""
ZERO: Any = _Absent(0)


class Fields(TypedDict, total=False):
    """The fields of `Op` that a declaration may set."""

    outputs: tuple[str, ...]
    keeps: str
    unpromoted: tuple[str, ...]
    compares: bool
    known: Cases
    samples: Sequence[Mapping[str, Any]]
    result_dtype: Callable[[DType, Mapping[str, Any]], Any]
    overwrites: str
    in_place: bool
    follows: str
    accumulates: bool
    forward: Op
    terms: Callable[..., Any]


def declare(
    exact: Callable[..., Any],
    accuracy: Accuracy,
    *,
    rule: Rule | None = None,
    **fields: Unpack[Fields],
) -> Declarer:
    """Declare an op from its formula.

    Parameters
    ----------
    exact
        The textbook definition, `exact(m, *arguments)`, where `m` has mpmath's functions. If the
        formula has an option called `axis` or reduces rows, it gets one row of each operand, as a
        NumPy array.
    accuracy
        The error bound that `phloem check` tests.
    rule
        The shape rule, if it is neither broadcasting nor rows along `axis`.
    **fields
        Further fields of `Op`, such as `outputs`, `known` and `samples`.

    Returns
    -------
    decorator
        Turns the formula into the op's function. It raises `DTypeError` if the formula's
        annotations, or the parameters of `exact`, do not describe an op.
    """

    def decorate(body: Callable[..., Value]) -> Callable[..., Any]:
        op = _make_op(body, Kind.ROWS, rule or rowwise_rule, exact, accuracy, fields)
        _check_formula(op)
        if "axis" not in op.options and not (rule and op.formula(FLOAT64).passes):
            op.kind, op.rule = Kind.ELEMENTWISE, rule or elementwise_rule
            if op.forward and "dy" in op.operands:
                propagate_zero_gradient(op)
        if not (op.overwrites or op.reduces or op.outputs[1:]):
            op.overwrites = "dy" if "dy" in op.operands and not op.per_row else op.operands[0]
        return _attach_functions(op)

    return cast(Declarer, decorate)


def define(rule: Rule, accuracy: Accuracy, **fields: Unpack[Fields]) -> Definer:
    """Declare a structured op from its textbook definition, which only tests run.

    Parameters
    ----------
    rule
        `rule(op, shapes, options)` checks a call, and returns the result's shape and the options,
        normalised.
    accuracy
        The error bound that `phloem check` tests.
    **fields
        Further fields of `Op`, such as `outputs` and the `samples` to be checked on.

    Returns
    -------
    decorator
        Turns the definition into the op's function. It raises `DTypeError` if the definition's
        annotations do not describe an op.
    """

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        field_values: Fields = {"in_place": False, **fields}
        return _attach_functions(
            _make_op(body, Kind.STRUCTURED, rule, body, accuracy, field_values)
        )

    return cast(Definer, decorate)


def decompose(function: Any) -> Callable[[F], F]:
    """Decorate the definition of a structured op in terms of other ops.

    It runs wherever no backend has a kernel, and gives the gradient of an op that has no rule. It
    takes the op's arguments, with the options normalised, and returns what the op does. Arrays
    arrive as Tensors, or as lazy arrays. It may not write to them, or read their values: it also
    runs without any, to plan the call.

    Parameters
    ----------
    function
        The op, as `define` returned it.

    Raises
    ------
    DTypeError
        If `function` is not a structured op.
    """
    op = getattr(function, "op", None)
    if not (isinstance(op, Op) and op.structured):
        raise DTypeError(
            f"decompose: `function` must be an op from `define`, not {format_short_repr(function)}"
        )

    def decorate(decomposition: F) -> F:
        op.decomposition = decomposition
        op.clear_caches()
        return decomposition

    return decorate


def gradient(of: Any, exact: Callable[..., Any], *, known: Cases = ()) -> Declarer:
    """Declare, from its formula, the op that is the gradient of `of` for its first operand.

    The formula takes that operand or the result `y`, then `dy`, then the other arguments of `of`.
    If it is elementwise, its result and that of `exact` are set to 0 where `dy` is 0.

    Parameters
    ----------
    of
        The forward op.
    exact
        The gradient's exact definition, as for `declare`.
    known
        Pairs of arguments and the result that they must give.

    Returns
    -------
    callable
        A decorator that turns the formula into the op, and makes that the operand's backward rule.

    Raises
    ------
    DTypeError
        If the formula has a parameter that the forward call does not provide.
    """
    return declare(exact, Accuracy.CONDITIONED, known=known, samples=of.op.samples, forward=of.op)


def _check_formula(op: Op) -> None:
    """Refuse what would otherwise give wrong values, or fail only in the conformance suite."""
    options = [name for name in op.options if name not in ("axis", "keepdims")]
    for name in options:
        if name not in op.choices:
            raise DTypeError(
                f"{op.name}'s formula would never see the `{name}` that a caller gives: "
                "annotate it as Value, float or Literal[...]"
            )
    arguments = ("m", *op.operands, *op.scalars, *options)
    try:
        inspect.signature(op.exact).bind(*arguments)
    except TypeError:
        raise DTypeError(
            f"the exact definition of {op.name} must take ({', '.join(arguments)}), "
            "where m holds functions such as m.exp"
        ) from None


def _make_op(
    body: Callable[..., Any],
    kind: Kind,
    rule: Rule,
    exact: Callable[..., Any],
    accuracy: Accuracy,
    fields: Fields,
) -> Op:
    parameters = inspect.signature(body, eval_str=True).parameters
    types = {name: parameter.annotation for name, parameter in parameters.items()}
    notes = {name: _get_annotation_note(annotation) for name, annotation in types.items()}
    roles = {name: note for name, note in notes.items() if isinstance(note, Role)}
    checks = {name: note for name, note in notes.items() if callable(note)}
    free = [name for name in types if types[name] is float and kind is not Kind.STRUCTURED]
    scalars = tuple(name for name in types if name in checks or name in free)
    options = tuple(name for name in types if name not in roles and name not in scalars)
    if not roles:
        raise DTypeError(
            f"{body.__name__} has no operand: annotate each array as Value, or for `define` Values"
        )
    if (*roles, *scalars, *options) != tuple(types):
        raise DTypeError(f"{body.__name__} must list operands, then floats, then options")
    defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
    absent = {
        name: default.number for name, default in defaults.items() if isinstance(default, _Absent)
    }
    field_values: dict[str, Any] = {**fields, "known": [Known(*c) for c in fields.get("known", ())]}
    return Op(
        name=body.__name__,
        family=body.__module__.rpartition(".")[2],
        kind=kind,
        operands=tuple(roles),
        roles=tuple(roles.values()),
        variadic=any(get_origin(types[name]) is Sequence for name in roles),
        scalars=scalars,
        checks=checks,
        options=options,
        defaults=defaults | dict.fromkeys(absent),
        absent=absent,
        choices={n: get_args(t) for n, t in types.items() if get_origin(t) is Literal},
        body=body,
        rule=rule,
        exact=exact,
        accuracy=accuracy,
        **field_values,
    )


def _get_annotation_note(annotation: Any) -> Any:
    """An argument's role or check, if it has one."""
    if get_origin(annotation) is Sequence:
        return _get_annotation_note(get_args(annotation)[0])
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    return Role.VALUES if annotation is Value else None


def _attach_functions(op: Op) -> Callable[..., Any]:
    function: Callable[..., Any] = make_forms(op)
    op.function = function
    if op.forward:
        derive(op.forward.function, **{op.forward.operands[0]: function})
        op.forward.gradient = op
    return function
