"""Completes the ops' docstrings with the parameters, results and errors that ops share.

An op's source docstring has a summary, NumPy-style entries for what is particular to it, and
examples. A gradient op inherits the parameter entries of its forward op.
"""

import inspect
import re
from typing import Any

from phloem._base.dtypes import FLOAT64
from phloem._schema.op import Op
from phloem.formula import Role

_INTS = "int or sequence of int"
_SHARED_PARAMETERS = {
    "x": "array\n    The input.",
    "y": "array\n    The result of the forward op.",
    "dy": "array\n    The gradient with respect to the result of the forward op.",
    "a": "array or number\n    The left operand.",
    "b": "array or number\n    The right operand. It broadcasts against `a`.",
    "axis": "int, tuple of int or None\n    The axes that form a row. None means all axes.",
    "keepdims": "bool\n    Whether the reduced axes are kept, with length 1.",
    "weight": "array or None\n    One factor for each channel. None means 1.",
    "bias": "array or None\n    One offset for each channel. None means 0.",
    "eps": "float\n    Added under the square root.",
    "strides": f"{_INTS}\n    The step along each axis.",
    "lengths": f"{_INTS}\n    The element count of the border at both ends of each axis.",
    "window": f"{_INTS}\n    The window size along each spatial axis.",
    "stride": f"{_INTS}\n    The distance between windows. In pooling, None means `window`.",
    "padding": 'int, sequence, "same" or "valid"\n    An int or (before, after) for each axis.',
    "dilation": f"{_INTS}\n    The distance between the taps of a window.",
    "groups": "int\n    The number of independent channel groups.",
    "ceil_mode": "bool\n    Whether to add a last window that extends past the padding.",
    "count_include_pad": "bool\n    Whether padding counts in the divisor.",
    "reducer": "callable\n    A reduction with the signature of `numpy.max`.",
    "p": "float\n    The probability of dropping an element, from 0 to 1.",
    "seed": "int\n    Selects the mask. From 0 to 2**64 - 1.",
    "logits": "array\n    Unnormalised scores of shape (classes,) or (N, classes, ...).",
    "targets": "integer array\n    Class indices, shaped like `logits` without the class axis.",
    "ignore_index": "int\n    The target value that contributes no loss.",
    "reduction": '{"mean", "sum", "none"}\n    How the losses are combined.',
    "out": "array, optional\n    Receives the result, whose shape and dtype it must have.",
}
_SECTION = re.compile(r"^(Parameters|Returns|Raises)\n-+\n((?:.+\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+)(?: : |\n)(.*(?:\n .*)*)", re.MULTILINE)


def _parse_docstring(op: Op) -> tuple[str, dict[str, str], str]:
    """Return the summary, the sections by title and the examples of `op`'s source docstring."""
    text, prompt, examples = inspect.cleandoc(op.body.__doc__ or "").partition(">>> ")
    return _SECTION.sub("", text).strip(), dict(_SECTION.findall(text)), prompt + examples


def _describe_parameters(op: Op) -> str:
    entries = dict(_SHARED_PARAMETERS)
    for source in filter(None, (op.forward, op)):
        entries.update(_ENTRY.findall(_parse_docstring(source)[1].get("Parameters", "")))
    names = (*op.operands, *op.scalars, *op.options, "out")
    return "\n".join(f"{name} : {entries[name]}" for name in names if name in entries)


def _describe_result(op: Op) -> str:
    if op.forward:
        result = f"The gradient with respect to `{op.forward.operands[0]}` of `{op.forward.name}`."
    elif "keepdims" in op.options:
        result = "One value for each row."
    elif op.elementwise and op.result_dtype(FLOAT64, {}).kind == "b":
        result = "Booleans, in the broadcast shape of the operands."
    elif "window" in op.options:
        result = "Of shape (N, C, *window_counts)."
    elif "reduction" in op.options:
        result = 'One number, or with `reduction="none"` one loss for each target.'
    elif op.elementwise and len(op.operands) > 1:
        result = "The result, in the broadcast shape of the operands."
    else:
        result = f"The result, in the shape of `{op.operands[0]}`."
    return f"array\n    {result}"


def _describe_errors(op: Op, section: str) -> str:
    entries = {
        "DTypeError": "    An argument has an unsupported type, or `out` has the wrong dtype.",
        "ShapeError": "    The shapes do not match each other, the options or `out`.",
    }
    if op.scalars or set(op.options) - {"axis", "keepdims"}:
        entries["ParameterError"] = "    A number or an option is outside its allowed range."
    if Role.INDICES in op.roles:
        name = op.operands[op.roles.index(Role.INDICES)]
        entries["IndexingError"] = f"    An element of `{name}` is out of range."
    entries["BackendError"] = "    No selected backend supports the call."
    entries.update(_ENTRY.findall(section))
    return "\n".join(f"{error}\n{condition}" for error, condition in entries.items())


def complete_docstring(function: Any) -> None:
    """Give an op's `function` full Parameters, Returns and Raises sections."""
    op = function.op
    summary, sections, examples = _parse_docstring(op)
    result = sections.get("Returns", "").strip() or _describe_result(op)
    completed = {
        "Parameters": _describe_parameters(op),
        "Returns": f"{result}\n    It is `out`, or else the same kind of array as the operands.",
        "Raises": _describe_errors(op, sections.get("Raises", "")),
        "Examples": examples,
    }
    parts = (f"{title}\n{'-' * len(title)}\n{text}" for title, text in completed.items() if text)
    function.__doc__ = "\n\n".join([summary, *parts])
