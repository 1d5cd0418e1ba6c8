"""The example models, with their real weights, beside transformers' own, in PyTorch."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn.datasets

import phloem as ph

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[1]
PHOTOS = Path(sklearn.datasets.__file__).parent / "images"
BACKENDS = ["simd", "native"]
WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def assert_same_logits(ours, theirs):
    expected = theirs.detach().numpy()
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * np.ptp(expected), strict=True)


def as_stored(name):
    """The checkpoint's name for one of transformers' ResNet weights."""
    for pattern, replacement in [
        (r"resnet.embedder.embedder", "layer.0"),
        (r"resnet.encoder.stages.(\d).layers", lambda match: f"layer{int(match[1]) + 1}"),
        (r"layer\.(\d).convolution", lambda match: f"conv{int(match[1]) + 1}"),
        (r"layer\.(\d).normalization", lambda match: f"bn{int(match[1]) + 1}"),
        (r"shortcut.convolution", "downsample.0"),
        (r"shortcut.normalization", "downsample.1"),
        (r"classifier.1", "fc"),
    ]:
        name = re.sub(pattern, replacement, name)
    return name


def run(example, *arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, ROOT / "examples" / example, *arguments]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_resnet(backend):
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    from examples import resnet

    images = ph.concat([resnet.load_image(PHOTOS / name) for name in ("china.jpg", "flower.jpg")])
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
    ours = resnet.ResNet18()
    theirs = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes)).eval()
    theirs.load_state_dict(
        {name: torch.tensor(ours.weights[as_stored(name)].numpy()) for name in theirs.state_dict()}
    )
    with ph.use(backend):
        assert_same_logits(ours(images).numpy(), theirs(torch.tensor(images.numpy())).logits)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt2_reads_a_text_in_any_pieces(backend):
    import torch
    from transformers import GPT2LMHeadModel

    from examples import gpt2

    tokens = np.random.default_rng(0).integers(50_257, size=70).tolist()
    theirs = GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval()
    with ph.use(backend):
        model = gpt2.GPT2()
        pieces = [tokens[:40], tokens[40:41], tokens[41:69], tokens[69:]]
        ours = np.concatenate([model(piece).numpy() for piece in pieces])
    assert_same_logits(ours, theirs(torch.tensor([tokens])).logits[0])


def test_the_scripts_run_without_pytorch():
    assert "anemone" in run("resnet.py", PHOTOS / "flower.jpg")  # ImageNet has no dahlia
    text = run("gpt2.py", "Monday, Tuesday, Wednesday,", "--tokens", "3")
    assert text == "Monday, Tuesday, Wednesday, Thursday, Friday\n"
