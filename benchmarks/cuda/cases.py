"""The GPU's cases. Apart from products and launches, arrays are far larger than its cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from phloem.bench.case import Case, Shape

WORKLOAD = "benchmarks.cuda.workload"
N = 2**27


def _create_case(
    op: str, dtype: str, *shapes: Shape, compiled: bool = False, **options: Any
) -> Case:
    """`compiled` adds `torch.compile`, which takes seconds to compile each case."""
    excluded = () if compiled else ("torch.compile",)
    return Case(WORKLOAD, op, shapes, options, (dtype,), excluded=excluded)


def _get_rows_shape(length: int) -> Shape:
    return (N // length, length)


CHAINS: dict[str, Callable[..., Any]] = {
    "bias_gelu": lambda ops: lambda x, bias: ops.gelu(x + bias),
    "swiglu": lambda ops: lambda x, y: ops.silu(x) * y,
    "masked_softmax": lambda ops: lambda x, mask: ops.softmax(x * 0.125 + mask),
    "add_rms_norm": lambda ops: lambda x, y, weight: ops.rms_norm(x + y, weight),
}
"""Each takes a library's namespace, and returns a function for `ph.fuse` or for PyTorch."""
F32, BF16 = "float32", "bfloat16"
_UNARY = ("relu", "sigmoid", "tanh", "gelu", "silu", "softplus", "exp", "log", "sin", "erf")
_LENGTHS = (10, 64, 256, 1000, 4096, 16384, 32768, 50257, 131072, 262144)
_LEADING = (((4096, 32768), 0), ((512, 262144), 0), ((64, 32, 65536), 1), ((131072, 1024), 0))
_IMAGES, _ODD_IMAGES = (128, 64, 112, 112), (256, 96, 55, 55)
_POOLINGS: list[tuple[str, Shape, dict[str, Any]]] = [
    (F32, _IMAGES, {"window": 3, "stride": 2, "padding": 1}),
    (F32, _IMAGES, {"window": 2}),
    (F32, _ODD_IMAGES, {"window": 3, "stride": 1, "padding": 1}),
    (BF16, _IMAGES, {"window": 3, "stride": 2, "padding": 1}),
]
_CONVOLUTIONS = ("conv", "conv_grad_data", "conv_grad_filter")

FAMILIES: dict[str, list[Case]] = {
    "elementwise": [
        *(_create_case(op, F32, (N,), compiled=op == "gelu") for op in _UNARY),
        *(_create_case(op, BF16, (N,)) for op in _UNARY[:6]),
        _create_case("gelu", "float16", (N,)),
        _create_case("sigmoid", "float64", (N,)),
        *(_create_case(op, F32, (N,), (N,)) for op in ("add", "div", "less")),
        *(_create_case(op, F32, (N,)) for op in ("tanh_grad", "gelu_grad")),
        _create_case("add", F32, _get_rows_shape(4096), (4096,)),
        _create_case("mul", BF16, _get_rows_shape(4096), (N // 4096, 1)),
    ],
    "softmax": [
        *(
            _create_case("softmax", F32, _get_rows_shape(n), compiled=n in (4096, 32768))
            for n in _LENGTHS
        ),
        *(_create_case("softmax", BF16, _get_rows_shape(n)) for n in (256, 4096, 32768, 131072)),
        _create_case("softmax", "float64", _get_rows_shape(4096)),
        *(_create_case("log_softmax", F32, _get_rows_shape(n)) for n in (4096, 50257)),
        _create_case("log_softmax", BF16, _get_rows_shape(4096)),
        *(
            _create_case(op, F32, _get_rows_shape(4096))
            for op in ("softmax_grad", "log_softmax_grad")
        ),
    ],
    "norms": [
        *(
            _create_case(
                op, dtype, _get_rows_shape(n), *[(n,)] * weights, compiled=(dtype, n) == (F32, 4096)
            )
            for op, weights in (("layer_norm", 2), ("rms_norm", 1))
            for dtype, n in ((F32, 768), (F32, 4096), (BF16, 4096))
        ),
        _create_case("layer_norm_grad", F32, _get_rows_shape(4096), (4096,), (4096,)),
        *(_create_case("batch_norm", dtype, _IMAGES, *[(64,)] * 4) for dtype in (F32, BF16)),
    ],
    "logsumexp": [
        *(
            _create_case("logsumexp", F32, _get_rows_shape(n), axis=1, compiled=n == 4096)
            for n in (256, 4096, 32768)
        ),
        _create_case("logsumexp", BF16, _get_rows_shape(4096), axis=1),
        _create_case("logsumexp", F32, (4096, 32768), axis=0),
        _create_case("logsumexp", F32, (N,), axis=0),
    ],
    "LRN": [
        _create_case(op, dtype, shape, compiled=(op, shape) == ("lrn", _ODD_IMAGES))
        for op in ("lrn", "lrn_grad")
        for dtype, shape in ((F32, _IMAGES), (F32, _ODD_IMAGES), (BF16, _IMAGES))
    ],
    "leading-axis softmax": [
        *(
            _create_case("softmax", F32, x, axis=axis, compiled=x[0] == 4096)
            for x, axis in _LEADING
        ),
        _create_case("softmax", BF16, (4096, 32768), axis=0),
    ],
    "pooling gradients": [
        _create_case(op, dtype, shape, **options)
        for op in ("max_pool_grad", "avg_pool_grad")
        for dtype, shape, options in _POOLINGS
    ],
    "pooling": [
        *(
            _create_case(op, dtype, shape, **options)
            for op in ("max_pool", "avg_pool")
            for dtype, shape, options in _POOLINGS
        ),
        _create_case("avg_pool", F32, (1024, 2048, 7, 7), window=7),
    ],
    "reductions": [
        *(_create_case(op, F32, _get_rows_shape(4096), axis=1) for op in ("sum", "max", "argmax")),
        _create_case("sum", F32, _get_rows_shape(4096), axis=0),
        _create_case("sum", BF16, (N,), axis=0),
        _create_case("mean", F32, _IMAGES, axis=(0, 2, 3)),
    ],
    "training": [
        *(_create_case("dropout", dtype, (N,), p=0.1, seed=1) for dtype in (F32, BF16)),
        *(
            _create_case(op, dtype, _get_rows_shape(50257), _get_rows_shape(50257)[:1])
            for op in ("cross_entropy", "cross_entropy_grad")
            for dtype in (F32, BF16)
        ),
        *(_create_case(op, F32, (50257, 768), (65536,)) for op in ("embedding", "embedding_grad")),
    ],
    "fused": [
        _create_case("bias_gelu", F32, _get_rows_shape(4096), (4096,), compiled=True),
        _create_case("swiglu", BF16, (N,), (N,), compiled=True),
        _create_case("masked_softmax", F32, (128, 1024, 1024), (1024, 1024), compiled=True),
        _create_case("masked_softmax", BF16, (128, 1024, 1024), (1024, 1024), compiled=True),
        _create_case(
            "add_rms_norm",
            BF16,
            _get_rows_shape(4096),
            _get_rows_shape(4096),
            (4096,),
            compiled=True,
        ),
    ],
    "products": [
        *(_create_case("matmul", dtype, (4096, 4096), (4096, 4096)) for dtype in (F32, BF16)),
        *(
            _create_case(op, dtype, (64, 128, 28, 28), (128, 128, 3, 3), padding=1)
            for dtype in (F32, BF16)
            for op in _CONVOLUTIONS
        ),
    ],
}
LAUNCH_SHAPE = (8, 128)
LAUNCH_CASES = [
    Case(WORKLOAD, op, (LAUNCH_SHAPE,) * operand_count, options, family="launch")
    for op, operand_count, options in [
        ("relu", 1, {}),
        ("add", 2, {}),
        ("add", 2, {"out": True}),
        ("softmax", 1, {"axis": -1}),
    ]
]
"""For these, the host's time is measured, and not the device's."""


def generate_cases() -> Iterator[Case]:
    """Yield the cases of `FAMILIES`. Their shapes are those of the forward op's operands."""
    for family, cases in FAMILIES.items():
        yield from (replace(case, family=family) for case in cases)
