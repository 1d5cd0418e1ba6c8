"""The compiled Python builtins through which every op runs."""

import ctypes
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from phloem import BackendError
from phloem.plugin import SETUP_LOCK
from phloem_simd.codegen import compiler
from phloem_simd.codegen.ir import I64, PTR, Function, Module, Variable
from phloem_simd.codegen.llvm_thread import import_uninterrupted
from phloem_simd.runtime import call_signature, dispatch_cache, execution
from phloem_simd.runtime import cpython_abi as py
from phloem_simd.runtime.float_mode import use_ieee_mode


class EntryPoints(NamedTuple):
    """The builtins. None of them returns to the interpreter while its outputs are half written."""

    run_steps: Callable[..., None]
    """`run_steps(scratch, *steps)` runs each `(launch, *arguments, result)` in order. `scratch` is
    an array with the scratch space that they need, or None."""
    call_in_ieee_mode: Callable[..., Any]
    """`call_in_ieee_mode(function, *arguments)`, for Python code that computes kernel constants."""
    make_run_cached: Callable[[dispatch_cache.CacheState], Callable[..., Any]]
    """Makes `run_cached` for one op's dispatch cache."""
    make_get_signature: Callable[[dispatch_cache.CacheState], Callable[..., bytes | None]]
    """Makes `get_signature` likewise."""
    addresses: Mapping[str, int]
    """Of each function of the module, for code that is compiled later."""


@cache
def get_entry_points() -> EntryPoints:
    """The builtins, which the first call compiles."""
    with SETUP_LOCK:
        return _compile_entry_points()


@cache
def _compile_entry_points() -> EntryPoints:
    module = build_module()
    addresses = compiler.compile_module(module, _resolve_symbols(module), level=1)
    if errno := ctypes.CFUNCTYPE(ctypes.c_int)(addresses["create_stack_key"])():
        raise BackendError(f"simd cannot create a thread-local key: {os.strerror(errno)}")
    run_steps, call_in_ieee_mode, make_run_cached, make_get_signature = (
        py.make_builtin_factory(name, addresses[name]) for name in _BUILTINS
    )
    return EntryPoints(
        run_steps(None), call_in_ieee_mode(None), make_run_cached, make_get_signature, addresses
    )


@cache
def get_adapted_factory() -> Callable[[dispatch_cache.CacheState], Callable[..., Any]]:
    """Makes `run_adapted` for a dispatch cache. It is compiled apart, on first use."""
    module = import_uninterrupted("phloem_simd.runtime.adapted_calls").build_module()
    symbols = _resolve_symbols(module, get_entry_points().addresses)
    address = compiler.compile_module(module, symbols, level=1)["run_adapted"]
    return py.make_builtin_factory("run_adapted", address)


def build_module() -> Module:
    """The IR of the builtins and of the runtime functions that they call."""
    module = Module()
    execution.define_functions(module)
    call_signature.define_functions(module)
    dispatch_cache.define_functions(module)
    for name, emit_body in _BUILTINS.items():
        emit_body(module.define_function(name, PTR, PTR, PTR, I64))
    return module


def _resolve_symbols(module: Module, compiled: Mapping[str, int] = {}) -> dict[str, int]:
    system = ctypes.CDLL("kernel32" if os.name == "nt" else None)
    functions = {
        name: compiled.get(name) or (ctypes.pythonapi if name.startswith("Py") else system)[name]
        for name in module.external_functions
    }
    return {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in functions.items()}


def _emit_run_steps(code: Function) -> None:
    arguments, count = code.parameters[1].as_pointer(PTR), code.parameters[2]
    execution.get_stack(code)
    scratch = Variable(code.make_constant(PTR, 0))
    with code.if_then(~py.is_none(arguments[0])):
        scratch.value = py.NDArray(arguments[0]).data.convert_to(PTR)
    with code.for_range(1, count) as index:
        step, length = py.get_tuple_items(arguments[index]), py.get_length(arguments[index])
        operands = py.get_words(step[0]), step.offset_by(1), length - 2, step[length - 1]
        with code.if_then(code.emit_call("execute", I64, *operands, scratch.value) == 0):
            code.emit_return(0)
    py.return_none(code)


def _emit_call_in_ieee_mode(code: Function) -> None:
    arguments, count = code.parameters[1].as_pointer(PTR), code.parameters[2]
    with use_ieee_mode(code):
        operands = arguments.offset_by(1), count - 1, code.make_constant(PTR, 0)
        result = code.emit_call("PyObject_Vectorcall", PTR, arguments[0], *operands)
    code.emit_return(result)


_BUILTINS = {
    "run_steps": _emit_run_steps,
    "call_in_ieee_mode": _emit_call_in_ieee_mode,
    "run_cached": dispatch_cache.emit_run_cached,
    "get_signature": dispatch_cache.emit_get_signature,
}
