"""PyTorch, eager. A gradient is the kernel that autograd calls, or else autograd itself."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.layers.operands import (
    create_inputs,
    create_output_gradient,
    get_forward_name,
    get_gradient_index,
)
from benchmarks.ops.torch import from_torch, to_torch
from phloem.bench.case import Case, PreparedCall, UnsupportedCaseError

aten = torch.ops.aten


def _sum_nd_strided(src: Any, dst: Any, strides: int) -> Any:
    out = dst.clone()
    out[::strides, ::strides] += src
    return out


_FORMS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
    "logsumexp": lambda x, axis: torch.logsumexp(x, axis),
    "equal": torch.eq,
    "prod": lambda x, axis: torch.prod(x, axis),
    "max": lambda x, axis: torch.amax(x, axis),
    "min": lambda x, axis: torch.amin(x, axis),
    "absmax": lambda x, axis: torch.amax(x.abs(), axis),
    "argmax": lambda x, axis: torch.argmax(x, axis),
    "layer_norm": lambda x, *weights: functional.layer_norm(x, x.shape[-1:], *weights),
    "rms_norm": lambda x, weight: functional.rms_norm(x, x.shape[-1:], weight, 1e-6),
    "batch_norm": functional.batch_norm,
    "lrn": lambda x, **rest: functional.local_response_norm(x, 5, **rest),
    "max_pool": lambda x, window, **rest: functional.max_pool2d(x, window, **rest),
    "avg_pool": lambda x, window, **rest: functional.avg_pool2d(x, window, **rest),
    "dropout": lambda x, p, seed: functional.dropout(x, p),
    "embedding": lambda table, indices: functional.embedding(indices, table),
    "take_along_axis": lambda x, indices, axis: torch.gather(x, axis, indices),
    "contiguous": torch.Tensor.contiguous,
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "concat": lambda *xs, axis: torch.cat(xs, axis),
    "nd_strided": lambda x, strides: x[::strides, ::strides],
    "unpad": lambda x, lengths: x[lengths:-lengths, lengths:-lengths],
    "sum_nd_strided": _sum_nd_strided,
    "conv": functional.conv2d,
}


def get_forward(name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """Return PyTorch's form of phloem's op `name`, with `options` bound."""
    function = _FORMS.get(name) or getattr(torch, name, None) or getattr(functional, name)
    return partial(function, **options)


def prepare_backward(
    forward: Callable[..., Any], inputs: list[Any], index: int, dy: Any
) -> Callable:
    """Run `forward`, and return the call that computes the gradient of `inputs[index]`."""
    tracked = [x.detach().requires_grad_(i == index) for i, x in enumerate(inputs)]
    y = forward(*tracked)
    return lambda: torch.autograd.grad(y, tracked[index], dy, retain_graph=True)[0]


def _bind_backward_kernel(case: Case, inputs: list[Any], dy: Any) -> Callable[[], Any] | None:
    """Return the kernel that is the whole backward pass, without autograd's overhead, or None."""
    x, options, name = inputs[0], case.options, get_forward_name(case)
    if name.endswith("pool"):
        window = options["window"]
        geometry = [
            [n] * 2 for n in (window, options.get("stride", window), options.get("padding", 0))
        ]
        if name == "avg_pool":
            return partial(aten.avg_pool2d_backward.default, dy, x, *geometry, False, True, None)
        indices = aten.max_pool2d_with_indices(x, *geometry)[1]
        backward = aten.max_pool2d_with_indices_backward.default
        return partial(backward, dy, x, *geometry, [1, 1], False, indices)
    if name == "layer_norm":
        saved = aten.native_layer_norm(x, x.shape[-1:], *inputs[1:], 1e-5)[1:]
        arguments = (dy, x, x.shape[-1:], *saved, *inputs[1:], [True, False, False])
        return lambda: aten.native_layer_norm_backward.default(*arguments)[0]
    if name == "contiguous":
        return dy.clone
    if name in ("sum", "mean"):  # autograd would only give a view
        column, count = dy.unsqueeze(options["axis"]), x.shape[options["axis"]]
        return lambda: (column / count if name == "mean" else column).expand_as(x).contiguous()
    return None


def prepare_call(case: Case, variant: str) -> PreparedCall:
    if case.op == "pool":
        raise UnsupportedCaseError
    inputs = list(map(to_torch, create_inputs(case)))
    forward, index = get_forward(get_forward_name(case), case.options), get_gradient_index(case)
    if index is None:
        return PreparedCall(partial(forward, *inputs), from_torch)
    dy = to_torch(create_output_gradient(case))
    call = _bind_backward_kernel(case, inputs, dy) or prepare_backward(forward, inputs, index, dy)
    return PreparedCall(call, from_torch)
