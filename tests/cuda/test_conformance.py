"""The conformance suite on the emulated GPU. Most of the time goes to g++, kernel by kernel."""

from types import ModuleType

import numpy as np
import pytest

import phloem as ph
from phloem import conformance
from phloem.plugin import FLOATS, Backend, hookimpl, registered

HOST_ONLY_OPS = {"pool", "max_pool_with_indices", "max_pool_grad_from_indices", "dropout_with_mask"}
NAMES = [op.name for op in ph.ops.declared() if op.name not in HOST_ONLY_OPS]


def verify_cases(cases):
    assert cases
    for case in cases:
        outcome = case.verify()
        assert outcome.calls and not outcome.declines, case


@pytest.mark.parametrize("op", ["add", "log_softmax"])
def test_shapes_and_layouts(driver, op):
    verify_cases(conformance.cases("cuda", ops=op, dtypes="float32", large=False))


@pytest.mark.parametrize("op", NAMES)
def test_values(driver, op):
    dtype = FLOATS[NAMES.index(op) % len(FLOATS)]
    cases = conformance.cases("cuda", ops=op, dtypes=dtype, large=False)
    verify_cases([case for case in cases if case.check.reach == "claims"])


@pytest.mark.full
@pytest.mark.parametrize("op", NAMES)
def test_the_default_run_of_the_suite(driver, op):
    verify_cases([case for case in conformance.cases("cuda") if case.op.name == op])


@pytest.mark.parametrize(
    ("library_products", "error", "passes"), [(False, 0, False), (True, 0, True), (True, 1, False)]
)
def test_library_products_are_held_to_the_textbook_bound(library_products, error, passes):
    """A kernel that adds terms one by one passes only under it, and one at twice it never does."""
    backend = Backend("sequential", strided=True)
    backend.library_products = library_products

    @backend.kernel(ph.conv_grad_filter, "float32")
    def sum_sequentially(x, dy, *arguments):
        term, count = x.flat[0] * dy.flat[0], dy[:, 0].size  # the check's operands are constant
        arguments[-1][...] = np.add.accumulate(np.full(count, term))[-1]
        if error and term != 1:
            arguments[-1][...] = count * term * (1 + count * 2.0**-23)

    plugin = ModuleType("sequential")
    plugin.PHLOEM_API_VERSION, plugin.phloem_backends = 1, hookimpl(lambda: [backend])
    with registered(plugin):
        cases = conformance.cases("sequential", ops="conv_grad_filter", dtypes="float32", full=True)
        (case,) = (case for case in cases if case.check.name == "equal terms")
        assert (not case.run().failures) == passes
