"""`phloem.c` gives plain C, which other templates than CUDA's can use."""

import ctypes
import subprocess

import numpy as np
import pytest

import phloem as ph
from phloem import c
from phloem.formula import PRIMITIVES

PRELUDE = """
#include <stdbool.h>
#include <tgmath.h>
#define FUNCTION static
typedef double real;
"""
ONE_ROW = """
void run(int length, const real *x, real *out) {
    Row row;
    start_row(&row, 0, length);
    for (int pass = 0; pass < PASSES; pass++) {
        real totals[TERMS], values[TERMS];
        for (int k = 0; k < term_count(pass); k++) totals[k] = identity(pass, k);
        for (int i = 0; i < length; i++) {
            terms(pass, &row, x + i, values);
            for (int k = 0; k < term_count(pass); k++) {
                totals[k] = combine(pass, k, totals[k], values[k]);
            }
        }
        finish_pass(pass, &row, totals);
    }
    for (int i = 0; i < length; i++) out[i] = result(&row, x + i);
}
"""


CARRIED_ROW = (
    ONE_ROW.replace("Row row;", "Row row; Element state[length];")
    .replace("terms(pass, &row, x + i,", "run_pass(pass, &row, x + i, state + i,")
    .replace("out[i] = result(&row, x + i)", "run_pass(PASSES, &row, x + i, state + i, out + i)")
)


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize("function", [ph.gelu, ph.softmax, ph.log_softmax])
def test_a_formula_runs_as_c99(function, carry, tmp_path):
    x, out, library_path = np.array([-3.0, 0.5, 20.0, -np.inf]), np.empty(4), tmp_path / "row.so"
    source = c.emit(function.op.formula(x.dtype), double=True, carry=carry)
    source = PRELUDE + source + (CARRIED_ROW if carry else ONE_ROW)
    command = ["gcc", "-std=c99", "-pedantic-errors", "-shared", "-fPIC", "-xc", "-", "-lm"]
    subprocess.run([*command, "-o", library_path], input=source, text=True, check=True)
    ctypes.CDLL(str(library_path)).run(4, x.ctypes, out.ctypes)
    np.testing.assert_allclose(out, function(x), rtol=1e-13)


def test_every_primitive_has_an_expression():
    assert {"constant", *c.EXPRESSIONS} == set(PRIMITIVES)


def test_literals_keep_signs_and_special_values():
    values = [-0.0, -np.inf, np.nan, 2.0**-149, 0.1]
    assert [c.literal(value, double=False) for value in values] == [
        "(-0.0f)",
        "((real)-INFINITY)",
        "((real)NAN)",
        "1.401298464324817e-45f",
        "0.10000000149011612f",
    ]
