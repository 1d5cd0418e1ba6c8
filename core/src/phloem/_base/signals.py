"""Control over the exceptions that signal handlers raise, such as Ctrl-C's `KeyboardInterrupt`.

Python runs a handler in the main thread, between any two instructions. Blocking a signal does not
prevent that, since another thread then receives it, so the handlers are wrapped for the duration.
"""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, at 10 times the cost
import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from types import FrameType
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Handler: TypeAlias = Callable[[int, FrameType | None], object]

_SIGNAL_NUMBERS = sorted(_signal.valid_signals())
_SignalAction = ctypes.c_uint64 * 32  # at least sizeof(struct sigaction) on every platform
_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: None


def defer_signals(function: Callable[[], T]) -> T:
    """Call `function`, and only then the handlers of the signals that arrived meanwhile."""
    pending: dict[int, tuple[Handler, FrameType | None]] = {}

    def queue_signal(handler: Handler, number: int, frame: FrameType | None) -> None:
        pending[number] = handler, frame

    try:
        return _wrap_handlers(function, queue_signal)
    finally:
        if pending:
            with ExitStack() as stack:  # which runs each handler even if another raises
                while pending:
                    number, (handler, frame) = pending.popitem()
                    stack.callback(handler, number, frame)


def propagate_signal_errors(function: Callable[[], T]) -> T:
    """Call `function`, and raise what a signal handler raised, even if `function` caught it."""
    errors: list[BaseException] = []

    def record_error(handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            errors.append(error)
            raise

    try:
        return _wrap_handlers(function, record_error)
    finally:
        if errors:
            raise errors.pop()


def _wrap_handlers(
    function: Callable[[], T], wrapper: Callable[[Handler, int, FrameType | None], None]
) -> T:
    """Call `function`, with `wrapper(handler, number, frame)` in place of each Python handler."""
    saved: dict[int, tuple[Handler, Any]] = {}
    is_active = True

    def handle_signal(number: int, frame: FrameType | None) -> None:
        if is_active:
            wrapper(saved[number][0], number, frame)
        else:  # `function` installed a handler that chains to this one
            saved[number][0](number, frame)

    def restore_handlers() -> None:
        nonlocal is_active
        for number, (handler, action) in saved.items():
            if _signal.getsignal(number) is handle_signal:
                _signal.signal(number, handler)
            if _signal.getsignal(number) is handler:
                _sigaction(number, action, None)
        is_active = False

    try:
        has_handler = map(callable, map(_signal.getsignal, _SIGNAL_NUMBERS))
        for number in compress(_SIGNAL_NUMBERS, has_handler):
            # `signal` resets the flags, and any handler that a C library put in front of Python's.
            action = _SignalAction()
            _sigaction(number, None, action)
            saved[number] = _signal.getsignal(number), action
            try:
                _signal.signal(number, handle_signal)
            except ValueError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from a handler
                    raise
                saved.clear()  # this is not the main thread, so no handler runs in it
                break
        result = function()
        restore_handlers()
    except BaseException:  # unlike `finally`, this also repeats a restore that was interrupted
        restore_handlers()
        raise
    return result
