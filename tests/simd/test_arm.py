"""The kernels and the runtime compile for aarch64. Nothing here runs them."""

import subprocess
import sys

CROSS_COMPILE = r"""
import re
import llvmlite.binding as llvm
import numpy as np
from phloem_simd.codegen import target

target.get_isa = lambda: target.NEON
import phloem as ph
from phloem.plugin import HOST, Call, loops
from phloem_simd.codegen import compiler
from phloem_simd.kernels import copy, elementwise, reduction
from phloem_simd.runtime import entry_points

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(jit=True)
listings = []

def compile_to_listing(module):
    listings.append(compiler.generate_object(module, machine, assembly=True))
    called = set(re.findall(r"\bbl\s+(\w+)", listings[-1]))
    assert called <= {*module.functions, *module.external_functions}, called
    return dict.fromkeys(module.functions, compiler.FunctionAddress(1, compiler.MachineCode(0)))

def get_function_listing(name):
    return listings[0].split(f"\n{name}:")[1].split(".Lfunc_end")[0]

compiler.compile_module = compile_to_listing
compile_to_listing(entry_points.build_module())
for name in ("execute", "worker_main", "call_in_ieee_mode"):
    assert len(re.findall(r"msr\s+FPCR", get_function_listing(name))) >= 2, name
for name in ("run_frame", "worker_main"):  # which switch stacks, and return by the frame pointer
    assert re.search(r"(mov|sub)\s+sp, x29", get_function_listing(name)), name

for dtype in ("float16", "float32", "float64"):
    for function, shape, axis in [
        (ph.gelu, (99,), None), (ph.tan, (99,), None), (ph.pow, (99,), None),
        (ph.softmax, (99, 5), 1), (ph.log_softmax, (99, 99), 0), (ph.softmax, (99999,), 0),
    ]:
        x = np.empty(shape, dtype)
        options = {} if axis is None else {"axis": (axis,)}
        call = Call(function.op, x.dtype, (shape,), options, shape, HOST)
        family = elementwise if axis is None else reduction
        family.build_launch(call, loops(call, [x.strides] * 2))
        assert re.search(r"fmla\s+v", listings[-1])
for source, dtype in ("f4", "u1"), ("f4", "u4"), ("f8", "i4"), ("f8", "i8"), ("f4", "u8"):
    x, out = np.empty(99, source), np.empty(99, dtype)
    call = Call(ph.cast.op, x.dtype, (x.shape,), {"dtype": out.dtype}, x.shape, HOST)
    copy.build_launch(call, [x.strides, out.strides])
    assert re.search(r"fcvtz[su]\s+v", listings[-1])
print(len(listings))
"""


def test_vector_code_is_generated_with_no_library_calls():
    process = subprocess.run([sys.executable, "-c", CROSS_COMPILE], capture_output=True, text=True)
    assert process.stdout.split() == ["24"], process.stderr
