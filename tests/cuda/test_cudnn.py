"""The bindings against their headers, and each cuDNN call's arguments as the real library reads
them back. With no GPU it makes descriptors but no handle, so calls that compute are recorded."""

import gc
from ctypes import c_double, c_float, c_int

import pytest

import phloem as ph
from phloem_cuda.libraries import cublas
from phloem_cuda.libraries.binding import Handle
from phloem_cuda.libraries.cublas import CUBLAS
from phloem_cuda.libraries.cudnn.library import CUDNN, Constant
from tests.cuda.emulator import headers
from tests.cuda.emulator.libraries import WORKSPACE


@pytest.mark.parametrize(
    ("library", "name"), [(x, name) for x in (CUDNN, CUBLAS) for name in x.prototypes]
)
def test_prototype(library, name):
    declared = [
        headers.to_ctype(library, kind) for kind, _ in headers.parse_parameters(library, name)
    ]
    assert getattr(library.load_library(), library.name.lower() + name).argtypes == declared


@pytest.mark.parametrize(("library", "constants"), [(CUDNN, Constant), (CUBLAS, cublas.Constant)])
def test_constants(library, constants):
    for name, constant in constants.__members__.items():
        assert headers.parse_constant(library, name) == constant, name


@pytest.fixture
def calls(driver):
    with ph.use("cudnn"):
        yield driver.libraries.calls


def make_array(*shape, dtype="float32"):
    return ph.zeros(shape, dtype, "cuda").read("cuda")


def assert_has(call, **expected):
    arrays = {name: value.data.ptr for name, value in expected.items() if hasattr(value, "data")}
    assert {name: call[name] for name in expected} == {**expected, **arrays}


@pytest.mark.parametrize(
    ("dtype", "code", "number"),
    [("float16", 2, c_float), ("float32", 0, c_float), ("float64", 1, c_double)],
)
def test_an_activation(driver, calls, dtype, code, number):
    x = make_array(3, 4, dtype=dtype)
    with driver.use_stream(7):
        y = ph.clipped_relu(x, 2.5)
    flat = (code, [1, 1, 1, 12], [12, 12, 12, 1])
    assert_has(calls[-2], name="SetStream", streamId=7)
    assert_has(calls[-1], name="ActivationForward", x=x, y=y, xDesc=flat, yDesc=flat)
    assert_has(calls[-1], alpha=(number, 1), beta=(number, 0))
    assert_has(calls[-1], activationDesc=(Constant.ACTIVATION_CLIPPED_RELU, 1, 2.5))


def test_a_gradient_from_the_result_in_place(calls):
    y, dy = make_array(5), make_array(5)
    ph.tanh_grad.pointwise(y, dy)
    assert_has(calls[-1], name="ActivationBackward", y=y, dy=dy, dx=dy)
    assert calls[-1]["activationDesc"][0] == Constant.ACTIVATION_TANH


@pytest.mark.parametrize("op", [ph.tanh_grad, ph.elu_grad, ph.softmax_grad])
def test_a_gradient_never_asks_cudnn_to_overwrite_its_first_operand(calls, op):
    first = make_array(5)
    op(first, make_array(5), out=first)
    assert calls[-1]["dx"] != first.data.ptr


def test_a_gradient_from_the_input_runs_forward_first(calls):
    x, dy = make_array(5), make_array(5)
    dx = ph.elu_grad(x, dy, 0.5)
    assert_has(calls[-2], name="ActivationForward", x=x)
    assert_has(calls[-1], x=x, y=calls[-2]["y"], dy=dy, dx=dx, activationDesc=(4, 1, 0.5))
    assert calls[-2]["y"] not in (x.data.ptr, dy.data.ptr, dx.data.ptr)


@pytest.mark.parametrize(
    ("axis", "mode", "shape"),
    [(-1, 0, [6, 4, 1, 1]), (1, 1, [2, 3, 4, 1]), ((0, 1), 1, [1, 6, 4, 1])],
)
def test_softmax(calls, axis, mode, shape):
    x, dy = make_array(2, 3, 4), make_array(2, 3, 4)
    y = ph.softmax(x, axis)
    assert_has(
        calls[-1], name="SoftmaxForward", algo=Constant.SOFTMAX_ACCURATE, mode=mode, x=x, y=y
    )
    assert calls[-1]["xDesc"][1] == calls[-1]["yDesc"][1] == shape
    dx = ph.log_softmax_grad(y, dy, axis)
    assert_has(calls[-1], name="SoftmaxBackward", algo=Constant.SOFTMAX_LOG, y=y, dy=dy, dx=dx)


def test_op_tensor_broadcasts_its_second_operand_and_overwrites_its_first(calls):
    small, big, other = make_array(4), make_array(2, 3, 4), make_array(2, 3, 4)
    out = ph.sub(small, big)
    assert_has(calls[-1], A=big, alpha1=(c_float, -1), B=small, alpha2=(c_float, 1), C=out)
    assert [calls[-1][f"{x}Desc"][1] for x in "abc"] == [[1, 1, 6, 4], [1, 1, 1, 4], [1, 1, 6, 4]]
    ph.maximum(big, other, out=other)
    assert_has(calls[-1], A=other, B=big, C=other, opTensorDesc=(Constant.OP_TENSOR_MAX, 0, 1))


@pytest.mark.parametrize(
    ("op", "operation"),
    [("sum", 0), ("prod", 1), ("min", 2), ("max", 3), ("absmax", 4), ("mean", 5)],
)
def test_a_reduction_merges_adjacent_axes(calls, op, operation):
    x = make_array(2, 3, 1, 4, 5, dtype="float16")
    y = getattr(ph, op)(x, (1, 3))
    assert_has(calls[-1], name="ReduceTensor", A=x, C=y, workspaceSizeInBytes=WORKSPACE)
    assert_has(calls[-1], reduceTensorDesc=(operation, Constant.DATA_FLOAT, 1, 0, 0))
    assert [calls[-1][f"{x}Desc"][1] for x in "ac"] == [[1, 2, 12, 5], [1, 2, 1, 5]]


def test_a_transform_takes_only_strides_that_nest(calls):
    x = make_array(4, 6)[:, ::2].T
    y = ph.contiguous(x)
    assert_has(calls[-1], name="TransformTensor", x=x, y=y)
    assert (calls[-1]["xDesc"][2][2:], calls[-1]["yDesc"][2][2:]) == ([2, 6], [4, 1])
    for strides in (-4, 4), (0, 4), (4, 4):
        ph.contiguous(type(x)((2, 2), x.dtype, x.data + 4, strides))
        assert calls[-1]["xDesc"] == calls[-1]["yDesc"]


@pytest.mark.parametrize(
    ("op", "options", "mode"),
    [("max_pool", {}, 3), ("avg_pool", {}, 1), ("avg_pool", {"count_include_pad": False}, 2)],
)
def test_pooling(calls, op, options, mode):
    x, geometry = make_array(2, 3, 8, 9), ((3, 2), (2, 1), (1, 0))
    dy = getattr(ph, op)(x, *geometry, **options)
    assert_has(calls[-1], name="PoolingForward", x=x, y=dy)
    assert_has(calls[-1], poolingDesc=(mode, 1, [3, 2], [1, 0], [2, 1]))
    dx = getattr(ph, f"{op}_grad")(x, dy, *geometry, **options)
    assert_has(calls[-1], name="PoolingBackward", x=x, y=calls[-2]["y"], dy=dy, dx=dx)
    assert [calls[-1][f"{x}Desc"][1] for x in ("dy", "dx")] == [[2, 3, 4, 8], [2, 3, 8, 9]]


def test_one_spatial_axis_becomes_two(calls):
    ph.max_pool(make_array(2, 3, 8), 2)
    assert_has(calls[-1], poolingDesc=(3, 1, [1, 2], [0, 0], [1, 2]))
    assert calls[-1]["yDesc"][1] == [2, 3, 1, 4]


def test_lrn(calls):
    x, dy = make_array(2, 7, 3, 4, 5), make_array(2, 7, 3, 4, 5)
    dx = ph.lrn_grad(x, dy, 4, 0.5, 0.25, 2)
    assert_has(calls[-2], name="LRNCrossChannelForward", x=x, normDesc=(4, 0.5, 0.25, 2))
    assert_has(calls[-1], name="LRNCrossChannelBackward", x=x, y=calls[-2]["y"], dy=dy, dx=dx)
    assert calls[-1]["dxDesc"][1] == [2, 7, 1, 60]


@pytest.mark.parametrize(
    ("dtype", "arithmetic", "math"), [("float16", 0, 1), ("float32", 0, 3), ("float64", 1, 3)]
)
def test_convolution_is_deterministic_and_has_no_tf32(calls, dtype, arithmetic, math):
    x, w, bias = (make_array(*shape, dtype=dtype) for shape in [(2, 4, 8, 9), (6, 2, 3, 2), (6,)])
    geometry = ((2, 1), (1, 0), (1, 2), 2)
    common = {"convDesc": ([1, 0], [2, 1], [1, 2], 1, arithmetic, math, 2), "algo": 1}
    y = ph.conv(x, w, bias, *geometry)
    assert_has(calls[-3], name="ConvolutionForward", x=x, w=w, y=y, **common)
    assert_has(calls[-1], name="AddTensor", A=bias, C=y, beta=calls[-1]["alpha"])
    assert [calls[-1][f"{x}Desc"][1] for x in "ac"] == [[1, 6, 1, 1], [2, 6, 1, 28]]
    dx = ph.conv_grad_data(w, y, x.shape, *geometry)
    assert_has(calls[-1], name="ConvolutionBackwardData", w=w, dy=y, dx=dx, **common)
    dw = ph.conv_grad_filter(x, y, w.shape, *geometry)
    assert_has(calls[-1], name="ConvolutionBackwardFilter", x=x, dy=y, dw=dw, **common)


def test_an_algorithm_that_is_not_supported_is_skipped(driver, calls):
    driver.libraries.supports = lambda call: call.get("algo") != 1
    x = make_array(1, 1, 4)
    ph.conv(x, x)
    assert_has(calls[-1], name="ConvolutionForward", algo=0)
    with pytest.raises(ph.BackendError, match="no deterministic algorithm"):
        ph.conv_grad_data(x, make_array(1, 1, 1), x.shape)


@pytest.mark.parametrize(("ranking", "expected"), [([6, 4, 0, 1], 0), ([2, 1], 2), ([7], 1)])
def test_the_heuristic_chooses_among_the_direct_algorithms(driver, calls, ranking, expected):
    driver.libraries.ranking = ranking
    ph.conv(make_array(1, 1, 4), make_array(1, 1, 2))
    assert_has(calls[-1], name="ConvolutionForward", algo=expected)
    assert calls[-1]["convDesc"][-2] == Constant.FMA_MATH


def test_float16_at_an_odd_offset_is_passed_as_a_copy(calls):
    x = make_array(9, dtype="float16")[1:]
    ph.relu.pointwise(x)
    assert calls[-1]["x"] % 4 == calls[-1]["y"] % 4 == 0


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: ph.softmax(make_array(2, 3, 4), (0, 2)), "only adjacent axes"),
        (lambda: ph.add(make_array(2, 1), make_array(3)), "only one of the operands"),
        (lambda: ph.add(make_array(*[2] * 6), make_array(*[2, 1] * 3)), "at most 5 axes"),
        (lambda: ph.add(make_array(2), 1), "not numbers"),
        (lambda: ph.relu_grad(make_array(2), make_array(1)), "does not broadcast"),
        (lambda: ph.sum(make_array(2, 1), 1), "two elements or more"),
        (lambda: ph.max_pool(make_array(1, 1, 5), 2, dilation=2), "no dilated"),
        (lambda: ph.max_pool(make_array(1, 1, 5), 2, ceil_mode=True), "no ceil_mode"),
        (lambda: ph.avg_pool(make_array(1, 1, 5), 2, padding=[(0, 1)]), "symmetric padding"),
        (
            lambda: ph.conv(make_array(1, 1, 5), make_array(1, 1, 2), padding="same"),
            "symmetric padding",
        ),
        (lambda: ph.lrn(make_array(1, 4), 17), "up to 16"),
        (lambda: ph.relu(make_array(2, dtype="bfloat16")), "no relu for bfloat16"),
        (
            lambda: ph.relu(type(x := make_array(1))((2**31,), x.dtype, x.data, (0,))),
            "fewer than 2",
        ),
    ],
)
def test_what_cudnn_cannot_do_is_declined(calls, call, reason):
    with pytest.raises(ph.BackendError, match=reason):
        call()
    assert not calls


def test_one_handle_is_shared_and_descriptors_are_destroyed(calls, monkeypatch):
    for length in 1, 2, 3:
        ph.relu(make_array(length))
    assert [call["name"] for call in calls].count("Create") == 1
    names = []
    gc.collect()
    monkeypatch.setattr(type(CUDNN), "call_function", lambda _, name, *__: names.append(name))
    Handle(CUDNN, "TensorDescriptor")
    gc.collect()
    assert names == ["CreateTensorDescriptor", "DestroyTensorDescriptor"]


def test_a_bad_status_is_an_error():
    descriptor, one = Handle(CUDNN, "TensorDescriptor"), (c_int * 1)(1)
    with pytest.raises(
        ph.BackendError, match="cudnnSetTensorNdDescriptor failed with CUDNN_STATUS"
    ):
        CUDNN.call_function("SetTensorNdDescriptor", descriptor, 0, 1, one, one)
