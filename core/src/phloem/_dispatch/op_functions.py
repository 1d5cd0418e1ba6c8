"""The functions that users call: an op's managed, `.plain` and `.pointwise` forms.

They are generated, as dataclasses' methods are, since a function with its real signature is
entered several times faster than one that takes `*args`, and its errors name the right arguments.
"""

import builtins
from dataclasses import dataclass, fields
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

from phloem._backends.selection import SCOPE
from phloem._dispatch.dispatcher import get_route
from phloem._schema.op import Op

_TEMPLATE = """
def form({signature}):
    try:
        _route = _routes[_get_scope().route_key]
    except KeyError:
        _route = _get_route(_op)
    {prologue}
    if {may_repeat}:
        _shortcut = _route.shortcut  # a slot is slower to read as a method
        if (_result := _shortcut({arguments}, {out})) is not None:
            return _result
        if (_result := _route.run_shortcut([{arguments}, {out}], True)) is not None:
            return _result
    return _route.dispatch_call(({arguments},), {out}, {plain})
"""


@cache
def _compile_form(
    count: int, absent: tuple[tuple[int, int], ...], out: str, plain: bool
) -> CodeType:
    """Arguments go by number, so no user's name is compiled, and many ops share one code."""
    arguments = ", ".join(f"a{index}" for index in range(count))
    source = _TEMPLATE.format(
        signature=f"{arguments}, *, out" if out == "out" else arguments,
        # `gather_operands` fills these in too, but a shortcut comes before it.
        prologue="; ".join(f"a{i} = {number:d} if a{i} is None else a{i}" for i, number in absent),
        may_repeat="out is not None" if plain else True,  # or a shortcut would allocate
        arguments=arguments,
        out=out,
        plain=plain,
    )
    constants = compile(source, "<phloem op>", "exec").co_consts
    return next(constant for constant in constants if isinstance(constant, CodeType))


def make_forms(op: Op) -> Any:
    """The managed form of `op`, with the other forms and the declaration as attributes."""
    names = op.operands + op.scalars + op.options
    namespace = {
        "__builtins__": builtins,
        "__name__": __name__,
        "_get_scope": SCOPE.get,
        "_get_route": get_route,
        "_op": op,
        "_routes": op.routes,
    }
    absent = tuple((names.index(name), number) for name, number in op.absent.items())

    def make_form(attribute: str, out: str, doc: str | None) -> Any:
        plain = attribute == ".plain"
        target = out if out == "out" else f"a{names.index(out)}"
        code = _compile_form(len(names), absent, target, plain)
        variables = names + code.co_varnames[len(names) :]
        code = code.replace(co_name=op.name + attribute, co_varnames=variables)
        defaults = tuple(op.defaults.values())
        function: Any = FunctionType(code, namespace, attribute[1:] or op.name, defaults or None)
        function.__module__ = op.body.__module__
        function.__qualname__ = op.name + attribute
        function.__doc__ = doc
        function.op, function.writes_to, function.is_plain = op, out, plain
        return function

    managed = make_form("", "out", op.body.__doc__)
    managed.__kwdefaults__ = {"out": None}
    managed.plain = make_form(
        ".plain", "out", f"`{op.name}`, raising rather than copy or allocate an operand."
    )
    if target := op.overwrites:
        managed.pointwise = make_form(".pointwise", target, f"`{op.name}`, overwriting `{target}`.")
    if len(op.outputs) > 1 and not op.structured:
        op.decomposition = partial(_compute_outputs_separately, op)
    return managed


def _compute_outputs_separately(op: Op, *arguments: Any) -> tuple[Any, ...]:
    """The decomposition of a formula, for backends that write one output at a time."""
    return tuple(_get_output_op(op, index).function(*arguments) for index in range(len(op.outputs)))


def _get_output_op(op: Op, index: int) -> Op:
    if index in op.derived_ops:
        return op.derived_ops[index]
    output_op = select_output(op, index)
    output_op.function = make_forms(output_op)
    return op.derived_ops.setdefault(index, output_op)


@dataclass(eq=False, repr=False, kw_only=True)
class _SingleOutputOp(Op):
    parent: Op
    index: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_output_op, (self.parent, self.index)


def select_output(op: Op, index: int) -> Op:
    """The declaration of output `index` of `op` alone. It has no `function` yet."""

    def select_result(function: Any) -> Any:
        return function and (lambda *args, **kwargs: function(*args, **kwargs)[index])

    def check_shapes(_: Op, shapes: Any, options: dict[str, Any]) -> Any:
        result_shapes, options = op.infer_shapes(shapes, options)
        return result_shapes[index], options

    declaration = {item.name: getattr(op, item.name) for item in fields(Op) if item.init}
    declaration.update(
        name=f"{op.name}[{index}]",
        outputs=(op.outputs[index],),
        body=select_result(op.body),
        exact=select_result(op.exact),
        terms=select_result(op.terms),
        known=[known._replace(result=known.result[index]) for known in op.known],
        rule=check_shapes,
        result_dtype=lambda dtype, options: op.infer_dtypes(dtype, options)[index],
        decomposition=None,
    )
    return _SingleOutputOp(parent=op, index=index, **declaration)
