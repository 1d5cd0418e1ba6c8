"""Every float32 and 16-bit argument of the inexact functions, against PyTorch in float64."""

import math

import pytest
import torch

import phloem as ph
from phloem.plugin import Accuracy

CHUNK = 2**27


def compute_softplus(x):
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def compute_gelu_tanh(x):
    return x.clamp(min=-1e4) * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


REFERENCES = {
    **{name: getattr(torch, name) for name in ("exp", "log", "sin", "cos", "tan", "tanh", "erf")},
    "sigmoid": torch.sigmoid,
    "log_sigmoid": lambda x: -compute_softplus(-x),
    "softplus": compute_softplus,
    "silu": lambda x: x.clamp(min=-1e4) * torch.sigmoid(x),
    "elu": lambda x: torch.where(x > 0, x, torch.expm1(x)),
    "gelu": lambda x: x.clamp(min=-1e4) * (torch.erfc(-x / math.sqrt(2)) / 2),
    "gelu tanh": compute_gelu_tanh,
}


def iterate_all_values(dtype):
    bits = 8 * dtype.itemsize
    kind, half = getattr(torch, f"int{bits}"), 2 ** (bits - 1)
    for start in range(-half, half, CHUNK):
        yield torch.arange(start, min(start + CHUNK, half), device="cuda").to(kind).view(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_every_argument(name, dtype):
    op, *options = name.split()
    function, limits = getattr(ph, op), torch.finfo(dtype)
    relative = function.op.accuracy is Accuracy.RELATIVE and dtype is torch.float32
    max_error, worst_argument = 0.0, None
    for x in iterate_all_values(dtype):
        with ph.use("cuda"):
            actual = function(x, *options).double()
        exact = REFERENCES[name](x.double())
        size = exact.abs().clamp(limits.tiny, limits.max)
        error = (actual - exact).abs()
        if relative:
            error = (error - limits.tiny * limits.eps) / exact.abs()
        else:
            error /= (size.view(torch.int64) & 0x7FF << 52).view(torch.float64) * limits.eps
        matches = (actual == exact.to(dtype)) | (actual.isnan() & exact.isnan())
        value, index = error.nan_to_num(math.inf).masked_fill(matches, 0).max(0)
        if value > max_error:
            max_error, worst_argument = value.item(), x[index].item()
    unit = "relative" if relative else "ULP"
    print(f"\n{name}, {dtype}: at most {max_error:.3g} {unit}, at {worst_argument}")
    assert max_error <= (3e-5 if relative else 4 if dtype is torch.float32 else 1)
