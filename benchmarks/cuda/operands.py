"""A case's random operands on the GPU, and PyTorch's computation of it, which is the reference."""

from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import phloem as ph
from benchmarks.cuda.cases import CHAINS
from benchmarks.layers.operands import (
    arrange_gradient_arguments,
    get_forward_name,
    get_gradient_index,
)
from benchmarks.layers.torch import get_forward, prepare_backward
from phloem.bench.case import Case

DEVICE = "cuda"
_SHAPE_ONLY_OPS = ("avg_pool_grad", "embedding_grad")
"""They read only the shape of their first operand."""
_TORCH = SimpleNamespace(**{x: get_forward(x, {}) for x in ("gelu", "silu", "softmax", "rms_norm")})


class Fixture(NamedTuple):
    """What all implementations of a case share."""

    operands: list[Any]
    """phloem's operands, as torch tensors."""
    options: dict[str, Any]
    forward: Callable[..., Any]
    run_eager: Callable[[], Any]
    """For a gradient, only the backward pass, which may use what the forward pass saved."""


@lru_cache(maxsize=1)
def create_fixture(case: Case) -> Fixture:
    """Return the fixture of `case`."""
    ph.empty_cache()  # PyTorch cannot use the memory in CuPy's pool, nor the reverse
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    name, index, options = get_forward_name(case), get_gradient_index(case), dict(case.options)
    dtype = getattr(torch, case.dtype)
    inputs = [torch.randn(shape, device=DEVICE, dtype=dtype) for shape in case.shapes]
    if name in ("log", "batch_norm"):
        inputs[2 * (name == "batch_norm")].abs_()
    if name in ("cross_entropy", "embedding"):
        index_count = case.shapes[0][name == "cross_entropy"]
        inputs[1] = torch.randint(index_count, case.shapes[1], device=DEVICE)
    if "out" in options:
        options["out"] = torch.empty_like(inputs[0])
    if case.family == "launch":  # with no wrapper, whose host time would count
        forward, keywords = getattr(torch, name), dict(options)
        axes = [keywords.pop("axis")] if "axis" in keywords else []
        return Fixture(inputs, options, forward, partial(forward, *inputs, *axes, **keywords))
    forward = CHAINS[name](_TORCH) if name in CHAINS else get_forward(name, options)
    if index is None:
        return Fixture(inputs, options, forward, partial(forward, *inputs))
    y = forward(*inputs)
    dy = torch.randn_like(y)
    run_eager = prepare_backward(forward, inputs, index, dy)
    return Fixture(*arrange_gradient_arguments(case, inputs, dy, y), forward, run_eager)


def count_moved_bytes(case: Case) -> int:
    """Return the bytes that `case` must read and write."""
    fixture = create_fixture(case)
    result_bytes = fixture.run_eager().nbytes
    if case.op == "embedding":  # which reads only the rows that it selects
        return 2 * result_bytes
    return result_bytes + sum(x.nbytes for x in fixture.operands[case.op in _SHAPE_ONLY_OPS :])
