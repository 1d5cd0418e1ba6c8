"""The suite fails backends that are wrong in the ways that real ones have been."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from phloem import conformance
from phloem.plugin import Host, Memory

FLAWS = []


def flaw(op, caught_by, dtype="float32"):
    """Lists `kernel(right, *arguments, out)` as a flaw that the check named must find."""

    def add(kernel):
        FLAWS.append(pytest.param(kernel, op, dtype, caught_by, id=f"{kernel.__name__}-{dtype}"))
        return kernel

    return add


def failures_of(op, dtype, name):
    chosen = conformance.cases("altered", ops=[op], dtypes=[dtype])
    named = [case for case in chosen if case.check.name == name]
    assert named
    return [failure for case in named for failure in case.run().failures]


def nudge(out, steps):
    bits = out.view(f"i{out.itemsize}")
    bits += np.where(np.isfinite(out) & (out != 0), steps, 0).astype(bits.dtype)


def shifted(x, axis):
    return x - x.max(axis, keepdims=True, initial=-np.inf)


@flaw("exp", "whole range")
@flaw("exp", "whole range", "float64")
def five_ulp_off(right, x, out):
    right(x, out)
    nudge(out, 5)


@flaw("tanh", "whole range", "float16")
@flaw("tanh", "whole range", "bfloat16")
def two_ulp_off(right, x, out):
    right(x, out)
    nudge(out, 2)


@flaw("div", "whole range")
def multiplies_by_the_reciprocal(right, a, b, out):
    np.multiply(a, 1 / b, out=out)


@flaw("mul", "whole range", "bfloat16")
def truncates(right, a, b, out):
    out.view(np.uint16)[...] = (a.astype("f4") * b.astype("f4")).view(np.uint32) >> 16


@flaw("gelu", "whole range")
def errs_by_twice_the_tolerance(right, x, approximate, out):
    right(x, approximate, out)
    out *= np.float32(1 - 6e-5)


@flaw("sigmoid", "whole range")
@flaw("silu", "whole range", "float64")
def flushes_subnormals(right, x, out):
    right(x, out)
    out[np.abs(out) < np.finfo(out.dtype).tiny] *= 0


@flaw("log", "whole range", "float64")
def computes_in_float32(right, x, out):
    out[...] = np.log(x.astype("f4"))


@flaw("sin", "whole range")
def reduces_angles_in_float64(right, x, out):
    out[...] = np.sin(np.fmod(x.astype("f8"), 2 * np.pi))


@flaw("softplus", "whole range", "float64")
def uses_the_textbook_softplus(right, x, out):
    out[...] = np.where(x > 40, x, np.log(1 + np.exp(x)))


@flaw("tanh_grad", "known values")
def squares_before_it_subtracts(right, y, dy, out):
    out[...] = dy * (1 - y * y)


@flaw("exp_grad", "whole range")
def leaves_the_range_on_the_way(right, x, dy, out):
    out[...] = dy * np.exp(x)


@flaw("neg", "whole range")
def loses_the_sign_of_zero(right, x, out):
    out[...] = 0 - x


@flaw("relu", "whole range")
def swallows_nan(right, x, out):
    out[...] = np.where(x > 0, x, 0)


@flaw("gelu", "whole range")
def ignores_an_option(right, x, approximate, out):
    if approximate == "none":
        right(x, approximate, out)
    else:
        out[...] = x / (1 + np.exp(-1.702 * x))


@flaw("exp", "whole range")
def warns_of_overflow(right, x, out):
    with np.errstate(over="warn"):
        out[...] = np.exp(x.astype("f8"))


@flaw("silu", "known values")
def multiplies_infinity_by_zero(right, x, out):
    right(x, out)
    out[x == -np.inf] = np.nan


@flaw("sin_grad", "finite differences")
def has_the_wrong_derivative(right, x, dy, out):
    out[...] = -dy * np.cos(x)


@flaw("add", "integers", "int64")
def adds_integers_as_floats(right, a, b, out):
    out[...] = a.astype("f8") + b


@flaw("softmax", "hard rows")
def skips_the_maximum(right, x, axis, out):
    out[...] = np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@flaw("log_softmax", "hard rows", "float64")
def lets_the_peak_swamp_the_sum(right, x, axis, out):
    out[...] = shifted(x, axis) - np.log(np.exp(shifted(x, axis)).sum(axis, keepdims=True))


@flaw("log_softmax_grad", "known values")
def cancels_a_confident_gradient(right, y, dy, axis, out):
    out[...] = dy - np.exp(y) * dy.sum(axis, keepdims=True)


@flaw("softmax", "masked rows")
def stumbles_on_a_masked_block(right, x, axis, out):
    right(x, axis, out)
    if axis == (1,):
        out[np.all(x[:, :64] == -np.inf, axis=1)] = np.nan


@flaw("logsumexp", "NaN at each position")
def misses_nan_in_one_lane(right, x, axis, keepdims, out):
    x = x.copy()
    x[:, 33:34] = np.nan_to_num(x[:, 33:34])
    right(x, axis, keepdims, out)


@flaw("logsumexp", "sums of 65,536", "float16")
def sums_in_float16(right, x, axis, keepdims, out):
    out[...] = x.max(axis) + np.log(np.exp(shifted(x, axis)).sum(axis))


@flaw("softmax", "sums of 500,000 on axis 0")
@flaw("softmax", "sums of 500,000 on axis 0", "float64")
def sums_in_sequence(right, x, axis, out):
    power = np.exp(shifted(x, axis))
    out[...] = power / np.cumsum(power, axis[0]).max(axis, keepdims=True)


@flaw("softmax", "row lengths to 1,100")
def fails_at_one_width(right, x, axis, out):
    right(x, axis, out)
    out[..., -1] *= x.shape[-1] != 897


@flaw("softmax", "axis (0, -1) of (3, 4, 21)")
def reduces_the_axes_between(right, x, axis, out):
    power = np.exp(x)
    out[...] = power / power.sum(tuple(range(axis[0], axis[-1] + 1)), keepdims=True)


@flaw("logsumexp", "0-d and empty")
def gives_zero_for_an_empty_row(right, x, axis, keepdims, out):
    right(x, axis, keepdims, out)
    out[np.isinf(out)] = 0


@flaw("relu", "short lengths")
def leaves_a_tail_unwritten(right, x, out):
    whole = len(x) // 4 * 4 or len(x)
    right(x[:whole], out[:whole])


@flaw("relu", "short lengths")
def writes_past_the_end(right, x, out):
    right(x, out)
    as_strided(out, (out.size + 1,))[-1] = 0  # a guard element, in this check


@flaw("relu", "many elements")
def loses_an_element_between_threads(right, x, out):
    right(x, out)
    out[150_000:150_001] = -1


@flaw("sub", "broadcast a number with (5, 37)")
def swaps_a_number_to_the_right(right, a, b, out):
    out[...] = b - a


@flaw("add", "broadcast (5, 37) with (5, 1)")
def repeats_instead_of_broadcasting(right, a, b, out):
    out[...] = a + np.resize(b, a.shape)


@flaw("exp", "transposed")
def reads_in_memory_order(right, x, out):
    right(x.ravel("K").reshape(x.shape), out)


@flaw("exp", "negative strides")
def drops_the_sign_of_a_stride(right, x, out):
    right(np.flip(x, [axis for axis, step in enumerate(x.strides) if step < 0]), out)


@flaw("exp", "out with gaps")
def clears_the_gaps(right, x, out):
    if out.strides[-1] > out.itemsize:
        as_strided(out, (2,), (out.itemsize,))[...] = 0
    right(x, out)


@flaw("softmax", "contiguous")
def works_in_its_operand(right, x, axis, out):
    right(x, axis, out)
    x -= x.max()


@flaw("softmax", "pointwise")
def reads_what_it_has_overwritten(right, x, axis, out):
    out[...] = np.exp(x)
    out /= np.exp(x).sum(axis, keepdims=True)


@flaw("exp", "contiguous")
def raises(right, x, out):
    raise RuntimeError("launch failed")


@flaw("max_pool", "NaN at each index")
@flaw("argmax", "known values")
def skips_nan(right, x, *rest):
    right(np.nan_to_num(x, nan=-np.inf), *rest)


@flaw("max_pool", "samples")
def lets_padding_win(right, x, window, stride, padding, *rest):
    right(x, window, stride, padding, *rest)
    np.maximum(rest[-1], 0 if np.any(padding) else -np.inf, out=rest[-1])


@flaw("max_pool_grad", "hard values")
def rewards_the_last_of_a_tie(right, x, *rest):
    right(x + np.linspace(0, 0.5, x.size, dtype=x.dtype).reshape(x.shape), *rest)


@flaw("conv", "samples")
def flips_the_filter(right, x, w, *rest):
    right(x, w[..., ::-1], *rest)


@flaw("matmul", "samples")
def rounds_as_tf32_does(right, a, b, out):
    right((a.copy().view("i4") & -(1 << 13)).view("f4"), b, out)


@flaw("dropout", "samples")
def has_a_mask_of_its_own(right, x, p, seed, out):
    right(x, p, seed ^ 1, out)


@flaw("embedding_grad", "finite differences of samples")
def drops_repeated_indices(right, table, dy, indices, out):
    out[...] = 0
    out[indices] = dy


@pytest.mark.parametrize(("kernel", "op", "dtype", "caught_by"), FLAWS)
def test_a_flawed_kernel_fails(altered, kernel, op, dtype, caught_by):
    altered(lambda call, right: np.errstate(all="ignore")(lambda *a: kernel(right, *a)))
    failures = failures_of(op, dtype, caught_by)
    assert failures
    if kernel not in (raises, warns_of_overflow):
        assert not [failure for failure in failures if " raised " in failure]


class StaleShortcut:
    """Repeats a call with one of its arguments as it was when it was learned."""

    def __init__(self, stale):
        self.stale, self.learned = stale, None

    def learn(self, kernel, inputs, out, result):
        self.learned = kernel, [np.copy(inputs[0]), *inputs[1:]]

    def run(self, *arguments):
        *inputs, _ = arguments
        if not self.learned or type(inputs[0]) is not np.ndarray:
            return None
        kernel, old = self.learned
        if self.stale is not None:
            inputs[self.stale] = old[self.stale]
        result = np.empty_like(inputs[0])
        kernel(*inputs, result)
        return result


@pytest.mark.parametrize(("stale", "fails"), [(None, False), (0, True), (1, True)])
def test_a_shortcut_that_keeps_old_data_or_an_old_scalar_fails(altered, stale, fails):
    altered(lambda call, right: right).shortcut = lambda op, location: StaleShortcut(stale)
    failures = failures_of("elu", "float32", "contiguous")
    assert bool(failures) == fails
    assert all("results wrong" in failure for failure in failures)


class Device(Memory):
    """A location other than the host, whose arrays happen to be NumPy's."""

    name = "device"

    def __init__(self):
        self.device = Host()
        self.device.name, self.device.dlpack_device = "device:0", None

    def locations(self):
        return [self.device]

    def locate(self, value):
        return None


def test_a_right_device_backend_passes(altered):
    altered(lambda call, right: right, Device())
    ops = ["elu", "sub", "softmax", "logsumexp", "logsumexp_grad"]
    assert conformance.main("altered", ops=ops, dtypes=["float32"], large=False) == 0


@pytest.mark.parametrize(
    ("mishandles", "caught_by"),
    [
        (lambda x: not x.flags.c_contiguous, "every other element"),
        (lambda x: min(x.strides) < 0, "negative strides"),
        (lambda x: x.ctypes.data % 16 != 0, "odd offset"),
    ],
)
def test_a_device_backend_meets_views_in_its_own_memory(altered, mishandles, caught_by):
    def alter(call, right):
        return lambda x, out: right(x + mishandles(x), out)

    altered(alter, Device())
    assert failures_of("exp", "float32", caught_by)
    assert not failures_of("exp", "float32", "contiguous")
