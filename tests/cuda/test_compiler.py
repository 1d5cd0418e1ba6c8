"""NVRTC compiles the kernels for real GPUs, with no register spills."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phloem as ph
from phloem.formula import Role
from phloem.plugin import FLOATS
from phloem_cuda.codegen import compiler, plan
from phloem_cuda.runtime.gpu import get_gpus
from tests.cuda.layouts import EXAMPLES, FORMULAS, LARGE, STRUCTURED, repeat_softmax


@pytest.fixture
def dry_driver(driver):
    """A driver that records the kernels of calls, and does not run them."""
    driver.dry_run = True
    with ph.use("cuda"):
        yield driver


def upload_array(x):
    return ph.tensor(x, location="cuda")


def assert_no_spills(driver):
    def find_spill(variant):
        cubin, report = compiler.compile_variant(variant, driver.architecture)
        assert cubin.startswith(b"\x7fELF")
        spills = re.search(r"[1-9]\d* bytes spill", report)
        return spills and f"{spills[0]} in {variant.template} {dict(variant.macros)}"

    assert driver.variants
    with ThreadPoolExecutor(2) as pool:
        spilling = "\n".join(filter(None, pool.map(find_spill, driver.variants)))
    assert not spilling, spilling


@pytest.fixture(params=[80, 90])
def architecture(request, monkeypatch):
    from tests.cuda.emulator.driver import EmulatedDriver

    monkeypatch.setattr(EmulatedDriver, "architecture", request.param)


def test_each_path(architecture, dry_driver):
    for name in EXAMPLES.keys() - LARGE.keys():
        EXAMPLES[name].run_op(upload_array)
    assert {variant.template for variant in dry_driver.variants} == {
        path.name for path in compiler.SOURCE_DIRECTORY.glob("*.cu")
    }
    assert_no_spills(dry_driver)


@pytest.mark.full
def test_large_formulas(architecture, dry_driver):
    for example in LARGE.values():
        example.run_op(upload_array)
    assert_no_spills(dry_driver)


def test_an_old_gpu(dry_driver):
    ph.max(ph.cast(upload_array(np.zeros(9, "int8")), "bfloat16"))
    ph.cast(upload_array(np.zeros(9)), "float16")
    dry_driver.architecture = 75
    assert_no_spills(dry_driver)


def make_operands(op, x, axis):
    """Operands for any formula, of which the first is `x`, and the options."""
    options = {"axis": axis} if "axis" in op.options else {}
    operands = []
    for name, role in zip(op.operands, op.roles, strict=True):
        if role is Role.PER_ROW:
            operands.append(ph.sum(x, axis))
        elif role is Role.PER_CHANNEL or name in op.absent:
            length = x.shape[1 if role is Role.PER_CHANNEL else -1]
            operands.append(ph.zeros(length, x.dtype, "cuda"))
        else:
            operands.append(ph.less(x, 0) if role is Role.CONDITION else x)
    return operands + [2] * sum(name not in op.defaults for name in op.scalars), options


@pytest.mark.full
@pytest.mark.parametrize("op", [op for op in ph.ops.declared() if not op.structured], ids=repr)
def test_every_formula_and_dtype_on_each_path(op, architecture, dry_driver):
    for example in FORMULAS.values():
        shape = example.shapes[0]
        compatible = (
            op.elementwise == getattr(ph, example.op).op.elementwise and type(shape) is tuple
        )
        for dtype in FLOATS if compatible and len(shape) > (Role.PER_CHANNEL in op.roles) else ():
            x = example.view(ph.zeros(shape, dtype, "cuda"))
            operands, options = make_operands(op, x, example.options.get("axis", -1))
            op.function(*operands, **options)
    assert_no_spills(dry_driver)


@pytest.mark.full
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_dtype_on_each_structured_path(dtype, architecture, dry_driver):
    for example in STRUCTURED.values():
        example._replace(dtype=dtype).run_op(upload_array)
    assert_no_spills(dry_driver)


def test_64_bit_offsets(dry_driver, monkeypatch):
    monkeypatch.setattr(plan, "INDEX32_LIMIT", 0)
    for name in "a bias", "a cluster", "split columns", "tiles", "lrn", "row scatter", "dropout":
        EXAMPLES[name].run_op(upload_array)
    assert_no_spills(dry_driver)


@pytest.mark.parametrize(
    ("call", "max_kernels"),
    [
        (lambda x: ph.softmax(x), 20),
        (lambda x: ph.max_pool_grad(x, ph.max_pool(x, 2), 2), 5),
        (lambda x: ph.lrn(ph.dropout(x, 0.5, x.shape[-1]), alpha=1 / x.shape[-1]), 6),
    ],
)
def test_a_growing_row_needs_few_kernels(dry_driver, call, max_kernels):
    for length in range(2, 20_000, 37):
        call(upload_array(np.zeros((1, 2, length), "float32")))
    assert len(dry_driver.variants) <= max_kernels


def test_a_gpu_that_nvrtc_has_dropped_is_unavailable(driver):
    driver.architecture = 35
    assert "but the GPU is sm_35" in ph.backends()["cuda"].reason


def test_an_unsupported_gpu_beside_a_supported_one_is_declined(dry_driver):
    get_gpus()[1].architecture = 35
    with pytest.raises(ph.BackendError, match=r"cannot run on cuda:1.*sm_35"):
        ph.relu(ph.ones(1, location="cuda:1"))


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(dry_driver):
    EXAMPLES["a cluster"].run_op(upload_array)
    variant = next(variant for variant in dry_driver.variants if variant.template == "rows.cu")
    image = compiler.compile_variant(variant, 990).image
    assert f".target sm_{max(compiler.load_nvrtc())}".encode() in image
    assert image.endswith(b"\0")


@pytest.mark.parametrize("length", [1024, pytest.param(2**20, marks=pytest.mark.full)])
def test_generated_code_is_linear_in_the_fused_steps(dry_driver, length):
    """The size of the machine code stands in for the compile time, which follows it."""
    sizes = []
    for count in 3, 6:
        dry_driver.variants.clear()
        ph.fuse(repeat_softmax)(ph.zeros((2, length), "float32", "cuda"), -1, count)
        (variant,) = (variant for variant in dry_driver.variants if variant.formula)
        sizes.append([len(variant.formula), len(compiler.compile_variant(variant, 90).image)])
    assert (np.divide(sizes[1], sizes[0]) < 2.1).all(), sizes
