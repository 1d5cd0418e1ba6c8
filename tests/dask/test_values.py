"""Results on chunks are those of the ops' definitions, however the arrays are chunked."""

import ast
import gc
import os
import re
import subprocess
import sys
import weakref

import dask.array as da
import numpy as np
import pytest

import phloem as ph
from phloem.conformance._problems import make_formula_problem
from phloem.conformance._sampling import list_samples
from phloem.conformance._trial import Trial, pack_operands
from phloem.formula import Value, row_length, row_sum
from phloem.plugin import FLOATS, Accuracy, Axis, DeclinedError, declare
from phloem_dask import Dask
from phloem_dask.chunks import embed_array
from tests.exact_casts import INTEGERS, create_saturation_case
from tests.formula_ops import add_index, compute_row_indices, select_element, shift_rows, swap_pair
from tests.impostors import compute_expected, declare_impostor, define_impostor

pytestmark = pytest.mark.usefixtures("native_chunks")

DASK, FLOAT32 = Dask("dask", memory="dask"), np.dtype("float32")
OPS = [op for op in ph.ops.declared() if DASK.supports(op, FLOAT32) and len(op.outputs) == 1]
RECHUNK_HINT = re.compile(r"pass (\w+)\.rechunk\((\{.*?\})\)")
X = np.random.default_rng(0).standard_normal((5, 20)).astype(FLOAT32)


def call_with_rechunking(op, operands, parameters):
    """Rechunk as each error advises. A formula must need none."""
    while True:
        try:
            return op.function(*pack_operands(op, operands), **parameters)
        except DeclinedError as error:
            assert op.structured
            name, chunks = RECHUNK_HINT.search(str(error)).groups()
            index = op.operands.index(name)
            operands[index] = operands[index].rechunk(ast.literal_eval(chunks))


def compute_array(array):
    return array.compute() if isinstance(array, da.Array) else array


def assert_like_in_memory(function, *arrays, rtol=3e-5):
    lazy, expected = function(*arrays), function(*map(compute_array, arrays))
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(lazy.compute(), expected, rtol, strict=True)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_op_meets_its_definition(op):
    trial = Trial(DASK, op, FLOAT32, op.name, full=False)
    if op.structured:
        problem = next(sample for sample in list_samples(op) if sample.size > 1).make_problem(
            trial, 0
        )
    else:
        problem = make_formula_problem(trial, 0, (3, 7), -1)
    for split_axes in [range(8)] if op.elementwise else [range(8), [0]]:
        operands = [
            embed_array(x, split_axes) if isinstance(x, np.ndarray) else x for x in problem.operands
        ]
        result = call_with_rechunking(op, operands, problem.parameters)
        assert (result.shape, result.dtype) == (
            problem.expected.shape,
            trial.result_dtype(problem.parameters),
        )
        trial.check_result(problem, result.compute())
    assert trial.outcome.failures == []


@pytest.mark.parametrize("function", [ph.softmax, ph.log_softmax, ph.logsumexp, ph.argmax, ph.max])
def test_special_values_through_a_tree_of_chunks(function):
    rows = np.tile(X[0], (8, 1))
    rows[0] += 1e6
    rows[1, :19] = rows[2] = -np.inf
    rows[3, 11], rows[4, 17], rows[5, 3] = np.inf, np.nan, 30
    rows[6, [4, 18]] = 7
    assert_like_in_memory(lambda x: function(x, axis=1), da.from_array(rows, (8, 2)))


@pytest.mark.parametrize("function", [ph.softmax, ph.logsumexp, ph.argmax, ph.min])
def test_empty_chunks_and_several_axes(function):
    x = da.from_array(X, ((2, 0, 3), (0, 9, 11)))
    assert_like_in_memory(lambda x: function(x, axis=None), x)


@pytest.mark.parametrize("dtype", ["float16", "float64", ">f4", "int8", "uint64", "bool"])
@pytest.mark.parametrize("function", [ph.sum, ph.softmax])
def test_dtypes(function, dtype):
    x = da.from_array((np.arange(6) % 4).astype(dtype), 4)
    assert_like_in_memory(function, x, rtol=3e-5 if dtype == ">f4" else 1e-12)


def test_integers_of_either_sign_compare_exactly():
    a, b = np.array([2**53 + 1, 0, 2**63], np.uint64), np.array([2**53, -1, 2**63 - 1])
    assert ph.greater(da.from_array(a, 2), b).compute().all()


def test_operands_may_be_chunked_differently_or_be_on_the_host():
    x = da.from_array(X, (2, 7))
    assert_like_in_memory(ph.add, x, da.from_array(X[0], 9))
    assert_like_in_memory(lambda x: ph.layer_norm(x, X[0].tolist(), X[1]), x)
    assert ph.mul(ph.tensor(X), x).chunks == x.chunks


def test_a_host_operand_is_read_at_the_call():
    bias = np.ones(20, FLOAT32)
    lazy = ph.add(da.from_array(X, 3), bias)
    bias[:] = 0
    np.testing.assert_array_equal(lazy.compute(), X + 1)


def test_calls_that_differ_in_a_number_do_not_share_tasks():
    x = da.from_array(X, 10)
    twice, thrice = da.compute(ph.scale(x, 2), ph.scale(x, 3))
    np.testing.assert_array_equal([twice, thrice], [X * 2, X * 3])
    assert ph.softmax(x).name == ph.softmax(x).name


@pytest.mark.parametrize("chunks", [(2, 20), (2, 7)], ids=["whole rows", "split rows"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ph.sigmoid(x * w + 1),
        lambda x, w: ph.softmax(ph.where(w > 0, x * 0.125, -np.inf)),
        lambda x, w: ph.sum(ph.softmax(x) * ph.abs(w), -1),
        lambda x, w: ph.logsumexp(x * w + 9, 0, keepdims=True),
        lambda x, w: ph.where(ph.log_softmax(x * w) > -3, x, 0),
    ],
)
def test_fused_functions(function, chunks):
    assert_like_in_memory(ph.fuse(function), da.from_array(X, chunks), X[0])


def test_dropout_has_the_mask_of_the_whole_array():
    assert_like_in_memory(lambda x: ph.dropout(x, 0.5, seed=3), da.from_array(X, (2, 20)), rtol=0)


def test_a_mean_loss_counts_the_targets_of_every_chunk():
    targets = da.from_array(np.array([3, -100, -100, -100, 19]), 2)
    assert_like_in_memory(ph.cross_entropy, da.from_array(X, (2, 20)), targets)


@pytest.mark.parametrize("name", ["cast", "matmul", "concat", "argmax"])
def test_a_structured_op_does_not_get_the_graph_of_its_namesake(name):
    with pytest.raises(DeclinedError, match=f"dask: has no {name}"):
        define_impostor(name)(da.from_array(X, 3))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "argmax", "sum"])
def test_a_formula_does_not_get_the_graph_of_its_namesake(name):
    actual = declare_impostor(name)(da.from_array(X, 7)).compute()
    np.testing.assert_allclose(actual, compute_expected(X), 1e-6, strict=True)


@pytest.mark.parametrize("float_dtype", FLOATS)
def test_a_float_saturates_and_nan_gives_zero(float_dtype):
    for integer_dtype in INTEGERS:
        source, expected = create_saturation_case(float_dtype, integer_dtype)
        assert ph.cast(da.from_array(source, 37), integer_dtype).compute().tolist() == expected


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_absmax_of_the_minimum_integer(bits, chunks):
    x = da.from_array(np.array([5, -(2 ** (bits - 1)), -7], f"int{bits}"), chunks)
    expected = np.array(2 ** (bits - 1), f"uint{bits}")
    assert ph.absmax(x).dtype == expected.dtype
    np.testing.assert_array_equal(ph.absmax(x).compute(), expected, strict=True)


@pytest.mark.parametrize(
    "selection",
    [
        "(special_values or empty_chunks or matmul or mask or row_index) and not query",
        pytest.param("not query", marks=pytest.mark.full),
    ],
    ids=["reductions", "all"],
)
@pytest.mark.slow
def test_query_planning(pytestconfig, selection):
    """Dask reads the setting on import, so this file's tests run again in a new process."""
    completed = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", "-k", selection, __file__],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stdout


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("chunks", [(2, 20), (2, 7)], ids=["whole rows", "split rows"])
def test_outputs_per_element_and_per_row(chunks, keepdims):
    high, low = X.max(1, keepdims=keepdims), X.min(1, keepdims=keepdims)
    actual = shift_rows(da.from_array(X, chunks), np.float32([2]), 1, keepdims)
    expected = X - X.max(1, keepdims=True) + 2, high, low + 2
    for lazy, computed, values in zip(actual, da.compute(*actual), expected, strict=True):
        assert (lazy.shape, lazy.dtype) == (values.shape, values.dtype)
        np.testing.assert_array_equal(computed, values, strict=True)


def test_one_task_computes_all_the_outputs_of_a_chunk():
    results = swap_pair(da.from_array(X, (5, 7)), X[0])
    with ph.trace() as log:
        first, second = da.compute(*results)
    assert [call.op for call in log.calls] == ["swap_pair"] * 3
    np.testing.assert_array_equal([first, second], np.broadcast_arrays(X[0], X))


def test_a_per_row_output_that_depends_on_no_reduction():
    @declare(lambda m, x: (x.sum(), len(x)), Accuracy.CONDITIONED, outputs=("total", "count"))
    def count_elements(x: Value, axis: Axis = -1) -> tuple[Value, Value]:
        return row_sum(x), row_length(x)

    assert count_elements(da.from_array(X, (2, 7)))[1].compute().tolist() == [20] * 5


@pytest.mark.parametrize("chunks", [(4, 1, 5), (3, 2, 2)], ids=["whole rows", "split rows"])
@pytest.mark.parametrize("axes", [(0,), (0, 2)])
def test_row_index_counts_through_all_chunks(axes, chunks):
    actual = add_index(da.zeros((4, 3, 5), chunks=chunks), axes)
    np.testing.assert_array_equal(actual.compute(), compute_row_indices((4, 3, 5), axes))


def test_row_index_in_a_reduction_across_chunks():
    indices = np.array([0, 6, 7, 13, 19])
    actual = select_element(da.from_array(X, (2, 7)), indices.astype(FLOAT32))
    np.testing.assert_array_equal(actual.compute(), X[range(5), indices], strict=True)


def test_the_ops_of_passes_are_freed_with_their_op():
    function = declare_impostor("reduce_rows")
    function(da.from_array(X, 7)).compute()
    reference = weakref.ref(function.op)
    del function
    gc.collect()
    assert reference() is None


def test_a_kept_axis_broadcasts_against_several_chunks():
    total = ph.max(da.from_array(X, (2, 20)), 1, keepdims=True)
    actual = ph.sub(da.from_array(X, (2, 7)), total).compute()
    np.testing.assert_array_equal(actual, X - X.max(1, keepdims=True), strict=True)


def test_a_structured_op_with_two_outputs():
    x = da.from_array(np.float32([[[1, 3, 2, 0]] * 2, [[5, 4, 6, 7]] * 2]), (1, 1, 4))
    y, indices = ph.max_pool_with_indices(x, 2)
    dx = ph.max_pool_grad_from_indices(y, indices, x.shape, 2)
    assert (y.dtype, indices.dtype, dx.chunks) == (FLOAT32, np.uint8, x.chunks)
    assert [result[:, 1].tolist() for result in da.compute(y, indices, dx)] == [
        [[3, 2], [5, 7]],
        [[1, 0], [0, 1]],
        [[0, 3, 2, 0], [5, 0, 0, 7]],
    ]
