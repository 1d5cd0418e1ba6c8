"""The examples, as they are. Each is imported only by the process that times it."""

import itertools

import numpy as np

import phloem as ph
from phloem.bench.case import PreparedCall


def prepare_resnet18(images: np.ndarray) -> PreparedCall:
    from examples.resnet import ResNet18

    model, x = ResNet18(), ph.tensor(images)
    return PreparedCall(lambda: model(x))


def prepare_gpt2_prompt(tokens: list[int]) -> PreparedCall:
    from examples.gpt2 import GPT2

    model = GPT2()

    def run_model() -> ph.Tensor:
        model.length = 0
        return model(tokens, last_only=True)

    return PreparedCall(run_model)


def prepare_gpt2_generation(tokens: list[int], token_count: int) -> PreparedCall:
    from examples.gpt2 import GPT2

    model = GPT2()
    return PreparedCall(lambda: list(model.generate(tokens, token_count)))


def prepare_digits_training(images: np.ndarray, labels: np.ndarray) -> PreparedCall:
    from examples import convnet

    p, x, seeds = convnet.initial(np.random.default_rng(0)), ph.tensor(images), itertools.count()
    velocity = {name: ph.zeros(value.shape) for name, value in p.items()}
    initial_logits = convnet.logits(p, x).numpy()  # a step's result depends on its dropout mask
    return PreparedCall(
        lambda: convnet.step(p, velocity, x, labels, next(seeds), 1e-3), lambda _: initial_logits
    )
