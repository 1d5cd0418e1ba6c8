"""Plans for csrc/elementwise.cu."""

from phloem.plugin import ceil_div
from phloem_cuda.codegen.operands import FormulaOperands
from phloem_cuda.codegen.plan import (
    BLOCK_THREADS,
    LaunchPlan,
    LaunchStep,
    count_iterations,
    needs_index64,
    pack_geometry,
    vectorize_loops,
)

FULL_VECTOR_ITEMS = 2
NARROW_VECTOR_ITEMS = 4
REGISTER_BYTES = 128
"""The maximum that a thread loads before it computes, unless one vector per operand exceeds it."""


def plan_elementwise(operands: FormulaOperands) -> LaunchPlan:
    """The plan of an elementwise formula, with the widest vectors that the layouts allow."""
    *outer, inner = loop_nest = operands.kept
    width = operands.max_width
    while width > 1 and (
        not operands.can_vectorize(inner, outer, width) or (outer and inner.length % width)
    ):
        width //= 2
    items = FULL_VECTOR_ITEMS if width == operands.max_width else NARROW_VECTOR_ITEMS
    item_bytes = operands.get_register_bytes(operands.in_memory, width)
    items = max(min(items, REGISTER_BYTES // item_bytes), 1)
    vectors, index64 = vectorize_loops(loop_nest, width), needs_index64(loop_nest)
    macros = {"RANK": len(loop_nest), "ITEMS": items, "THREADS": BLOCK_THREADS, "INDEX64": index64}
    variant = operands.make_variant("elementwise.cu", inner, width, **macros)
    blocks = max(ceil_div(count_iterations(vectors), BLOCK_THREADS * items), 1)
    return LaunchPlan(
        (LaunchStep(variant, blocks, (BLOCK_THREADS, 1)),),
        operands.argument_format,
        pack_geometry([vectors], [inner.length % width], index64),
    )
