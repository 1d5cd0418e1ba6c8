"""A sample of the sweep over all of float32."""

import numpy as np
import pytest

import phloem as ph
from phloem.plugin import Accuracy
from scripts import sweep_float32


def rows(report):
    cells = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in report.splitlines())
    return {name: rest for name, *rest in list(cells)[2:]}


@pytest.mark.parametrize(("backend", "stride"), [("simd", 1021), ("native", 16381)])
def test_a_sample_of_every_4_ulp_function_is_within_4_ulp(capsys, backend, stride):
    status = sweep_float32.main(["--backend", backend, "--sample", str(stride)])
    report = capsys.readouterr().out
    assert status == 0, report
    actual = rows(report)
    assert set(actual) == {op.name for op in ph.ops.declared() if op.accuracy is Accuracy.ULP}
    for inputs, worst, *_ in actual.values():
        assert inputs == f"{len(range(0, 2**32, stride)):,}"
        assert float(worst) <= 4


def test_the_sweep_finds_one_wrong_result(altered, capsys):
    stride = 65537
    faulty_input = np.uint32(stride * 16300).view(np.float32)

    def alter(call, right):
        def kernel(x, out):
            right(x, out)
            out.view(np.uint32)[x.view(np.uint32) == faulty_input.view(np.uint32)] += 6

        return kernel

    altered(alter)
    assert sweep_float32.main(["exp", "--backend", "altered", "--sample", str(stride)]) == 1
    _, worst, where, _, failures = rows(capsys.readouterr().out)["exp"]
    assert 5.5 <= float(worst) <= 6.5
    assert (np.float32(where), failures) == (faulty_input, "1")


def test_the_whole_sweep_visits_each_bit_pattern_once():
    expected = 0
    for chunk in sweep_float32.iterate_chunks(1):
        first, last = chunk.view(np.uint32)[[0, -1]].tolist()
        assert (first, last) == (expected, expected + len(chunk) - 1)
        expected = last + 1
    assert expected == 2**32
