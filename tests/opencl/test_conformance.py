"""All the cases of `phloem check opencl`, op by op. Most of the time goes to the compiler."""

import pytest

import phloem as ph
from tests.conformance.test_host_backends import cases_of, verify_all

pytestmark = pytest.mark.usefixtures("device")
HOST_ONLY_OPS = {
    "pool", "matmul", "conv", "conv_grad_data", "conv_grad_filter", "lrn", "lrn_grad",
    "embedding", "embedding_grad", "take_along_axis", "take_along_axis_grad",
    "dropout", "dropout_grad", "dropout_with_mask", "max_pool_with_indices",
    "max_pool_grad_from_indices",
}  # fmt: skip
OPS = [op.name for op in ph.ops.declared() if op.name not in HOST_ONLY_OPS]


def test_what_is_claimed():
    assert {case.op.name for case in cases_of("opencl")} == set(OPS)


@pytest.mark.parametrize("op", OPS)
def test_the_default_run(op):
    op_cases = [case for case in cases_of("opencl") if case.op.name == op]
    assert {"float16", "bfloat16", "float32"} <= {case.dtype.name for case in op_cases}
    verify_all(op_cases)


@pytest.mark.full
@pytest.mark.parametrize("op", OPS)
def test_the_full_run(op):
    verify_all([case for case in cases_of("opencl", full=True) if case.op.name == op])
