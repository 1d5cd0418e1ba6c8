"""JAX, jitted. Gradients come from `jax.vjp`, whose unused forward work the compiler drops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from benchmarks.layers.operands import (
    create_inputs,
    create_output_gradient,
    get_forward_name,
    get_gradient_index,
)
from phloem.bench.case import Case, PreparedCall, UnsupportedCaseError
from phloem.bench.workload import import_jax

jax = import_jax()


def _expand_spatial(spatial: int, other: int, channels_last: bool) -> tuple[int, ...]:
    return (other, spatial, spatial, other) if channels_last else (other, other, spatial, spatial)


def _reduce_windows(
    x: Any, identity: float, combine: Any, channels_last: bool, window: int, **options: int
) -> Any:
    strides = _expand_spatial(options.get("stride", window), 1, channels_last)
    pads = [(n, n) for n in _expand_spatial(options.get("padding", 0), 0, channels_last)]
    return lax.reduce_window(
        x, identity, combine, _expand_spatial(window, 1, channels_last), strides, pads
    )


def _compute_conv(
    x: Any, w: Any, channels_last: bool, stride: int = 1, padding: int = 0, groups: int = 1
) -> Any:
    order = ("NHWC", "OHWI", "NHWC") if channels_last else None
    pads = [(padding, padding)] * 2
    return lax.conv_general_dilated(x, w, (stride, stride), pads, None, None, order, groups)


def _batch_norm(x: Any, *vectors: Any, channels_last: bool) -> Any:
    mean, var, weight, bias = (
        vector if channels_last else vector[:, None, None] for vector in vectors
    )
    return (x - mean) * (lax.rsqrt(var + 1e-5) * weight) + bias


def _compute_lrn(x: Any, alpha: float) -> Any:
    squares = jnp.pad(x * x, [(0, 0), (2, 2), (0, 0), (0, 0)])
    return x * (1 + alpha / 5 * sum(squares[:, i : i + x.shape[1]] for i in range(5))) ** -0.75


def _apply_dropout(x: Any, key: Any, p: float, seed: int) -> Any:
    return jnp.where(jax.random.bernoulli(key, np.float32(1 - p), x.shape), x / (1 - p), 0)


IMAGE_FORMS: dict[str, Callable[..., Any]] = {
    "max_pool": lambda x, **options: _reduce_windows(x, -np.inf, lax.max, **options),
    "avg_pool": lambda x, **options: (
        _reduce_windows(x, 0.0, lax.add, **options) / options["window"] ** 2
    ),
    "conv": _compute_conv,
    "batch_norm": _batch_norm,
}
"""These take `channels_last`, which says that the images are (N, height, width, C)."""
FORMS: dict[str, Callable[..., Any]] = {
    "absmax": lambda x, axis: abs(x).max(axis),
    "layer_norm": lambda x, weight, bias: nn.standardize(x) * weight + bias,
    "rms_norm": lambda x, weight: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
    "lrn": _compute_lrn,
    "contiguous": jnp.transpose,
    "cast": lambda x, dtype: x.astype(dtype),
    "concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "nd_strided": lambda x, strides: x[::strides, ::strides],
    "unpad": lambda x, lengths: x[lengths:-lengths, lengths:-lengths],
    "sum_nd_strided": lambda src, dst, strides: dst.at[::strides, ::strides].add(src),
    "embedding": lambda table, indices: table[indices],
    "dropout": _apply_dropout,
    "cross_entropy": lambda x, t: (nn.logsumexp(x, 1) - x[jnp.arange(len(x)), t]).mean(),
}


def prepare_call(case: Case, variant: str) -> PreparedCall:
    if case.op in ("pool", "contiguous_grad", "max_pool_with_indices", "dropout_with_mask"):
        raise UnsupportedCaseError
    name, index = get_forward_name(case), get_gradient_index(case)
    channels_last = case.layout == "channels last"
    form = IMAGE_FORMS.get(name) or FORMS.get(name) or getattr(jnp, name)
    forward = partial(form, **case.options)
    if name in IMAGE_FORMS:
        forward = partial(forward, channels_last=channels_last)

    def to_jax(array: np.ndarray) -> Any:
        """JAX has no strides, so it gets an array with its axes in memory order."""
        if channels_last and array.ndim == 4:
            return jnp.array(array.transpose(0, 2, 3, 1))
        return jnp.array(array.T if name == "contiguous" else array)

    def compute_gradient(dy: Any, *inputs: Any) -> Any:
        _, vjp = jax.vjp(lambda x: forward(*inputs[:index], x, *inputs[index + 1 :]), inputs[index])
        return vjp(dy)[0]

    output_gradients = [] if index is None else [create_output_gradient(case)]
    arrays = list(map(to_jax, [*output_gradients, *create_inputs(case)]))
    arrays += [jax.random.key(0)] * (name == "dropout")
    jitted = jax.jit(forward if index is None else compute_gradient)
    return PreparedCall(
        lambda: jitted(*arrays).block_until_ready(),
        lambda y: np.asarray(y).transpose(0, 3, 1, 2) if channels_last else np.asarray(y),
    )
