"""Trains a small classifier on handwritten digits with phloem's ops and their gradients."""

import timeit
from collections import Counter
from functools import partial

import numpy as np
from scipy import special
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import phloem as ph

HIDDEN, CLASSES, BATCH, EPOCHS, RATE = 128, 10, 64, 30, 0.3


class Classifier:
    """pixels -> linear -> GELU -> linear -> softmax"""

    def __init__(self, pixels: int, rng: np.random.Generator) -> None:
        self.w1 = rng.standard_normal((pixels, HIDDEN), np.float32) * (2 / pixels) ** 0.5
        self.w2 = rng.standard_normal((HIDDEN, CLASSES), np.float32) * (1 / HIDDEN) ** 0.5
        self.b1, self.b2 = np.zeros(HIDDEN, np.float32), np.zeros(CLASSES, np.float32)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        z = ph.add(x @ self.w1, self.b1)
        hidden = ph.gelu(z)
        return z, hidden, ph.add(hidden @ self.w2, self.b2)

    def probabilities(self, x: np.ndarray) -> np.ndarray:
        return ph.softmax(self.forward(x)[-1])

    def learn(self, x: np.ndarray, labels: np.ndarray) -> float:
        """One step of gradient descent on the cross-entropy, which it returns."""
        z, hidden, logits = self.forward(x)
        log_p = ph.log_softmax(logits)
        d_log_p = -np.eye(CLASSES, dtype=np.float32)[labels] / len(x)
        d_logits = ph.log_softmax_grad(log_p, d_log_p)
        d_z = ph.gelu_grad(z, d_logits @ self.w2.T)
        self.w2 -= RATE * (hidden.T @ d_logits)
        self.b2 -= RATE * d_logits.sum(0)
        self.w1 -= RATE * (x.T @ d_z)
        self.b1 -= RATE * d_z.sum(0)
        return float((log_p * d_log_p).sum())


def train(x: np.ndarray, labels: np.ndarray) -> Classifier:
    rng = np.random.default_rng(0)
    model = Classifier(x.shape[1], rng)
    for epoch in range(1, EPOCHS + 1):
        batches = np.array_split(rng.permutation(len(x)), len(x) // BATCH)
        loss = np.mean([model.learn(x[batch], labels[batch]) for batch in batches])
        if epoch == 1 or epoch % 10 == 0:
            print(f"epoch {epoch:2}  loss {loss:.3f}")
    return model


def gelu(x: np.ndarray) -> np.ndarray:
    return x * special.ndtr(x)


def gelu_grad(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    return dy * (special.ndtr(x) + x * np.exp(-0.5 * x * x) * (2 * np.pi) ** -0.5)


def compare_speed(z: np.ndarray, hidden: np.ndarray, logits: np.ndarray) -> None:
    """Times each op on the model's own activations, beside the same in NumPy and SciPy."""
    print(
        f"\n{'op':12}{'shape':>12}{'backend':>9}{'phloem':>12}{'NumPy/SciPy':>14}{'speed-up':>10}"
    )
    for ours, theirs, operands in [
        (ph.gelu, gelu, [z]),
        (ph.gelu_grad, gelu_grad, [z, hidden]),
        (ph.tanh, np.tanh, [z]),
        (ph.sigmoid, special.expit, [z]),
        (ph.softmax, partial(special.softmax, axis=-1), [logits]),
        (ph.log_softmax, partial(special.log_softmax, axis=-1), [logits]),
        (ph.logsumexp, special.logsumexp, [logits[0]]),
    ]:
        np.testing.assert_allclose(ours(*operands), theirs(*operands), rtol=1e-4, atol=1e-5)
        a, b = (
            min(timeit.repeat(partial(f, *operands), number=4, repeat=10)) / 4
            for f in (ours, theirs)
        )
        backend = ph.explain(ours, *operands).backend
        print(
            f"{ours.__name__:12}{operands[0].shape!s:>12}{backend:>9}"
            f"{a * 1e6:9.1f} µs{b * 1e6:11.1f} µs{b / a:9.1f}×"
        )


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    x, test_images, y, answers = train_test_split(images, labels, stratify=labels, random_state=0)

    with ph.trace() as log:
        model = train(x, y)
        guesses = model.probabilities(test_images).argmax(-1)
    print(f"\nheld-out accuracy: {np.mean(guesses == answers):.1%} of {len(answers)} digits\n")
    for (op, backend, dtype), calls in Counter(
        (c.op, c.backend, c.dtype) for c in log.calls
    ).items():
        print(f"{calls:5} × {op} in {dtype} on {backend}")

    compare_speed(*model.forward(images))


if __name__ == "__main__":
    main()
