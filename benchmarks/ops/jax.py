"""JAX, jitted. Gradients come from `jax.vjp`, whose unused forward pass the compiler drops."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import nn

from benchmarks.ops.catalog import EXPONENT, SCALE, get_keywords
from benchmarks.ops.operands import LAYOUTS, create_stored_arrays
from phloem.bench.case import Case, PreparedCall
from phloem.bench.workload import import_jax

import_jax()

FORMS = {
    "relu": nn.relu,
    "clipped_relu": nn.relu6,
    "leaky_relu": nn.leaky_relu,
    "elu": nn.elu,
    "sigmoid": nn.sigmoid,
    "log_sigmoid": nn.log_sigmoid,
    "tanh": jnp.tanh,
    "softplus": nn.softplus,
    "silu": nn.silu,
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_tanh": partial(nn.gelu, approximate=True),
    "abs": jnp.abs,
    "neg": jnp.negative,
    "exp": jnp.exp,
    "log": jnp.log,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tan": jnp.tan,
    "sqrt": jnp.sqrt,
    "reciprocal": jnp.reciprocal,
    "erf": jax.lax.erf,
    "pow": lambda x: x**EXPONENT,
    "pow_3": lambda x: x**3,
    "scale": lambda x: x * SCALE,
    "logical_not": lambda x: (x == 0).astype(x.dtype),
    "softmax": nn.softmax,
    "log_softmax": nn.log_softmax,
    "logsumexp": partial(nn.logsumexp, keepdims=True),
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "minimum": jnp.minimum,
    "maximum": jnp.maximum,
    "relu_grad": lambda y, dy: jnp.where(y > 0, dy, 0),
    "sigmoid_grad": lambda y, dy: dy * y * (1 - y),
    "tanh_grad": lambda y, dy: dy * (1 - y * y),
    "softmax_grad": lambda y, dy, axis: y * (dy - (y * dy).sum(axis, keepdims=True)),
    "log_softmax_grad": lambda y, dy, axis: dy - jnp.exp(y) * dy.sum(axis, keepdims=True),
    # Where a closed form is cheaper than what differentiation derives.
    "log_sigmoid_grad": lambda x, dy: dy * nn.sigmoid(-x),
    "softplus_grad": lambda x, dy: dy * nn.sigmoid(x),
    "logsumexp_grad": lambda x, dy, axis: dy * nn.softmax(x, axis),
}


def _derive_gradient(forward: Callable) -> Callable:
    return lambda x, dy: jax.vjp(forward, x)[1](dy)[0]


def prepare_call(case: Case, variant: str) -> PreparedCall:
    form = FORMS.get(case.op) or _derive_gradient(FORMS[case.op.removesuffix("_grad")])
    get_view = LAYOUTS[case.layout].get_view  # JAX has no strides: it fuses the view
    jitted = jax.jit(lambda *arrays: form(*map(get_view, arrays), **get_keywords(case)))
    arrays = list(map(jnp.array, create_stored_arrays(case)))
    return PreparedCall(lambda: jitted(*arrays).block_until_ready())
