"""Classifies an image with ResNet-18: `python examples/resnet.py photo.jpg`."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors import safe_open

import phloem as ph

MODEL = "timm/resnet18.a1_in1k"
LABELLED = "microsoft/resnet-50"  # whose configuration names ImageNet's classes
SIDE, CROP = 224, 0.95
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class ResNet18:
    def __init__(self) -> None:
        with safe_open(hf_hub_download(MODEL, "model.safetensors"), "np", backend="pread") as file:
            self.weights = {name: ph.tensor(file.get_tensor(name)) for name in file.offset_keys()}

    def __call__(self, images: ph.Tensor) -> ph.Tensor:
        """The logits for a batch of shape (N, 3, height, width)."""
        x = self.run_layer(images, "conv1", "bn1", stride=2)
        x = ph.max_pool(ph.relu.pointwise(x), 3, stride=2, padding=1)
        for stage in range(1, 5):
            x = self.run_block(x, f"layer{stage}.0", stride=1 if stage == 1 else 2)
            x = self.run_block(x, f"layer{stage}.1", stride=1)
        return ph.mean(x, axis=(2, 3)) @ self.weights["fc.weight"].T + self.weights["fc.bias"]

    def run_block(self, x: ph.Tensor, name: str, stride: int) -> ph.Tensor:
        y = ph.relu.pointwise(self.run_layer(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = self.run_layer(y, f"{name}.conv2", f"{name}.bn2", stride=1)
        if stride > 1:
            x = self.run_layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        y += x
        return ph.relu.pointwise(y)

    def run_layer(self, x: ph.Tensor, conv: str, norm: str, stride: int) -> ph.Tensor:
        w = self.weights[f"{conv}.weight"]
        parts = ("running_mean", "running_var", "weight", "bias")
        y = ph.conv(x, w, stride=stride, padding=w.shape[-1] // 2)
        return ph.batch_norm.pointwise(y, *(self.weights[f"{norm}.{part}"] for part in parts))


def load_image(path: Path) -> ph.Tensor:
    """A batch of one, cropped and scaled as the model's training images were."""
    with Image.open(path) as image:
        square = ImageOps.fit(image.convert("RGB"), (SIDE, SIDE), bleed=(1 - CROP) / 2)
    pixels = (np.asarray(square, np.float32) / 255 - MEAN) / STD
    return ph.tensor(pixels.transpose(2, 0, 1)[None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    image = load_image(parser.parse_args().image)
    labels = json.loads(Path(hf_hub_download(LABELLED, "config.json")).read_bytes())["id2label"]
    probabilities = ph.softmax(ResNet18()(image)[0]).numpy()
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
