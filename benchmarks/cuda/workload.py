"""Each implementation's call on the GPU, and the two clocks that time it.

The implementations share a process and a fixture, and allocate their results in the timed region.
"""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import torch

import phloem as ph
from benchmarks.cuda.cases import CHAINS
from benchmarks.cuda.operands import count_moved_bytes, create_fixture
from benchmarks.layers.comparison import compare_results
from phloem.bench.case import Case, Implementation, PreparedCall, UnsupportedCaseError
from phloem.bench.verification import check_shape_and_dtype

BACKENDS = {"phloem": "cuda", "cudnn": "cudnn"}
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}

torch.backends.cudnn.allow_tf32 = False  # as in phloem


def _time_on_device(call: Callable[[], Any], call_count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # keeps the GPU busy while the first timed call is issued
    start.record()
    for _ in range(call_count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _time_on_host(call: Callable[[], Any], call_count: int) -> float:
    """A batch is too short to fill the GPU's queue, so no call waits for the device."""
    torch.cuda.synchronize()
    return timeit.timeit(call, number=call_count)


def _convert_operand(tensor: Any, variant: str) -> Any:
    if not tensor.is_floating_point():  # indices are checked on the host, so they need a copy there
        return ph.tensor(tensor.cpu())
    if variant == "torch":
        return tensor
    return ph.tensor(tensor) if variant == "tensor" else cupy.from_dlpack(tensor)


def _bind_phloem(case: Case, variant: str) -> Callable[[], Any]:
    fixture = create_fixture(case)
    function = ph.fuse(CHAINS[case.op](ph)) if case.op in CHAINS else getattr(ph, case.op)
    options = dict(fixture.options)
    if "out" in options:  # not the reference's own
        options["out"] = _convert_operand(torch.empty_like(options["out"]), variant)
    return partial(function, *(_convert_operand(x, variant) for x in fixture.operands), **options)


def _run_on_backend(backend: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with ph.use(backend):
            return function(*arguments)
    except ph.BackendError as error:
        if backend == "cudnn":  # which has only some ops
            raise UnsupportedCaseError from error
        raise


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    fixture, library = create_fixture(case), implementation.library
    time_calls = _time_on_host if case.family == "launch" else _time_on_device
    if library in BACKENDS:
        call = _bind_phloem(case, implementation.variant)
        if case.family != "launch":  # launches are timed with the default selection
            run = partial(_run_on_backend, BACKENDS[library])
            return PreparedCall(
                partial(run, call), torch.from_dlpack, partial(run, time_calls, call)
            )
    elif library == "copy":
        call = fixture.operands[0].new_ones(count_moved_bytes(case) // 8, dtype=torch.float32).clone
        return PreparedCall(call, lambda _: None, partial(time_calls, call))
    elif library == "torch.compile":
        torch.compiler.reset()
        call = partial(torch.compile(fixture.forward, dynamic=False), *fixture.operands)
    else:
        call = fixture.run_eager
    return PreparedCall(call, torch.from_dlpack, partial(time_calls, call))


def verify_result(case: Case, result: Any) -> None:
    if result is not None:  # a copy has no result to compare
        expected = create_fixture(case).run_eager()
        check_shape_and_dtype(result, expected.shape, expected.dtype)
        compare_results(case, result.double(), expected.double(), TOLERANCES[case.dtype], torch)
