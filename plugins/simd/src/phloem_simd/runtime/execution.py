"""Compiled code that runs one packed launch on Python arguments."""

import numpy as np

from phloem_simd.codegen.ir import F64, I64, PTR, VOID, Function, Module, Value
from phloem_simd.runtime import cpython_abi as py
from phloem_simd.runtime import kernel_stack, thread_pool
from phloem_simd.runtime.float_mode import use_ieee_mode
from phloem_simd.runtime.task_abi import (
    ARGUMENTS,
    MAX_ARGUMENTS,
    RESULT,
    SCRATCH,
    emit_task_call,
    load_header_field,
)

_RELEASE_GIL_MIN_WORK = 1 << 17


def define_functions(module: Module) -> None:
    """Define `execute(launch, arguments, count, result, scratch)`.

    `arguments` points to `count` arrays and numbers. If `scratch` is null, scratch memory is
    allocated for the call. It returns 0, with `AllocationError` set and nothing written, or 1.
    """
    kernel_stack.define_functions(module)
    thread_pool.define_functions(module)
    _define_run_frame(module)
    code = module.define_function("execute", I64, PTR, PTR, I64, PTR, PTR)
    launch, arguments, count, result, scratch = code.parameters
    stack = get_stack(code)
    frame = code.allocate_stack(I64, ARGUMENTS + MAX_ARGUMENTS)
    frame[RESULT], frame[SCRATCH] = py.NDArray(result).data, scratch.convert_to(I64)
    scratch_bytes = load_header_field(launch, "scratch_bytes")
    allocates = (scratch_bytes > 0) & (scratch == 0)
    with code.if_then(allocates):
        frame[SCRATCH] = code.emit_call("PyMem_RawMalloc", PTR, scratch_bytes).convert_to(I64)
        _fail_if(frame[SCRATCH] == 0, "the scratch space")

    with use_ieee_mode(code):  # reading a float32 scalar is a conversion too
        _store_arguments(frame, arguments.as_pointer(PTR), count)
        is_small = load_header_field(launch, "work") < _RELEASE_GIL_MIN_WORK
        with code.if_then(is_small):
            code.emit_call("run_frame", VOID, frame, launch, stack, 0)
        with code.if_then(~is_small):
            with code.if_then(
                load_header_field(launch, "grain") < load_header_field(launch, "items")
            ):
                code.emit_call("start_workers", VOID)
            thread_state = code.emit_call("PyEval_SaveThread", PTR)
            code.emit_call("run_frame", VOID, frame, launch, stack, 1)
            code.emit_call("PyEval_RestoreThread", VOID, thread_state)
    with code.if_then(allocates):
        code.emit_call("PyMem_RawFree", VOID, frame[SCRATCH].convert_to(PTR))
    code.emit_return(1)


def get_stack(code: Function) -> Value:
    """The thread's kernel stack. If mapping fails, the function sets an error and returns 0."""
    stack = code.emit_call("get_stack", PTR)
    _fail_if(stack == 0, f"a stack of {kernel_stack.STACK_BYTES} bytes")
    return stack


def _fail_if(condition: Value, allocation: str) -> None:
    code = condition.code
    with code.if_then(condition):
        py.set_allocation_error(code, f"cannot allocate {allocation} for a simd kernel")
        code.emit_return(0)


def _store_arguments(frame: Value, arguments: Value, count: Value) -> None:
    code = frame.code
    with code.for_range(0, count) as index:
        value = arguments[index]
        with code.if_then(py.has_type(value, np.ndarray)):
            frame[ARGUMENTS + index] = py.NDArray(value).data
        with code.if_then(~py.has_type(value, np.ndarray)):
            frame[ARGUMENTS + index] = code.emit_call("PyFloat_AsDouble", F64, value).to_bits()


def _define_run_frame(module: Module) -> None:
    """`run_frame(frame, launch, stack, is_parallel)` runs every stage on `stack`."""
    code = module.define_function("run_frame", VOID, PTR, PTR, PTR, I64)
    frame, launch, stack, is_parallel = code.parameters
    with (
        kernel_stack.use_stack(stack),
        code.for_range(0, load_header_field(launch, "stages")) as stage,
    ):
        with code.if_then(is_parallel == 0):
            emit_task_call(frame, launch, stage, 0, load_header_field(launch, "items"))
        with code.if_then(is_parallel != 0):
            code.emit_call("run_stage", VOID, frame, launch, stage)
