"""Compiles a module of IR to machine code, which is freed once no address into it is referenced."""

import ctypes
import weakref
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, Self, TypeVar

from phloem_simd.codegen.ir import Module
from phloem_simd.codegen.llvm_thread import run_on_llvm_thread
from phloem_simd.codegen.target import Isa, get_isa

T = TypeVar("T")
_ENGINE_BYTES = 32 << 10
"""Approximate memory of an execution engine, besides its object file and its loaded sections."""


def make_immortal(value: T) -> T:
    """Never free `value`, even while the interpreter shuts down: workers may still be running."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)
    return value


class MachineCode:
    """Keeps one module's code loaded while it is referenced. `nbytes` estimates its memory."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class FunctionAddress(int):
    """The address of a compiled function. It keeps `machine_code` loaded."""

    machine_code: MachineCode

    def __new__(cls, address: int, machine_code: MachineCode) -> Self:
        self = super().__new__(cls, address)
        self.machine_code = machine_code
        return self


_engines: dict[weakref.ref[MachineCode], Any] = make_immortal({})
_unreferenced: list[weakref.ref[MachineCode]] = []
"""Keys of `_engines` to close on the next LLVM thread. Closing an engine in a finalizer would run
Python code in an arbitrary thread, where a Ctrl-C would be discarded."""


def compile_module(
    module: Module, symbols: Mapping[str, int] = {}, level: int = 2
) -> dict[str, FunctionAddress]:
    """Compile and load `module`, and free the code that is no longer referenced.

    Parameters
    ----------
    module
        The functions to compile.
    symbols
        The addresses of external functions that they call.
    level
        LLVM's optimization level for code generation.

    Returns
    -------
    dict
        The address of each function, by name.
    """
    return run_on_llvm_thread(partial(_load_module, module, symbols, get_isa(), level))


def generate_object(module: Module, machine: Any, assembly: bool = False) -> Any:
    """The object file of `module` for an llvmlite target machine, or its `assembly` listing."""
    import llvmlite.binding as llvm

    with (
        llvm.create_context() as context,  # the global one never frees its constants and types
        llvm.parse_assembly(str(module), context) as parsed,
    ):
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        with (  # kernels are generated as they should run, so a few passes match a full pipeline
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_aggressive_dce_pass()
            passes.run(parsed, builder)
        # To reduce register pressure, LLVM would serialize an unrolled loop's dependency chains
        # and stall on every latency. The option is process-wide, so it is restored.
        llvm.set_option("phloem", "-misched-regpressure=false")
        try:
            return machine.emit_assembly(parsed) if assembly else machine.emit_object(parsed)
        finally:
            llvm.set_option("phloem", "-misched-regpressure=true")


def _create_target_machine(isa: Isa, level: int) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=isa.cpu, features=isa.features, opt=level, jit=True)


_get_shared_target_machine = cache(_create_target_machine)


def _load_module(
    module: Module, symbols: Mapping[str, int], isa: Isa, level: int
) -> dict[str, FunctionAddress]:
    import llvmlite.binding as llvm

    while _unreferenced:
        _engines.pop(_unreferenced.pop()).close()
    for name, address in symbols.items():
        llvm.add_symbol(name, address)
    object_file = generate_object(module, _get_shared_target_machine(isa, level))
    # The engine only links, so it retains neither the IR nor a code generator's tables.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(isa, 0))
    machine_code = MachineCode(2 * len(object_file) + _ENGINE_BYTES)
    _engines[weakref.ref(machine_code, _unreferenced.append)] = engine
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return {
        name: FunctionAddress(engine.get_function_address(name), machine_code)
        for name in module.functions
    }
