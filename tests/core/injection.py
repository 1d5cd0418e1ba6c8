"""Raises an exception at each bytecode instruction of an action in turn, as a signal could."""

import dis
import functools
import inspect
import itertools
import os
import sys

import phloem

CORE_DIRECTORY = os.path.dirname(phloem.__file__)
UNGUARDED_OPCODES = {dis.opmap[name] for name in ("NOP", "PUSH_EXC_INFO", "POP_EXCEPT")}
"""No signal handler runs at these, and an exception there would corrupt the interpreter's state."""
LOCK_NAMES = ("lock", "_lock", "SETUP_LOCK")


class Interrupt(BaseException):
    """Like `KeyboardInterrupt`, which pytest would treat as the end of the session."""


def is_core_file(filename):
    if filename.endswith("locks.py"):  # see `_find_lock_lines`
        return False
    return filename.startswith(CORE_DIRECTORY) or filename == "<phloem op>"


def run_with_interrupt(action, step, is_traced=is_core_file, by_opcode=True, error_type=Interrupt):
    """Run `action`, raising at its `step`th trace event. Returns where, or None if it had fewer."""
    position, steps = None, itertools.count()

    def trace_event(frame, event, _):
        nonlocal position
        if event == "call":
            # Python discards an exception in a generator that it is finalising.
            if frame.f_code.co_flags & inspect.CO_GENERATOR or not is_traced(
                frame.f_code.co_filename
            ):
                return None
            frame.f_trace_opcodes = by_opcode
        if event == "exception" or frame.f_lineno in _find_lock_lines(frame.f_code):
            return trace_event
        if event != "call" and frame.f_code.co_code[frame.f_lasti] in UNGUARDED_OPCODES:
            return trace_event
        if next(steps) == step:
            position = f"{frame.f_code.co_filename}:{frame.f_lineno} ({event} {frame.f_lasti})"
            raise error_type
        return trace_event

    previous_tracer = sys.gettrace()
    sys._getframe().f_trace_opcodes = by_opcode  # from 3.12 on this enables the event globally
    try:
        sys.settrace(trace_event)
        action()
    except error_type:
        return position
    finally:
        sys.settrace(previous_tracer)
    assert position is None, f"the exception at {position} was swallowed"
    return None


@functools.cache
def _find_lock_lines(code):
    """The lines of `with lock:`. No signal handler runs between such a block and its lock."""
    instructions = dis.get_instructions(code)
    lines = {item.positions.lineno for item in instructions if str(item.argval) in LOCK_NAMES}
    return lines and {*lines, None}


def interrupt_every_step(prepare_trial, **options):
    """`prepare_trial()` gives an action and a check. Returns the number of steps interrupted."""
    step = 0
    while True:
        action, check = prepare_trial()
        position = run_with_interrupt(action, step, **options)
        try:
            check(position is not None)
        except Exception as error:
            error.add_note(f"after an exception at {position}")
            raise
        if position is None:
            return step
        step += 1
