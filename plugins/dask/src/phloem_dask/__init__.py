"""Dask arrays: the location `dask`, and the backend that adds an op's tasks to their graphs.

Every program that uses phloem imports this module, so it does not import Dask itself.
"""

import math
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from phloem import BackendError, DTypeError, ShapeError
from phloem.plugin import (
    Array,
    Backend,
    Call,
    DType,
    Kernel,
    LazyLocation,
    Location,
    Memory,
    Op,
    hookimpl,
)

__version__ = "0.1.0"
PHLOEM_API_VERSION = 1


class Graph(LazyLocation):
    """The location of every Dask array."""

    name = "dask"
    description = "lazy arrays"
    remedy = "call .compute() on the array first, if it fits in memory"

    def embed(self, array: Any) -> Array:
        from phloem_dask.chunks import embed_array

        return embed_array(array)

    def cast(self, array: Array, dtype: DType) -> Array:
        from phloem_dask.chunks import cast_array

        return cast_array(array, dtype)

    def compute(self, array: Array) -> Any:
        return array.compute(scheduler="synchronous")

    def partitions(self, array: Any) -> Sequence[Array]:
        from phloem_dask.chunks import embed_array

        return [embed_array(array, range(count)) for count in range(array.ndim, -1, -1)]


class Graphs(Memory):
    """The memory `dask`, which has one location."""

    name = "dask"
    _graph = Graph()

    def locations(self) -> Sequence[Location]:
        return [self._graph]

    def locate(self, value: Any) -> Location | None:
        if "dask" not in sys.modules or not sys.modules["dask"].is_dask_collection(value):
            return None
        array_type: Any = getattr(sys.modules.get("dask.array"), "Array", ())
        if not isinstance(value, array_type):
            raise DTypeError(  # or NumPy's conversion would compute it
                f"this {type(value).__name__} is lazy, but is not a Dask array: pass one, such as "
                "its .data or .to_dask_array(lengths=True)"
            )
        if any(map(math.isnan, value.shape)):
            raise ShapeError(
                f"a Dask array has shape {value.shape}: call .compute_chunk_sizes() on it first"
            )
        return self._graph


class Dask(Backend):
    """Builds task graphs. Each task calls an op on chunks, on the backend of its worker."""

    multiple_outputs = True
    has_row_index = True

    def probe(self) -> None:
        if "dask" not in sys.modules and find_spec("dask") is None:
            raise BackendError("Dask is not installed: pip install 'dask[array]'")

    def supports(self, op: Op, dtype: DType) -> bool:
        from phloem_dask.labels import LABELLERS

        return not op.structured or op in LABELLERS

    def prepare(self, call: Call) -> Kernel:
        from phloem_dask.kernels import prepare_kernel

        return prepare_kernel(call)


@hookimpl
def phloem_memories() -> list[Memory]:
    return [Graphs()]


@hookimpl
def phloem_backends() -> list[Backend]:
    return [Dask("dask", memory="dask", version=__version__)]
