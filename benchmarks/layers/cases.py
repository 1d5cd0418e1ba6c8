"""The layers that are timed. `size` is roughly the number of elements in the first operand."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from phloem.bench.case import Case, Shape
from phloem.bench.expressions import CHAINS, create_expression_case

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def create_layer_case(family: str, op: str, *shapes: Shape, **options: Any) -> Case:
    """Return a case of phloem's function `op`."""
    return Case("benchmarks.layers.workload", op, shapes, options, family=family)


def _generate_with_gradients(
    family: str, op: str, *shapes: Shape, **options: Any
) -> Iterator[Case]:
    suffixes = ("", "_grad_data", "_grad_filter") if op == "conv" else ("", "_grad")
    return (create_layer_case(family, op + suffix, *shapes, **options) for suffix in suffixes)


def _get_rows_shape(size: int, length: int) -> Shape:
    return max(size // length, 1), length


def _get_images_shape(size: int, channels: int, side: int) -> Shape:
    """Return the shape of a batch of about `size` elements, or of one image with fewer channels."""
    channels = max(min(channels, size // side**2), 1)
    return max(size // (channels * side**2), 1), channels, side, side


def _to_channels_last(cases: Iterator[Case]) -> Iterator[Case]:
    return (replace(case, layout="channels last") for case in cases)


def generate_reductions(size: int) -> Iterator[Case]:
    square = _get_rows_shape(size, math.isqrt(size))
    for op in ("sum", "mean", "prod", "max", "min", "absmax", "argmax"):
        geometries = [(_get_rows_shape(size, 1000), 1), (square, 0)]
        if op in ("sum", "max", "argmax"):
            geometries += [(_get_rows_shape(size, 10), 1), ((size,), 0)]
        for shape, axis in geometries:
            cases = list(_generate_with_gradients("reductions", op, shape, axis=axis))
            yield from cases[: 1 if op == "argmax" else 2]
    for axis in (2, 3), (0, 2, 3):
        yield create_layer_case("reductions", "mean", _get_images_shape(size, 256, 14), axis=axis)


def generate_pooling(size: int) -> Iterator[Case]:
    for op in "max_pool", "avg_pool":
        overlapping = {"window": 3, "stride": 2, "padding": 1}
        yield from _generate_with_gradients(
            "pooling", op, _get_images_shape(size, 64, 112), **overlapping
        )
        yield from _to_channels_last(
            _generate_with_gradients("pooling", op, _get_images_shape(size, 64, 28), **overlapping)
        )
        yield from _generate_with_gradients(
            "pooling", op, _get_images_shape(size, 64, 56), window=2
        )
        yield from _generate_with_gradients("pooling", op, _get_images_shape(size, 64, 8), window=2)
        yield from _generate_with_gradients(
            "pooling", op, _get_images_shape(size, 96, 27), window=3, stride=1, padding=1
        )
    for op in "max_pool_with_indices", "max_pool_grad_from_indices":
        yield create_layer_case("pooling", op, _get_images_shape(size, 64, 112), **overlapping)
        yield create_layer_case("pooling", op, _get_images_shape(size, 64, 56), window=2)
    yield from _generate_with_gradients(
        "pooling", "avg_pool", _get_images_shape(size, 512, 7), window=7
    )
    yield create_layer_case(
        "pooling", "pool", _get_images_shape(size // 16, 64, 56), reducer=np.median, window=2
    )


def generate_norms(size: int) -> Iterator[Case]:
    for length in 64, 768, 4096:
        x, weight = _get_rows_shape(size, length), (length,)
        yield from _generate_with_gradients("norms", "layer_norm", x, weight, weight)
        yield from _generate_with_gradients("norms", "rms_norm", x, weight)
    for x in _get_images_shape(size, 64, 56), _get_images_shape(size, 512, 7):
        yield from _generate_with_gradients("norms", "batch_norm", x, *[x[1:2]] * 4)
    x = _get_images_shape(size, 64, 28)
    yield from _to_channels_last(_generate_with_gradients("norms", "batch_norm", x, *[x[1:2]] * 4))
    for x in _get_images_shape(size, 96, 55), _get_images_shape(size, 256, 13):
        yield from _generate_with_gradients("norms", "lrn", x, alpha=0.1)


def generate_others(size: int) -> Iterator[Case]:
    flat, square = (size,), _get_rows_shape(size, math.isqrt(size))
    yield from (create_layer_case("selection", op, flat, flat) for op in COMPARISONS)
    yield create_layer_case("selection", "where", flat, flat, flat)
    yield from _generate_with_gradients("layout", "contiguous", _get_rows_shape(size, 1000))
    yield from _generate_with_gradients("layout", "cast", flat, dtype="float16")
    yield create_layer_case("layout", "nd_strided_grad", square, strides=2)
    yield create_layer_case("layout", "unpad_grad", square, lengths=3)
    yield create_layer_case(
        "layout", "sum_nd_strided", tuple(-(-n // 2) for n in square), square, strides=2
    )
    yield from (create_layer_case("layout", "concat", square, square, axis=axis) for axis in (0, 1))
    yield from _generate_with_gradients("layout", "take_along_axis", square, square, axis=1)
    yield from _generate_with_gradients(
        "layout", "embedding", _get_rows_shape(size, 256), (max(size // 256, 1),)
    )
    yield from _generate_with_gradients("training", "dropout", flat, p=0.1, seed=1)
    yield create_layer_case("training", "dropout_with_mask", flat, p=0.1, seed=1)
    for classes in 10, 1000, 32_000:
        logits = _get_rows_shape(size, classes)
        yield from _generate_with_gradients("loss", "cross_entropy", logits, logits[:1])


def generate_typical(size: int) -> Iterator[Case]:
    """Yield one case of each family, for the suites that vary the size or the dtype."""
    rows, side = _get_rows_shape(size, min(size // 4, 1000)), min(math.isqrt(size), 56)
    yield from (
        create_layer_case("reductions", op, rows, axis=1) for op in ("sum", "max", "argmax")
    )
    yield from _generate_with_gradients("norms", "layer_norm", rows, rows[1:], rows[1:])
    yield create_layer_case("pooling", "max_pool", _get_images_shape(size, 64, side), window=2)
    yield create_layer_case("loss", "cross_entropy", rows, rows[:1])


def generate_chains(size: int) -> Iterator[Case]:
    rows = _get_rows_shape(size, min(size, 1000))
    for name in CHAINS:
        second = rows[1:] if name in ("bias_gelu", "masked_softmax") else rows
        yield create_expression_case(name, rows, second)


def generate_convolutions(batch: int) -> Iterator[Case]:
    """Yield layers of ResNet-18, ResNeXt, MobileNet and the digits example."""
    for channels, side, filters, window, stride, groups in [
        (3, 224, 64, 7, 2, 1),
        (64, 56, 64, 3, 1, 1),
        (64, 56, 128, 3, 2, 1),
        (256, 14, 256, 3, 1, 1),
        (512, 7, 512, 3, 1, 1),
        (256, 28, 128, 1, 1, 1),
        (128, 28, 256, 1, 2, 1),
        (256, 28, 256, 3, 1, 32),
        (144, 56, 144, 3, 1, 144),
        (576, 14, 576, 3, 2, 576),
        (32, 8, 64, 3, 1, 1),
    ]:
        x, w = (batch, channels, side, side), (filters, channels // groups, window, window)
        options = {"stride": stride, "padding": window // 2, "groups": groups}
        options = {name: value for name, value in options.items() if value != (name != "padding")}
        yield from _generate_with_gradients("convolution", "conv", x, w, **options)
        if side == 56 and stride == 1:
            yield from _to_channels_last(
                _generate_with_gradients("convolution", "conv", x, w, **options)
            )


def generate_products(rows: int) -> Iterator[Case]:
    """Yield GPT-2's matrix products, for `rows` tokens."""
    yield create_layer_case("matmul", "matmul", (rows, 768), (768, 3072))
    yield create_layer_case("matmul", "matmul", (rows, 3072), (3072, 768))
    yield create_layer_case("matmul", "matmul", (12, rows, 64), (12, 64, 256))
