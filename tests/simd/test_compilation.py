"""Compilation survives interruption, and its memory is bounded and freed."""

import gc
import signal

import numpy as np
import pytest

import phloem as ph
from phloem.formula import Value, row_sum
from phloem.plugin import Accuracy, Axis, MemoryBudget, declare
from phloem_simd import shortcut
from phloem_simd.backend import Simd
from phloem_simd.codegen import compiler

from .processes import requires_linux, run_in_process


@pytest.mark.slow
def test_an_exception_in_any_function_of_a_first_call_propagates_and_the_retry_works():
    code = """
        import inspect
        visited, outcomes = set(), []

        def inject_once_per_site(frame, event, _):
            code = frame.f_code  # signals are handled on entry to a function and after a call
            if "phloem_simd" not in code.co_filename or code.co_flags & inspect.CO_GENERATOR:
                return
            is_fine_grained = code.co_filename.endswith(("thread.py", "launcher.py"))
            site = code, frame.f_lasti
            is_site = event == "call" or (event == "c_return" and is_fine_grained)
            if is_site and site not in visited:
                visited.add(site)
                raise KeyboardInterrupt

        while True:
            sys.setprofile(inject_once_per_site)
            try:
                result = ph.neg(x)
                break
            except KeyboardInterrupt:
                outcomes.append(threading.stack_size())
            finally:
                sys.setprofile(None)
        print(len(outcomes) == len(visited) > 150, set(outcomes), np.array_equal(result, -x))
        thread = threading.Thread(target=lambda: print(np.array_equal(ph.abs(x), abs(x))))
        thread.start()
        thread.join(60)
    """
    assert run_in_process(code) == ["True", "{0}", "True", "True"]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_inside_llvm_propagates_and_releases_its_lock():
    code = """
        import signal
        import llvmlite.binding as llvm

        def interrupt():
            if (count := next(lock_counts)) == target:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        ph.relu(x)
        llvm.ffi.register_lock_callback(interrupt, lambda: None)
        for target in range(0, 30, 3):
            lock_counts = iter(range(10**6))
            try:
                ph.neg(x)
            except KeyboardInterrupt:
                print("interrupted")
        thread = threading.Thread(target=lambda: print(np.array_equal(ph.neg(x), -x)))
        target = -1
        thread.start()
        thread.join(60)
    """
    assert run_in_process(code) == ["interrupted"] * 10 + ["True"]


def test_kernels_compile_at_exit_and_when_no_thread_can_start():
    code = """
        import _thread, atexit

        def refuse_thread(*arguments):
            raise RuntimeError("can't start new thread")

        atexit.register(lambda: print(np.array_equal(ph.abs(x), abs(x))))
        start_thread, _thread.start_new_thread = _thread.start_new_thread, refuse_thread
        print(np.array_equal(ph.neg(x), -x))
        _thread.start_new_thread = start_thread
    """
    assert run_in_process(code) == ["True", "True"]


@requires_linux
@pytest.mark.parametrize(
    "call",
    [
        "ph.matmul(x, x.T, out=out)",  # the workspaces
        "run_in_thread(lambda: ph.neg(x[:, :512], out=out))",  # a thread's kernel stack
    ],
)
def test_a_failed_allocation_raises_allocation_error_and_leaves_out_unchanged(call):
    code = f"""
        import resource
        from concurrent.futures import ThreadPoolExecutor

        def run_in_thread(function):
            executor.submit(function).result()

        out, executor = ph.tensor(np.ones((512, 512), np.float32)), ThreadPoolExecutor(1)
        run_in_thread(lambda: None)
        for _ in range(3):  # LLVM aborts without memory, so compile the entry for Tensors first
            ph.neg(x[:, :512], out=ph.zeros((512, 512)))
        limits = resource.getrlimit(resource.RLIMIT_AS)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (6 << 20), limits[1]))
        try:
            {call}
        except ph.AllocationError:
            print((out.numpy() == 1).all())
        resource.setrlimit(resource.RLIMIT_AS, limits)
        {call}
        print((out.numpy() != 1).any())
    """
    assert run_in_process(code, PHLOEM_NUM_THREADS="20") == ["True", "True"]


def make_scaling_op():
    @declare(lambda m, x: 3 * x, Accuracy.ROUNDED)
    def triple(x: Value, axis: Axis = -1) -> Value:
        return 3 * x + 0 * row_sum(x)

    return triple


@pytest.mark.usefixtures("use_simd")
def test_machine_code_is_freed_with_its_formula_but_not_while_a_launch_needs_it(monkeypatch):
    launches, bind, x = [], Simd.bind, np.arange(99.0)
    monkeypatch.setattr(Simd, "bind", lambda *args: launches.append(bind(*args)) or launches[-1])
    ph.neg(x)
    gc.collect()
    gc.disable()
    try:
        existing, triple = set(compiler._engines), make_scaling_op()
        out = triple(x)
        ((reference, engine),) = [p for p in compiler._engines.items() if p[0] not in existing]
        triple.op.clear_caches()
        make_scaling_op()(x)  # unreferenced code is unloaded by the next compilation
        x += 1
        launches[-2].run()
        np.testing.assert_array_equal(out, 3 * x)
        launches.clear()
        assert reference() is None
        make_scaling_op()(x)
        assert engine.closed
    finally:
        gc.enable()


@pytest.mark.usefixtures("use_simd")
def test_cycling_through_more_shapes_than_the_cache_holds_keeps_most_hits(monkeypatch):
    learned, learn = [], shortcut.CompiledShortcut.learn
    monkeypatch.setattr(shortcut, "_ENTRY_BUDGET", MemoryBudget(300_000))
    monkeypatch.setattr(
        shortcut.CompiledShortcut, "learn", lambda *args: learned.append(learn(*args))
    )
    triple, x = make_scaling_op(), np.ones(1000)
    triple(x[:100])
    shape_count = 300_000 // shortcut._ENTRY_BUDGET.used_bytes * 11 // 10
    for _ in range(3):
        learned.clear()
        for length in range(100, 100 + shape_count):
            triple(x[:length])
    assert 0 < len(learned) < shape_count / 2
