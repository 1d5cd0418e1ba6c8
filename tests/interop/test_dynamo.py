"""`torch.compile` runs phloem's calls unchanged, between the graphs that it compiles."""

import pytest

from tests.core.conftest import python  # noqa: F401

PROGRAM = """
import sys, warnings
import phloem as ph
import torch, torch._dynamo

fused = ph.fuse(lambda x: ph.relu(x) * 2)
gradient = ph.value_and_grad(lambda x: ph.sum(x * x))

def update_in_loop(x):
    y = x + 0
    for _ in range(2):
        with ph.use("native"):
            ph.add(y, 1, out=y)
    return y

cases = {
    "op": (lambda x: ph.relu(x) + 1, lambda x: x.relu() + 1),
    "bare op": (ph.relu, torch.relu),
    "view": (lambda x: ph.reshape(x, (2, 1)) + 1, lambda x: x[:, None] + 1),
    "fused": (lambda x: fused(x) + 1, lambda x: x.relu() * 2 + 1),
    "tensor": (lambda x: torch.from_dlpack(ph.tensor(x) * 2) + 1, lambda x: x * 2 + 1),
    "gradient": (lambda x: gradient(x)[1] + 1, lambda x: x * 2 + 1),
    "loop": (update_in_loop, lambda x: x + 2),
}
warnings.simplefilter("error", UserWarning)
for name in dict.fromkeys([sys.argv[1], *cases]):
    function, reference = cases[name]
    compiled = torch.compile(function, backend="eager")
    for x in torch.tensor([[1.0, -2.0], [-3.0, 4.0]]):
        assert torch.equal(compiled(x), reference(x)), name
print("equal")
"""
OTHER_CASES = ["bare op", "view", "fused", "tensor", "gradient", "loop"]


@pytest.mark.parametrize(
    "first_case", ["op", *(pytest.param(name, marks=pytest.mark.full) for name in OTHER_CASES)]
)
def test_a_compiled_function_gives_the_eager_result(python, first_case):  # noqa: F811
    """The first call that Dynamo meets is the one that must exclude phloem."""
    assert python(PROGRAM, first_case).startswith("equal\n")
