"""A call of each op that has no formula, on images of any batch. `make(*shape)` gives operands."""

from functools import partial

import numpy as np

import phloem as ph

WINDOW = {"window": 3, "stride": 2, "padding": 1}


def make_layer_calls(make, batch, channels, side):
    """Each call by name. All of them take `out=`."""
    x, dy = (make(batch, channels, side, side) for _ in range(2))
    halved = make(batch, channels, -(-side // 2), -(-side // 2))
    table, vector = x.reshape(-1, side), make(side)
    indices = np.random.default_rng(0).integers(side, size=x.shape)
    classes = indices[:, 0] % channels
    calls = {
        "max_pool": partial(ph.max_pool, x, **WINDOW),
        "avg_pool": partial(ph.avg_pool, x, **WINDOW),
        "max_pool_grad": partial(ph.max_pool_grad, x, halved, **WINDOW),
        "avg_pool_grad": partial(ph.avg_pool_grad, x, halved, **WINDOW),
        "max_pool_grad_from_indices": partial(
            ph.max_pool_grad_from_indices, halved, indices[..., ::2, ::2] % 9, x.shape, **WINDOW
        ),
        "lrn": partial(ph.lrn, x),
        "lrn_grad": partial(ph.lrn_grad, x, dy),
        "dropout": partial(ph.dropout, x, 0.3, 7),
        "sum": partial(ph.sum, x, (0, 2, 3)),
        "argmax": partial(ph.argmax, x, 1),
        "layer_norm_grad": partial(ph.layer_norm_grad, x, dy, vector),
        "cross_entropy": partial(ph.cross_entropy, x, classes),
        "cross_entropy_grad": partial(ph.cross_entropy_grad, x, classes),
        "contiguous": partial(ph.contiguous, x.transpose(0, 2, 3, 1)),
        "take_along_axis": partial(ph.take_along_axis, x, indices),
        "take_along_axis_grad": partial(ph.take_along_axis_grad, x, dy, indices),
        "embedding_grad": partial(ph.embedding_grad, table, dy, indices[..., 0]),
        "matmul": partial(ph.matmul, x, dy),
        "matmul of a vector": partial(ph.matmul, table, vector),
    }
    for kind, groups in ("dense", 1), ("depthwise", channels):
        w = make(channels, channels // groups, 3, 3)
        options = {"stride": 2, "padding": 1, "groups": groups}
        calls |= {
            f"{kind} conv": partial(ph.conv, x, w, **options),
            f"{kind} conv_grad_data": partial(ph.conv_grad_data, w, halved, x.shape, **options),
            f"{kind} conv_grad_filter": partial(ph.conv_grad_filter, x, halved, w.shape, **options),
        }
    return calls


def make_normal_sampler(dtype):
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, np.float32).astype(dtype)
