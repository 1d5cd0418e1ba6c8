"""ONNX's own node tests, as the `onnx` package generates them. A node's first output is judged."""

import warnings
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases
from onnx.helper import get_attribute_value
from onnx.numpy_helper import to_array

import phloem as ph
from tests.conformance.onnx_ops import OPS, LeftOut

LEFT_OUT = {
    "an overhang counted in a mean, as in no other ONNX test nor in PyTorch": 1,
    "a dtype that we lack": 102,
    "the identity, which calls no op": 5,
    "truncating division: ours gives floats": 7,
    "a mask from NumPy's generator": 4,
    "an array of exponents: ours is one number": 11,
    "the extreme of nothing, which we refuse as NumPy does": 3,
    "weights for the classes, which our loss does not take": 25,
}


@pytest.fixture(scope="module")
def node_tests():
    with warnings.catch_warnings(action="ignore"):  # from the generators of other operators' tests
        all_tests = collect_testcases(None)
    nodes = ((test, test.model.graph.node) for test in all_tests)
    return [(test, node[0]) for test, node in nodes if len(node) == 1 and node[0].op_type in OPS]


def as_array(value):
    return to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


@pytest.mark.parametrize(("backend", "count", "not_float"), [("native", 468, 0), ("simd", 393, 75)])
def test_onnx_node_tests(node_tests, backend, count, not_float):
    ran, left_out, passed_on = Counter(), Counter(), 0
    for test, node in node_tests:
        ((inputs, (expected, *_)),) = test.data_sets
        operands = map(as_array, inputs)
        arguments = [next(operands) if name else None for name in node.input]
        attributes = {
            attribute.name: get_attribute_value(attribute) for attribute in node.attribute
        }
        try:
            with ph.use(backend, "native"), ph.trace() as log:
                actual = OPS[node.op_type](*arguments, **attributes)
        except LeftOut as reason:
            left_out[str(reason)] += 1
            continue
        np.testing.assert_allclose(
            actual, as_array(expected), test.rtol, test.atol, err_msg=test.name, strict=True
        )
        if {call.backend for call in log.calls} == {backend}:
            ran[node.op_type] += 1
        else:
            assert arguments[node.op_type == "Where"].dtype.kind in "biu", test.name
            passed_on += 1

    assert set(OPS) - set(ran) == ({"Equal", "Not"} if backend == "simd" else set())
    assert (ran.total(), passed_on, dict(left_out)) == (count, not_float, LEFT_OUT)
