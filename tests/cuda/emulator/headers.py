"""What the installed headers of cuDNN and cuBLAS declare."""

import re
from ctypes import POINTER, c_double, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from phloem_cuda.libraries.cudnn.library import AlgorithmEstimate

FILES = {"cudnn": ["cudnn_graph.h", "cudnn_ops.h", "cudnn_cnn.h"], "cublas": ["cublas_api.h"]}
CTYPES = {
    "int": c_int,
    "unsigned": c_uint,
    "size_t": c_size_t,
    "int64_t": c_int64,
    "double": c_double,
    "void*": c_void_p,
    "cudaStream_t": c_void_p,  # these two are declared by the CUDA runtime
    "cudaDataType": c_int,
    "float": c_float,
}


@cache
def read_headers(library):
    prefix = library.name.lower()
    directory = Path(find_nvidia_header_directory(prefix))
    source = "".join((directory / name).read_text() for name in FILES[prefix])
    stripped = re.sub(r"/\*.*?\*/|\bconst\b|CUDNN_DEPRECATED\w*", " ", source, flags=re.DOTALL)
    return stripped.replace("long long int", "int64_t")


@cache
def parse_parameters(library, function):
    """The type and name of each parameter of `function`."""
    prefix = library.name.lower()
    pattern = rf"{prefix}Status_t \w+WINAPI\s+{prefix}{function}\((.*?)\);"
    declaration = re.search(pattern, read_headers(library), re.DOTALL)[1]
    matches = re.findall(r"(\w+)\b\s*(\*?)\s*(\w+)(\[\])?", declaration)
    return [(kind + "*" * bool(star or array), name) for kind, star, name, array in matches]


def parse_fields(library, struct):
    """The name and ctypes type of each field of `struct`."""
    body = re.search(rf"typedef struct \w+ \{{([^}}]*)\}} {struct}\b", read_headers(library))[1]
    return tuple(
        (name, to_ctype(library, kind) * int(length) if length else to_ctype(library, kind))
        for kind, name, length in re.findall(r"(\w+) (\w+)(?:\[(\d+)\])?;", body)
    )


def to_ctype(library, kind):
    if kind == "cudnnConvolutionFwdAlgoPerf_t":
        assert parse_fields(library, kind) == AlgorithmEstimate._fields_
        return AlgorithmEstimate
    if kind in CTYPES:
        return CTYPES[kind]
    if kind.endswith("*"):
        return POINTER(to_ctype(library, kind[:-1]))
    if re.search(rf"typedef struct \w+\s*\*\s*{kind}\b", read_headers(library)):
        return c_void_p
    assert re.search(rf"typedef enum \{{[^}}]*\}} {kind}\b", read_headers(library)), kind
    return c_int


def parse_constant(library, name):
    return int(re.search(rf"\b{library.name.upper()}_{name}\s*= (-?\d+)", read_headers(library))[1])
