"""The managed, plain and pointwise forms, and the caches behind them."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest

import phloem as ph
from phloem.formula import Value
from phloem.plugin import Accuracy, declare, registered

from .toys import POISON, Plugin, make_tensor_on, write_values


def make_pair():
    return np.array([1.0, -2.0], np.float32)


@pytest.fixture
def quick(toy):
    with ph.use("quick"):
        yield toy.quick


def test_forms_have_the_signature_and_pickle_by_name():
    assert str(inspect.signature(ph.softmax)) == "(x, axis=-1, *, out=None)"
    assert str(inspect.signature(ph.softmax.plain)) == "(x, axis=-1, *, out)"
    assert str(inspect.signature(ph.elu_grad.pointwise)) == "(x, dy, alpha=1)"
    assert not hasattr(ph.logsumexp, "pointwise")
    for form in (ph.relu, ph.relu.plain, ph.relu.pointwise):
        assert pickle.loads(pickle.dumps(form)) is form


def test_pointwise_overwrites_x_or_dy():
    x, dy = make_pair(), np.full(2, 5, np.float32)
    assert ph.relu.pointwise(x) is x
    assert ph.relu_grad.pointwise(x, dy) is dy
    assert (x.tolist(), dy.tolist()) == ([1, 0], [5, 0])


def test_plain_fills_out_and_may_work_in_place():
    x, out = make_pair(), ph.empty(2)
    assert ph.neg.plain(x, out=out) is out
    assert ph.relu.plain(out, out=out).numpy().tolist() == [0, 2]
    assert ph.add.plain(x, 1, out=x).tolist() == [2, -1]


def make_unaligned():
    return np.zeros(9, np.uint8)[1:].view(np.float32)


@pytest.mark.parametrize(
    ("x", "out", "complaint"),
    [
        ([1.0, 2.0], np.zeros(2), "`x`, which is not an array"),
        (np.ones(2, np.dtype("f4").newbyteorder()), make_pair(), "`x`, which has dtype .f4"),
        (make_unaligned(), make_pair(), "`x`, which is not aligned"),
        (make_pair(), make_unaligned(), "`out`, which is not aligned"),
        (*(lambda a: (a, a[::-1]))(make_pair()), "`out`, which overlaps part of an operand"),
    ],
)
def test_plain_refuses_to_copy(x, out, complaint):
    before = out.copy()
    with pytest.raises(ph.LocationError, match=f"exp: plain would have to copy {complaint}"):
        ph.exp.plain(x, out=out)
    assert np.array_equal(out, before)
    expected = ph.exp(x)
    assert np.array_equal(ph.exp(x, out=out), expected)


def test_plain_takes_another_dtype_only_if_the_kernel_reads_it_as_stored():
    integers = np.zeros((2, 2), np.int32)
    assert (ph.exp.plain(integers, out=np.zeros((2, 2))) == 1).all()
    with pytest.raises(ph.LocationError, match="have to copy `a`, which has dtype int32"):
        ph.matmul.plain(integers, np.ones((2, 2)), out=np.zeros((2, 2)))


def test_plain_refuses_to_transfer_or_allocate(toy):
    here, there, wide = (
        ph.tensor(make_pair()),
        make_tensor_on("toy:0"),
        ph.zeros(4, location="toy:0"),
    )
    with ph.use("toy"), ph.trace() as log:
        for x, out, name in [(here, there, "x"), (there, here, "out"), (there, make_pair(), "out")]:
            with pytest.raises(ph.LocationError, match=rf"`{name}`.*sync\('toy:0'\)"):
                ph.relu.plain(x, out=out)
        with pytest.raises(ph.LocationError, match="not contiguous, as toy needs"):
            ph.relu.plain(there, out=wide[::2])
    assert (log.calls, log.transfers, here.locations) == ([], [], ("host",))


def test_plain_stays_on_the_host_if_that_saves_a_transfer(toy):
    both = ph.tensor(make_pair())
    both.sync("toy:0")
    assert ph.add.plain(both, make_pair(), out=make_pair()).tolist() == [2, -4]


def test_plain_refuses_even_what_a_shortcut_could_do(quick):
    ph.relu([1.0]), ph.relu(make_pair()), ph.relu([1.0], out=np.zeros(1))
    with pytest.raises(ph.ParameterError, match="relu: plain never allocates"):
        ph.relu.plain(make_pair(), out=None)
    with pytest.raises(ph.ParameterError, match="relu: plain never allocates"):
        ph.relu.plain(ph.tensor(make_pair()), out=None)
    with pytest.raises(ph.LocationError, match="is not an array"):
        ph.relu.plain([1.0], out=np.zeros(1))


@pytest.mark.parametrize(
    ("make", "kind"),
    [(np.array, np.ndarray), (list, np.ndarray), (ph.tensor, ph.Tensor), (max, np.float64)],
)
def test_every_kind_of_operand_takes_the_shortcut(quick, make, kind):
    results = [ph.neg(make([1.0, value])) for value in (2.0, 3.0, 4.0)]
    assert (quick.prepare_count, quick.hit_count) == (1, 2)
    assert {type(result) for result in results} == {kind}
    assert [np.min(result) for result in results] == [-2, -3, -4]


def test_numbers_alone_reuse_their_plan(quick):
    results = [ph.neg(value) for value in (2.0, 3.0)]
    assert (quick.prepare_count, results, type(results[1])) == (1, [-2, -3], np.float64)


def test_a_shortcut_gives_a_tensor_if_any_operand_is_one(quick):
    ph.add(make_pair(), make_pair())
    assert type(ph.add(make_pair(), ph.tensor(make_pair()))) is ph.Tensor
    assert quick.hit_count == 1


def test_a_shortcut_that_is_not_atomic_never_writes_to_a_tensor(quick):
    def fail_halfway(location, out):
        write_values(location, out, POISON)
        raise KeyboardInterrupt

    t = ph.ones((2, 2))
    ph.relu(make_pair(), out=t[0])
    quick.on_kernel = fail_halfway
    with pytest.raises(KeyboardInterrupt):
        ph.relu(make_pair(), out=t[0])
    assert (quick.hit_count, t[0].locations, t[1].numpy().tolist()) == (0, (), [1, 1])


def test_a_cached_plan_tells_apart_what_python_finds_equal():
    x = np.ones((2, 2))
    for good, bad in [(1, 1.0), (1, True), ((1,), (True,)), ([1], [1.0])]:
        ph.softmax(x, good)
        with pytest.raises(ph.DTypeError):
            ph.softmax(x, bad)
    axes = [0]
    assert ph.logsumexp(x, axes).shape == (2,)
    axes.append(1)
    assert ph.logsumexp(x, axes).shape == ()


def test_an_empty_result_runs_no_kernel(quick):
    assert ph.relu(np.ones((3, 0))).shape == (3, 0)


def test_the_result_lies_in_memory_as_the_operand_does():
    x = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    assert ph.neg(x).strides == x.strides
    assert np.array_equal(ph.neg(ph.tensor(x).T), -x.T)


def test_eight_threads_share_the_caches_and_a_tensor():
    t = ph.tensor(np.arange(64.0))

    def run_calls(start):
        return [ph.neg(t[start:stop]).numpy().sum() for stop in range(8, 64)]

    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(run_calls, range(8)))
    assert actual == [[-sum(range(start, stop)) for stop in range(8, 64)] for start in range(8)]


def test_a_declared_op_may_name_its_arguments_freely():
    @declare(lambda m, result, op, scope: result * op, Accuracy.ROUNDED)
    def gain(result: Value, op: float, scope: Literal["up", "down"]) -> Value:
        return result * op if scope == "up" else result / op

    with registered(Plugin(ops=[gain])), ph.use("native"):
        assert gain(make_pair(), 2, "up").tolist() == [2, -4]
        assert gain.pointwise(make_pair(), op=2, scope="down").tolist() == [0.5, -1]
