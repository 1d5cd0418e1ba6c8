"""The floating-point control register: MXCSR on x86, FPCR on aarch64.

Kernels need IEEE defaults: rounding to nearest, gradual underflow and no traps. Another library
may have changed the calling thread's mode, and a new thread inherits its creator's.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from phloem_simd.codegen.ir import I32, I64, VOID, Function, Value
from phloem_simd.codegen.target import get_isa

_MXCSR_DEFAULT, _MXCSR_CONTROL_BITS = 0x1F80, 0xFFC0


@contextmanager
def use_ieee_mode(code: Function) -> Iterator[None]:
    """A block that runs in the default mode and then restores the thread's. It must not return."""
    saved = _read_control_register(code)
    default = saved.constant_like(_MXCSR_DEFAULT if get_isa().x86 else 0)
    differs = (saved & _MXCSR_CONTROL_BITS if get_isa().x86 else saved) != default
    with code.if_then(differs):
        _write_control_register(default)
    yield
    with code.if_then(differs):
        _write_control_register(saved)


def _read_control_register(code: Function) -> Value:
    if not get_isa().x86:
        return code.emit_call("llvm.aarch64.get.fpcr", I64)
    slot = code.allocate_stack(I32, 1)
    code.emit_call("llvm.x86.sse.stmxcsr", VOID, slot)
    return slot.load()


def _write_control_register(value: Value) -> None:
    if not get_isa().x86:
        value.code.emit_call("llvm.aarch64.set.fpcr", VOID, value)
        return
    slot = value.code.allocate_stack(I32, 1)
    slot.store(value)
    value.code.emit_call("llvm.x86.sse.ldmxcsr", VOID, slot)
