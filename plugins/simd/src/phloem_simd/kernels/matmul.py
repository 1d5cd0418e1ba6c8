"""Matrix products. They run on simd's thread pool, so no BLAS pool competes for the cores."""

from collections.abc import Sequence

from phloem.plugin import Call
from phloem_simd.codegen.vectors import get_format
from phloem_simd.kernels.gemm import plan_contraction
from phloem_simd.kernels.gemm.contraction import LHS, OUT, RHS, Contraction, make_loop
from phloem_simd.kernels.loop_nest import get_element_strides


def build_launch(call: Call, strides: Sequence[Sequence[int]]) -> bytes:
    """Return the launch of `call` for arrays with these byte `strides`."""
    a_shape, b_shape = (shape or () for shape in call.shapes)
    a, b, out = map(list, get_element_strides(call, strides))
    lengths, output_loops = list(call.result_shape), []
    if len(b_shape) > 1:
        output_loops.append(make_loop(lengths.pop(), {RHS: b.pop(), OUT: out.pop()}))
    depth = make_loop(a_shape[-1], {LHS: a.pop(), RHS: b.pop()})
    if len(a_shape) > 1:
        output_loops.append(make_loop(lengths.pop(), {LHS: a.pop(), OUT: out.pop()}))
    for length in reversed(lengths):
        batch_strides = {LHS: (a or [0]).pop(), RHS: (b or [0]).pop(), OUT: out.pop()}
        output_loops.append(make_loop(length, batch_strides))
    return plan_contraction(Contraction(get_format(call.dtype), output_loops[::-1], [depth]))
