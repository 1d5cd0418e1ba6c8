"""Core's locks are released whenever a signal arrives."""

import signal

import pytest

PROGRAM = """
import signal
from phloem.plugin import SETUP_LOCK

signal.signal(signal.SIGALRM, signal.default_int_handler)
for trial in range(200):
    try:
        signal.setitimer(signal.ITIMER_REAL, 5e-5 + trial * 1e-7)
        while True:
            with SETUP_LOCK:
                pass
    except KeyboardInterrupt:
        assert not SETUP_LOCK._is_owned(), trial
print("released")
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_a_signal_never_leaves_a_lock_acquired(python):
    assert python(PROGRAM) == "released\n"
