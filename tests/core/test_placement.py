"""Where a call runs, what it copies, and that `explain` says so beforehand."""

import numpy as np
import pytest

import phloem as ph
from phloem.plugin import Decline, registered

from .toys import Plugin, ToyArray, ToyBackend, list_transfers, make_tensor_on

pytestmark = pytest.mark.usefixtures("toy")
X = np.array([1.0, -2.0], np.float32)
UP, DOWN = ("host", "toy:0"), ("toy:0", "host")


def run(function, *arguments, **keywords):
    """The result and the transfers of a call, which must be just as `explain` predicted."""
    with ph.trace() as log:
        predicted = ph.explain(function, *arguments, **keywords)
        assert not log.calls and not log.transfers
        result = function(*arguments, **keywords)
    assert tuple(log.transfers) == predicted.transfers
    assert [call[:3] for call in log.calls] == [(predicted.op, predicted.backend, predicted.dtype)]
    return result, list_transfers(log)


def test_a_chain_of_calls_uploads_once():
    t = ph.tensor(X)
    with ph.use("toy"), ph.trace() as log:
        u = ph.neg(ph.relu(t))
    assert log.transfers == [("host", "toy:0", 8)]
    assert (t.locations, u.locations) == (("host", "toy:0"), ("toy:0",))
    assert u.numpy().tolist() == [-1, 0]


def test_an_operand_on_a_device_picks_it_and_the_rest_are_uploaded():
    result, copies = run(ph.add, X, make_tensor_on("toy:1"))
    assert (result.locations, copies) == (("toy:1",), [("host", "toy:1")])
    assert result.numpy().tolist() == [2, -4]


def test_a_tensor_on_the_host_and_a_device_picks_the_device():
    t = ph.tensor(X)
    t.sync("toy:1")
    result, copies = run(ph.relu, t)
    assert (result.locations, copies) == (("toy:1",), [])


def test_operands_on_two_devices_raise():
    a, b = make_tensor_on("toy:0"), make_tensor_on("toy:1")
    with pytest.raises(ph.LocationError, match=r"add: operands are on toy:0 and toy:1: .*sync"):
        ph.add(a, b)
    a.sync("toy:1")
    assert ph.add(a, b).locations == ("toy:1",)


def test_a_named_device_is_the_operands_or_else_the_current_one(toy):
    with ph.use("toy"):
        assert ph.relu(make_tensor_on("toy:1")).locations == ("toy:1",)
        assert ph.relu(ph.tensor(X)).locations == ("toy:0",)
        toy.memory.index = 1
        assert ph.relu(ph.tensor(X)).locations == ("toy:1",)


def test_the_result_is_the_kind_of_array_that_picked_the_place():
    native = make_tensor_on("toy:0").read("toy:0")
    assert type(run(ph.add, X, native)[0]) is ToyArray
    assert type(run(ph.add, native, ph.tensor(X))[0]) is ph.Tensor
    with ph.use("toy"):
        result, copies = run(ph.relu, X)
        assert (type(result), copies) == (np.ndarray, [UP, DOWN])
        assert run(ph.relu, 2.0) == (2.0, [UP, DOWN])
    with ph.use("native"):
        result, copies = run(ph.relu, native)
        assert (type(result), copies) == (ToyArray, [DOWN, UP])


def test_an_array_that_is_given_twice_is_uploaded_once():
    with ph.use("toy"):
        assert run(ph.add, X, X)[1] == [UP, DOWN]


def test_out_is_copied_in_only_if_part_of_it_survives():
    with ph.use("toy"):
        assert run(ph.relu, make_tensor_on("toy:0"), out=ph.zeros(2))[1] == []
        t = ph.ones((2, 2))
        assert run(ph.relu, make_tensor_on("toy:0"), out=t[0])[1] == [UP]
    assert t.numpy().tolist() == [[1, 0], [1, 1]]


def test_a_narrow_result_is_rounded_before_it_travels():
    out = np.empty(2, np.float16)
    with ph.use("toy"), ph.trace() as log:
        run(ph.add, X.astype(np.float16), np.ones(2, np.int8), out=out)
    assert log.transfers[-1] == ("toy:0", "host", 4)
    assert out.tolist() == [2, -1]


def test_a_write_elsewhere_is_copied_back_to_a_live_export():
    t = ph.tensor(X)
    export = np.from_dlpack(t)
    with ph.use("toy"):
        assert run(ph.add, t[:1], t[1:], out=t[1:])[1] == [UP, DOWN]
    assert export.tolist() == [1, -1]


def test_auto_leaves_a_device_with_one_warning_for_each_op():
    with pytest.warns(ph.TransferWarning, match="tanh: .*toy:0.*toy has no tanh") as caught:
        result, copies = run(ph.tanh, make_tensor_on("toy:0"))
    assert (result.locations, copies) == (("host",), [DOWN])
    ph.tanh(make_tensor_on("toy:1"))  # a second warning would be an error
    with pytest.warns(ph.TransferWarning, match="mul: ") as caught:
        make_tensor_on("toy:0") * 2
    assert caught[0].filename == __file__


def test_there_is_no_warning_if_nothing_moves_or_the_backend_is_named():
    t = make_tensor_on("toy:0")
    with ph.use("native"):
        ph.tanh(t)
    assert run(ph.tanh, t)[1] == []


def test_a_location_may_forbid_auto_to_move_its_data(toy):
    toy.memory.devices[0].movable = False
    t = make_tensor_on("toy:0")
    with pytest.raises(ph.BackendError, match="toy:0 is never moved unless a backend is named"):
        ph.tanh(t)
    assert t.locations == ("toy:0",)
    with ph.use("native"):
        assert ph.tanh(t).locations == ("host",)


class Picky(ToyBackend):
    def prepare(self, call):
        if call.result_shape != (2,):
            raise Decline("takes only pairs")
        return super().prepare(call)


def test_explain_says_why_each_backend_lost():
    with registered(Plugin(Picky("picky", priority=999), ToyBackend("next", priority=998))):
        assert ph.explain(ph.relu, X).backend == "picky"
        actual = ph.explain(ph.relu, X[:1])
        assert actual.losers.keys() == ph.backends().keys() - {"next"}
    assert actual.losers["picky"] == "takes only pairs"
    assert actual.losers["native"] == "comes after next"
    assert actual.losers["toy"] == "works in toy memory, and the call runs on host"
    assert str(actual).startswith("relu on float32 runs on next, at host\n")
    assert "  not picky: takes only pairs\n" in str(actual)
    with ph.use("toy"):
        assert ph.explain(ph.relu, X).losers["native"] == "not in the selection (toy)"
        assert "copies 8 bytes from host to toy:0" in str(ph.explain(ph.relu, X))


def test_explain_takes_every_form():
    with ph.use("toy"):
        assert run(ph.relu.pointwise, X.copy())[1] == [UP, DOWN]
        assert run(ph.relu.plain, make_tensor_on("toy:0"), out=make_tensor_on("toy:0"))[1] == []
        with pytest.raises(ph.LocationError, match="relu: plain would have to copy `x`"):
            ph.explain(ph.relu.plain, X, out=X.copy())


@pytest.mark.parametrize("arguments", [(np.tanh, X), (ph.relu,), (ph.relu, X, 1), ("relu", X)])
def test_explain_needs_an_op_and_its_arguments(arguments):
    with pytest.raises(ph.DTypeError):
        ph.explain(*arguments)


def test_traces_nest_and_see_calls_that_have_a_shortcut(toy):
    with ph.use("quick"):
        ph.relu(X), ph.relu(X)
        assert toy.quick.hit_count == 1
        with ph.trace() as outer:
            ph.relu(X)
            with ph.trace() as inner:
                ph.neg(X), ph.neg(X)
        ph.relu(X)
    assert [call.op for call in outer.calls] == ["relu", "neg", "neg"]
    assert [call[:3] for call in inner.calls] == [("neg", "quick", np.float32)] * 2
    assert all(call.time > 0 for call in outer.calls)


def test_backends_lists_places_and_devices():
    actual = ph.backends()
    assert (actual["toy"].available, actual["toy"].reason) == (True, "")
    assert actual["toy"].locations == ("toy:0", "toy:1")
    assert actual["toy"].devices == ("Toy 0", "Toy 1")
    assert list(actual).index("native") < list(actual).index("quick")
    assert "NumPy" in actual["native"].version
