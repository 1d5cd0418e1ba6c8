"""The examples and the manual, unchanged, on the device."""

import runpy
from collections import Counter

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import phloem as ph
from tests.test_docs import ROOT, run_page

pytestmark = pytest.mark.usefixtures("device")


def test_digits_trains_and_the_trace_shows_what_fell_back():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    x, test_images, y, test_labels = train_test_split(
        images, labels, stratify=labels, random_state=0
    )
    train = runpy.run_path(ROOT / "examples/digits.py")["train"]
    with ph.use("opencl", "auto"), ph.trace() as log:
        model = train(x, y)
    assert {call.backend for call in log.calls} == {"opencl"}

    # On Tensors, `@` is phloem's too. The device has no matmul, so the host takes both.
    with ph.use("opencl", "auto"), ph.trace() as log, pytest.warns(ph.TransferWarning):
        probabilities = model.probabilities(ph.tensor(test_images))
    assert np.mean(probabilities.numpy().argmax(-1) == test_labels) >= 0.95
    assert [call.op for call in log.calls if call.backend != "opencl"] == ["matmul", "matmul"]
    hidden, logits = (4 * len(test_images) * len(bias) for bias in (model.b1, model.b2))
    uploads = [("host", "opencl:0", n) for n in (hidden, model.b1.nbytes, logits, model.b2.nbytes)]
    assert Counter(log.transfers) == Counter([*uploads, ("opencl:0", "host", hidden)])


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::phloem.TransferWarning")
def test_the_convolutional_network_learns(capsys):
    with ph.use("opencl", "auto"), ph.trace() as log:
        runpy.run_path(ROOT / "examples/convnet.py")["main"]()
    assert float(capsys.readouterr().out.split()[2].rstrip("%")) >= 98
    on_device = {call.op: call.backend == "opencl" for call in log.calls}
    assert on_device["max_pool_grad"] and not on_device["conv"]


def test_the_manual_runs(tmp_path):
    done = run_page(ROOT / "docs/opencl.md", tmp_path)
    assert done.returncode == 0, done.stderr
