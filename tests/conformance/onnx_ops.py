"""ONNX's operators in terms of ours. Each takes the node's inputs and attributes."""

import math
from functools import partial, reduce

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

import phloem as ph
from phloem.plugin import is_float


class LeftOut(Exception):
    """Says why a test asks for something that phloem does not have."""


def needs(condition, reason):
    if not condition:
        raise LeftOut(reason)


def chained(op):
    def apply(*xs):
        needs(len(xs) > 1, "the identity, which calls no op")
        return reduce(op, xs)

    return apply


def clip(x, low=None, high=None):
    needs(low is not None or high is not None, "the identity, which calls no op")
    x = x if low is None else ph.maximum(x, low)
    return x if high is None else ph.minimum(x, high)


def div(a, b):
    needs(a.dtype.kind == "f", "truncating division: ours gives floats")
    return ph.div(a, b)


def power(x, exponent):
    needs(not exponent.ndim, "an array of exponents: ours is one number")
    return ph.pow(x, exponent)


def swish(x, alpha=1):
    assert alpha == 1
    return ph.silu(x)


def equal(a, b):
    needs(a.dtype != object, "a dtype that we lack")
    return ph.equal(a, b)


def cast(x, to, **rounding):
    dtypes = (x.dtype, tensor_dtype_to_np_dtype(to))
    needs(all(map(is_float, dtypes)), "a dtype that we lack")
    return ph.cast(x, dtypes[1])


def _chooses_from(x, axes):
    sizes = x.shape if axes is None else [x.shape[axis] for axis in axes]
    needs(all(sizes), "the extreme of nothing, which we refuse as NumPy does")


def reduction(op):
    def apply(x, axes=(), keepdims=1, noop_with_empty_axes=0):
        axes = tuple(map(int, axes)) or (() if noop_with_empty_axes else None)
        if op in (ph.min, ph.max):
            _chooses_from(x, axes)
        return op(x, axes, bool(keepdims))

    return apply


def globally(op):
    return lambda x: reduction(op)(x, range(2, x.ndim))


def argmax(x, axis=0, keepdims=1, select_last_index=0):
    indices = ph.argmax(np.flip(x, axis) if select_last_index else x, axis, bool(keepdims))
    return x.shape[axis] - 1 - indices if select_last_index else indices


def geometry(x, sizes, auto_pad=b"NOTSET", pads=None, strides=1, dilations=1):
    rank = x.ndim - 2
    padding = list(zip(pads[:rank], pads[rank:], strict=True)) if pads else 0
    if auto_pad == b"SAME_UPPER":
        padding = "same"
    elif auto_pad == b"SAME_LOWER":
        lengths, spans = np.array(x.shape[2:]), (np.array(sizes) - 1) * dilations + 1
        padding = [(n - n // 2, n // 2) for n in np.maximum(spans - (lengths - 1) % strides - 1, 0)]
    return {"stride": strides, "padding": padding, "dilation": dilations}


def max_pool(x, kernel_shape, ceil_mode=0, storage_order=0, **rest):
    options = geometry(x, kernel_shape, **rest)
    return ph.max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **options)


def avg_pool(x, kernel_shape, ceil_mode=0, count_include_pad=0, **rest):
    overhangs = count_include_pad and ceil_mode and x.ndim == 5
    needs(not overhangs, "an overhang counted in a mean, as in no other ONNX test nor in PyTorch")
    options = geometry(x, kernel_shape, **rest) | {"count_include_pad": bool(count_include_pad)}
    return ph.avg_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **options)


def conv(x, w, kernel_shape=None, **rest):
    return ph.conv(x, w, **geometry(x, w.shape[2:], **rest))


def conv_transpose(x, w, group=1, kernel_shape=None, auto_pad=b"NOTSET", **rest):
    """The gradient of the convolution that has this input as its result."""
    shape, extra = rest.pop("output_shape", None), rest.pop("output_padding", 0)
    options = geometry(x, w.shape[2:], auto_pad, **rest)
    lengths, strides = np.array(x.shape[2:]), options["stride"]
    if auto_pad == b"SAME_UPPER":
        shape = lengths * strides
    elif shape is None:
        spans = (np.array(w.shape[2:]) - 1) * options["dilation"] + 1
        shape = (lengths - 1) * strides + spans + extra - np.sum(options["padding"], axis=-1)
    return ph.conv_grad_data(w, x, (len(x), w.shape[1] * group, *shape), groups=group, **options)


def gemm(a, b, c=0, alpha=1, beta=1, transA=0, transB=0):
    product = ph.matmul(a.mT if transA else a, b.mT if transB else b)
    return ph.add(ph.scale(product, alpha), c * beta)


def over_last_axes(op):
    def apply(x, *weights, axis=-1, epsilon=1e-5):
        rows = x.reshape(-1, math.prod(x.shape[axis:]))
        return op(rows, *(weight.ravel() for weight in weights), eps=epsilon).reshape(x.shape)

    return apply


def batch_norm(x, weight, bias, mean, var, epsilon=1e-5, training_mode=0):
    if training_mode:
        mean = ph.mean(x, (0, 2, 3), keepdims=True)
        mean, var = mean.ravel(), ph.mean(ph.pow(ph.sub(x, mean), 2), (0, 2, 3))
    return ph.batch_norm(x, mean, var, weight, bias, epsilon)


def reshape(x, shape, allowzero=0):
    lengths = [n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape.tolist())]
    return ph.contiguous(ph.reshape(x, lengths))


def gather(x, indices, axis=0):
    rows = ph.embedding(np.moveaxis(x, axis, 0), indices % x.shape[axis])
    return np.moveaxis(rows, range(indices.ndim), range(axis, axis + indices.ndim))


def dropout(x, p=0.5, training=False, ratio=None, seed=0):
    needs(not training or p == 0, "a mask from NumPy's generator")
    return ph.dropout(x, 0, seed)


def cross_entropy(logits, targets, weights=None, reduction=b"mean", ignore_index=-100):
    needs(weights is None, "weights for the classes, which our loss does not take")
    return ph.cross_entropy(logits, targets, ignore_index, reduction.decode())


_SAME_NAME = (
    "Abs Add Cos Elu Erf Exp Greater Less Log MatMul Mul Neg Reciprocal Relu Sigmoid Sin Softmax "
    "Softplus Sqrt Sub Tan Tanh Where"
)
OPS = {
    **{name: getattr(ph, name.lower()) for name in _SAME_NAME.split()},
    **{
        f"Reduce{name}": reduction(getattr(ph, name.lower()))
        for name in ("LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")
    },
    "ArgMax": argmax,
    "AveragePool": avg_pool,
    "BatchNormalization": batch_norm,
    "Cast": cast,
    "Clip": clip,
    "Concat": lambda *xs, axis: ph.concat(xs, axis),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Div": div,
    "Dropout": dropout,
    "Equal": equal,
    "Gather": gather,
    "GatherElements": partial(ph.take_along_axis, axis=0),
    "Gelu": lambda x, approximate=b"none": ph.gelu(x, approximate.decode()),
    "Gemm": gemm,
    "GlobalAveragePool": globally(ph.mean),
    "GlobalMaxPool": globally(ph.max),
    "GreaterOrEqual": ph.greater_equal,
    "LayerNormalization": over_last_axes(ph.layer_norm),
    "LeakyRelu": lambda x, alpha=0.01: ph.leaky_relu(x, alpha),
    "LessOrEqual": ph.less_equal,
    "LogSoftmax": ph.log_softmax,
    "LRN": lambda x, bias=1, **rest: ph.lrn(x, k=bias, **rest),
    "Max": chained(ph.maximum),
    "MaxPool": max_pool,
    "Min": chained(ph.minimum),
    "Not": ph.logical_not,
    "Pow": power,
    "Reshape": reshape,
    "RMSNormalization": over_last_axes(ph.rms_norm),
    "SoftmaxCrossEntropyLoss": cross_entropy,
    "Sum": chained(ph.add),
    "Swish": swish,
    "Transpose": lambda x, perm=None: ph.contiguous(ph.transpose(x, perm)),
}
