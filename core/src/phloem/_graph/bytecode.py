"""What a function's code reads, and whether it can tell a proxy from the value that it replaces.

Python offers no hook for `type(x)`, `id(x)`, `x is y` or a sequence pattern, so these are found in
the bytecode.
"""

import dis
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, NoneType
from typing import Any, NamedTuple

from phloem._base.bounded_cache import bounded_cache
from phloem._dispatch.interceptor import Proxy

_TYPE_BUILTINS = ("type", "id")
_IDENTITY_FUNCTIONS = ("is_", "is_not")
_WRITE_NAMES = frozenset(
    {"copy_", "copyto", "fill", "fill_", "overwrite", "pointwise", "put", "sort", "write", "zero_"}
)
_INTERNAL_PACKAGES = ("phloem._", "phloem.ops")
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch"}


class CodeSummary(NamedTuple):
    """What a code object and those nested in it do."""

    reads: frozenset[tuple[str, str]]
    """Each instruction that loads an outer variable, with the name and the attributes taken."""
    has_side_effects: bool
    """Whether it imports a module or assigns to an outer variable."""
    reads_types: bool
    """Whether it could see that any argument is a proxy."""
    compares_identity: bool
    """Whether it uses `is` with something other than None, True or False."""
    writes_arrays: bool
    """Whether it has a statement or a call that could write to an array."""


@bounded_cache(4 << 20, lambda summary: 4096 + 256 * len(summary.reads))
def summarize_code(code: CodeType) -> CodeSummary:
    """Scan the bytecode of `code` and of the functions that it defines."""
    reads = set()
    has_side_effects = reads_types = compares_identity = writes_arrays = False
    for nested in _walk_code(code):
        instructions = [i for i in dis.get_instructions(nested) if i.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            opname, name = instruction.opname, instruction.argval
            if opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                reads.add((opname, ".".join([name, *_list_attributes(instructions[index + 1 :])])))
            elif opname in ("STORE_DEREF", "DELETE_DEREF"):
                has_side_effects |= name in code.co_freevars
            elif opname != "KW_NAMES" and ("GLOBAL" in opname or "NAME" in opname):
                has_side_effects = True
            reads_types |= opname == "MATCH_SEQUENCE" or (
                opname == "LOAD_GLOBAL" and name in _TYPE_BUILTINS
            )
            compares_identity |= opname == "IS_OP" and (
                instruction.is_jump_target or not _loads_singleton(instructions[index - 1])
            )
            writes_arrays |= opname in ("STORE_SUBSCR", "STORE_SLICE") or (
                opname == "BINARY_OP" and instruction.argrepr.endswith("=")
            )
        reads_types |= any(name in nested.co_names for name in _IDENTITY_FUNCTIONS)
        writes_arrays |= not _WRITE_NAMES.isdisjoint(nested.co_names) or any(
            type(constant) is tuple and "out" in constant for constant in nested.co_consts
        )
    return CodeSummary(
        frozenset(reads), has_side_effects, reads_types, compares_identity, writes_arrays
    )


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _loads_singleton(instruction: dis.Instruction) -> bool:
    """Whether it loads None, a bool or a builtin, for none of which there is ever a proxy."""
    is_literal = instruction.opname == "LOAD_CONST" and type(instruction.argval) in (bool, NoneType)
    return is_literal or instruction.opname == "LOAD_COMMON_CONSTANT"


def _list_attributes(instructions: list[dis.Instruction]) -> Iterator[str]:
    for instruction in instructions:
        if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD") or instruction.is_jump_target:
            return
        yield instruction.argval


def list_literals(code: CodeType) -> Iterator[Any]:
    """The constants that are written in `code`, also inside its tuples and nested functions."""
    for nested in _walk_code(code):
        for constant in nested.co_consts:
            yield from constant if type(constant) is tuple else (constant,)
        if "LOAD_SMALL_INT" in dis.opmap:  # since Python 3.14 these are not among `co_consts`
            opcode, raw = dis.opmap["LOAD_SMALL_INT"], nested.co_code
            yield from (raw[i + 1] for i in range(0, len(raw), 2) if raw[i] == opcode)


def call_traced_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call `function`. This frame marks where phloem's code ends and the user's begins."""
    return function(*args, **kwargs)


def is_traced_frame(frame: FrameType | None) -> bool:
    """Whether `frame` runs the traced function's own code, and not an op that it has called."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_INTERNAL_PACKAGES):
            return frame.f_code is call_traced_function.__code__
        frame = frame.f_back
    return False


def is_library_module(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module of Python, NumPy, PyTorch or phloem's core."""
    module = namespace.get("__name__", "")
    return bool(module.partition(".")[0] in _LIBRARIES or module.startswith(_INTERNAL_PACKAGES))


def _is_relevant(frame: FrameType) -> bool:
    """A library's function, such as `np.ones`, matters only if it is given a proxy."""
    return not is_library_module(frame.f_globals) or any(
        issubclass(type(value), Proxy) for value in frame.f_locals.values()
    )


@contextmanager
def record_executed_code() -> Iterator[set[CodeType]]:
    """Collect the code that the traced function runs in this thread, however it reaches it."""
    codes: set[CodeType] = set()

    def record_frame(frame: FrameType, event: str, _: Any) -> None:
        if frame.f_globals.get("__name__", "").startswith(_INTERNAL_PACKAGES):
            return  # the usual case, so it is decided with no further call
        if event == "call" and is_traced_frame(frame) and _is_relevant(frame):
            codes.add(frame.f_code)

    # A debugger's or a coverage tool's trace function stays in place if the other hook is free.
    uses_profile = sys.gettrace() is not None and sys.getprofile() is None
    get_hook: Any = sys.getprofile if uses_profile else sys.gettrace
    set_hook: Any = sys.setprofile if uses_profile else sys.settrace
    previous = get_hook()
    try:
        set_hook(record_frame)
        yield codes
    finally:
        if get_hook() is record_frame:  # `breakpoint()` replaces it
            set_hook(previous)
