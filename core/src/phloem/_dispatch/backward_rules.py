"""Declaring an op's backward rule: for all operands with `vjp`, or one at a time with `derive`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from phloem._base.dtypes import is_float
from phloem._base.errors import DTypeError, format_short_repr
from phloem._schema.backward_rule import BackwardRule, bind_name
from phloem._schema.function_table import FUNCTIONS
from phloem._schema.op import FIXED_DTYPES, Op
from phloem._tensor.tensor import Tensor
from phloem.formula import Value, where

F = TypeVar("F", bound=Callable[..., Any])


def vjp(
    function: Any,
    *,
    forward: Any = None,
    when: Callable[[Mapping[str, Any]], bool] | None = None,
    saves: Callable[[frozenset[str]], Iterable[str]] | None = None,
    preserves_zero: bool = False,
) -> Callable[[F], F]:
    """Decorate the backward rule of an op: one function that gives the gradients of all operands.

    The rule returns a dict from each operand's name to its gradient, which is then summed over
    the axes along which the operand was broadcast. None means 0, and an operand that is a list of
    arrays has a list of gradients. The rule's parameters name what it needs:

    - `wrt`, the names of the operands that need a gradient. It may leave out the others.
    - `dy`, the gradient of the result. With several outputs it is a tuple, which has zeros for an
      unused output and None for one that is not a float.
    - any of the op's arguments, the result `y`, an output or a residual by its name, an operand's
      shape as `NAME_shape`, or all `shapes`. Only these are saved, each in its own dtype.

    Parameters
    ----------
    function
        The op.
    forward
        An op with the same arguments, whose outputs are those of `function` and then the
        residuals. `value_and_grad` runs it instead of `function`. If the op also has a rule
        without `forward`, that one serves in `fuse`, for calls with `out`, and on a backend that
        has a kernel for `function` alone.
    when
        Given a call's normalised options, whether saving residuals is faster than the rule without
        `forward`. By default it always is.
    saves
        Given `wrt`, the parameters that the rule then needs. The others are None.
    preserves_zero
        Whether the rule of an elementwise op already gives 0 where `dy` is 0. If not, one more
        pass makes it so.

    Returns
    -------
    callable
        A decorator that registers the rule and returns it unchanged.

    Raises
    ------
    DTypeError
        If `function` or `forward` is not an op, if `forward` has other arguments or no residual,
        or if the rule has a parameter that nothing provides.
    """
    op = _get_op("function", function)
    forward_op = None if forward is None else _get_op("forward", forward)
    if forward_op and (
        _list_arguments(forward_op) != _list_arguments(op)
        or len(forward_op.outputs) <= len(op.outputs)
    ):
        raise DTypeError(
            f"vjp: `forward` must take ({', '.join(_list_arguments(op))}) as {op.name} does, and "
            f"have more outputs than {op.outputs}"
        )

    def decorate(rule: F) -> F:
        parameters = _list_parameters(rule)
        names = [name for name in parameters if name != "wrt"]
        for name in names:
            bind_name(op, name, forward_op)
        defaults, takes_wrt = dict.fromkeys(names), "wrt" in parameters

        def compute_gradients(wrt: frozenset[str], dy: Any, saved: dict[str, Any]) -> Any:
            arguments = defaults | saved
            return rule(wrt=wrt, dy=dy, **arguments) if takes_wrt else rule(dy=dy, **arguments)

        operands = frozenset(name for name, role in op.slots(1) if role not in FIXED_DTYPES)
        masked = operands if op.elementwise and not preserves_zero else frozenset()
        backward_rule = BackwardRule(
            compute_gradients, operands, saves or (lambda wrt: names), forward_op, masked, when
        )
        if forward_op:
            op.residual_rule = backward_rule
        else:
            op.backward_rule = backward_rule
        return rule

    return decorate


def derive(function: Any, **rules: Callable[..., Any]) -> None:
    """Declare the backward rule of an op, as one function for each operand.

    A rule's parameters name what it needs, and only that is saved: `dy`, the result `y`, any of
    the op's arguments as they were given, this operand's shape as `NAME_shape`, or all `shapes`
    and its `position`. What it returns is summed over the axes that the operand was broadcast
    along. In an elementwise op it is set to 0 where `dy` is 0. An op's `NAME_grad` is already the
    rule of its first operand.

    Parameters
    ----------
    function
        The op.
    **rules
        The rule for each operand, by the operand's name.

    Raises
    ------
    DTypeError
        If `function` is not an op, a keyword is not one of its operands, or a rule has a
        parameter that nothing provides.
    """
    op = _get_op("function", function)
    for operand in rules:
        if operand not in op.operands:
            raise DTypeError(f"{op.name} has no operand `{operand}`, only {', '.join(op.operands)}")
    op.backward_rule = combine_operand_rules(op, op.backward | rules)
    op.backward.update(rules)


def derive_unguarded(function: Any, **rules: Any) -> None:
    """Like `derive`, for rules that need neither of its guards.

    Each must give 0 where `dy` is 0 if the op is elementwise, and must be accurate when a saved
    operand is narrower than `dy`.
    """
    for rule in rules.values():
        rule.is_unguarded_rule = True
    derive(function, **rules)


def identity_rule(dy: Any) -> Any:
    """The rule of an operand whose derivative is 1."""
    return dy


class _OperandRule(NamedTuple):
    """One of the functions that were given to `derive`."""

    function: Callable[..., Any]
    parameters: list[str]
    widens: bool
    """Whether saved operands are cast to the dtype of `dy`: the function may apply an op to one
    alone, which would round to the narrower dtype."""

    def apply_to(self, dy: Any, values: Mapping[str, Any]) -> Any:
        arguments = {}
        for name in self.parameters:
            arguments[name] = _widen_operand(values[name], dy) if self.widens else values[name]
        return self.function(dy=dy, **arguments)


def combine_operand_rules(op: Op, functions: Mapping[str, Callable[..., Any]]) -> BackwardRule:
    """Return the backward rule of `op` that calls one of `functions` for each operand."""
    rules, saved_names, masked = {}, {}, set()
    for operand, function in functions.items():
        rule_op, unguarded = getattr(function, "op", None), hasattr(function, "is_unguarded_rule")
        rule = _OperandRule(function, _list_parameters(function), not (unguarded or rule_op))
        names = [name for name in rule.parameters if name not in _list_derived_names(op, operand)]
        for name in names:
            bind_name(op, name)
        rules[operand], saved_names[operand] = rule, names + ["shapes", "positions"] * op.variadic
        is_masked_formula = rule_op and rule_op.forward and rule_op.elementwise
        if op.elementwise and not (unguarded or is_masked_formula):
            masked.add(operand)
    positions = {
        operand: op.operands.index(operand)
        for operand, rule in rules.items()
        if "position" in rule.parameters and "position" not in _list_arguments(op)
    }

    def compute_gradients(wrt: frozenset[str], dy: Any, saved: dict[str, Any]) -> dict[str, Any]:
        gradients = {}
        for operand, rule in rules.items():
            if operand in wrt:
                values = saved | {"position": positions[operand]} if operand in positions else saved
                gradients[operand] = rule.apply_to(dy, values)
        return gradients

    def compute_list_gradients(wrt: frozenset[str], dy: Any, saved: dict[str, Any]) -> Any:
        (operand,) = wrt
        gradients = {}
        for position in saved["positions"]:
            derived = {"position": position, f"{operand}_shape": saved["shapes"][position]}
            gradients[position] = rules[operand].apply_to(dy, derived | saved)
        return {operand: gradients}

    return BackwardRule(
        compute_list_gradients if op.variadic else compute_gradients,
        frozenset(rules),
        lambda wrt: [name for operand in rules if operand in wrt for name in saved_names[operand]],
        masked_operands=frozenset(masked),
    )


def propagate_zero_gradient(op: Op) -> None:
    """Make the elementwise gradient `op` give 0 where `dy` is 0, even if the derivative is NaN."""
    body, exact, index = op.body, op.exact, op.operands.index("dy")

    @functools.wraps(body)
    def compute_formula(*arguments: Value, **options: Any) -> Any:
        results = op.unpack_results(body(*arguments, **options))
        return op.pack_results([where(arguments[index] == 0, 0, result) for result in results])

    def compute_exact(m: Any, *arguments: Any) -> Any:
        zeros = op.pack_results([0] * len(op.outputs))
        return zeros if arguments[index] == 0 else exact(m, *arguments)

    op.body, op.exact = compute_formula, compute_exact
    op.clear_caches()


def _get_op(parameter: str, function: Any) -> Op:
    op = getattr(function, "op", None)
    if not isinstance(op, Op):
        raise DTypeError(f"`{parameter}` must be an op, not {format_short_repr(function)}")
    return op


def _list_arguments(op: Op) -> tuple[str, ...]:
    return (*op.operands, *op.scalars, *op.options)


def _list_derived_names(op: Op, operand: str) -> set[str]:
    """Return the parameters of a rule for `operand` whose values depend on its position."""
    names = {"position", f"{operand}_shape"} if op.variadic else {"position"}
    return names.difference(_list_arguments(op))


def _list_parameters(rule: Callable[..., Any]) -> list[str]:
    """Return the positional parameters of `rule`, except `dy`."""
    return [
        name
        for name, parameter in inspect.signature(rule).parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name != "dy"
    ]


def _widen_operand(value: Any, dy: Any) -> Any:
    if type(value) is not Tensor or not is_float(value.dtype):
        return value
    gradients = [item for item in dy if item is not None] if type(dy) is tuple else [dy]
    dtype = max((gradient.dtype for gradient in gradients), key=lambda dtype: dtype.itemsize)
    return FUNCTIONS["cast"](value, dtype) if value.dtype.itemsize < dtype.itemsize else value
