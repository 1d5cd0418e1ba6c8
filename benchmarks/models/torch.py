"""The examples' networks in PyTorch eager, with its fused attention and without `nn.Module`."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from phloem.bench.case import PreparedCall


def _load_weights(model: str) -> dict[str, torch.Tensor]:
    from huggingface_hub import hf_hub_download  # the training case needs neither
    from safetensors import safe_open

    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as file:
        return {n.removeprefix("transformer."): file.get_tensor(n) for n in file.offset_keys()}


def prepare_resnet18(images: np.ndarray) -> PreparedCall:
    weights = _load_weights("timm/resnet18.a1_in1k")

    def apply_layer(x: Any, conv: str, norm: str, stride: int) -> Any:
        w, parts = weights[f"{conv}.weight"], ("running_mean", "running_var", "weight", "bias")
        y = functional.conv2d(x, w, None, stride, w.shape[-1] // 2)
        return functional.batch_norm(y, *(weights[f"{norm}.{part}"] for part in parts))

    @torch.inference_mode()
    def run_model() -> Any:
        x = apply_layer(torch.from_numpy(images), "conv1", "bn1", 2).relu_()
        x = functional.max_pool2d(x, 3, 2, 1)
        for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
            stride = 2 if f"{name}.downsample.0.weight" in weights else 1
            y = apply_layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu_()
            y = apply_layer(y, f"{name}.conv2", f"{name}.bn2", 1)
            if stride > 1:
                x = apply_layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = y.add_(x).relu_()
        return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    return PreparedCall(run_model)


class _GPT2:
    def __init__(self) -> None:
        self.weights = _load_weights("distilbert/distilgpt2")
        self.cache = torch.empty(6, 2, 1, 12, 1024, 64)

    def apply_linear(self, x: Any, name: str) -> Any:
        return torch.addmm(self.weights[f"{name}.bias"], x, self.weights[f"{name}.weight"])

    def apply_norm(self, x: Any, name: str) -> Any:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[-1:], weight, bias)

    @torch.inference_mode()
    def __call__(self, tokens: list[int], start: int) -> Any:
        stop = start + len(tokens)
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][start:stop]
        for layer, cache in enumerate(self.cache[..., :stop, :]):
            name = f"h.{layer}"
            parts = self.apply_linear(self.apply_norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
            parts = parts.view(1, len(x), 3, 12, 64).permute(2, 0, 3, 1, 4)
            cache[..., start:, :] = parts[1:]
            attended = functional.scaled_dot_product_attention(
                parts[0], *cache, is_causal=not start
            )
            x += self.apply_linear(attended.transpose(1, 2).reshape(x.shape), f"{name}.attn.c_proj")
            hidden = self.apply_linear(self.apply_norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
            x += self.apply_linear(
                functional.gelu(hidden, approximate="tanh"), f"{name}.mlp.c_proj"
            )
        return functional.linear(self.apply_norm(x[-1:], "ln_f"), self.weights["wte.weight"])


def prepare_gpt2_prompt(tokens: list[int]) -> PreparedCall:
    model = _GPT2()
    return PreparedCall(lambda: model(tokens, 0))


def prepare_gpt2_generation(tokens: list[int], token_count: int) -> PreparedCall:
    model = _GPT2()

    def run_model() -> list[int]:
        text = [*tokens, int(model(tokens, 0).argmax())]
        while len(text) < len(tokens) + token_count:
            text.append(int(model(text[-1:], len(text) - 1).argmax()))
        return text[len(tokens) :]

    return PreparedCall(run_model)


def prepare_digits_training(images: np.ndarray, labels: np.ndarray) -> PreparedCall:
    from examples import convnet

    initial = convnet.initial(np.random.default_rng(0))
    p = {name: torch.tensor(value.numpy(), requires_grad=True) for name, value in initial.items()}
    x, targets = torch.from_numpy(images), torch.from_numpy(labels)
    optimiser = torch.optim.SGD(p.values(), 1e-3, convnet.MOMENTUM)

    def compute_logits(dropout: float) -> Any:
        y = functional.conv2d(x, p["conv1"], p["conv1.bias"], padding=1).relu()
        y = functional.conv2d(y, p["conv2"], p["conv2.bias"], padding=1).relu()
        y = functional.dropout(functional.max_pool2d(y, 2).flatten(1), dropout)
        return functional.linear(y, p["dense"], p["dense.bias"])

    def run_model() -> None:
        optimiser.zero_grad()
        functional.cross_entropy(compute_logits(convnet.DROPOUT), targets).backward()
        optimiser.step()

    initial_logits = compute_logits(0).detach().numpy()
    return PreparedCall(run_model, lambda _: initial_logits)
