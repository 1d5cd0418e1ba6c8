"""Continues a prompt with GPT-2: `python examples/gpt2.py "The tallest trees"`."""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer
from tqdm import tqdm

import phloem as ph

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_SIZE, CONTEXT = 6, 12, 64, 1024


class GPT2:
    """Reads one text, some tokens at a time. Keys and values stay where they were computed."""

    def __init__(self) -> None:
        with safe_open(hf_hub_download(MODEL, "model.safetensors"), "np", backend="pread") as file:
            self.weights = {
                name.removeprefix("transformer."): ph.tensor(file.get_tensor(name))
                for name in reversed(
                    file.keys()
                )  # the largest first, while there is memory for its copy
                if not name.endswith(".attn.bias")  # which is only a mask
            }
        self.caches: dict[int, ph.Tensor] = {}
        self.length = 0

    def __call__(self, tokens: Sequence[int], last_only: bool = False) -> ph.Tensor:
        """The logits for what follows each of `tokens`, which continue those read so far."""
        start, self.length = self.length, self.length + len(tokens)
        x = ph.embedding(self.weights["wte.weight"], tokens)
        x += self.weights["wpe.weight"][start : self.length]
        for layer in range(LAYERS):
            x += self.attend(self.norm(x, f"h.{layer}.ln_1"), layer, start)
            hidden = self.linear(self.norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x += self.linear(ph.gelu.pointwise(hidden, "tanh"), f"h.{layer}.mlp.c_proj")
        return self.norm(x[-1:] if last_only else x, "ln_f") @ self.weights["wte.weight"].T

    def attend(self, x: ph.Tensor, layer: int, start: int) -> ph.Tensor:
        projected = self.linear(x, f"h.{layer}.attn.c_attn")
        parts = projected.reshape(len(x), 3, HEADS, HEAD_SIZE).transpose(1, 2, 0, 3)
        if layer not in self.caches:
            self.caches[layer] = ph.empty((2, HEADS, CONTEXT, HEAD_SIZE), location=x.locations[-1])
        cache = self.caches[layer][:, :, : self.length]
        cache[:, :, start:] = parts[1:]
        scores = parts[0] @ cache[0].transpose(0, 2, 1)
        scores *= HEAD_SIZE**-0.5
        if len(x) > 1:  # no token sees a later one
            scores += np.triu(np.full(scores.shape[1:], -np.inf, np.float32), start + 1)
        mixed = ph.softmax.pointwise(scores) @ cache[1]
        return self.linear(mixed.transpose(1, 0, 2).reshape(x.shape), f"h.{layer}.attn.c_proj")

    def linear(self, x: ph.Tensor, name: str) -> ph.Tensor:
        return ph.add.pointwise(x @ self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, x: ph.Tensor, name: str) -> ph.Tensor:
        return ph.layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def generate(self, tokens: Sequence[int], count: int) -> Iterator[int]:
        """Start a new text with `tokens`, and go on with the likeliest token each time."""
        self.length = 0
        for _ in range(count):
            tokens = [int(ph.argmax(self(tokens, last_only=True)))]
            yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt, count = tokenizer.encode(arguments.prompt).ids, arguments.tokens
    if not 0 < len(prompt) <= CONTEXT - count:
        parser.error(f"the prompt has {len(prompt)} tokens, but needs 1 to {CONTEXT - count}")
    more = tqdm(GPT2().generate(prompt, count), total=count, unit="token", disable=None)
    print(tokenizer.decode([*prompt, *more]))


if __name__ == "__main__":
    main()
