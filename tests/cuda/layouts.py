"""Calls that together cover every path through the kernel templates."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np

import phloem as ph
from phloem.formula import Value, row_mean
from phloem.plugin import Accuracy, Axis, declare
from phloem_cuda.ops import convolution


class Discrete(NamedTuple):
    """An operand of indices drawn from `choices`, or of booleans if that is None."""

    shape: tuple
    choices: range | None = None


class Example(NamedTuple):
    op: str
    dtype: str
    shapes: tuple
    """Of the operands before `view`. None is a number."""
    options: dict
    macros: dict
    """Macros that one of its kernels must have, which proves that it covers the intended path."""
    view: Callable
    """For the operands that have the first one's rank."""

    def run_op(self, convert):
        """The result for random operands, each converted by `convert` before its view is taken."""
        random = np.random.default_rng(0)
        operands = []
        for shape in self.shapes:
            if shape is None:
                operands.append(0.75)
            elif isinstance(shape, Discrete):
                operands.append(random.choice(shape.choices or [False, True], shape.shape))
            else:
                values = random.normal(size=shape)
                if self.op.startswith("prod") or (self.op == "batch_norm" and len(shape) == 1):
                    values = np.exp(values / 8)
                array = convert(ph.tensor(values, self.dtype).numpy())
                operands.append(self.view(array) if len(shape) == len(self.shapes[0]) else array)
        with mock.patch.object(convolution, "MAX_TERMS", 0):  # so that convolutions use im2col
            return (FUSIONS.get(self.op) or getattr(ph, self.op))(*operands, **self.options)


def make_case(op, dtype, /, *shapes, view=lambda x: x, **settings):
    """Upper-case settings are macros, and the others are options."""
    macros = {name: settings.pop(name) for name in list(settings) if name.isupper()}
    return Example(op, dtype, shapes, settings, macros, view)


def make_rows(op, dtype, shape, axis, view=lambda x: x, **macros):
    others = []
    if op.endswith("_grad"):
        others = [getattr(ph, op.removesuffix("_grad"))(np.zeros(shape), axis).shape]
    return make_case(op, dtype, shape, *others, view=view, axis=axis, **macros)


def make_pool(op, dtype, shape, window, channels_last=False, **settings):
    """If `channels_last`, the channels are innermost in memory."""
    options = {name: value for name, value in settings.items() if name.islower()}
    pooled = getattr(ph, op.removesuffix("_grad"))(np.zeros(shape), window, **options).shape
    shapes = [shape, pooled][: 1 + op.endswith("_grad")]
    if channels_last:
        shapes = [(n, *rest, c) for n, c, *rest in shapes]
        settings["view"] = _move_channels_first
    return make_case(op, dtype, *shapes, window=window, **settings)


def _move_channels_first(x):
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def _combine_many(*arrays):
    """More operands than a 32-bit mask has bits."""
    arrays, numbers = arrays[:16], arrays[16:]
    terms = [x * a + b for x, a, b in zip(arrays, numbers[::2], numbers[1::2], strict=True)]
    return ph.softmax(sum(terms[1:], terms[0]))


def repeat_softmax(x, axis, count):
    for _ in range(count):
        x = ph.softmax(x, axis)
    return x


@declare(lambda m, x: None, Accuracy.CONDITIONED)
def _add_means(x: Value, axis: Axis = 0):
    """Twelve reductions in one pass."""
    return sum(row_mean(x * x + shift) for shift in range(12))


FUSIONS = {
    "five softmaxes": ph.fuse(lambda x, axis: repeat_softmax(x, axis, 5)),
    "twelve means": _add_means,
    "gate": ph.fuse(lambda bias, x, y: ph.silu(x + bias) * y),
    "attend": ph.fuse(lambda keep, x, scale: ph.softmax(ph.where(keep, x, -np.inf) * scale)),
    "shifted": ph.fuse(lambda bias, x, axis: ph.logsumexp(bias + x, axis)),
    "count": ph.fuse(lambda keep, step: ph.sum(ph.where(keep, step, 0), -1)),
    "scaled": ph.fuse(lambda x, y: ph.softmax((x * y + x) * 2.0**100)),
    "many": ph.fuse(_combine_many),
}
_CLASSES = range(-1, 37)

FORMULAS = {
    "vectors and a tail": make_case("gelu", "bfloat16", (5003,), WIDTH=8, RANK=1),
    "only a tail": make_case("sigmoid", "float32", (3,), WIDTH=4),
    "unaligned start": make_case("elu", "float16", (2100,), view=lambda x: x[1:], WIDTH=1),
    "a bias": make_case("add", "float32", (37, 64), (64,), WIDTH=4, RANK=2),
    "a column": make_case(
        "mul", "float16", (37, 64), (37, 1), WIDTH=8, ELEMENT_INPUTS="1, float16, BROADCAST",
    ),
    "a number": make_case("sub", "float64", (1001,), None, WIDTH=2, SCALARS="<1>"),
    "strides": make_case(
        "div", "float32", (5, 6, 8), (4,), view=lambda x: x[::-1, 1:, ::2], RANK=3,
    ),
    "a mask": make_case(
        "where", "float16", Discrete((9, 64)), (3, 9, 64), None, ELEMENT_INPUTS="0, uint8", WIDTH=8,
    ),
    "a comparison": make_case(
        "less", "float32", (1003,), (1003,), ELEMENT_OUTPUTS="uint8", WIDTH=4,
    ),
    "channels": make_case(
        "batch_norm", "bfloat16", (2, 5, 6, 6), *[(5,)] * 4, WIDTH=4,
        ELEMENT_INPUTS="4, bfloat16, BROADCAST",
    ),
    "short rows": make_rows("softmax", "float32", (77, 10), -1, WIDTH=1, ACROSS_ROWS=0),
    "part of a warp": make_rows("log_softmax", "float16", (19, 200), -1, WIDTH=8, UNALIGNED_ROWS=0),
    "several warps": make_rows("softmax_grad", "float64", (3, 1100), -1, WIDTH=2, CLUSTER=1),
    "unaligned rows": make_rows("softmax", "bfloat16", (9, 1027), -1, WIDTH=8, UNALIGNED_ROWS=1),
    "a cluster": make_rows("log_softmax", "float32", (2, 70_001), -1, UNALIGNED_ROWS=1, CLUSTER=8),
    "a cluster's one result": make_rows("logsumexp", "float64", (3, 40_000), -1, CLUSTER=8),
    "short columns": make_rows("logsumexp_grad", "float32", (3, 5, 64), 1, ACROSS_ROWS=1, WIDTH=4),
    "odd columns": make_rows("log_softmax_grad", "float32", (2, 131, 9), 1, ACROSS_ROWS=1, WIDTH=1),
    "columns in a cluster": make_rows(
        "logsumexp", "float16", (4000, 36), 0, ACROSS_ROWS=1, CLUSTER=8,
    ),
    "odd columns in a cluster": make_rows("softmax", "float32", (528, 33), 0, WIDTH=1, CLUSTER=8),
    "scattered axes": make_rows(
        "softmax", "float32", (6, 5, 7, 8), (1, 3), REDUCED=2, KEPT=2, WIDTH=4,
    ),
    "strided rows": make_rows("softmax", "float64", (5, 90), -1, lambda x: x[:, ::-2], WIDTH=1),
    "split rows": make_rows("log_softmax", "float32", (2, 300_001), -1, UNALIGNED_ROWS=1, PASS=2),
    "split to one result": make_rows("logsumexp", "float32", (300_000,), None, PASS=2),
    "split columns": make_rows("softmax_grad", "float32", (40_000, 8), 0, ACROSS_ROWS=1, PASS=1),
    "no pass": make_rows("mean_grad", "float32", (2, 40_000), -1, PASS=0),
    "a product": make_rows("prod_grad", "float32", (7, 300), -1, WIDTH=4),
    "a maximum": make_rows("absmax", "bfloat16", (70, 300), 0, ACROSS_ROWS=1),
    "shared weights": make_case(
        "layer_norm", "float32", (9, 768), (768,), (768,),
        ELEMENT_INPUTS="2, float32, DEFERRED", WIDTH=4,
    ),
    "weights in a pass": make_case(
        "rms_norm_grad", "bfloat16", *[(5, 264)] * 2, (264,),
        ELEMENT_INPUTS="2, bfloat16, DEFERRED",
    ),
}  # fmt: skip

STRUCTURED = {
    "row indices": make_rows(
        "argmax", "bfloat16", (9, 1027), -1, ELEMENT_INPUTS="RowIndex", UNALIGNED_ROWS=1,
    ),
    "row indices down columns": make_rows("argmax", "float32", (90, 16), 0, ACROSS_ROWS=1, WIDTH=4),
    "row indices out of order": make_rows(
        "argmax", "float64", (9, 20), None, lambda x: x.T, REDUCED=2,
    ),
    "a mean loss": make_case(
        "cross_entropy", "float16", (70, 37), Discrete((70,), _CLASSES), ignore_index=-1,
        ROW_OUTPUTS="float32",
    ),
    "a loss for each pixel": make_case(
        "cross_entropy", "float32", (2, 37, 12), Discrete((2, 12), _CLASSES),
        ignore_index=-1, reduction="none", ACROSS_ROWS=1,
    ),
    "a loss's gradient": make_case(
        "cross_entropy_grad", "bfloat16", (5, 1027), Discrete((5,), range(1027)), UNALIGNED_ROWS=1,
    ),
    "strips": make_pool("max_pool", "float32", (2, 3, 13, 16), 3, stride=2, padding=1, STRIP=4),
    "tiles": make_pool("max_pool_grad", "float32", (2, 3, 13, 16), 3, stride=2, padding=1, WIDTH=4),
    "ceil mode": make_pool(
        "avg_pool_grad", "float16", (2, 3, 9, 7), (2, 3), padding=((0, 1), (1, 0)), ceil_mode=True,
        WIDTH=1,
    ),
    "dilated windows": make_pool("max_pool_grad", "float64", (2, 2, 21), 3, stride=1, dilation=2),
    "3D windows": make_pool(
        "avg_pool", "bfloat16", (1, 2, 6, 5, 8), 2, padding=1, count_include_pad=False, STRIP=1,
    ),
    "a large window": make_pool(
        "max_pool_grad", "float32", (1, 2, 30, 24), 17, stride=3, STATIC_WINDOW=0,
    ),
    "a large mean": make_pool(
        "avg_pool", "float32", (1, 2, 15, 14), 7, stride=3, padding=2, STATIC_WINDOW=0,
    ),
    "channels last": make_pool(
        "max_pool_grad", "bfloat16", (2, 8, 9, 7), 3, channels_last=True, stride=2,
        WINDOW="3, 3, 1",
    ),
    "lrn": make_case("lrn", "float32", (2, 19, 4, 4), alpha=0.5, SIZE=5, WIDTH=4),
    "an even lrn": make_case("lrn_grad", "float16", *[(2, 11, 6)] * 2, size=4, alpha=0.5, SIZE=4),
    "a long lrn": make_case("lrn_grad", "float64", *[(2, 30, 2)] * 2, size=17, alpha=0.5, SIZE=0),
    "a tiny lrn": make_case(
        "lrn", "float32", (2, 5, 9), view=_move_channels_first, alpha=1e-20, k=0,
    ),
    "dropout": make_case("dropout", "bfloat16", (9, 1000), p=0.3, seed=2**63 + 5, WIDTH=8),
    "odd dropout": make_case("dropout", "float32", (7, 301), view=lambda x: x.T, p=0.5, seed=1),
    "row gather": make_case("embedding", "float32", (9, 40), Discrete((3, 50), range(9)), BYTES=16),
    "element gather": make_case(
        "take_along_axis", "float16", (4, 9, 1), Discrete((1, 70, 3), range(-9, 9)), axis=1,
        BYTES=2,
    ),
    "row scatter": make_case(
        "embedding_grad", "float32", (90, 40), (3, 25, 40), Discrete((3, 25), range(90)), LIMBS=1,
    ),
    "element scatter": make_case(
        "take_along_axis_grad", "float64", (4, 9, 1), (4, 50, 3), Discrete((1, 50, 3),
        range(-9, 9)),
        axis=1, LIMBS=2, PASS=2,
    ),
    "contended row scatter": make_case(
        "embedding_grad", "bfloat16", (5, 72), (80, 72), Discrete((80,), range(5)), PASS=2, WIDTH=8,
    ),
    "im2col": make_case(
        "conv_grad_filter", "float32", (3, 4, 25, 21), (3, 6, 25, 20), w_shape=(6, 2, 3, 2),
        padding=(1, 0), groups=2, COL2IM=0,
    ),
    "col2im": make_case(
        "conv_grad_data", "float32", (150, 2, 3, 3), (2, 150, 3, 4), x_shape=(2, 2, 6, 7),
        stride=2, padding=1, COL2IM=1,
    ),
    "a cast": make_case("cast", "float32", (5003,), dtype="float16", WIDTH=4, ALIGNED=1),
    "a transposition": make_case(
        "contiguous", "float16", (2, 70, 130), view=lambda x: x.transpose(0, 2, 1), TILE=64,
    ),
    "a fill": make_case("unpad_grad", "float32", (7, 9), (5, 7), lengths=1, BROADCAST=1),
}  # fmt: skip

FUSED = {
    "a fused gate": make_case("gate", "bfloat16", (64,), *[(37, 64)] * 2, WIDTH=8, RANK=2),
    "a shared mask": make_case(
        "attend", "float16", Discrete((264,)), (9, 264), None,
        ELEMENT_INPUTS="uint8, DEFERRED", WIDTH=8,
    ),
    "a column first": make_case(
        "shifted", "float32", (9, 1), (9, 1027), axis=1, UNALIGNED_ROWS=1, PRIMARY="<1,",
    ),
    "a row first": make_case("shifted", "float32", (64,), (90, 64), axis=0, ACROSS_ROWS=1, WIDTH=4),
    "unaligned mask": make_case(
        "count", "float32", Discrete((9, 1027)), (9, 1), UNALIGNED_ROWS=1, PRIMARY="<1,",
    ),
    "consistent rounding in passes": make_case("scaled", "float32", *[(2, 140_000)] * 2, PASS=2),
    "49 arguments": make_case("many", "float32", *[(3, 8)] * 16, *[None] * 32, WIDTH=4),
}  # fmt: skip

LARGE = {
    "shared memory for many passes": make_case(
        "five softmaxes", "float16", (2048, 64), axis=0, ACROSS_ROWS=1, CLUSTER=8,
    ),
    "shared memory for many terms": make_case(
        "twelve means", "float16", (2048, 64), ACROSS_ROWS=1, ROUND_TERMS=4,
    ),
    "one kernel for all passes": make_case(
        "five softmaxes", "float32", (140_001,), axis=0, PASS="geometry.pass",
    ),
}  # fmt: skip
"""Formulas that take NVRTC several seconds each."""

EXAMPLES = FORMULAS | STRUCTURED | FUSED | LARGE
