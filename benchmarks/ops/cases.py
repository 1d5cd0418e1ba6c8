"""The cases of `catalog`'s ops. `size` is roughly the number of elements in the first operand."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from benchmarks.ops.catalog import OPS
from phloem.bench.case import Case, Shape

WORKLOAD = "benchmarks.ops.workload"
ROW_LENGTHS = (3, 10, 64, 1000, 32_000, 250_000)
HUGE_SIZE, HUGE_ROW_LENGTHS = 8 << 20, (10, 1000, 250_000)
TYPICAL_OPS = ("relu", "sigmoid", "tanh", "gelu", "exp", "add", "tanh_grad", "softmax", "logsumexp")


def create_op_case(op: str, *shapes: Shape, layout: str = Case.layout, **options: int) -> Case:
    """Return a case of `OPS[op]`. A second shape is that of an operand that broadcasts."""
    family = "softmax family" if OPS[op].per_row else "elementwise"
    return Case(WORKLOAD, op, shapes, options, layout=layout, family=family)


def _get_square_shape(size: int) -> Shape:
    return math.isqrt(size), size // math.isqrt(size)


def generate_typical(size: int, ops: Iterable[str] = TYPICAL_OPS) -> Iterator[Case]:
    """Yield one case for each op: a vector, or rows of up to 1000 elements."""
    length = min(size, 1000)
    for op in ops:
        yield create_op_case(op, (size // length, length) if OPS[op].per_row else (size,))


def generate_headline(size: int) -> Iterator[Case]:
    is_huge = size > HUGE_SIZE
    lengths = [n for n in (HUGE_ROW_LENGTHS if is_huge else ROW_LENGTHS) if n < size]
    for name, op in OPS.items():
        if not op.per_row:
            yield create_op_case(name, (size,))
            continue
        yield from (create_op_case(name, (size // length, length)) for length in lengths)
        yield create_op_case(name, _get_square_shape(size), axis=0)
        if not is_huge:
            yield create_op_case(name, (1, size))


def generate_layouts(size: int) -> Iterator[Case]:
    rows, columns = shape = _get_square_shape(size)
    for layout in ("transposed", "stepped", "trimmed"):
        yield from (create_op_case(op, shape, layout=layout) for op in TYPICAL_OPS)
    for op in ("add", "div"):
        yield from (create_op_case(op, shape, other) for other in ((columns,), (rows, 1), ()))
        yield create_op_case(op, (size // 3, 3), (3,))


def generate_mixed_dtypes(size: int) -> Iterator[Case]:
    for op in ("add", "mul", "div"):
        for dtype in ("float16", "bfloat16", "float64", "int8"):
            yield replace(create_op_case(op, (size,)), dtypes=(dtype, "float32"))
