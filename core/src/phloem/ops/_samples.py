"""The calls on which the conformance suite tests the structured ops, and their gradients.

A sample has a shape for each operand, and the arguments that differ from the defaults. The suite
draws each `range` at random, until the op accepts the call. The first sample is a typical call.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Samples: TypeAlias = Sequence[Mapping[str, Any]]


def _make_samples(names: str, *rows: tuple[Any, ...]) -> Samples:
    """Samples from rows of the arguments named, which may end with a dict of others."""
    keys = names.split()
    return [dict(zip(keys, row, strict=False)) | dict(*row[len(keys) :]) for row in rows]


def _make_random_geometry(rank: int) -> dict[str, Any]:
    padding = ((range(3), range(3)),) * rank
    return {"stride": (range(1, 4),) * rank, "padding": padding, "dilation": (range(1, 3),) * rank}


_RANDOM_PLANES = [
    (range(1, 70),),
    (range(1, 9), range(1, 40)),
    (range(1, 6),) * 2 + (range(1, 20),),
]
_CEIL = {"ceil_mode": True}

FIXED_POOLING = _make_samples(
    "x window stride padding",
    ((2, 3, 9, 37), 3, 2, 1),
    ((2, 3, 6, 70), 2, None, 0),
    ((2, 19, 5, 6), 3, 1, 1),
    ((2, 35, 7, 7), 7, None, 0),
    ((1, 2, 6, 7), 1, 2, 0, _CEIL),
    ((1, 2, 8, 10), 3, 2, 1, _CEIL),
    ((1, 2, 5, 5), 2, 2, 1, _CEIL),
    ((1, 2, 7, 20), (2, 3), (3, 5), "same"),
    ((1, 2, 7, 19), (3, 2), (1, 2), ((2, 0), (0, 1)), {"dilation": (2, 3)}),
    ((2, 2, 67), 4, 3, 2, _CEIL),
    ((1, 3, 90), 41, 7, 5),
    ((1, 2, 2), 5, 1, 2),
    ((1, 2, 4, 5, 6), 2, None, 0),
    ((1, 2, 5, 4, 9), (3, 2, 3), (2, 1, 2), 1, _CEIL),
    ((1, 1, 1, 1), 1, None, 0),
    ((0, 3, 4, 4), 2, None, 0),
    ((2, 0, 4), 2, None, 0),
    ((3, 17, 57, 61), 3, 2, 1),
    ((5, 67, 22, 26), 2, None, 0),
    ((1, 1, 301, 499), 3, 1, 1),
    ((7, 523, 7, 7), 7, None, 0),
    ((1, 1, 200_003), 5, 3, 2, _CEIL),
    ((2, 5, 19, 23, 29), 3, 2, 1),
    ((1, 2, 500, 600), (500, 600), None, 0),
)
POOLING = [
    *FIXED_POOLING,
    *(
        {"x": (range(1, 3), range(1, 6), *plane), "window": (range(1, 5),) * rank}
        | {"ceil_mode": range(2), **_make_random_geometry(rank)}
        for rank, plane in enumerate(_RANDOM_PLANES, 1)
    ),
]
AVG_POOL = [
    *POOLING,
    *(
        {**sample, "count_include_pad": False}
        for sample in POOLING
        if sample["padding"] != 0 and sample["x"][0] != 3
    ),
]
POOL = [
    {**sample, "reducer": (np.median, np.min, np.std)[index % 3]}
    for index, sample in enumerate(POOLING)
    if 200_003 not in sample["x"] and 499 not in sample["x"]
]

CONV = [
    *_make_samples(
        "x w stride padding",
        ((2, 3, 7, 19), (5, 3, 3, 3), 1, 1, {"bias": (5,)}),
        ((2, 19, 5, 6), (35, 19, 3, 3), 1, 1),
        ((2, 18, 5, 7), (21, 18, 1, 1), 1, 0, {"bias": (21,)}),
        ((1, 5, 7, 8), (9, 5, 1, 1), 2, 0),
        ((1, 3, 14, 22), (17, 3, 7, 7), 2, 3),
        ((2, 4, 8, 10), (6, 4, 3, 3), 2, 0, {"bias": (6,)}),
        ((2, 19, 6, 21), (19, 1, 3, 3), 1, 1, {"groups": 19, "bias": (19,)}),
        ((1, 5, 9, 36), (5, 1, 3, 3), 2, 1, {"groups": 5}),
        ((1, 3, 6, 7), (6, 1, 5, 5), 1, 2, {"groups": 3, "bias": (6,)}),
        ((2, 6, 5, 9), (10, 3, 2, 3), (1, 2), "same", {"groups": 2, "bias": (10,)}),
        ((1, 2, 9, 19), (3, 2, 3, 2), (2, 3), ((2, 0), (1, 3)), {"dilation": (2, 4)}),
        ((1, 2, 2, 3), (3, 2, 2, 1), 1, 3, {"bias": (3,)}),
        ((3, 4, 4, 4), (7, 4, 4, 4), 1, 0),
        ((2, 3, 67), (4, 3, 5), 3, 2, {"bias": (4,)}),
        ((1, 2, 4, 5, 6), (3, 2, 3, 2, 3), (1, 2, 1), 1, {"bias": (3,)}),
        ((1, 1, 1), (1, 1, 1), 1, 0),
        ((0, 2, 4, 4), (3, 2, 3, 3), 1, 0),
        ((2, 0, 4, 4), (3, 0, 3, 3), 1, 0, {"bias": (3,)}),
        ((2, 2, 4), (0, 2, 3), 1, 0),
        ((3, 33, 29, 31), (67, 33, 3, 3), 1, 1, {"bias": (67,)}),
        ((2, 275, 7, 7), (131, 275, 3, 3), 1, 1),
        ((2, 3, 101, 97), (33, 3, 7, 7), 2, 3),
        ((3, 150, 15, 17), (77, 150, 1, 1), 1, 0, {"bias": (77,)}),
        ((2, 40, 28, 30), (72, 10, 3, 3), 2, 1, {"groups": 4}),
        ((3, 37, 41, 43), (37, 1, 3, 3), 1, 1, {"groups": 37, "bias": (37,)}),
        ((1, 5, 30_011), (7, 5, 9), 2, 4, {"dilation": 3}),
        ((1, 9, 11, 13, 17), (19, 9, 3, 3, 3), 1, 1),
        ((41, 1, 90, 110), (2, 1, 2, 2), 1, 0),
    ),
    *(
        {
            "x": (range(1, 3), range(1, 9), *plane),
            "groups": range(1, 4),
            **_make_random_geometry(rank),
        }
        | {"w": (range(1, 20), range(1, 9), *(range(1, 4),) * rank)}
        for rank, plane in enumerate(_RANDOM_PLANES, 1)
    ),
]

MATMUL = _make_samples(
    "a b",
    ((3, 5, 19), (3, 19, 7)),
    ((17, 33), (33, 35)),
    ((9, 9), (9, 9)),
    ((2, 3, 19), (19, 5)),
    ((4, 6), (2, 6, 3)),
    ((2, 1, 3, 4), (3, 4, 5)),
    ((1, 70), (70, 37)),
    ((5, 1), (1, 7)),
    ((37,), (37,)),
    ((37,), (2, 37, 3)),
    ((2, 3, 37), (37,)),
    ((3, 0), (0, 4)),
    ((0, 3), (3, 4)),
    ((0,), (0,)),
    ((0, 2, 3), (3, 2)),
    ((range(1, 40), range(1, 40)), (range(1, 40), range(1, 40))),
    ((131, 301), (301, 257)),
    ((1, 769), (769, 1031)),
    ((3, 769), (769, 517)),
    ((1031, 769), (769,)),
    ((2, 12, 37, 64), (2, 12, 64, 41)),
    ((5, 5003), (5003, 7)),
)

EMBEDDING = _make_samples(
    "table indices",
    ((11, 37), (3, 5)),
    ((6, 70), (6,)),
    ((3, 1), (70,)),
    ((9,), (2, 3, 4)),
    ((5, 2, 3), (4,)),
    ((5, 19), ()),
    ((5, 3), (0,)),
    ((0, 3), (2, 0)),
    ((4, 0), (3,)),
    ((range(1, 30), range(1, 70)), (range(1, 20),)),
    ((1009, 131), (7, 151)),
    ((70_001, 2), (50_003,)),
    ((2, 3), (200_003,)),
)

TAKE_ALONG_AXIS = _make_samples(
    "x indices axis",
    ((3, 5, 37), (3, 5, 19), -1),
    ((4, 21), (4, 21), 0),
    ((3, 7, 5), (3, 9, 5), 1),
    ((5, 37), (5, 1), 1),
    ((3, 4, 6), (1, 4, 2), 2),
    ((1, 6), (5, 3), 1),
    ((4, 1, 3), (2, 5, 1), 0),
    ((7,), (70,), 0),
    ((3, 4), (3, 0), 1),
    ((3, 0), (3, 0), 1),
    ((0, 4), (0, 2), 1),
    ((range(1, 4), range(1, 9), range(1, 9)),) * 2 + (range(3),),
    ((301, 499), (301, 211), 1),
    ((301, 499), (107, 499), 0),
    ((2,), (200_003,), 0),
)

ARGMAX = _make_samples(
    "x axis",
    ((3, 5, 37), -1),
    ((3, 5, 37), 1),
    ((37, 3), 0, {"keepdims": True}),
    ((3, 4, 21), None),
    ((5, 7), None, {"keepdims": True}),
    ((70, 3), 1),
    ((2, 300), 1),
    ((4, 1), 1),
    ((), None),
    ((0, 3), 1),
    ((range(1, 5), range(1, 70), range(1, 20)), range(3)),
    ((3, 50_257), -1),
    ((301, 499), 0),
    ((301, 499), None),
    ((70_001, 3), 0),
    ((30_001, 10), 1),
)

LRN = _make_samples(
    "x size alpha beta k",
    ((2, 7, 3, 19), 5, 2.0, 0.75, 1),
    ((3, 37, 2, 2), 5, 1e-4, 0.75, 2),
    ((2, 6, 21), 4, 1.5, 0.5, 0.25),
    ((5, 19), 2, 3.0, 1.0, 1),
    ((2, 3, 5), 9, 1.0, 0.6, 1),
    ((2, 4, 5), 1, 1.0, 0.75, 1),
    ((1, 40, 3), 21, 5.0, 2.0, 0.5),
    ((1, 5, 2, 3, 4), 3, 3.0, 0.5, 0),
    ((2, 1, 7), 3, 1.0, 0.0, 1),
    ((0, 3, 2), 3, 1.0, 0.75, 1),
    ((2, 0), 3, 1.0, 0.75, 1),
    ((range(1, 4), range(1, 20), range(1, 40)), range(1, 9), 1.0, 0.75, 1),
    ((3, 33, 37, 41), 5, 0.5, 0.75, 1),
    ((1, 6, 30_011), 4, 0.5, 0.6, 2),
    ((1201, 101), 5, 0.5, 0.75, 1),
)

DROPOUT = _make_samples(
    "x p seed",
    ((3, 5, 37), 0.3, 7),
    ((2, 3, 5, 7), 0.5, 2**64 - 1),
    ((131,), 0.1, 2**32),
    ((70, 3), 0.9, 0x0123456789ABCDEF),
    ((19,), 0.0, 1),
    ((19,), 1.0, 1),
    ((), 0.25, 3),
    ((0, 3), 0.5, 0),
    ((range(1, 6), range(1, 70)), 0.5, range(2**62)),
    ((7, 53, 283), 0.2, 11),
    ((300_007,), 0.9999, 2**63),
)

CROSS_ENTROPY = [
    {**sample, "reduction": reduction}
    for sample in _make_samples(
        "logits targets",
        ((7, 37), (7,)),
        ((37, 3), (37,), {"ignore_index": 1}),
        ((2, 131), (2,)),
        ((2, 5, 3, 7), (2, 3, 7), {"ignore_index": 255}),
        ((3, 1), (3,)),
        ((19,), ()),
        ((0, 5), (0,)),
        ((3, 0), (3,)),
        ((range(1, 9), range(1, 70)), (range(1, 9),)),
        ((5, 50_257), (5,)),
        ((12_001, 10), (12_001,)),
        ((3, 21, 47, 53), (3, 47, 53)),
    )
    for reduction in ("mean", "sum", "none")
] + [{"logits": (300_007, 2), "targets": (300_007,)}]

_SHAPES = [(3, 5, 37), (70, 3), (2, 19, 3, 5), (131,), (), (0, 3), (7, 53, 283), (301, 499)]
CONTIGUOUS = [{"x": shape} for shape in _SHAPES]
_TARGETS = ("float64", "float16", "bfloat16", "bool", "int8", "int32", "int64", "uint8")
CAST = _make_samples(
    "x dtype", *((x, "float32") for x in _SHAPES), *(((3, 67), to) for to in _TARGETS)
)

CONCAT = _make_samples(
    "xs axis",
    ([(3, 5, 37), (3, 2, 37)], 1),
    ([(3, 19), (3, 1), (3, 0), (3, 50)], -1),
    ([(2, 3), (4, 3), (1, 3)], 0),
    ([(37,)], 0),
    ([(2, 1)] * 40, 1),
    ([(0, 3), (0, 2)], 1),
    ([(7, 53, 283), (7, 1, 283), (7, 20, 283)], 1),
)

_STRIDED = [
    ((3, 5, 37), (2, 5, 13), (2, 1, 3)),
    ((7, 9), (4, 5), 2),
    ((3, 19), (3, 19), 1),
    ((4,), (1,), 9),
    ((), (), 1),
    ((0, 4), (0, 2), 2),
    ((301, 499), (151, 167), (2, 3)),
]
ND_STRIDED_GRAD = _make_samples("x dy strides", *_STRIDED)
SUM_ND_STRIDED = _make_samples("dst src strides", *_STRIDED)
UNPAD_GRAD = _make_samples(
    "x dy lengths",
    ((3, 5, 37), (3, 3, 31), (0, 1, 3)),
    ((7, 9), (3, 5), 2),
    ((3, 19), (3, 19), 0),
    ((4, 3), (0, 1), (2, 1)),
    ((), (), 0),
    ((301, 499), (299, 493), (1, 3)),
)
