"""A repeated call skips the dispatcher, and a call with a different signature does not."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import phloem as ph
import phloem_cuda
from tests.core.injection import interrupt_every_step

X = np.arange(-32, 32, dtype="float32").reshape(8, 8) / 8


@pytest.fixture
def upload_array(gpu):
    return lambda values: ph.tensor(values, "float32", gpu).read(gpu)


def download_array(array):
    return ph.tensor(array).numpy()


@pytest.mark.parametrize("kind", [lambda x: x, ph.tensor])
@pytest.mark.parametrize("with_out", [False, True])
def test_a_repeat_takes_new_data_and_numbers(upload_array, dispatched, kind, with_out):
    for offset, slope in enumerate([0.5, 3, -2.0]):
        out = kind(upload_array(X)) if with_out else None
        actual = ph.leaky_relu(kind(upload_array(X + offset)), slope, out=out)
        np.testing.assert_array_equal(download_array(actual), ph.leaky_relu(X + offset, slope))
    assert len(dispatched) <= 1


def test_a_transposed_result_keeps_its_layout(upload_array):
    for _ in range(2):
        actual = ph.relu(upload_array(X[:4]).T)
        assert actual.flags.f_contiguous
        np.testing.assert_array_equal(download_array(actual), ph.relu(X[:4].T))


def test_layouts_are_distinguished(upload_array):
    x = upload_array(X.ravel())
    for index in np.s_[:16], np.s_[1:17], np.s_[:32:2], np.s_[:17]:
        np.testing.assert_array_equal(download_array(ph.relu(x[32:][index])), X.ravel()[32:][index])


@pytest.mark.parametrize("shift", [4, -4])
def test_an_out_that_overlaps_in_part_is_dispatched(upload_array, dispatched, shift):
    x = upload_array(X.ravel())
    ph.neg(x[16:32], out=upload_array(X.ravel())[:16])
    dispatched.clear()
    ph.neg(x[16:32], out=x[16 + shift : 32 + shift])
    assert dispatched
    np.testing.assert_array_equal(download_array(x)[16 + shift : 32 + shift], -X.ravel()[16:32])


def test_an_out_at_the_address_of_a_broadcast_operand(upload_array, dispatched):
    x = upload_array(X)
    ph.add(x, upload_array(X)[0], out=x)
    x = upload_array(X)
    dispatched.clear()
    np.testing.assert_array_equal(download_array(ph.add(x, x[0], out=x)), X + X[0])
    assert dispatched


@pytest.mark.parametrize(("good", "bad"), [(1, True), (1, 1.0), ((1,), (True,)), ((1,), "(1,)")])
def test_an_equal_but_invalid_option_is_still_refused(upload_array, good, bad):
    ph.softmax(upload_array(X), good)
    with pytest.raises(ph.DTypeError):
        ph.softmax(upload_array(X), bad)


@pytest.mark.parametrize("bad", ["1", None, 10**400], ids=["text", "none", "huge"])
def test_a_bad_number_is_still_refused(upload_array, bad):
    ph.leaky_relu(upload_array(X), 0.5)
    with pytest.raises(ph.PhloemError):
        ph.leaky_relu(upload_array(X), bad)


@pytest.mark.parametrize("repeated", [False, True])
def test_an_interrupted_update_leaves_the_old_or_the_new_values(driver, gpu, repeated):
    update, package = ph.ones(4, location=gpu), Path(phloem_cuda.__file__).parent
    ph.sub(update, update, out=ph.empty(4, location=gpu))

    def is_traced(filename):
        return Path(filename).is_relative_to(package)

    def prepare_trial():
        weights = ph.full(4, 3.0, location=gpu)

        def update_weights():
            with nullcontext() if repeated else ph.trace():  # a trace turns the shortcut off
                ph.sub(weights, update, out=weights)

        def check_weights(interrupted):
            assert weights.numpy().tolist() in ([[2] * 4, [3] * 4] if interrupted else [[2] * 4])

        return update_weights, check_weights

    assert interrupt_every_step(prepare_trial, is_traced=is_traced, by_opcode=False) > 20
