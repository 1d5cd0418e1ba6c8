"""Threads, forks, signals and bare environments, each in a process that has compiled nothing."""

import os
import textwrap

import pytest

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
PRELUDE = """
import faulthandler, os, signal, sys, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import phloem as ph

faulthandler.dump_traceback_later(100, exit=True)
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
x = np.random.default_rng(0).standard_normal((256, 1024), np.float32)

def is_correct(t=x):
    return np.allclose(np.asarray(ph.tanh(t)), np.tanh(x), 1e-6)

def run_in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1]
"""


@pytest.fixture
def run_code(python):
    def run_code(code, **variables):
        return python(PRELUDE + textwrap.dedent(code), PHLOEM_NUM_THREADS="3", **variables).split()

    return run_code


def test_eight_threads_share_tensors_and_compile_each_kernel_once(run_code):
    code = """
        from phloem_simd.codegen import compiler

        sources, load = [], compiler.compile_module
        compiler.compile_module = lambda ir, *a, **k: sources.append(str(ir)) or load(ir, *a, **k)
        shared, rows, barrier = ph.tensor(x), ph.empty((8, *x.shape)), threading.Barrier(8)
        fused = ph.fuse(lambda t, n: ph.tanh(t) * n)

        def run_worker(n):
            barrier.wait()
            assert is_correct(shared)
            compiled = sum("void @task(" in source.replace(chr(34), "") for source in sources)
            barrier.wait()
            for _ in range(5):
                fused(shared, float(n), out=rows[n])
            return compiled

        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(8) as threads:
            counts = set(threads.map(run_worker, range(8)))
        expected = np.multiply.outer(np.arange(8), np.tanh(x))
        print(np.allclose(rows.numpy(), expected, 1e-6), *counts)
        print(len(set(sources)) == len(sources))
    """
    assert run_code(code, PHLOEM_BACKEND="simd") == ["True", "1", "True"]


@posix
@pytest.mark.parametrize(
    ("backend", "file", "function"),
    [
        ("simd", "phloem_native/__init__.py", "<module>"),  # discovery
        ("simd", "llvmlite/binding/__init__.py", "<module>"),
        ("simd", "phloem_simd/kernels/elementwise.py", "<module>"),
        ("simd", "phloem_simd/codegen/compiler.py", "generate_object"),
        ("native", "phloem_native/structured.py", "<module>"),
        ("native", "phloem/_backends/call.py", "dtypes"),  # a cached property locks before 3.12
        ("native", "phloem/_tensor/storage.py", "_fetch_buffer"),
    ],
)
def test_a_fork_while_another_thread_is_in_its_first_call(run_code, backend, file, function):
    code = f"""
        shared, reached = ph.tensor(x), threading.Event()

        def pause(frame, event, _):
            code = frame.f_code
            if code.co_name == {function!r} and code.co_filename.endswith({file!r}):
                sys.setprofile(None)
                reached.set()
                time.sleep(0.1)

        import _thread  # which starts simd's LLVM threads
        start_thread = _thread.start_new_thread
        _thread.start_new_thread = lambda target, arguments: start_thread(
            lambda: sys.setprofile(None if reached.is_set() else pause) or target(*arguments), ()
        )
        with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(pause,)) as thread:
            first = thread.submit(is_correct, shared)
            assert reached.wait(60)
            print(run_in_child(lambda: is_correct(shared)), first.result())
    """
    assert run_code(code, PHLOEM_BACKEND=backend) == ["0", "True"]


def test_ops_and_tensors_travel_to_spawned_processes(run_code):
    code = """
        import multiprocessing

        assert is_correct()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            actual = pool.apply(ph.tanh, (ph.tensor(x),))
            pool.close()
            pool.join()
        print(type(actual).__name__, np.array_equal(actual.numpy(), ph.tanh(x)))
    """
    assert run_code(code) == ["Tensor", "True"]


@posix
def test_ctrl_c_stops_a_run_and_leaves_everything_working(run_code):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        # Python drops an interrupt that lands in any `__del__`, and the user then presses again.
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.05)
        shared = ph.tensor(x)
        assert is_correct()
        for trial in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + trial / 2000)
                while True:
                    ph.sum(ph.softmax(ph.tanh(shared)), 0)
            except KeyboardInterrupt:
                pass
        with ThreadPoolExecutor(1) as thread:  # which would wait for any lock that was left held
            total = thread.submit(lambda: ph.sum(ph.softmax(shared)).item()).result()
        print(is_correct(shared), round(total))
    """
    assert run_code(code) == ["True", "256"]


@posix
@pytest.mark.parametrize("backend", ["native", "simd"])
def test_ctrl_c_during_an_update_leaves_the_old_or_the_new_values(run_code, backend):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.05)
        update = ph.ones(x.shape)

        def subtract(weights):
            weights -= update[: len(weights)]

        def assign(weights):
            weights[...] = np.full(weights.shape, time.monotonic() % 100)

        for write in subtract, assign:
            for weights in ph.zeros(x.shape), ph.zeros((1, 1024)):
                write(weights)
                for trial in range(15):
                    try:
                        signal.setitimer(signal.ITIMER_REAL, 0.001 + trial / 7000)
                        while True:
                            write(weights)
                    except KeyboardInterrupt:
                        assert np.ptp(weights.numpy()) == 0
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert run_code(code, PHLOEM_BACKEND=backend) == ["True"]


@posix
def test_deferring_signals_keeps_a_handler_that_a_library_installed_in_c(run_code):
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: print("python", flush=True))
        faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
        ph.neg.pointwise(ph.tensor(x))
        signal.raise_signal(signal.SIGUSR1)
    """
    assert run_code(code, PHLOEM_BACKEND="native")[:2] == ["python", "Stack"]


def test_nothing_is_written_and_no_home_is_needed(run_code):
    code = """
        def report_write(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "tempfile.mkstemp"):
                print(event, arguments)

        sys.addaudithook(report_write)
        for backend in "simd", "native":
            with ph.use(backend):
                print(is_correct(), ph.fuse(lambda t: t + 1)([1.0]))
    """
    nowhere = dict.fromkeys(["HOME", "USERPROFILE", "XDG_CACHE_HOME", "TMPDIR"], os.devnull)
    assert run_code(code, PYTHONDONTWRITEBYTECODE="1", **nowhere) == ["True", "[2.]"] * 2
