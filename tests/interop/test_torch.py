"""PyTorch tensors in, and PyTorch tensors out."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import phloem as ph
from phloem.plugin import registered

from ..core.toys import Plugin, ToyBackend, ToyMemory

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True, params=["auto", "native"])
def _backend(request):
    with ph.use(request.param):
        yield


def make_pair(**options):
    return torch.tensor([1.0, -2.0], **options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_same_kind_and_dtype_come_out(dtype):
    x = torch.linspace(-3, 3, 12).reshape(3, 4).to(dtype).T
    for _ in range(2):  # the second call may take a shortcut
        torch.testing.assert_close(ph.softmax(x, 0), torch.softmax(x, 0))
        torch.testing.assert_close(ph.logsumexp(x), torch.logsumexp(x, (0, 1)))


def test_integers_booleans_and_odd_shapes():
    for x in (
        torch.tensor([1, -2]),
        torch.tensor(-1.0),
        torch.ones(0, 3),
        make_pair().expand(3, 2),
    ):
        torch.testing.assert_close(ph.relu(x), torch.relu(x))
    assert ph.logical_not(torch.tensor([True])).tolist() == [False]


def test_the_kind_of_a_mixed_call():
    x = np.ones(2, np.float32)
    for _ in range(2):
        assert type(ph.add(x, make_pair())) is type(ph.add(1, make_pair())) is torch.Tensor
        assert type(ph.add(make_pair(), ph.tensor(x))) is ph.Tensor
        assert ph.neg(make_pair(), out=x) is x


@pytest.mark.parametrize("dtype", FLOATS)
def test_out_and_pointwise_write_in_place(dtype):
    wide = torch.zeros(4, dtype=dtype)
    for out in (wide[::2], wide[::2]):
        assert ph.neg(make_pair(dtype=dtype), out=out) is out
    assert ph.relu.pointwise(wide) is wide
    assert ph.neg.plain(wide, out=wide).tolist() == [0, 0, -2, 0]


def test_torch_tensors_take_the_shortcut_and_come_back_from_a_device():
    quick, remote = ToyBackend("quick", shortcuts=True), ToyBackend("remote", memory="toy")
    with registered(Plugin(quick, remote, memories=[ToyMemory()])):
        for name in ("quick", "quick", "remote"):
            with ph.use(name):
                torch.testing.assert_close(ph.neg(make_pair()), -make_pair())
                torch.testing.assert_close(ph.neg(make_pair(), out=torch.empty(2)), -make_pair())
    assert quick.hit_count == 2


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    for _ in range(2):
        weight, saved = make_pair(requires_grad=True), make_pair()
        loss = (weight * saved).sum()
        ph.relu.pointwise(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_mode():
    with torch.inference_mode():
        assert ph.relu.pointwise(make_pair()).tolist() == [1, 0]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_graph_is_never_cut(mode):
    ph.relu(make_pair()), ph.relu(make_pair(), out=make_pair())
    x = torch.nn.Parameter(make_pair())
    for call in (lambda: ph.relu(x), lambda: ph.relu(make_pair(), out=x), lambda: ph.tensor(x)):
        with mode(), pytest.raises(ph.ParameterError, match=r"gradient.*detach\(\)"):
            call()
    with pytest.raises(ph.DTypeError, match="requires grad"):
        ph.relu([x, x])
    assert x.tolist() == [1, -2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's, about itself
def test_a_forward_mode_tangent_is_never_cut():
    with torch.autograd.forward_ad.dual_level():
        assert ph.relu(make_pair()).tolist() == [1, 0]
        with pytest.raises(ph.ParameterError, match="gradient"):
            ph.relu(torch.autograd.forward_ad.make_dual(make_pair(), make_pair()))


def test_a_lazily_negated_tensor_is_read_right_and_not_written():
    x = torch.tensor([1j, -2j]).conj().imag
    assert x.is_neg()
    assert ph.relu(x).tolist() == [0, 2]
    with pytest.raises(ph.ParameterError, match="resolve_neg"):
        ph.relu.pointwise(x)


def test_an_expanded_out_is_refused():
    out = torch.zeros(1).expand(2)
    with pytest.raises(ph.ParameterError, match=r"relu: .*overlaps itself"):
        ph.relu(make_pair(), out=out)
    assert out.tolist() == [0, 0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_pair().to_sparse(),
        lambda: make_pair(device="meta"),
        lambda: make_pair(dtype=torch.complex64),
        lambda: make_pair(dtype=torch.complex64).conj(),
        lambda: make_pair().to(torch.float8_e5m2),
        lambda: torch.nested.nested_tensor([make_pair(), make_pair()[:1]], layout=torch.jagged),
    ],
)
def test_tensors_with_no_plain_data_are_refused(make):
    with pytest.raises(ph.DTypeError, match=r"^relu: "):
        ph.relu(make())


def test_vmap_is_refused():
    with pytest.raises(ph.DTypeError, match=r"^relu: "):
        torch.vmap(ph.relu)(torch.ones(2, 2))


def test_views_and_lists_of_tensors_give_tensors():
    x = torch.zeros(4, 6)
    ph.transpose(ph.reshape(x, (2, 2, -1)), (2, 0, 1))[1, 0, 1] = 1
    ph.unpad(ph.nd_strided(x, (1, 2)), 1)[1, 0] = 2
    assert (x[1, 1], x[2, 2], x.sum()) == (1, 2, 3)
    assert torch.equal(ph.concat([x, x.numpy()], 1), torch.cat([x, x], 1))
    assert torch.equal(ph.where(x > 0, ph.argmax(x, 0), -1), torch.where(x > 0, x.argmax(0), -1))
    with pytest.raises(ph.ParameterError, match=r"reshape: .*requires a gradient"):
        ph.reshape(x.requires_grad_(), -1)


def test_value_and_grad_agrees_with_autograd():
    torch.manual_seed(0)
    x, labels = torch.randn(5, 3, 8, 8), torch.tensor([0, 3, 1, 2, 2])
    params = {"w": torch.randn(4, 3, 3, 3), "b": torch.randn(4), "v": torch.randn(4, 36)}

    def compute_loss(p, conv, pool, library):
        hidden = pool(library.gelu(conv(x, p["w"], p["b"])), 2).reshape(5, -1)
        return library.cross_entropy(hidden @ p["v"].T / 10, labels)

    value, gradients = ph.value_and_grad(compute_loss)(params, ph.conv, ph.max_pool, ph)
    nn = torch.nn.functional
    expected, expected_value = torch.func.grad_and_value(compute_loss)(
        params, nn.conv2d, nn.max_pool2d, nn
    )
    torch.testing.assert_close((value, gradients), (expected_value, expected))


def call_on_freed_storage(function):
    x = torch.ones(4)
    view = x[2:]
    x.untyped_storage().resize_(0)
    return function(view)


def call_on_fake_tensor(function):
    with FakeTensorMode():
        x = torch.ones(2)
    return function(x)


@pytest.mark.parametrize("function", [ph.relu, ph.tensor, lambda x: ph.relu([x, x])])
@pytest.mark.parametrize(
    "call",
    [
        call_on_freed_storage,
        call_on_fake_tensor,
        lambda function: function(torch._efficientzerotensor(2)),
        lambda function: torch.func.functionalize(function)(make_pair()),
        lambda function: torch.func.functionalize(lambda x: function(x[1:]))(torch.ones(3)),
    ],
)
def test_a_tensor_with_a_null_data_pointer_is_refused(call, function):
    function(make_pair()), function(make_pair())  # so that a shortcut knows the shape
    with pytest.raises(ph.DTypeError, match="cannot use this PyTorch tensor"):
        call(function)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("function", [ph.relu, lambda x: ph.relu([x])])
@pytest.mark.parametrize(
    "record",
    [
        lambda function: make_fx(function)(make_pair()),
        lambda function: make_fx(function, pre_dispatch=True)(make_pair()),
        lambda function: torch.jit.trace(function, make_pair()),
    ],
)
def test_a_tracer_that_would_record_a_constant_is_refused(record, function):
    function(make_pair()), function(make_pair())
    with pytest.raises(ph.ParameterError, match="record the result as a constant"):
        record(lambda x: function(x))


def test_modes_that_record_no_graph_are_allowed():
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert ph.relu(make_pair()).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "call",
    [ph.relu, ph.relu.pointwise, ph.tensor, lambda x: ph.relu([x]), lambda x: ph.reshape(x, -1)],
)
def test_an_input_stays_resizable(call, dtype):
    for _ in range(2):
        x = torch.ones(2, dtype=dtype)
        call(x)
        assert x.resize_(1000)[:2].tolist() == [1, 1]


def test_a_pytorch_without_versioned_capsules(monkeypatch):
    monkeypatch.delattr(torch._C, "_to_dlpack_versioned")
    x = torch.nn.Parameter(make_pair(dtype=torch.bfloat16), requires_grad=False)
    assert ph.relu.pointwise(x).tolist() == [1, 0]
