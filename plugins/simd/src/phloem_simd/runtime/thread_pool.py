"""The thread pool, in compiled code.

The caller opens a job and works on it too. Each thread starts on its own range of the chunks, so
that repeated calls find their data in the same core's cache, and then steals from the other ranges.
The caller waits only for workers that have joined the job, never for one to wake. An idle worker
spins briefly and then sleeps.
"""

import os
from collections.abc import Callable

import numpy as np

from phloem_simd.codegen.compiler import make_immortal
from phloem_simd.codegen.ir import I32, I64, PTR, VOID, Function, Module, Value, Variable
from phloem_simd.codegen.target import get_isa
from phloem_simd.runtime import scheduler
from phloem_simd.runtime.cpu_limits import MAX_THREADS, get_thread_count
from phloem_simd.runtime.float_mode import use_ieee_mode
from phloem_simd.runtime.kernel_stack import use_stack
from phloem_simd.runtime.task_abi import emit_task_call, load_header_field

# Indices into the shared state, an array of i64. Different writers use different cache lines.
_LINE = 16
_JOB, _FRAME, _LAUNCH, _STAGE, _CHUNK_COUNT, _ACTIVE_THREADS = range(6)
_BUSY, _STARTUP, _WORK_SINCE_WAKE = range(_LINE, _LINE + 3)
# Indices into the record of one thread.
_NEXT_CHUNK, _IN_JOB = 0, _LINE
_ASLEEP, _WAKE_LOCK, _HANDLE, _EXCLUDED_CORE, _STACK = range(2 * _LINE, 2 * _LINE + 5)
_RECORD_WORDS = 3 * _LINE

_NOT_STARTED, _STARTING, _STARTED = range(3)
# `_JOB` packs the job's number, whether it is open, and the number of workers that have joined.
_OPEN, _NEXT_JOB = 1 << 16, 1 << 17
_SPINS_BEFORE_SLEEP = 1 << 13
_SPINS_PER_YIELD = 1 << 7
_SPINS_FOR_STRAGGLERS = 1 << 11
_WAKE_MIN_WORK = 1 << 22
"""Work between wake-ups of sleeping workers, so that the system call is a small fraction of it."""

_memory = make_immortal(np.zeros(_RECORD_WORDS * (MAX_THREADS + 2), np.int64))
_state = _memory[-_memory.ctypes.data // 8 % _LINE :]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _state.fill(0))  # the child starts new workers


def define_functions(module: Module) -> None:
    """Define `start_workers()`, which needs the GIL, and `run_stage(frame, launch, stage)`."""
    _define_run_chunks(module)
    _define_worker_loop(module)
    _define_start_workers(module)
    _define_run_stage(module)


def _get_state(code: Function) -> tuple[Value, Callable[[Value], Value]]:
    """The shared state, and a function from a thread's rank to its record."""
    state = code.make_constant(PTR, _state.ctypes.data).as_pointer(I64)
    return state, lambda rank: state.offset_by((rank + 1) * _RECORD_WORDS)


def _emit_spin(code: Function, spin_count: Variable) -> None:
    spin_count.value += 1
    if get_isa().x86:
        code.emit_call("llvm.x86.sse2.pause", VOID)
    with code.if_then(spin_count.value % _SPINS_PER_YIELD == 0):
        scheduler.yield_cpu(code)  # the awaited thread may be waiting for this core


def _define_run_chunks(module: Module) -> None:
    """`run_chunks(rank)` claims and runs chunks until none is left."""
    code = module.define_function("run_chunks", VOID, I64)
    state, get_record = _get_state(code)
    frame, launch = state[_FRAME].convert_to(PTR), state[_LAUNCH].convert_to(PTR)
    stage, chunk_count, active_threads = state[_STAGE], state[_CHUNK_COUNT], state[_ACTIVE_THREADS]
    items, grain = load_header_field(launch, "items"), load_header_field(launch, "grain")
    with code.for_range(0, active_threads) as distance:
        owner = (code.parameters[0] + distance) % active_threads
        next_chunk = get_record(owner).offset_by(_NEXT_CHUNK)
        end = (owner + 1) * chunk_count // active_threads
        with code.loop_forever() as break_if:
            break_if(next_chunk.atomic_load() >= end)
            chunk = next_chunk.atomic_update("add", 1)
            break_if(chunk >= end)
            first = chunk * grain
            emit_task_call(frame, launch, stage, first, (first + grain).min(items))


def _define_worker_loop(module: Module) -> None:
    """`worker_loop(rank)` joins each job that opens, and never returns."""
    code = module.define_function("worker_loop", VOID, I64)
    state, get_record = _get_state(code)
    (rank,), job = code.parameters, state.offset_by(_JOB)
    record = get_record(rank)
    asleep = record.offset_by(_ASLEEP)
    last_job, spin_count = Variable(rank.constant_like(0)), Variable(rank.constant_like(0))

    def can_join(status: Value) -> Value:
        is_new = status // _NEXT_JOB != last_job.value
        return ((status & _OPEN) != 0) & is_new & (rank < state[_ACTIVE_THREADS])

    with code.loop_forever():
        status = job.atomic_load()
        with code.if_then(can_join(status)), code.if_then(job.compare_exchange(status, status + 1)):
            record[_IN_JOB] = 1
            code.emit_call("run_chunks", VOID, rank)
            record[_IN_JOB] = 0
            job.atomic_update("add", -1)
            last_job.value, spin_count.value = status // _NEXT_JOB, 0
        _emit_spin(code, spin_count)
        with code.if_then(spin_count.value >= _SPINS_BEFORE_SLEEP):
            spin_count.value = 0
            asleep.atomic_update("xchg", 1)
            stays_awake = Variable(can_join(job.atomic_load()))  # a job may have opened just now
            with code.if_then(stays_awake.value):
                stays_awake.value = asleep.atomic_update("xchg", 0) == 1
            with code.if_then(~stays_awake.value):
                _acquire_lock(record[_WAKE_LOCK].convert_to(PTR))


def _acquire_lock(lock: Value) -> None:
    lock.code.emit_call("PyThread_acquire_lock", I32, lock, lock.code.make_constant(I32, 1))


def _define_start_workers(module: Module) -> None:
    """Workers have no Python thread state, so nothing waits for them at exit."""
    main = module.define_function("worker_main", VOID, PTR)
    rank = main.parameters[0].convert_to(I64)
    with use_ieee_mode(main), use_stack(_get_state(main)[1](rank)[_STACK].convert_to(PTR)):
        main.emit_call("worker_loop", VOID, rank)

    code = module.define_function("start_workers", VOID)
    state, get_record = _get_state(code)
    startup = state.offset_by(_STARTUP)
    with (
        code.if_then(startup.atomic_load() == _NOT_STARTED),
        code.if_then(startup.compare_exchange(_NOT_STARTED, _STARTING)),
    ):
        with code.for_range(1, get_thread_count()) as rank:
            record = get_record(rank)
            record[_HANDLE], record[_EXCLUDED_CORE] = scheduler.NO_THREAD, -1
            lock = code.emit_call("PyThread_allocate_lock", PTR)
            stack = code.emit_call("map_stack", PTR)
            # If a worker fails to start, the other threads steal its chunks.
            with code.if_then((lock != 0) & (stack != 0)):
                _acquire_lock(lock)
                record[_WAKE_LOCK], record[_STACK] = lock.convert_to(I64), stack.convert_to(I64)
                record[_HANDLE] = code.emit_call(
                    "PyThread_start_new_thread", I64, code.get_address(main), rank.convert_to(PTR)
                )
        startup.atomic_update("xchg", _STARTED)


def _wake_worker(code: Function, record: Value) -> None:
    core, asleep = scheduler.get_current_core(code), record.offset_by(_ASLEEP)
    with code.if_then(record[_EXCLUDED_CORE] != core):
        record[_EXCLUDED_CORE] = core
        scheduler.set_affinity(record[_HANDLE], core, pin=False)
    with (
        code.if_then(asleep.atomic_load() == 1),
        code.if_then(asleep.atomic_update("xchg", 0) == 1),
    ):
        code.emit_call("PyThread_release_lock", VOID, record[_WAKE_LOCK].convert_to(PTR))


def _migrate_straggler(code: Function, record: Value) -> None:
    """An overdue worker has been preempted by another process: move it to the caller's core."""
    with code.if_then(record.offset_by(_IN_JOB).atomic_load() == 1):
        record[_EXCLUDED_CORE] = -1
        scheduler.set_affinity(record[_HANDLE], scheduler.get_current_core(code), pin=True)


def _define_run_stage(module: Module) -> None:
    code = module.define_function("run_stage", VOID, PTR, PTR, I64)
    state, get_record = _get_state(code)
    frame, launch, stage = code.parameters
    items, grain, work = (load_header_field(launch, name) for name in ("items", "grain", "work"))
    job, busy = state.offset_by(_JOB), state.offset_by(_BUSY)
    is_started = state.offset_by(_STARTUP).atomic_load() == _STARTED
    is_serial = Variable((grain >= items) | ~is_started | (get_thread_count() == 1))
    with code.if_then(~is_serial.value):
        is_serial.value = ~busy.compare_exchange(0, 1)  # another caller is using the workers
    with code.if_then(is_serial.value):
        emit_task_call(frame, launch, stage, 0, items)
        code.emit_return()

    chunk_count = (items + grain - 1) // grain
    active_threads = chunk_count.min(get_thread_count())
    with code.for_range(0, active_threads) as rank:
        get_record(rank)[_NEXT_CHUNK] = rank * chunk_count // active_threads
    state[_FRAME], state[_LAUNCH] = frame.convert_to(I64), launch.convert_to(I64)
    state[_STAGE], state[_CHUNK_COUNT], state[_ACTIVE_THREADS] = stage, chunk_count, active_threads
    job.atomic_update("add", _NEXT_JOB + _OPEN)

    state[_WORK_SINCE_WAKE] += work
    with code.if_then(state[_WORK_SINCE_WAKE] >= _WAKE_MIN_WORK):
        state[_WORK_SINCE_WAKE] = 0
        with code.for_range(1, active_threads) as rank:
            _wake_worker(code, get_record(rank))

    code.emit_call("run_chunks", VOID, 0)
    spin_limit = _SPINS_FOR_STRAGGLERS + work // chunk_count // 128
    status = Variable(job.atomic_update("and", ~_OPEN))
    spin_count = Variable(stage.constant_like(0))
    with code.loop_forever() as break_if:
        break_if(status.value % _OPEN == 0)
        _emit_spin(code, spin_count)
        with (
            code.if_then(spin_count.value == spin_limit),
            code.for_range(1, active_threads) as rank,
        ):
            _migrate_straggler(code, get_record(rank))
        status.value = job.atomic_load()
    busy.atomic_update("xchg", 0)
