"""Matrix products and convolutions through cuBLAS and cuDNN, which are emulated with no GPU."""

import itertools

import numpy as np
import pytest

import phloem as ph
from phloem_cuda.ops import convolution, im2col, matmul

VIEWS = {
    "row-major": lambda x: x,
    "column-major": lambda x: (
        np.swapaxes(np.swapaxes(x, -1, -2).copy(), -1, -2) if x.ndim > 1 else x
    ),
    "reversed axes": lambda x: x.T.copy().T,
    "padded": lambda x: np.pad(x, [(0, 3)] * x.ndim)[tuple(map(slice, x.shape))],
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "negative stride": lambda x: x[::-1].copy()[::-1],
}
PRODUCTS = [
    ((5, 4), (4, 3)), ((4,), (4,)), ((2, 5, 4), (4,)), ((4,), (2, 4, 3)), ((2, 3, 5, 4), (4, 3)),
    ((2, 3, 5, 4), (2, 3, 4, 6)), ((2, 1, 5, 4), (3, 4, 1)), ((3, 1, 4), (4, 2)),
    ((3, 5, 1), (1, 2)), ((5, 4), (3, 4, 2)),
]  # fmt: skip


def make_integers(shape, dtype, seed=0):
    """So small that every sum of their products is exact in float32."""
    return ph.cast(np.random.default_rng(seed).integers(-9, 10, shape), dtype)


def upload_view(view, gpu):
    """An array on the GPU with the layout of `view`."""
    base = view if view.base is None else view.base
    buffer = ph.tensor(base.ravel("K"), location=gpu).read(gpu)
    start = buffer.data + (view.ctypes.data - base.ctypes.data)
    return type(buffer)(view.shape, view.dtype, start, view.strides)


def download_array(array):
    return ph.tensor(array).numpy()


@pytest.mark.parametrize("shapes", PRODUCTS, ids=str)
def test_matmul_in_any_layout(gpu, shapes):
    a, b = (make_integers(shape, "float32", seed) for seed, shape in enumerate(shapes))
    expected, views = np.asarray(a @ b), list(VIEWS.values())
    for index, (first, second) in enumerate(itertools.product(views, views)):
        third = views[(index + index // len(views)) % len(views) * bool(expected.ndim)]
        out = upload_view(third(np.full_like(expected, np.nan)), gpu)
        ph.matmul(upload_view(first(a), gpu), upload_view(second(b), gpu), out=out)
        np.testing.assert_array_equal(download_array(out), expected)


@pytest.mark.parametrize("depth", [128, 321])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_longest_sums_are_split(gpu, monkeypatch, dtype, depth):
    monkeypatch.setattr(matmul, "MAX_TERMS", 64)
    views = itertools.cycle(list(VIEWS.values())[:5])
    for shapes in PRODUCTS[:8]:
        a, b = (make_integers([depth if n == 4 else n for n in shape], dtype) for shape in shapes)
        expected = np.asarray(a.astype("float64") @ b.astype("float64")).astype(dtype)
        out = upload_view(
            (next(views) if expected.ndim else np.array)(np.zeros_like(expected)), gpu
        )
        ph.matmul(upload_view(next(views)(a), gpu), upload_view(next(views)(b), gpu), out=out)
        np.testing.assert_array_equal(download_array(out), expected)


@pytest.mark.parametrize(("depth", "expected"), [(2**20, [2**20]), (2**20 + 5, [2**20, 5])])
def test_a_sum_of_up_to_a_million_terms_is_one_call(driver, depth, expected):
    x = ph.ones(depth, location="cuda")
    assert ph.matmul(x, x).item() == depth
    assert [call["k"] for call in driver.libraries.calls if "k" in call] == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_matmul_rounds_once(gpu, dtype):
    a, b = make_integers((2, 16, 3000), dtype), make_integers((3000, 8), dtype, 1)
    expected = (a.astype("float64") @ b.astype("float64")).astype(dtype)
    for _ in range(2):  # the second time by the shortcut
        np.testing.assert_array_equal(
            download_array(ph.matmul(upload_view(a, gpu), upload_view(b, gpu))), expected
        )


def test_float32_keeps_all_its_bits(gpu):
    x = ph.full((8, 64, 16, 16), 1 + 2**-12, location=gpu)  # which TF32 would round to 1
    with ph.use("cuda"):
        assert (ph.matmul(x, ph.ones((16, 16))).numpy() == 16 + 2**-8).all()
        assert (ph.conv(x, ph.ones((64, 64, 1, 1))).numpy() == 64 + 2**-6).all()


def test_a_batch_times_a_transposed_matrix_is_one_product_with_no_copy(driver):
    a, b = ph.ones((6, 5, 4), location="cuda"), ph.ones((3, 4), location="cuda")
    driver.log.clear()
    with driver.use_stream(7):
        ph.matmul(a, b.T)
    *_, mode, stream, call = driver.libraries.calls
    assert (mode["mode"], stream["streamId"]) == (16, 7)
    assert [call[name] for name in ("m", "n", "k", "batchCount", "computeType")] == [
        3,
        30,
        4,
        1,
        68,
    ]
    assert not {"launch", "copy"} & {kind for kind, *_ in driver.log}


def test_matmul_never_writes_over_an_operand(gpu):
    a = make_integers((4, 4), "float32")
    x = upload_view(a, gpu)
    ph.matmul(x, x, out=upload_view(a, gpu))
    np.testing.assert_array_equal(download_array(ph.matmul(x, x, out=x)), a @ a)


CONVOLUTIONS = {
    "plain": ((2, 4, 8, 9), (6, 2, 3, 2), {"stride": (2, 1), "padding": 1, "groups": 2}),
    "uneven padding": ((2, 3, 7), (4, 3, 4), {"padding": "same"}),
    "windows of padding": ((1, 2, 3, 4, 3), (2, 2, 1, 2, 2), {"padding": 3, "dilation": 2}),
    "a remainder": ((2, 3, 9, 9), (4, 3, 2, 2), {"stride": 3, "padding": ((0, 1), (2, 0))}),
    "dilated": (
        (2, 4, 9, 8),
        (2, 2, 3, 2),
        {"stride": 2, "padding": 2, "dilation": 3, "groups": 2},
    ),
    "no channels": ((2, 0, 5), (3, 0, 2), {}),
}


def to_channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 1 else x


def check_convolution(gpu, dtype, x_shape, w_shape, options, view=np.asarray):
    def compute_results(x, w, bias, upload=np.asarray):
        x, w, bias = map(upload, (x, w, bias))
        y = ph.conv(x, w, bias, **options)
        dy = upload(view(make_integers(y.shape, dtype, 3)))
        return [
            y,
            ph.conv(x, w, **options),
            ph.conv(x, w, 0.5, **options),
            ph.conv_grad_data(w, dy, x_shape, **options),
            ph.conv_grad_filter(x, dy, w_shape, **options),
        ]

    shapes = (x_shape, w_shape, w_shape[:1])
    arrays = [view(make_integers(shape, dtype, seed)) for seed, shape in enumerate(shapes)]
    with ph.use("native"):
        expected = compute_results(*arrays)
    with ph.use("cuda"):
        results = compute_results(*arrays, upload=lambda array: upload_view(array, gpu))
    for actual, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(
            download_array(actual).astype("float64"), reference.astype("float64")
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(gpu, name, dtype):
    check_convolution(gpu, dtype, *CONVOLUTIONS[name])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", list(CONVOLUTIONS)[:5])
def test_channels_last_convolution(gpu, name, dtype):
    check_convolution(gpu, dtype, *CONVOLUTIONS[name], view=to_channels_last)


@pytest.mark.parametrize("view", [np.asarray, to_channels_last])
def test_each_direction_of_a_deep_layer_is_one_cudnn_call_with_no_copy(driver, gpu, view):
    x, w = (upload_view(view(np.ones(s, "float16")), gpu) for s in [(9, 912, 4, 4), (8, 912, 3, 3)])
    driver.log.clear()
    y = ph.conv(x, w, padding=1)
    dx = ph.conv_grad_data(w, y, x.shape, padding=1)
    assert not driver.log
    assert dx.strides == x.strides
    ph.conv_grad_filter(x, y, w.shape, padding=1)
    calls = [call for call in driver.libraries.calls if call["name"].startswith(("Conv", "Gemm"))]
    assert [call.get("x", call.get("dx")) for call in calls] == [a.data.ptr for a in (x, dx, x)]


def test_channels_last_is_converted_where_cudnn_rejects_it(driver, gpu):
    driver.libraries.supports = lambda call: "wDesc" not in call or call["wDesc"][2][-1] == 1
    check_convolution(gpu, "float32", *CONVOLUTIONS["plain"], view=to_channels_last)
    assert not any(call["name"].startswith("Gemm") for call in driver.libraries.calls)


def test_a_dtype_that_cudnn_lacks_uses_im2col(driver, gpu):
    driver.libraries.supports = lambda call: all(
        call[name][0] == 0 for name in call if name.endswith("Desc") and name != "convDesc"
    )
    check_convolution(gpu, "bfloat16", *CONVOLUTIONS["plain"])


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_what_cudnn_has_no_algorithm_for_uses_im2col(driver, gpu, name):
    driver.libraries.supports = lambda call: "convDesc" not in call
    check_convolution(gpu, "float16", *CONVOLUTIONS[name])


def test_what_cudnn_rejects_at_run_time_uses_im2col(driver, gpu):
    driver.libraries.supports = lambda call: not call["name"].startswith("Convolution")
    check_convolution(gpu, "float32", *CONVOLUTIONS["plain"])


@pytest.mark.parametrize("max_bytes", [1, 3000, 2**28])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_long_sums_use_im2col_in_chunks(gpu, monkeypatch, name, max_bytes):
    monkeypatch.setattr(convolution, "MAX_TERMS", 0)
    monkeypatch.setattr(im2col, "MAX_MATRIX_BYTES", max_bytes)
    monkeypatch.setattr(im2col, "BLOCK_WINDOWS", 16)
    (images, *rest), w_shape, options = CONVOLUTIONS[name]
    x_shape = (images + 1 + max_bytes % 7, *rest)  # so that no cached plan is reused
    check_convolution(gpu, "float32", x_shape, w_shape, options)
