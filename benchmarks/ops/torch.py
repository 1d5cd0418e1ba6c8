"""PyTorch, eager. Gradients use the fused kernels that autograd calls, or work in place."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.ops.catalog import CEILING, EXPONENT, SCALE, SLOPE, get_keywords
from benchmarks.ops.operands import LAYOUTS, create_stored_arrays
from benchmarks.ops.reference import ERF_SLOPE
from phloem.bench.case import Case, PreparedCall

aten = torch.ops.aten

FORMS = {
    "relu": torch.relu,
    "clipped_relu": partial(torch.clamp, min=0, max=CEILING),
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "sigmoid": torch.sigmoid,
    "log_sigmoid": functional.logsigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "abs": torch.abs,
    "neg": torch.neg,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tan": torch.tan,
    "sqrt": torch.sqrt,
    "reciprocal": torch.reciprocal,
    "erf": torch.erf,
    "pow": partial(torch.pow, exponent=EXPONENT),
    "pow_3": partial(torch.pow, exponent=3),
    "scale": partial(torch.mul, other=SCALE),
    "logical_not": lambda x: torch.eq(x, 0, out=torch.empty_like(x)),
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "logsumexp": partial(torch.logsumexp, keepdim=True),
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "relu_grad": lambda y, dy: aten.threshold_backward.default(dy, y, 0),
    "clipped_relu_grad": lambda x, dy: aten.hardtanh_backward.default(dy, x, 0, CEILING),
    "leaky_relu_grad": lambda x, dy: aten.leaky_relu_backward.default(dy, x, SLOPE, False),
    "elu_grad": lambda x, dy: aten.elu_backward.default(dy, 1, 1, 1, False, x),
    "sigmoid_grad": lambda y, dy: aten.sigmoid_backward.default(dy, y),
    # log_sigmoid_backward needs a buffer saved by the forward pass, which this op is not given.
    "log_sigmoid_grad": lambda x, dy: aten.softplus_backward.default(dy, x, -1, 20),
    "tanh_grad": lambda y, dy: aten.tanh_backward.default(dy, y),
    "softplus_grad": lambda x, dy: aten.softplus_backward.default(dy, x, 1, 20),
    "silu_grad": lambda x, dy: aten.silu_backward.default(dy, x),
    "gelu_grad": lambda x, dy: aten.gelu_backward.default(dy, x),
    "gelu_tanh_grad": lambda x, dy: aten.gelu_backward.default(dy, x, approximate="tanh"),
    "abs_grad": lambda x, dy: x.sign().mul_(dy),
    "neg_grad": lambda x, dy: dy.neg(),
    "exp_grad": lambda x, dy: x.exp().mul_(dy),
    "log_grad": lambda x, dy: dy / x,
    "sin_grad": lambda x, dy: x.cos().mul_(dy),
    "cos_grad": lambda x, dy: x.sin().mul_(dy).neg_(),
    "tan_grad": lambda x, dy: x.cos().pow_(-2).mul_(dy),
    "sqrt_grad": lambda x, dy: x.rsqrt().mul_(dy).mul_(0.5),
    "reciprocal_grad": lambda x, dy: x.pow(-2).mul_(dy).neg_(),
    "erf_grad": lambda x, dy: x.square().neg_().exp_().mul_(dy).mul_(ERF_SLOPE),
    "pow_grad": lambda x, dy: x.pow(EXPONENT - 1).mul_(dy).mul_(EXPONENT),
    "pow_3_grad": lambda x, dy: x.square().mul_(dy).mul_(3),
    "scale_grad": lambda x, dy: dy * SCALE,
    "logical_not_grad": lambda x, dy: torch.zeros_like(dy),
    "softmax_grad": lambda y, dy, dim: torch._softmax_backward_data(dy, y, dim, y.dtype),
    "log_softmax_grad": lambda y, dy, dim: torch._log_softmax_backward_data(dy, y, dim, y.dtype),
    "logsumexp_grad": lambda x, dy, dim: torch.softmax(x, dim).mul_(dy),
}


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Return a copy of `array` with the same strides, aligned as PyTorch's own tensors are."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def from_torch(tensor: torch.Tensor) -> np.ndarray:
    """Return a NumPy view of `tensor`."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view("bfloat16")
    return tensor.numpy()


def prepare_call(case: Case, variant: str) -> PreparedCall:
    operands = [LAYOUTS[case.layout].get_view(to_torch(x)) for x in create_stored_arrays(case)]
    return PreparedCall(
        partial(FORMS[case.op], *operands, *get_keywords(case).values()), from_torch
    )
