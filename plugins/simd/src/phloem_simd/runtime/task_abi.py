"""The calling convention of compiled kernels, and how a call's shapes reach them.

A task is `void task(frame, launch, stage, first, last)`, and processes the work items `first..last`
of one stage. `frame` has the address of the scratch space, that of the last output, and then each
argument's address or float64 value. Any other outputs follow as further arguments. `launch` is an
array of i64: a `Header`, then the fields that the task loads.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from phloem.plugin import Loop, ceil_div
from phloem_simd.codegen import compiler
from phloem_simd.codegen.compiler import FunctionAddress
from phloem_simd.codegen.ir import F64, I64, PTR, VOID, Function, Module, Value, ValueLike, Variable
from phloem_simd.codegen.target import get_isa
from phloem_simd.codegen.vectors import Format

SCRATCH, RESULT, ARGUMENTS = range(3)
"""Indices into a frame."""
MAX_ARGUMENTS = 64

NONTEMPORAL_MIN_BYTES = 48 << 20
"""A call that touches this many bytes bypasses the cache, where its result would not stay."""
_WORK_PER_CHUNK = 1 << 17
_MAX_CHUNKS = 1024

Fields: TypeAlias = dict[str, int | Loop | list[Loop]]
_FieldKey: TypeAlias = tuple[str, int | None]
"""A name in `Fields`, and for a loop or a loop nest the index of one of its words."""


class Header(NamedTuple):
    """The first words of a launch."""

    task: int
    stages: int
    """Each stage processes every item, and starts when the previous one has finished."""
    items: int
    grain: int
    """The number of items that a thread claims at a time."""
    work: int
    """An estimate of the scalar instruction count."""
    scratch_bytes: int


class PackedLaunch(bytes):
    """A launch's words. It references the tasks that it names, which keeps their code loaded."""

    header: Header
    fields: tuple[_FieldKey, ...] = ()
    """What each word after the header holds."""
    parts: Sequence[Header] = ()
    """The headers of the launches that it interleaves."""

    def find_length_index(self, name: str) -> int:
        """The index of the word with the length of the loop `name`."""
        return len(Header._fields) + self.fields.index((name, 0))


def _create_launch(header: Header, words: "array[int]") -> PackedLaunch:
    launch = PackedLaunch(words)
    launch.header = header
    return launch


def _define_task() -> Function:
    return Module().define_function("task", VOID, PTR, PTR, I64, I64, I64)


class Task:
    """Builds one task.

    Parameters
    ----------
    format
        How the arrays are stored, and the precision that numbers are converted to.
    numbers
        For each argument, whether it is a number and not an array.
    """

    def __init__(self, format: Format, numbers: Sequence[bool]) -> None:
        self.code = _define_task()
        frame, launch, self.stage, self.first, self.last = self.code.parameters
        frame, self._launch = frame.as_pointer(I64), launch.as_pointer(I64)
        self._fields: list[_FieldKey] = []
        self.scratch = frame[SCRATCH].as_pointer(F64)
        self.numbers = {
            index: frame[ARGUMENTS + index].bitcast_to(F64).convert_to(format.computed)
            for index, is_number in enumerate(numbers)
            if is_number
        }
        slots = [ARGUMENTS + index for index in range(len(numbers)) if index not in self.numbers]
        self.arrays = [frame[slot].as_pointer(format.stored) for slot in (*slots, RESULT)]
        """The array operands, then the outputs."""

    def load_field(self, name: str) -> Value:
        """The launch's integer field `name`."""
        return self._load_word(name, None)

    def load_loop(self, name: str) -> tuple[Value, list[Value]]:
        """The length of the loop `name`, and its stride in each array."""
        length = self.load_length(name)
        return length, [self.load_stride(name, index) for index in range(len(self.arrays))]

    def load_length(self, name: str) -> Value:
        """The length of the loop `name`."""
        return self._load_word(name, 0)

    def load_stride(self, name: str, index: int) -> Value:
        """Stride number `index` of the loop `name`."""
        return self._load_word(name, 1 + index)

    def _load_word(self, name: str, index: int | None) -> Value:
        if (name, index) not in self._fields:
            self._fields.append((name, index))
        return self._launch[len(Header._fields) + self._fields.index((name, index))]

    def compute_offsets(self, name: str, index: Value, strides: int = 0) -> list[Value]:
        """Each array's offset at iteration `index` of the loop nest `name`.

        `strides` is the number of strides in each loop, if not one for each array.
        """
        offsets = [Variable(index.constant_like(0)) for _ in range(strides or len(self.arrays))]
        quotient = Variable(index)
        start, stop = self._load_word(name, 0), self._load_word(name, 1)
        with self.code.for_range(start, stop, len(offsets) + 1) as word:
            position = quotient.value % self._launch[word]
            quotient.value //= self._launch[word]
            for array_index, offset in enumerate(offsets):
                offset.value += position * self._launch[word + 1 + array_index]
        return [offset.value for offset in offsets]

    def emit_store_fence(self, streaming: Value) -> None:
        """On x86, only a fence orders non-temporal stores before another thread's loads."""
        if get_isa().x86:
            with self.code.if_then(streaming):
                self.code.emit_call("llvm.x86.sse.sfence", VOID)

    def compile(self) -> "CompiledTask":
        """Compile the task. Its code is freed with the result and the launches packed from it."""
        address = compiler.compile_module(self.code.module)["task"]
        self.code.module.release_functions()
        return CompiledTask(address, tuple(self._fields))


class CompiledTask(NamedTuple):
    """A task's code, and the names of the fields that it loads."""

    address: FunctionAddress
    fields: tuple[_FieldKey, ...]

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that its code takes."""
        return self.address.machine_code.nbytes

    def pack_launch(
        self,
        fields: Fields,
        items: int,
        work: int,
        stages: int = 1,
        scratch_bytes: int = 0,
        grain: int = 0,
    ) -> PackedLaunch:
        """Pack a launch of this task.

        Parameters
        ----------
        fields
            The values for `Task.load_field` (an integer), `Task.load_loop` (a `Loop`) and
            `Task.compute_offsets` (a list of them).
        items, work, stages, scratch_bytes, grain
            As in `Header`. By default `grain` follows from `work`.
        """
        values: dict[str, Any] = {**fields}
        nests: list[int] = []
        start = len(Header._fields) + len(self.fields)
        for name, value in fields.items():
            if type(value) is Loop:
                values[name] = (value.length, *value.strides)
            elif type(value) is list:
                first = start + len(nests)
                for loop in reversed(value):
                    nests += (loop.length, *loop.strides)
                values[name] = first, start + len(nests)
        words = [values[name] if i is None else values[name][i] for name, i in self.fields]
        grain = grain or _choose_grain(items, work // stages)
        header = Header(self.address, stages, items, grain, work, scratch_bytes)
        launch = _create_launch(header, array("q", [*header, *words, *nests]))
        launch.fields = self.fields
        return launch


def _choose_grain(items: int, work: int) -> int:
    return ceil_div(items, min(max(work // _WORK_PER_CHUNK, 1), _MAX_CHUNKS))


def load_header_field(launch: Value, name: str) -> Value:
    """The field `name` of the `Header` at the address `launch`."""
    return launch.as_pointer(I64)[Header._fields.index(name)]


def get_header(launch: bytes) -> Header:
    """The header of a launch from `pack_launch` or `interleave_launches`."""
    assert isinstance(launch, PackedLaunch)
    return launch.header


def emit_task_call(
    frame: Value, launch: Value, stage: ValueLike, first: ValueLike, last: ValueLike
) -> None:
    """Emit a call of the task of `launch`, for the items `first..last`."""
    task = load_header_field(launch, "task").convert_to(PTR)
    frame.code.emit_call(task, VOID, frame, launch, stage, first, last)


def interleave_launches(launches: Sequence[bytes]) -> bytes:
    """One launch that takes items from `launches` round-robin. Each must have a single stage."""
    if len(launches) == 1:
        return launches[0]
    parts = list(map(get_header, launches))
    assert all(part.stages == 1 and not part.scratch_bytes for part in parts)
    items, work = len(parts) * max(part.items for part in parts), sum(part.work for part in parts)
    starts = accumulate(map(len, launches[:-1]), initial=8 * (len(Header._fields) + 1 + len(parts)))
    header = Header(_compile_interleaver(), 1, items, _choose_grain(items, work), work, 0)
    words = array("q", [*header, len(parts), *starts])
    words.frombytes(b"".join(launches))
    launch = _create_launch(header, words)
    launch.parts = parts
    return launch


@cache
def _compile_interleaver() -> int:
    code = _define_task()
    frame, launch, stage, first, last = code.parameters
    words = launch.as_pointer(I64).offset_by(len(Header._fields))
    with code.for_range(first, last) as index:
        part, item = launch.offset_by(words[1 + index % words[0]]), index // words[0]
        with code.if_then(item < load_header_field(part, "items")):
            emit_task_call(frame, part, stage, item, item + 1)
    return compiler.compile_module(code.module)["task"]


def get_trip_count(nest: Iterable[Loop]) -> int:
    """The number of iterations of a loop nest."""
    count = 1
    for loop in nest:
        count *= loop.length
    return count


def split_innermost(nest: Sequence[Loop], arrays: int) -> tuple[list[Loop], Loop]:
    """The outer loops and the innermost one, which has length 1 if `nest` is empty."""
    return list(nest[:-1]), nest[-1] if nest else Loop(1, (1,) * arrays)
