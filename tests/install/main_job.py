"""The main job, as a user's script. Run in a fresh environment, it prints what it found there."""

import json
from importlib import metadata

import numpy as np

import phloem as ph


def main():
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 300, 1000), np.float32)
    with ph.trace() as log:
        hidden = ph.tanh(x)
        p = ph.softmax(hidden)
        dx = ph.tanh_grad(hidden, ph.softmax_grad(p, dy))

    exact_hidden = np.tanh(x.astype(np.float64))
    exact_p = np.exp(exact_hidden) / np.exp(exact_hidden).sum(-1, keepdims=True)
    exact_dx = exact_p * (dy - (exact_p * dy).sum(-1, keepdims=True)) * (1 - exact_hidden**2)
    np.testing.assert_allclose(p, exact_p, rtol=3e-5)
    np.testing.assert_allclose(dx, exact_dx, rtol=1e-4, atol=1e-8)

    report = {
        "module": ph.__file__,
        "backends": sorted({call.backend for call in log.calls}),
        "distributions": [
            distribution.name.replace("_", "-") for distribution in metadata.distributions()
        ],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
