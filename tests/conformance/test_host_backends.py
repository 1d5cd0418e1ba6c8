"""native and simd pass the suite, and simd does on every instruction set and thread count."""

import json
import platform
from functools import cache

import pytest

import phloem as ph
from phloem import conformance

OPS = [op.name for op in ph.ops.declared()]
CLAIMS = [("native", op) for op in OPS] + [("simd", op) for op in OPS if op != "pool"]

# Between them these use every primitive, and every kind of kernel.
QUICK_OPS = [
    "exp", "log", "sin", "cos", "tan", "tanh", "erf", "softplus", "sqrt", "pow", "div", "maximum",
    "softmax", "logsumexp", "matmul", "dropout",
]  # fmt: skip

CHECK_ISA = """
import json, sys
import phloem as ph
from phloem import conformance

print(ph.backends()["simd"].version)
sys.exit(conformance.main("simd", **json.loads(sys.argv[1])))
"""

DIGESTS = """
import hashlib
import numpy as np
import phloem as ph
from tests.layers import make_layer_calls, make_normal_sampler

ph.set_backend("simd")
print(ph.backends()["simd"].version)
random = np.random.default_rng(0)

def show(name, result):
    print(name, hashlib.sha256(result.tobytes()).hexdigest())

for dtype in "float32", "float64":
    for shape in (3, 200_003), (701, 1031), (100_003, 7):
        x, dy = random.normal(0, 3, (2, *shape)).astype(dtype)
        show("gelu", ph.gelu(x))
        show("sin", ph.sin(np.where(x > 11, x * 1e20, x)))
        show("silu_grad", ph.silu_grad(x.T, dy[:, 0]))
        for axis in 0, 1, None:
            show("softmax", ph.softmax(x, axis))
            show("logsumexp", ph.logsumexp(x, axis))
            show("log_softmax_grad", ph.log_softmax_grad(-np.abs(x), dy, axis))

for name, call in make_layer_calls(make_normal_sampler("float32"), 6, 40, 45).items():
    show(name, call())
"""


cases_of = cache(conformance.cases)


def select_cases(backend, name, **options):
    """The cases of an op with several outputs are named `name[index]`."""
    return [case for case in cases_of(backend, **options) if case.op.name.split("[")[0] == name]


def verify_all(cases):
    assert cases
    for case in cases:
        outcome = case.verify()
        assert outcome.calls and not outcome.declines, f"{case}: {outcome.declines}"


def mark_claim(backend, op):
    """simd compiles a convolution or a pooling for many classes of window."""
    is_slow = backend == "simd" and ("conv" in op or "pool" in op)
    return pytest.param(backend, op, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(("backend", "op"), [mark_claim(*claim) for claim in CLAIMS])
def test_the_backend_passes(backend, op):
    op_cases = select_cases(backend, op)
    assert {"float16", "bfloat16", "float32", "float64"} <= {case.dtype.name for case in op_cases}
    # Each layout costs simd a compilation, so the ops share them round-robin.
    numbered = enumerate(op_cases, OPS.index(op))
    verify_all(
        [
            case
            for round_index, case in numbered
            if case.check.reach != "kinds" or round_index % 3 == 0
        ]
    )


@pytest.mark.full
@pytest.mark.parametrize(("backend", "op"), CLAIMS)
def test_the_backend_passes_in_full(backend, op):
    verify_all(select_cases(backend, op, full=True))


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs x86-64")
@pytest.mark.parametrize("isa", ["avx2", "sse"])
@pytest.mark.parametrize(
    "choice",
    [
        pytest.param(
            {"ops": QUICK_OPS, "dtypes": ["float32", "float16"], "large": False},
            id="quick",
            marks=pytest.mark.slow,
        ),
        pytest.param({"jobs": 2}, id="every op", marks=pytest.mark.full),
    ],
)
def test_simd_passes_on_a_narrower_instruction_set(python, isa, choice):
    version, summary = python("-c", CHECK_ISA, json.dumps(choice), PHLOEM_SIMD_ISA=isa).splitlines()
    assert isa in version.lower()
    assert " 0 failed, 0 declined" in summary


@pytest.mark.slow
def test_simd_gives_the_same_bits_at_any_thread_count(python):
    results = []
    for threads in "1", "5":
        version, *digests = python("-c", DIGESTS, PHLOEM_NUM_THREADS=threads).splitlines()
        assert f"threads: {threads}" in version
        assert len(digests) == 72 + 25
        results.append(digests)
    assert results[0] == results[1]
