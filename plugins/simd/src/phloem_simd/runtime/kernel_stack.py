"""A separate stack for each thread that runs kernels.

A kernel's frame has its local arrays and spilled registers, and a fused formula can make it
hundreds of KiB: more than a thread of musl or of `threading.stack_size` has. So a thread maps a
stack with a guard page at its first kernel, and unmaps it when it exits. Only the pages in use are
resident. Windows reserves megabytes for every thread and checks the stack pointer against them, so
there kernels use the thread's stack.
"""

import mmap
import os
from contextlib import AbstractContextManager, nullcontext

from phloem_simd.codegen.ir import I32, PTR, VOID, Function, Module, Value

STACK_BYTES = 8 << 20
_SWITCHES_STACKS = os.name == "posix"


def use_stack(top: Value) -> AbstractContextManager[None]:
    """A block whose calls use the stack `top`, from `map_stack` or `get_stack`."""
    return top.code.switch_stack(top) if _SWITCHES_STACKS else nullcontext()


def define_functions(module: Module) -> None:
    """Define the functions below. The first two return a stack's top, or null if out of memory.

    - `map_stack()` maps a new stack.
    - `get_stack()` gives the calling thread's.
    - `create_stack_key()` must be called once, before `get_stack`. It returns an errno.
    """
    map_stack = module.define_function("map_stack", PTR)
    get_stack = module.define_function("get_stack", PTR)
    create_key = module.define_function("create_stack_key", I32)
    if not _SWITCHES_STACKS:
        map_stack.emit_return(1)
        get_stack.emit_return(1)
        create_key.emit_return(0)
        return
    _emit_map_stack(map_stack)
    unmap_stack = module.define_function("unmap_stack", VOID, PTR)
    base = unmap_stack.parameters[0].offset_by(-STACK_BYTES)
    unmap_stack.emit_call("munmap", I32, base, STACK_BYTES)

    key, destructor = create_key.define_global("stack_key"), create_key.get_address(unmap_stack)
    create_key.emit_return(create_key.emit_call("pthread_key_create", I32, key, destructor))
    _emit_get_stack(get_stack)


def _emit_map_stack(code: Function) -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_STACK", 0)
    options = (code.make_constant(I32, n) for n in (mmap.PROT_READ | mmap.PROT_WRITE, flags, -1))
    base = code.emit_call("mmap", PTR, code.make_constant(PTR, 0), STACK_BYTES, *options, 0)
    with code.if_then(base == -1):
        code.emit_return(0)
    code.emit_call("mprotect", I32, base, mmap.PAGESIZE, code.make_constant(I32, 0))
    code.emit_return(base.offset_by(STACK_BYTES))


def _emit_get_stack(code: Function) -> None:
    key = code.define_global("stack_key").load()  # a 32-bit key is in its low half
    top = code.emit_call("pthread_getspecific", PTR, key)
    with code.if_then(top != 0):
        code.emit_return(top)
    top = code.emit_call("map_stack", PTR)
    with (
        code.if_then(top != 0),
        code.if_then(code.emit_call("pthread_setspecific", I32, key, top) != 0),
    ):
        code.emit_call("unmap_stack", VOID, top)
        code.emit_return(0)
    code.emit_return(top)
