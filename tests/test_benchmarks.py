"""The benchmarks time the right computation and report it correctly. No test asserts a speed."""

import itertools
import json
import shutil
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import phloem as ph
from benchmarks import groups, implementations, new_shapes, probes, summary
from benchmarks.__main__ import main, parse_arguments
from benchmarks.cuda import cases as cuda_cases
from benchmarks.layers import workload as layers_workload
from benchmarks.layers.cases import create_layer_case
from benchmarks.layers.operands import create_inputs
from benchmarks.memory_copy import count_moved_bytes
from benchmarks.ops import cases as op_cases
from benchmarks.ops import workload as ops_workload
from benchmarks.ops.cases import create_op_case
from benchmarks.ops.catalog import OPS, get_keywords
from benchmarks.ops.operands import create_operands
from benchmarks.ops.reference import FORMULAS
from benchmarks.suites import SUITES, redraw_shapes
from phloem import bench
from phloem.bench import workload as expressions_workload
from phloem.bench.case import Case, Implementation
from phloem.bench.expressions import EXPRESSIONS, create_expression_case
from phloem.bench.implementations import PHLOEM, create_baseline
from phloem.bench.report import Result
from phloem.bench.runner import Runner
from phloem.bench.timing import time_round
from phloem.bench.verification import WrongResultError, check_norm
from phloem.bench.worker import Measurement, Worker

ROOT = Path(__file__).parents[1]
IMPLEMENTATIONS = {item.name: item for item in implementations.ON_CPU}
IMPLEMENTATIONS["baseline"] = create_baseline(PHLOEM, ROOT)
PEER_PARAMETERS = [
    pytest.param("phloem:torch", marks=pytest.mark.interop),
    pytest.param("torch", marks=pytest.mark.interop),
    pytest.param("jax", marks=pytest.mark.full),
    pytest.param("onnxruntime", marks=pytest.mark.full),
]
LAYER_CASES = {
    case.op: case
    for suite in SUITES.values()
    if suite.sizes and suite.is_on_cpu
    for case in suite.create_cases(min(suite.sizes[0], 1 << 14))
    if case.workload != op_cases.WORKLOAD
}


def prepare_cases(cases, implementation):
    """Return why each case was not prepared and verified, by the case's name."""
    results = {str(case): Worker().prepare_case(case, [implementation]) for case in cases}
    return {
        name: measurement.failure or "unsupported"
        for name, measurements in results.items()
        for measurement in measurements.values()
        if not measurement.is_valid
    }


def create_result(op, **seconds):
    measurements = {IMPLEMENTATIONS[name]: Measurement(seconds=seconds[name]) for name in seconds}
    return Result(create_op_case(op, (8,)), measurements)


def find_row(text, label):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return next(row[1:] for row in rows if row[:1] == [label])


@pytest.fixture
def run_benchmarks(tmp_path, monkeypatch):
    """A function that runs the command, and returns its exit status and its saved report."""
    monkeypatch.setenv("PHLOEM_BACKEND", "native")  # which compiles nothing

    def run_command(arguments, *paths):
        fixed = ["--rounds=1", "--budget=1", f"--results={tmp_path}"]
        status = main([*fixed, *arguments.split(), *map(str, paths)])
        return status, (tmp_path / "report.md").read_text(encoding="utf-8")

    return run_command


@pytest.mark.parametrize("name", ["phloem", "phloem:tensor", "phloem:plain", *PEER_PARAMETERS])
def test_an_implementation_computes_every_op(name):
    cases = [*(create_op_case(op, (37, 101)) for op in OPS), *op_cases.generate_layouts(400)]
    if name not in ("onnxruntime", "phloem:plain"):  # which convert no operand
        cases += op_cases.generate_mixed_dtypes(400)
    with ph.use("native"):  # the harness is under test, not the kernels
        assert prepare_cases(cases, IMPLEMENTATIONS[name]) == {}


@pytest.mark.parametrize("name", ["phloem", "phloem:tensor", "numpy", *PEER_PARAMETERS])
def test_an_implementation_computes_every_layer_that_it_supports(name):
    reasons = prepare_cases(LAYER_CASES.values(), IMPLEMENTATIONS[name])
    assert set(reasons.values()) == (set() if name == "phloem" else {"unsupported"})
    assert len(reasons) < len(LAYER_CASES) - 20


def test_every_op_is_timed():
    timed = {OPS[case.op].function for case in op_cases.generate_headline(1 << 16)}
    assert {op.name for op in ph.ops.declared()} - timed - set(LAYER_CASES) == set()


def test_all_means_the_suites_of_the_cpu():
    selected = parse_arguments(["--suite", "all", "cuda", "--skip", "models"]).suite
    assert set(SUITES) - set(selected) == {"models", "chunked", "chunked-spanning", "cuda-launch"}


@pytest.mark.parametrize(
    ("case", "compute_wrongly"),
    [
        (create_op_case("gelu", (5000,)), FORMULAS["gelu_tanh"]),
        (create_op_case("clipped_relu", (5000,)), FORMULAS["relu"]),
        (create_op_case("exp", (5000,)), lambda x: np.exp(x, dtype=np.float64)),
        (create_op_case("exp", (100_000,)), lambda x: np.append(np.exp(x[1:]), np.float32("nan"))),
        (create_op_case("exp", (100_000,)), lambda x: np.append(np.exp(x[:-1]), np.float32(-1))),
        (create_op_case("softmax", (70, 70), axis=0), lambda x: FORMULAS["softmax"](x, axis=1)),
    ],
    ids=["approximation", "no ceiling", "dtype", "NaN", "last element", "axis"],
)
def test_a_wrong_op_is_rejected(case, compute_wrongly):
    operands = create_operands(case)
    ops_workload.verify_result(case, FORMULAS[case.op](*operands, **get_keywords(case)))
    with pytest.raises(WrongResultError):
        ops_workload.verify_result(case, compute_wrongly(*operands))


def test_a_wrong_layer_or_chain_is_rejected():
    lrn, dropout, chain = (LAYER_CASES[op] for op in ("lrn", "dropout", "swiglu"))
    product = np.multiply(*expressions_workload.create_inputs(chain))
    with ph.use("native"):
        with pytest.raises(WrongResultError, match="of its norm"):
            layers_workload.verify_result(lrn, ph.lrn(*create_inputs(lrn), size=3, alpha=1))
        with pytest.raises(WrongResultError, match="dropped"):
            layers_workload.verify_result(dropout, ph.dropout(*create_inputs(dropout), 0.2, 1))
    with pytest.raises(WrongResultError):
        expressions_workload.verify_result(chain, product)


@pytest.mark.parametrize("actual", [[np.inf, 2], [-np.inf, 1], [np.nan, 1], [1, 1]])
def test_an_infinite_element_does_not_hide_an_error(actual):
    expected = np.array([np.inf, 1])
    check_norm(expected, expected, 0)
    with pytest.raises(WrongResultError):
        check_norm(np.array(actual), expected, 0.1)


def test_a_round_ignores_the_cold_start_and_a_stall():
    seconds = iter([0.3, 0.002, 0.002, 0.3])
    assert time_round(lambda call_count: next(seconds), budget=0.2) == 0.002


def test_short_calls_are_batched_and_a_long_call_is_made_once():
    call_counts = []

    def time_batch(call_count):
        call_counts.append(call_count)
        return call_count * seconds_per_call

    seconds_per_call = 1e-4
    assert time_round(time_batch, budget=2e-3) == pytest.approx(1e-4)
    assert call_counts == [1, 1, 2, 4, 8, 8, 8]
    seconds_per_call, call_counts = 5, []
    assert time_round(time_batch, budget=2e-3) == 5
    assert call_counts == [1]


def test_speedups_are_over_the_fastest_peer_of_each_case():
    results = [
        create_result("exp", phloem=1.0, torch=8.0, jax=9.0, copy=0.1),
        create_result("sin", phloem=2.0, torch=4.0, jax=1.0, copy=0.1),
    ]
    text = summary.format_section("title", results)
    assert find_row(text, "all") == ["2.00x", "0.50x", "1 of 2", "4.00x", "2.12x"]
    assert text.index("| sin 8") < text.index("| exp 8")


def test_memory_bound_cases_are_left_out_of_the_rest():
    times = [(0.9, 0.5), (0.8, 0.5), (0.1, 8.0)]
    results = [create_result("exp", phloem=1.0, copy=copy, torch=torch) for copy, torch in times]
    text = groups.format_peer_comparison(groups.group_results({"headline": results}))
    assert find_row(text, "Elementwise") == [
        "3",
        "1.26x",
        "1.26x",
        "1",
        "2.00x",
        "1",
        "0.50x, exp 8",
    ]


def test_a_baseline_ratio_is_the_geometric_mean_of_the_time_ratios():
    results = [
        create_result("exp", phloem=8.0, baseline=1.0, torch=0.1),
        create_result("sin", phloem=1.0, baseline=2.0),
        create_result("cos", phloem=1.0, baseline=None),
    ]
    grouped = groups.group_results({"headline": results})
    row = find_row(groups.format_baseline_comparison(grouped), "Elementwise")
    assert row == ["phloem", "2 of 3", "2.000x", "8.00x, exp 8"]


@pytest.mark.parametrize(
    ("case", "element_count"),
    [
        (create_op_case("add", (10, 8), (8,)), 168),
        (create_op_case("neg_grad", (10,)), 20),
        (create_layer_case("", "sum_grad", (10, 8), axis=1), 90),
        (create_layer_case("", "avg_pool_grad", (1, 1, 4, 4), window=2), 20),
        (create_layer_case("", "max_pool_grad", (1, 1, 4, 4), window=2), 36),
        (create_layer_case("", "concat", (2, 3), (2, 3), axis=0), 24),
        (create_expression_case("squared_error", (10, 8)), 170),
    ],
    ids=str,
)
def test_only_the_bytes_that_must_move_are_counted(case, element_count):
    with ph.use("native"):
        assert count_moved_bytes(case) == 4 * element_count


def test_a_seed_draws_odd_shapes_that_still_broadcast():
    case = create_op_case("add", (256, 1024), (256, 1))
    first, repeated, other = (redraw_shapes(case, seed).shapes for seed in (1, 1, 2))
    assert first == repeated != other
    assert all(length % 2 for length in first[0])
    assert first[1] == (first[0][0], 1)


def test_phloem_never_gets_a_shape_twice(monkeypatch):
    shapes = []
    monkeypatch.setattr(ph, "relu", lambda x: shapes.append(x.shape))
    case = next(SUITES["new-shapes"].create_cases())
    prepared = new_shapes.prepare_case(case, PHLOEM)
    prepared.call()
    for call_count in 1, 500, 500:
        prepared.time_batch(call_count)
    assert len(set(shapes)) == len(shapes) > 1001
    assert np.prod(next(itertools.islice(new_shapes.generate_shapes(), 10_000, None))) < 1000


def test_a_temporary_from_the_caching_allocator_counts_as_allocated():
    x = np.ones(1 << 20, np.float32)
    assert probes.measure_allocation(lambda: ph.exp(x))["bytes"] >= x.nbytes
    assert probes.measure_allocation(x.sum)["bytes"] < x.nbytes / 100
    assert probes.measure_peak_memory(x.sum)["peak MiB"] >= x.nbytes >> 20


TOY_WORKLOAD = """
import os
import numpy as np
from benchmarks.models.workload import verify_result
from phloem.bench.case import PreparedCall

def prepare_case(case, implementation):
    behaviour = case.options.get(implementation.name)
    if behaviour == "exit":
        os._exit(7)
    print("not a response")
    seconds = iter([0.3, 0.3, 0.1, 0.1, 0.2, 0.2])
    return PreparedCall(
        lambda: np.full(3, 2.0 if behaviour == "differ" else 1.0),
        time_batch=lambda count: 1 / 0 if behaviour == "raise" else next(seconds),
    )
"""


def test_the_runner_isolates_implementations_and_their_failures(tmp_path, monkeypatch):
    (tmp_path / "toy_workload.py").write_text(TOY_WORKLOAD)
    monkeypatch.syspath_prepend(tmp_path)
    pair = PHLOEM, Implementation("peer")
    initial_children = set(psutil.Process().children(recursive=True))

    def measure_case(**behaviours):
        measurements = runner.measure_case(Case("toy_workload", "op", (), behaviours), pair)
        return [item.failure or item.seconds for item in measurements.values()]

    def list_workers():
        return set(psutil.Process().children(recursive=True)) - initial_children

    with closing(Runner()) as runner:
        assert measure_case() == [0.1, 0.1]  # the fastest round
        deadline = time.monotonic() + 30  # a process stops only when it is next scheduled
        while psutil.STATUS_STOPPED not in [worker.status() for worker in list_workers()]:
            assert time.monotonic() < deadline
        assert measure_case(phloem="differ") == ["differs from the reference by up to 1", 0.1]
        assert measure_case(peer="raise") == [0.1, "ZeroDivisionError: division by zero"]
        assert measure_case(peer="exit") == [0.1, "the process exited with status 7"]
        assert measure_case() == [0.1, 0.1]
    assert not list_workers()


def test_phloem_bench_prints_each_case(capsys, monkeypatch):
    monkeypatch.setenv("PHLOEM_BACKEND", "native")
    monkeypatch.setitem(sys.modules, "psutil", None)  # core does not depend on it
    assert bench.main(["numpy"], shapes=[(3, 5)]) == 0
    output = capsys.readouterr().out
    assert find_row(output, "case") == ["phloem", "numpy", "speed-up"]
    assert all(find_row(output, f"{name} 3x5")[-1].endswith("x") for name in EXPRESSIONS)
    assert output.isascii()


def test_a_peer_that_is_not_installed_is_an_error(monkeypatch):
    monkeypatch.setitem(bench.PEERS, "jax", Implementation("jax", requires=("absent_package",)))
    with pytest.raises(ph.ParameterError, match="to time jax, install absent_package"):
        bench.main(["jax"])


def test_a_run_saves_a_report_and_reuses_only_the_peers(run_benchmarks, tmp_path):
    key, saved_path = f"{op_cases.WORKLOAD} relu 1024", tmp_path / "peer_times.json"
    saved_path.write_text(json.dumps({key: {"phloem": 7.0, "numpy": 9.0}}))
    status, report = run_benchmarks(
        "--suite headline allocation --op relu --size 1K --implementation phloem numpy copy --reuse"
    )
    assert status == 0
    phloem_time, numpy_time, *_ = find_row(report, "relu 1024")
    assert (phloem_time[-2:], numpy_time) == ("us", "9000 ms")
    assert find_row(report, "phloem:out, bytes")[1] == "relu 1024"
    assert json.loads(saved_path.read_text())[key]["copy"] > 0


def test_a_baseline_is_imported_from_its_checkout(run_benchmarks, tmp_path):
    package = tmp_path / "checkout/core/src/phloem"
    shutil.copytree(Path(ph.__file__).parent, package, ignore=shutil.ignore_patterns("bench"))
    with (package / "__init__.py").open("a") as file:
        file.write("relu = sigmoid\n")
    arguments = "--suite small --op relu tanh --implementation phloem --baseline"
    status, report = run_benchmarks(arguments, tmp_path / "checkout")
    assert status == 0
    assert report.count("\n- ") == 1
    assert "\n- baseline, relu 100: WrongResultError" in report
    assert find_row(report, "Calls on about 100 elements")[:2] == ["phloem", "1 of 2"]
    with pytest.raises(ph.ParameterError, match="has no core/src/phloem"):
        run_benchmarks(arguments, tmp_path)


def test_the_suites_import_without_what_windows_lacks():
    hide = "import signal, sys; sys.modules['resource'] = None; vars(signal).pop('SIGSTOP', 0)"
    subprocess.run(
        [sys.executable, "-c", f"{hide}; import benchmarks.__main__"], cwd=ROOT, check=True
    )


def test_process_start_is_timed(monkeypatch):
    monkeypatch.setenv("PHLOEM_BACKEND", "native")
    assert prepare_cases(SUITES["startup"].create_cases(), PHLOEM) == {}


def test_a_run_fails_if_phloem_does(run_benchmarks, monkeypatch):
    monkeypatch.setenv("PHLOEM_BACKEND", "missing")
    status, report = run_benchmarks("--suite fused --op mish --size 8 --no-peers")
    assert status == 1
    assert "missing" in report.partition("Not timed")[2]


@pytest.mark.interop
def test_both_libraries_train_the_same_model():
    case = SUITES["models"].create_cases()[-1]
    measurements = Worker().prepare_case(case, [PHLOEM, IMPLEMENTATIONS["torch"]]).values()
    actual, expected = (measurement.sample for measurement in measurements)
    np.testing.assert_allclose(actual.values, expected.values, 0, expected.allowed_error)


@pytest.fixture
def cuda_on_cpu(monkeypatch):
    """Runs the CUDA workload on the CPU, with `native` for a backend. An event pair takes 2 ms."""
    import torch

    from benchmarks.cuda import operands

    def create_event(enable_timing):
        return SimpleNamespace(record=list, synchronize=list, elapsed_time=lambda end: 2.0)

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(from_dlpack=lambda tensor: tensor))
    monkeypatch.setattr(torch.cuda, "Event", create_event)
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(operands, "DEVICE", "cpu")
    monkeypatch.setattr("benchmarks.cuda.workload.BACKENDS", {"phloem": "native", "cudnn": "cudnn"})
    yield
    operands.create_fixture.cache_clear()
    del sys.modules["benchmarks.cuda.workload"]


@pytest.mark.interop
@pytest.mark.usefixtures("cuda_on_cpu")
def test_every_cuda_case_is_verified_and_timed():
    def shrink_shape(shape):
        return tuple(length if length <= 8 else 16 for length in shape)

    failures, worker = {}, Worker()
    for case in cuda_cases.generate_cases():
        case = replace(case, shapes=tuple(map(shrink_shape, case.shapes)))
        if case.family == "LRN":  # PyTorch has it in bfloat16 only on a GPU
            case = replace(case, dtypes=("float32",))
        selected = [item for item in implementations.ON_CUDA if item.name not in case.excluded]
        for name, measurement in worker.prepare_case(case, selected).items():
            if measurement.is_valid:
                assert worker.time_round(name, budget=0) == 2e-3
            elif measurement.is_supported or name != "cudnn":
                failures[name, str(case)] = measurement.failure
    assert not failures, failures


@pytest.mark.interop
@pytest.mark.usefixtures("cuda_on_cpu")
def test_every_cuda_launch_is_verified_and_timed():
    worker = Worker()
    for case in cuda_cases.LAUNCH_CASES:
        for name, measurement in worker.prepare_case(case, implementations.ON_CUDA_HOST).items():
            assert measurement == Measurement()
            assert worker.time_round(name, budget=0) > 0
