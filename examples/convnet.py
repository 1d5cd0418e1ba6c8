"""Trains a convolutional network on handwritten digits with `value_and_grad`."""

import itertools

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import phloem as ph

EPOCHS, BATCH, RATE, MOMENTUM, DROPOUT = 25, 64, 0.05, 0.9, 0.3
SHAPES = {"conv1": (32, 1, 3, 3), "conv2": (64, 32, 3, 3), "dense": (10, 64 * 4 * 4)}
Parameters = dict[str, ph.Tensor]


def initial(random: np.random.Generator) -> Parameters:
    p = {}
    for name, shape in SHAPES.items():
        p[name] = ph.tensor(random.normal(0, np.prod(shape[1:]) ** -0.5, shape), "float32")
        p[f"{name}.bias"] = ph.zeros(shape[0])
    return p


def logits(p: Parameters, x: ph.Tensor, seed: int | None = None) -> ph.Tensor:
    """With a `seed`, as in training, some features drop out."""
    x = ph.relu(ph.conv(x, p["conv1"], p["conv1.bias"], padding="same"))
    x = ph.relu(ph.conv(x, p["conv2"], p["conv2.bias"], padding="same"))
    x = ph.max_pool(x, 2).reshape(len(x), -1)
    x = x if seed is None else ph.dropout(x, DROPOUT, seed)
    return x @ p["dense"].T + p["dense.bias"]


@ph.value_and_grad
def loss_and_gradients(p: Parameters, x: ph.Tensor, labels: np.ndarray, seed: int) -> ph.Tensor:
    return ph.cross_entropy(logits(p, x, seed), labels)


def step(
    p: Parameters, velocity: Parameters, x: ph.Tensor, labels: np.ndarray, seed: int, rate: float
) -> ph.Tensor:
    """One step of gradient descent with momentum. Returns the loss."""
    loss, gradients = loss_and_gradients(p, x, labels, seed)
    for name, gradient in gradients.items():
        velocity[name] *= MOMENTUM
        velocity[name] += gradient
        p[name] -= rate * velocity[name]
    return loss


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    x, test_images, y, answers = train_test_split(images, labels, stratify=labels, random_state=0)

    random, seeds = np.random.default_rng(0), itertools.count()
    p = initial(random)
    velocity = {name: ph.zeros(value.shape) for name, value in p.items()}
    for epoch in (bar := trange(EPOCHS, unit="epoch", disable=None)):
        rate = RATE * (1 - epoch / EPOCHS)
        for batch in np.array_split(random.permutation(len(x)), len(x) // BATCH):
            loss = step(p, velocity, ph.tensor(x[batch]), y[batch], next(seeds), rate)
        bar.set_postfix(loss=loss.item())

    guesses = ph.argmax(logits(p, ph.tensor(test_images)), axis=1).numpy()
    print(f"held-out accuracy: {np.mean(guesses == answers):.1%} of {len(answers)} digits")


if __name__ == "__main__":
    main()
