"""Checks of the host backends that are too slow, or too much a matter of time, for the tests.

Each runs in a process of its own and prints what it measured. The exit status is 1 if any fails.
They need Linux, and `contention` needs two cores that nothing else is using.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from soak_growth import GROWTH_CHECKS, Result, get_resident_mib

import phloem as ph

X = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)


def check_memory() -> Result:
    """A million calls over changing shapes leave memory level."""
    random, levels = np.random.default_rng(0), []
    flat, fused = X.ravel(), ph.fuse(lambda x, n: ph.tanh(x) * n)
    for _ in range(10):
        for round_index in range(10_000):
            rows, columns = map(int, random.integers(2, 50 if round_index % 100 else 1000, 2))
            batch = int(random.integers(1, 20)) if round_index % 100 else 1
            x = flat[: batch * rows * columns].reshape(batch, rows, columns)
            for _ in range(2):  # to learn a shortcut, and to take it
                ph.relu(x)
                ph.sum(x, 1)
                fused(x, round_index / 7)
            ph.softmax(ph.tensor(x)[..., 1:])
            ph.dropout(x, 0.5, round_index)
            ph.max_pool(x, 2)
            ph.matmul(x, X[:columns, :8])
        levels.append(round(get_resident_mib()))
    return max(levels[5:]) < max(levels[:5]) + 32, f"MiB after each 100,000 calls: {levels}"


def check_huge() -> Result:
    """The last elements of more than 2**31 are right. Needs 9 GB."""
    block, last = X[:2, :1021].astype(np.float16), X[2:4, :1021].astype(np.float16)
    x = np.empty((2**31 // block.size + 3, *block.shape), block.dtype)
    x[:-1], x[-1] = block, last
    calls: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "relu": ph.relu,
        "softmax": ph.softmax,
        "sum": lambda x: ph.sum(x, 2),
        "argmax": lambda x: ph.argmax(x, 2),
        "max_pool": lambda x: ph.max_pool(x, 3),
        "conv": lambda x: ph.conv(x, last[None, :, :3], stride=4),
        "matmul": lambda x: ph.matmul(x, last.T),
        "embedding": lambda x: ph.embedding(x, [0, len(x) - 1]),
    }
    with ph.use("native"):
        expected = {name: call(np.array([block, last], float)) for name, call in calls.items()}
    is_correct = {
        name: np.allclose(call(x)[[0, -1]], expected[name], 2**-10, 2**-24)
        for name, call in calls.items()
    }
    return all(is_correct.values()), f"{x.size:,} float16 elements: {is_correct}"


def check_threads() -> Result:
    """Eight threads share a Tensor and compile at once, while the main thread forks."""
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    shared, stop = ph.tensor(X[:128]), threading.Event()

    def is_correct(number: int) -> bool:
        def apply_chain(t: ph.Tensor) -> ph.Tensor:
            for _ in range(number % 24):
                t = ph.tanh(t)
            return ph.softmax(t, number % 2)

        total = ph.sum(ph.fuse(apply_chain)(shared), number % 2)
        return np.allclose(total.numpy(), 1, 3e-5)

    def run_chains(first: int) -> int:
        for number in range(first, sys.maxsize):
            assert is_correct(number)
            if stop.is_set():
                break
        return number - first + 1

    with ThreadPoolExecutor(8) as pool:
        running, statuses = [pool.submit(run_chains, first) for first in range(8)], []
        for number in range(100):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                os._exit(0 if is_correct(number) else 1)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        calls = sum(future.result() for future in running)
    failed = np.count_nonzero(statuses)
    return not failed, f"{calls} chains in threads; {failed} of 100 children hung or were wrong"


def check_idle() -> Result:
    """A process that has run threaded kernels uses no CPU while it waits."""
    for _ in range(100):
        ph.gelu(X)
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(3)
    used = time.process_time() - start
    return used < 0.003, f"{used * 1e3:.2f} ms of CPU in 3 s"


def _spin_forever(core: int) -> None:
    os.sched_setaffinity(0, {core})
    while True:
        pass


def _measure_mean_times(threads: int, cores: list[int]) -> list[float]:
    """Means, since a stall that is rare but long is what matters."""
    os.sched_setaffinity(0, cores)
    os.environ["PHLOEM_NUM_THREADS"] = str(threads)
    times = []
    for x in X[:64], X, np.tile(X, (16, 1)):
        ph.softmax(x)
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 0.5:
            ph.softmax(x)
            calls += 1
        times.append(elapsed / calls)
    return times


def check_contention() -> Result:
    """With another process occupying one of two cores, two threads are not much slower than one."""
    cores, spawn = sorted(os.sched_getaffinity(0))[:2], multiprocessing.get_context("spawn")
    spinner = spawn.Process(target=_spin_forever, args=(cores[-1],), daemon=True)
    spinner.start()
    with spawn.Pool(1, maxtasksperchild=1) as pool:
        times = np.array([pool.apply(_measure_mean_times, (count, cores)) for count in [1, 2] * 5])
    spinner.kill()
    ratios = [round(float(statistics.median(column)), 2) for column in (times[1::2] / times[::2]).T]
    return max(ratios) < 1.5, f"time over one thread's, at 64 K, 1 M and 16 M elements: {ratios}"


CHECKS = {
    check.__name__.removeprefix("check_"): check
    for check in (
        check_idle,
        check_contention,
        check_threads,
        check_memory,
        check_huge,
        *GROWTH_CHECKS,
    )
}


def main() -> int:
    listing = "\n".join(f"  {name:18} {check.__doc__}" for name, check in CHECKS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("check", nargs="?", choices=CHECKS, help="only this one")
    name = parser.parse_args().check
    if name is None:
        statuses = [subprocess.call([sys.executable, __file__, check]) for check in CHECKS]
        return int(any(statuses))
    passed, measured = CHECKS[name]()
    print(f"{name}: {'ok' if passed else 'FAILED'}: {measured}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
