"""What `value_and_grad` takes and gives, what it saves, and what it rejects."""

import copy
import gc
import math
import pickle
import sys
import threading
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest

import phloem as ph
from phloem.plugin import HOST

from .toys import list_transfers

X = np.array([1.0, 2.0, 3.0])


def compute_gradient(function, argument=X, *others):
    return ph.value_and_grad(function)(argument, *others)[1]


def test_gradients_have_the_structure_kind_and_dtype_of_the_argument():
    pair = namedtuple("pair", "w b")
    tree = {"a": [X.astype("float16"), ph.tensor(X, "float32")], "b": pair(2.0, X), "unused": X}

    def compute_loss(p, factor, *, power):
        return ph.sum(p["a"][0] * p["a"][1] + p["b"].w ** power * p["b"].b) * factor

    value, g = ph.value_and_grad(compute_loss)(tree, 2, power=3)
    assert value.item() == 124
    assert (g["a"][0].dtype, g["a"][0].tolist()) == ("float16", [2, 4, 6])
    assert (g["a"][1].dtype, g["a"][1].numpy().tolist()) == ("float32", [2, 4, 6])
    assert (g["b"].w, type(g["b"].w), g["b"].b.tolist()) == (144, np.float64, [16] * 3)
    assert g["unused"].tolist() == [0, 0, 0]


def test_each_gradient_is_a_separate_dense_array():
    a, b, c = compute_gradient(lambda p: ph.sum((p[0] + p[1]) * X) + ph.sum(p[2]), [X, X, X])
    a += 1
    c[0] = 5
    assert (a.tolist(), b.tolist(), c.tolist()) == ([2, 3, 4], [1, 2, 3], [5, 1, 1])


def test_the_argument_is_a_constant_wherever_else_it_appears():
    t = ph.tensor(X)
    assert compute_gradient(lambda w, again: ph.sum(w * t * again), t, t).numpy().tolist() == [
        1,
        4,
        9,
    ]


def test_numpy_and_item_give_constants():
    assert compute_gradient(lambda x: ph.sum(x * x.numpy()) * x[1].item()).tolist() == [2, 4, 6]
    assert compute_gradient(lambda x: ph.sum(X)).tolist() == [0, 0, 0]
    assert compute_gradient(lambda x: ph.sum(ph.cast(x, "int32") * copy.copy(x))).tolist() == [
        1,
        2,
        3,
    ]


def test_ten_thousand_chained_ops():
    def multiply_repeatedly(x):
        for _ in range(10_000):
            x = x * 1.0001
        return ph.sum(x)

    assert compute_gradient(multiply_repeatedly) == pytest.approx(1.0001**10_000)


def test_a_shared_subgraph_is_visited_once():
    def double_repeatedly(x):
        for _ in range(60):
            x = ph.relu(x)
            x = x + x
        return ph.sum(x)

    with ph.trace() as log:
        assert compute_gradient(double_repeatedly).tolist() == [2.0**60] * 3
    assert sum(call.op == "relu_grad" for call in log.calls) == 60


def test_only_what_a_gradient_needs_is_kept_and_none_of_it_afterwards():
    x = np.ones(1 << 14)  # too small for the caching allocator, which would hide a leak

    def add_repeatedly(x):
        for _ in range(50):
            x = x + 1
        return ph.sum(x)

    def apply_tanh_repeatedly(x):
        for _ in range(50):
            x = ph.tanh(x)
        return ph.sum(x)

    def raise_after_forward(x):
        apply_tanh_repeatedly(x)
        raise KeyError

    def measure_memory(function):
        tracemalloc.start()
        try:
            compute_gradient(function, x)
        except KeyError:
            pass
        finally:
            sizes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return [size / x.nbytes for size in sizes]

    for function in (add_repeatedly, apply_tanh_repeatedly):
        compute_gradient(function, x)
    gc.disable()
    try:
        assert measure_memory(add_repeatedly)[1] < 8
        assert 50 < measure_memory(apply_tanh_repeatedly)[1] < 65
        assert (
            measure_memory(apply_tanh_repeatedly)[0] < 1
            and measure_memory(raise_after_forward)[0] < 1
        )
    finally:
        gc.enable()


def write_in_context(t):
    with t.write() as array:
        array[0] = 0


OVERWRITES = {
    "pointwise": ph.neg.pointwise,
    "out": lambda t: ph.exp(X, out=t),
    "a view": lambda t: t[1:].__imul__(2),
    "assignment": lambda t: t.__setitem__(0, 5),
}


@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
def test_overwriting_a_saved_result_raises(overwrite):
    def compute_loss(x):
        y = ph.sigmoid(x)
        total = ph.sum(y)
        overwrite(y)
        return total

    with pytest.raises(ph.GradientError, match="sigmoid: its gradient needs its result, which was"):
        compute_gradient(compute_loss)


@pytest.mark.parametrize("overwrite", [*OVERWRITES.values(), write_in_context, np.from_dlpack])
def test_overwriting_a_saved_constant_raises_even_by_a_shortcut(overwrite):
    constant = ph.tensor(X)
    overwrite(constant)

    def compute_loss(x):
        y = x * constant
        overwrite(constant)
        return ph.sum(y)

    with pytest.raises(ph.GradientError, match="mul: its gradient needs its `b`"):
        compute_gradient(compute_loss)
    assert constant.locations
    assert constant._storage.is_exclusive_at(HOST)  # shortcuts may write to it again


def test_an_op_that_overwrites_its_own_saved_operand_raises():
    with pytest.raises(ph.GradientError, match="gelu: its gradient needs its `x`"):
        compute_gradient(lambda x: ph.sum(ph.gelu.pointwise(x)))


def test_undetectable_writes_do_not_affect_the_gradient():
    array, tensor, argument = X.copy(), ph.tensor(X), X.copy()
    exported = np.from_dlpack(tensor)

    def compute_loss(x):
        y = ph.sum(x * array + x * tensor + x * x)
        array[:] = exported[:] = argument[:] = 0
        return y

    assert compute_gradient(compute_loss, argument).tolist() == [4, 8, 12]


def test_an_overwrite_that_the_result_does_not_depend_on_is_allowed():
    def compute_loss(x):
        ph.exp.pointwise(ph.sigmoid(x))
        return ph.sum(x)

    assert compute_gradient(compute_loss).tolist() == [1, 1, 1]


REJECTED_CALLS = [
    (ph.GradientError, "NumPy would cut", lambda x: ph.sum(np.asarray(x))),
    (ph.GradientError, "NumPy would cut", lambda x: ph.sum(np.sin(x))),
    (ph.GradientError, "NumPy would cut", lambda x: ph.sum([x[0], x[1]])),
    (ph.GradientError, "exporting it would cut", np.from_dlpack),
    (ph.GradientError, "can write to it would cut", write_in_context),
    (ph.GradientError, "exp: writing to this array", lambda x: ph.exp(x, out=np.empty(3))),
    (ph.GradientError, "relu_grad: there is no gradient", lambda x: ph.relu_grad(x, X)),
    (
        ph.GradientError,
        "`reducer` .* has no gradient",
        lambda x: ph.pool(x[None, None], np.median, 3),
    ),
    (ph.GradientError, "nested", lambda x: compute_gradient(ph.sum, x)),
    (ph.GradientError, "nested", lambda x: compute_gradient(lambda w: ph.sum(w * x))),
    (ph.ShapeError, r"returned shape \(3,\)", lambda x: x),
    (ph.DTypeError, "returned the float 6.0", lambda x: ph.sum(x).item()),
    (ph.DTypeError, "returned the tuple", lambda x: (ph.sum(x), x)),
]


@pytest.mark.parametrize(("error", "pattern", "function"), REJECTED_CALLS)
def test_a_call_that_would_lose_a_gradient_raises(error, pattern, function):
    with pytest.raises(error, match=pattern):
        compute_gradient(function)


def test_an_inner_call_may_compare_with_an_outer_tracked_tensor():
    def compute_loss(x):
        return ph.sum(x * compute_gradient(lambda w: ph.sum(ph.where(w > x, w, 0)), X[::-1]))

    assert compute_gradient(compute_loss).tolist() == [1, 0, 0]


def test_integers_have_no_gradient():
    with pytest.raises(ph.DTypeError, match="dtype int64, which has no gradient"):
        compute_gradient(ph.sum, [X, np.arange(3)])


def test_tensors_that_outlive_the_call_are_untracked():
    retained = []
    compute_gradient(lambda x: retained.append(x * x) or ph.sum(retained[0]))
    assert np.asarray(retained[0]).tolist() == [1, 4, 9]
    assert compute_gradient(lambda x: ph.sum(x * retained[0])).tolist() == [1, 4, 9]


def test_threads_that_share_a_constant_keep_their_own_tapes():
    constant, barrier, results = ph.tensor(X), threading.Barrier(4), {}

    def run_thread(factor):
        def compute_loss(x):
            y = x * constant
            barrier.wait(10)
            return ph.sum(y * factor)

        results[factor] = compute_gradient(compute_loss).tolist()

    threads = [threading.Thread(target=run_thread, args=(factor,)) for factor in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {factor: (X * factor).tolist() for factor in range(4)}


def test_gradients_stay_on_the_device(toy):
    x = ph.tensor([1.0, 2.0], "float32", "toy:1")
    with ph.trace() as log:
        value, gradient = ph.value_and_grad(lambda x: (x + ph.neg(x[::-1]) + x)[0])(x)
    assert value.locations == gradient.locations == ("toy:1",)
    assert ("toy:1", "host") not in list_transfers(log)
    assert gradient.numpy().tolist() == [2, -1]


def test_options_are_saved_by_value():
    def function(x):
        axis, factor = [0], np.array(2.0)
        y = ph.scale(ph.sum(x, axis), factor)
        axis[0], factor[...] = 1, 5
        return ph.sum(y * [1.0, 2.0])

    assert ph.value_and_grad(function)(np.ones((2, 2)))[1].tolist() == [[2, 4], [2, 4]]


def test_a_wide_weight_gets_a_gradient_of_its_own_precision():
    x, weight = np.float16([1, 2, 4]), np.ones(3, np.float32)
    gradient = ph.value_and_grad(lambda w: ph.sum(ph.layer_norm(x, w, eps=0)))(weight)[1]
    np.testing.assert_allclose(gradient, np.array([-4, -1, 5]) / 14**0.5, rtol=1e-6)
    x, mean, var = np.float16([[60000]]), np.float16([0]), np.float16([0.25])
    function = ph.value_and_grad(lambda w: ph.sum(ph.batch_norm(x, mean, var, w, eps=0)))
    assert function(weight[:1])[1] == 120_000


@pytest.mark.parametrize(
    "escape",
    [
        lambda x: np.zeros(2).__setitem__(0, x[0]),
        lambda x: math.exp(x[1]),
        pickle.dumps,
        lambda x: ph.value_and_grad(lambda y: ph.sum(x))(np.ones(2)),
    ],
)
def test_an_implicit_conversion_raises(escape):
    with pytest.raises((ph.GradientError, ValueError)):  # NumPy replaces the error with its own
        ph.value_and_grad(lambda x: (escape(x), ph.sum(x))[1])(np.ones(2))


def measure_peak_bytes(function, *arguments):
    """Return the peak allocation of a call of `function`, after one that compiles its kernels."""
    function(*arguments)
    ph.empty_cache()
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((256, 256), (64, 256, 1)),
        ((1, 256, 256), (64, 256, 1)),
        ((64, 1, 256), (1, 256, 256)),
        ((2, 1, 256, 256), (2, 64, 256, 2)),
        ((64, 1, 1, 256), (2, 256, 256)),
        ((2, 1, 256, 256), (1, 64, 256, 1)),
    ],
)
def test_the_gradient_of_a_broadcast_matmul_stores_no_stack_of_products(a_shape, b_shape):
    operands = np.ones(a_shape, "float32"), np.ones(b_shape, "float32")
    total_bytes = sum(array.nbytes for array in (*operands, np.matmul(*operands)))
    peak_bytes = measure_peak_bytes(compute_gradient, lambda p: ph.sum(p[0] @ p[1]), operands)
    assert peak_bytes < 4 * total_bytes + 2**21


def convert_to_torch(array):
    return pytest.importorskip("torch").from_numpy(array)


@pytest.mark.parametrize(
    "get_constant",
    [
        lambda array: array,
        lambda array: array[::-1].T,
        pytest.param(convert_to_torch, marks=pytest.mark.interop),
    ],
)
def test_an_unchanged_constant_is_saved_once(get_constant):
    constant = np.ones((256, 256), "float32")
    constant[0, 0] = np.nan

    def compute_loss(x):
        return sum(ph.sum(x @ get_constant(constant)) for _ in range(50))

    peak_bytes = measure_peak_bytes(compute_gradient, compute_loss, constant[1])
    assert peak_bytes < 4 * constant.nbytes


@pytest.mark.parametrize("dtype", ["float32", ">f8", "bfloat16"])
def test_a_constant_that_changes_between_uses_is_saved_again(dtype):
    constant = np.ones(4096, dtype)

    def compute_loss(x):
        total = 0
        for value in (2, 2, 4, 2):
            constant[-1] = value
            total = total + ph.sum(x * constant)
        constant[:] = 0
        return total

    assert compute_gradient(compute_loss, np.ones(4096))[-2:].tolist() == [4, 10]


def test_a_zero_that_changes_its_sign_is_saved_again():
    constant = np.zeros(4096)

    def compute_loss(x):
        x / constant
        constant[:] = -0.0
        return ph.sum(x / constant)

    assert (compute_gradient(compute_loss, np.ones(4096)) == -np.inf).all()


def test_the_gradient_of_concat_takes_a_linear_number_of_calls():
    def count_calls(operand_count):
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            compute_gradient(lambda xs: ph.sum(ph.concat(xs)), [X] * operand_count)
        finally:
            sys.setprofile(None)
        return len(events)

    count_calls(2)
    assert count_calls(400) < 4.4 * count_calls(100)


def test_core_rules_read_a_narrow_operand_without_a_cast():
    narrow = np.float16([[1, 2, 4]])

    def compute_loss(w):
        return ph.sum(w * narrow + w / narrow + ph.batch_norm(narrow, 0, narrow[0], w))

    with ph.use("native"), ph.trace() as log:
        compute_gradient(compute_loss, np.ones(3, "float32"))
    assert "cast" not in [call.op for call in log.calls]
