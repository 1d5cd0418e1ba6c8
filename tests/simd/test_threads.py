"""The thread pool, in new processes where its startup and shutdown matter."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phloem as ph
from phloem_simd.runtime.cpu_limits import read_cpu_quota

from .processes import requires_linux, run_in_process

THREAD_COUNTER = """
def count_threads(expected):
    deadline = time.monotonic() + 10  # a thread that has finished compiling may not have exited
    while len(os.listdir("/proc/self/task")) > expected and time.monotonic() < deadline:
        time.sleep(0.001)
    return len(os.listdir("/proc/self/task"))
"""


def run_script(code, **variables):
    return run_in_process(THREAD_COUNTER + textwrap.dedent(code), **variables)


@requires_linux
@pytest.mark.parametrize("threads", [1, 3])
def test_workers_start_with_the_first_large_call(threads):
    code = f"""
        ph.relu(x[0])
        print(count_threads(1))
        ph.relu(x)
        print(count_threads({threads}))
    """
    assert run_script(code, PHLOEM_NUM_THREADS=str(threads)) == ["1", str(threads)]


@requires_linux
def test_the_default_thread_count_follows_the_affinity_mask():
    code = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        ph.relu(x)
        print(count_threads(1))
    """
    assert run_script(code, PHLOEM_NUM_THREADS="") == ["1"]


@requires_linux
def test_idle_workers_sleep_and_the_caller_keeps_its_affinity():
    code = """
        def get_thread_states():
            tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return {open(f"/proc/self/task/{task}/stat").read().split()[2] for task in tasks}

        before = os.sched_getaffinity(0)
        for _ in range(50):
            ph.gelu(x)
        count_threads(3)
        while get_thread_states() != {"S"}:
            time.sleep(0.01)
        print(os.sched_getaffinity(0) == before)
    """
    assert run_script(code, PHLOEM_NUM_THREADS="3") == ["True"]


@requires_linux
def test_a_forked_child_gets_the_same_results_on_workers_of_its_own():
    code = """
        import threading

        def keep_busy():
            while True:
                ph.softmax(x)

        expected = ph.softmax(x)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                same = np.array_equal(ph.softmax(x), expected)
                compiled = np.allclose(ph.tanh(x), np.tanh(x))
                os._exit(0 if same and compiled and count_threads(3) == 3 else 1)
            print(os.waitpid(child, 0)[1])
    """
    assert run_script(code, PHLOEM_NUM_THREADS="3") == ["0"] * 10


def test_the_interpreter_exits_cleanly_while_workers_spin():
    for _ in range(3):  # glibc then overwrites freed memory
        run_script("for _ in range(20): ph.gelu(x)", PHLOEM_NUM_THREADS="64", MALLOC_PERTURB_="165")


def test_eight_threads_at_once_get_their_own_results():
    inputs = np.random.default_rng(1).standard_normal((8, 301, 517), np.float32)

    @ph.use("simd")
    def compute_results(x):
        return ph.log_softmax(ph.silu(x), axis=0), ph.logsumexp(x)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(compute_results, list(inputs) * 20))
    for index, x in enumerate(inputs):
        for actual in results[index::8]:
            for array, expected in zip(actual, compute_results(x), strict=True):
                np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PHLOEM_NUM_THREADS", "0"), ("PHLOEM_NUM_THREADS", "many"), ("PHLOEM_SIMD_ISA", "mmx")],
)
def test_a_bad_setting_is_named(variable, value):
    command = [sys.executable, "-c", "import phloem; phloem.relu([1.0])"]
    environment = {**os.environ, variable: value}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"{variable} is {value!r}" in process.stderr


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/outside/the/container", {"cpu.max": "300000 100000"}, 3),
        ("2:memory:/\n1:cpu,cpuacct:/job", {"cpu,cpuacct/job/cpu.cfs_quota_us": "50000"}, 0.5),
        ("1:cpu,cpuacct:/job", {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}, float("inf")),
    ],
)
def test_the_cpu_quota_is_read_from_control_groups(tmp_path, membership, files, cores):
    files = {"cpu,cpuacct/job/cpu.cfs_period_us": "100000", **files}
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_cpu_quota(tmp_path) == cores


def test_simultaneous_first_calls_start_one_set_of_workers():
    code = """
        ph.neg(x[0])
        results = []

        def negate():
            barrier.wait()
            results.append(np.array_equal(ph.neg(x), -x))

        barrier = threading.Barrier(8)
        threads = [threading.Thread(target=negate) for _ in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(results == [True] * 8, sys.platform != "linux" or count_threads(4) == 4)
    """
    assert run_script(code, PHLOEM_NUM_THREADS="4") == ["True", "True"]


def test_cache_entries_may_be_evicted_and_options_mutated_during_calls():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        from phloem_simd import shortcut

        shortcut._ENTRY_BUDGET.max_bytes = 5000
        axes = [1]

        def sum_rows(seed):
            for length in np.random.default_rng(seed).integers(20, 26, 2000):
                axes[:] = [1]
                assert (ph.sum(np.ones((3, length)), axes) == length).all()

        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as executor:
            print(len(list(executor.map(sum_rows, range(4)))))
    """
    assert run_script(code, PYTHONMALLOC="debug") == ["4"]
