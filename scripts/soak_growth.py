"""The checks of `soak.py` that memory stays bounded and time grows linearly, at large sizes."""

import asyncio
import gc
import itertools
import math
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil

import phloem as ph

MIB = 1 << 20
Result = tuple[bool, str]
"""Whether a check passed, and what it measured."""


def get_resident_mib() -> float:
    return psutil.Process().memory_info().rss / MIB


def measure_levels(run_round: Callable[[], object], round_count: int, slack_mib: float) -> Result:
    """Whether memory in the second half of the rounds stays within `slack_mib` of the first's."""
    levels = []
    for _ in range(round_count):
        run_round()
        levels.append(round(get_resident_mib()))
    half = round_count // 2
    return max(levels[half:]) <= max(levels[:half]) + slack_mib, f"MiB after each round: {levels}"


def measure_peak(run: Callable[[], object], limit_mib: float) -> Result:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1] / MIB
    return peak <= limit_mib, f"{peak:.0f} MiB at the peak, of {limit_mib:.0f} allowed"


def measure_scaling(run: Callable[[int], object], size: int) -> Result:
    """Whether ten times `size` takes at most 20 times as long. Quadratic time takes 100."""
    run(max(size // 4, 1))
    seconds = []
    for count in size, 10 * size:
        start = time.perf_counter()
        run(count)
        seconds.append(time.perf_counter() - start)
    report = f"{seconds[0]:.3f} s for {size:,}, and {seconds[1]:.3f} s for {10 * size:,}"
    return seconds[1] <= 20 * seconds[0], report


def check_fuse_arguments() -> Result:
    """A function that is fused anew for each call keeps no 320 MiB argument, with no collector."""
    gc.disable()

    def run_round() -> None:
        for _ in range(4):
            ph.fuse(lambda x: ph.relu(x) + 1)(np.ones(80 * MIB, np.float32))

    return measure_levels(run_round, 10, 32)


def check_fused_expressions() -> Result:
    """4,000 distinct fused expressions leave memory level."""
    x, functions = np.ones(64, np.float32), (ph.neg, ph.abs, ph.relu, ph.sqrt)
    programs = itertools.product(functions, repeat=6)

    def run_round() -> None:
        for program in itertools.islice(programs, 400):

            def run_program(x: ph.Tensor, program: tuple = program) -> ph.Tensor:
                for function in program:
                    x = function(x)
                return x

            ph.fuse(run_program)(x)

    return measure_levels(run_round, 10, 32)


def check_pool_reducers() -> Result:
    """10,000 reducers that each hold 1 MiB are all freed."""
    x = np.ones((1, 1, 8), np.float32)

    def run_round() -> None:
        for _ in range(1000):
            payload = np.ones(MIB, np.uint8)
            ph.pool(x, lambda a, axis, payload=payload: np.max(a, axis), 2)

    return measure_levels(run_round, 10, 16)


def check_trace_tasks() -> Result:
    """A task that outlives its `ph.trace()` block logs none of a million calls."""

    async def call_ops() -> Result:
        x = np.ones(4, np.float32)
        return measure_levels(lambda: all(ph.relu(x) is not x for _ in range(100_000)), 10, 8)

    async def start_task() -> Result:
        with ph.trace() as log:
            task = asyncio.create_task(call_ops())
        passed, report = await task
        return passed and not log.calls, f"{len(log.calls)} calls logged; {report}"

    return asyncio.run(start_task())


def check_saved_constants() -> Result:
    """2,000 uses of one 4 MiB NumPy constant under `value_and_grad` keep one copy."""
    constant = np.eye(1024, dtype=np.float32)

    def compute_loss(x: ph.Tensor) -> ph.Tensor:
        for _ in range(2000):
            x = ph.matmul(constant, x)
        return ph.sum(x)

    return measure_peak(partial(ph.value_and_grad(compute_loss), np.ones(1024, np.float32)), 40)


def check_broadcast_matmul() -> Result:
    """The gradient of (1024, 1024) @ (2560, 1024, 1) makes no matrix for each batch item."""
    a, b = np.ones((1024, 1024), np.float32), np.ones((2560, 1024, 1), np.float32)
    return measure_peak(partial(ph.value_and_grad(lambda p: ph.sum(p[0] @ p[1])), (a, b)), 110)


def check_row_filling() -> Result:
    """Filling an empty Tensor by rows takes linear time."""

    def fill_rows(row_count: int) -> None:
        tensor, row = ph.empty((row_count, 768)), np.ones(768, np.float32)
        for index in range(row_count):
            tensor[index] = row

    return measure_scaling(fill_rows, 10_000)


def check_concat_gradient() -> Result:
    """The gradient of `concat` takes time linear in its operands."""
    differentiate = ph.value_and_grad(lambda arrays: ph.sum(ph.concat(arrays)))
    return measure_scaling(lambda count: differentiate([np.ones(4)] * count), 4000)


def check_opencl_fusion() -> Result:
    """A chain of fused softmaxes compiles in linear time on `opencl`. Needs a device."""
    x = np.ones((8, 100), np.float32)

    def run_chain(length: int) -> None:
        scale = float(np.random.default_rng().uniform(1, 2))  # so that no driver has it cached
        source = "lambda x: " + "ph.softmax(" * length + f"x * {scale}" + ")" * length
        with ph.use("opencl"):
            ph.fuse(eval(source, {"ph": ph}))(x)

    return measure_scaling(run_chain, 4)


def check_shape_cycling() -> Result:
    """A call's cost rises gradually as a cycle of shapes grows to 42,000, past the caches' size."""
    values, microseconds = np.ones(1 << 16, np.float32), []
    shapes = sorted(itertools.product(range(1, 200), range(1, 200), range(2, 40)), key=math.prod)
    arrays = [values[: math.prod(shape)].reshape(shape) for shape in shapes[:42_000]]
    for count in 420, *range(4200, 42_001, 4200):
        for _ in range(3):
            start = time.thread_time()
            for x in arrays[:count]:
                ph.softmax(x)
        microseconds.append(round((time.thread_time() - start) / count * 1e6, 1))
    # A cache that drops everything when it is full makes the whole rise in one step.
    is_gradual = max(np.diff(microseconds)) < 0.6 * max(microseconds)
    report = f"µs for a call among 420, 4,200, 8,400, ... shapes: {microseconds}"
    return is_gradual and microseconds[1] <= 3 * microseconds[0], report


GROWTH_CHECKS = (
    check_fuse_arguments,
    check_fused_expressions,
    check_pool_reducers,
    check_trace_tasks,
    check_saved_constants,
    check_broadcast_matmul,
    check_row_filling,
    check_concat_gradient,
    check_opencl_fusion,
    check_shape_cycling,
)
