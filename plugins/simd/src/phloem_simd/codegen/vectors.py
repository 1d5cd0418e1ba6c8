"""Vector loads and stores: masks, strides, 16-bit floats and transposition."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from phloem.plugin import DType
from phloem_simd.codegen.ir import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Function,
    Type,
    Value,
    ValueLike,
)
from phloem_simd.codegen.target import get_isa

CACHE_LINE = 64
MAX_UNROLL = 4


class Format(NamedTuple):
    """How a dtype is stored and computed."""

    name: str
    stored: Type
    computed: Type
    decode: Callable[[Value], Value] | None = None
    encode: Callable[[Value], Value] | None = None
    """Conversions from and to `stored`, for an array whose dtype is not the kernel's."""

    @property
    def lanes(self) -> int:
        """The number of computed values in a vector register."""
        return get_isa().vector_bytes * 8 // self.computed.bits

    @property
    def size(self) -> int:
        """The bytes of a stored element."""
        return self.stored.bits // 8

    @property
    def working(self) -> "Format":
        """The format that stores computed values without conversion."""
        return _FORMATS["float64" if self.computed == F64 else "float32"]

    def widen_stored(self, stored: Value) -> Value:
        """Convert a `stored` vector to the computed type."""
        lanes = stored.type.lanes
        if self.decode:
            return self.decode(stored)
        if self.stored == self.computed:
            return stored
        if self.name == "bool":
            return (stored != 0).select(stored.code.make_constant(self.computed(lanes), 1), 0)
        if self.name == "bfloat16":
            return (stored.convert_to(I32, signed=False) << 16).bitcast_to(F32(lanes))
        if get_isa().half:
            return stored.bitcast_to(F16(lanes)).convert_to(F32)
        bits = stored.convert_to(I32, signed=False)
        magnitude = (bits & 0x7FFF) << 13
        finite = (magnitude.bitcast_to(F32(lanes)) * 2.0**112).to_bits()  # rebiases, subnormals too
        value = (magnitude >= 0x7C00 << 13).select(magnitude | 0x7F800000, finite)
        return (value | (bits & 0x8000) << 16).bitcast_to(F32(lanes))

    def narrow_computed(self, value: Value) -> Value:
        """Convert `value` to the stored type, rounding to nearest with ties to even.

        x86's bfloat16 conversion instruction is not used, since it flushes subnormals.
        """
        if self.encode:
            return self.encode(value)
        if self.stored == self.computed:
            return value
        if self.name == "bool":
            return (value != 0).convert_to(I8, signed=False)
        if self.name == "float16" and get_isa().half:
            return value.convert_to(F16).to_bits()
        bits = value.to_bits()
        if self.name == "bfloat16":
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return (value == value).select(rounded, 0x7FC0).convert_to(I16)
        magnitude = abs(value).min(65536)
        normal = (magnitude.to_bits() + (0xFFF - (112 << 23)) + (bits >> 13 & 1)) >> 13
        # Adding 0.5 rounds to the spacing of float16's subnormals.
        subnormal = (magnitude + 0.5).to_bits() - 0x3F000000
        rounded = (magnitude < 2.0**-14).select(subnormal, normal) | bits >> 16 & 0x8000
        return (value == value).select(rounded, 0x7E00).convert_to(I16)


_FORMATS = {
    format.name: format
    for format in (
        Format("float16", I16, F32),
        Format("bfloat16", I16, F32),
        Format("float32", F32, F32),
        Format("float64", F64, F64),
    )
}
INDICES = Format("int64", I64, I64)


@cache
def get_format(dtype: DType) -> Format:
    """The format of the float type `dtype`."""
    return _FORMATS[dtype.name]


class IdentityEnum(enum.Enum):
    """An enum for cache keys. `enum.Enum` hashes its members in Python code, which is slow."""

    __hash__ = object.__hash__


class StrideKind(IdentityEnum):
    """The stride of an array from one lane to the next. Kernels are specialized on this."""

    NONE = 0
    ONE = 1
    TWO = 2
    BACK = -1
    ANY = None

    @staticmethod
    def from_stride(stride: int) -> "StrideKind":
        """The kind of `stride`, which is in elements."""
        return _STRIDE_KINDS.get(stride, _ANY_STRIDE)


_STRIDE_KINDS = {kind.value: kind for kind in StrideKind}
_ANY_STRIDE = StrideKind.ANY


class Span(NamedTuple):
    """`lanes` consecutive indices from `start`, of which only those in `mask` are valid."""

    start: Value
    lanes: int
    mask: Value | None = None


class StridedPointer(NamedTuple):
    """Evenly spaced elements of an array."""

    base: Value
    format: Format
    stride_kind: StrideKind = StrideKind.ONE
    stride: ValueLike = 1

    def offset_by(self, offset: ValueLike) -> "StridedPointer":
        """This pointer, advanced by `offset` elements of memory."""
        return self._replace(base=self.base.offset_by(offset))

    def load(self, span: Span) -> Value:
        """The elements of `span`, in the computed type."""
        return self.format.widen_stored(self._load_stored(span))

    def store(self, span: Span, value: Value, streaming: Value | None = None) -> None:
        """Store `value` to the elements of `span`.

        If `streaming` holds, unmasked spans bypass the cache, and must start on a cache line.
        """
        start, lanes, mask = span
        stored = self.format.narrow_computed(value.splat(lanes))
        if self.stride_kind is StrideKind.BACK:
            self.base.offset_by(1 - lanes - start).store(
                _reverse_lanes(stored), _reverse_mask(mask)
            )
        elif self.stride_kind is not StrideKind.ONE and mask is not None:
            self._get_address_vector(span).store(stored, mask)
        elif self.stride_kind is not StrideKind.ONE:
            for lane, address in enumerate(self._iterate_addresses(span)):
                address.store(stored.get_lane(lane))
        elif streaming is None or mask is not None:
            for store_mask in branch_on_mask(mask):
                self.base.offset_by(start).store(stored, store_mask)
        else:
            with value.code.if_then(streaming):
                self.base.offset_by(start).store_nontemporal(
                    stored, min(CACHE_LINE, lanes * self.format.size)
                )
            with value.code.if_then(~streaming):
                self.base.offset_by(start).store(stored)

    def count_until_aligned(self) -> Value:
        """The number of elements before the next cache line boundary."""
        return (-self.base.convert_to(I64) & (CACHE_LINE - 1)) // self.format.size

    def _load_stored(self, span: Span) -> Value:
        start, lanes, mask = span
        if self.stride_kind is StrideKind.NONE:
            return self.base.load().splat(lanes)
        if self.stride_kind is StrideKind.ONE:
            return self.base.offset_by(start).load(lanes, mask)
        if self.stride_kind is StrideKind.BACK:
            return _reverse_lanes(
                self.base.offset_by(1 - lanes - start).load(lanes, _reverse_mask(mask))
            )
        if mask is not None:
            return self._get_address_vector(span).load(lanes, mask)
        if self.stride_kind is StrideKind.TWO:  # the second load ends on the span's last element
            low, high = (
                self.base.offset_by(start * 2 + offset).load(lanes) for offset in (0, lanes - 1)
            )
            return low.shuffle([*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)], high)
        vector = start.code.make_constant(self.format.stored(lanes), 0)
        for lane, address in enumerate(self._iterate_addresses(span)):  # faster than a gather
            vector = vector.with_lane(lane, address.load())
        return vector

    def _get_address_vector(self, span: Span) -> Value:
        offsets = span.start.code.make_vector(I64, range(span.lanes)) * self.stride
        return self.base.offset_by(span.start * self.stride).offset_by(offsets)

    def _iterate_addresses(self, span: Span) -> Iterator[Value]:
        address = self.base.offset_by(span.start * self.stride)
        for _ in range(span.lanes):
            yield address
            address = address.offset_by(self.stride)


def _reverse_lanes(vector: Value) -> Value:
    return vector.shuffle(range(vector.type.lanes)[::-1])


def _reverse_mask(mask: Value | None) -> Value | None:
    return None if mask is None else _reverse_lanes(mask)


def has_fast_masks() -> bool:
    """Whether masked stores are as fast as unmasked ones. Before AVX-512 they are much slower."""
    return get_isa().name == "avx512"


def branch_on_mask(mask: Value | None) -> Iterator[Value | None]:
    """Yield `mask`, and where masks are slow also None, in a branch for when all lanes are set."""
    if mask is None or has_fast_masks():
        yield mask
        return
    is_partial = (~mask).reduce_any()
    with mask.code.if_then(is_partial):
        yield mask
    with mask.code.if_then(~is_partial):
        yield None


def make_prefix_mask(count: Value, lanes: int) -> Value:
    """The mask of the first `count` lanes. `count` may be negative, or more than `lanes`."""
    return count.code.make_vector(I32, range(lanes)) < count.convert_to(I32)


def iterate_spans(
    code: Function,
    start: ValueLike,
    stop: Value,
    lanes: int,
    unroll: int,
    head: Value | None = None,
) -> Iterator[Span]:
    """Loop over `start..stop`.

    The caller's loop body is generated twice: for unmasked spans of `unroll` registers, and for
    masked spans of one register, which cover the first `head` elements and the tail.
    """

    def iterate_full(first: ValueLike) -> Iterator[Span]:
        with code.for_range(first, stop - (lanes * unroll - 1), lanes * unroll) as index:
            yield Span(index, lanes * unroll)

    def iterate_masked(first: ValueLike, last: Value) -> Iterator[Span]:
        with code.for_range(first, last, lanes) as index:
            yield Span(index, lanes, make_prefix_mask(last - index, lanes))

    begin = code.to_values(start)[0] if head is None else (head + start).min(stop)
    tail = begin + ((stop - begin) & -(lanes * unroll))
    yield from iterate_full(begin)
    if head is None:
        yield from iterate_masked(tail, stop)
    else:
        with code.for_range(0, 2) as part:
            yield from iterate_masked(
                (part == 0).select(tail, start), (part == 0).select(stop, begin)
            )


def choose_unroll(stride_kinds: Iterable[StrideKind]) -> int:
    """The registers to process at a time: enough to hide latency, unless accesses are scalar."""
    return 1 if StrideKind.ANY in stride_kinds else MAX_UNROLL


def split_vector(vector: Value, lanes: int) -> list[Value]:
    """`vector`, split into vectors of `lanes`."""
    return [vector.shuffle(range(i, i + lanes)) for i in range(0, vector.type.lanes, lanes)]


def concat_vectors(pieces: Sequence[Value]) -> Value:
    """The concatenation of `pieces`, whose number is a power of two."""
    if len(pieces) == 1:
        return pieces[0]
    low, high = (
        concat_vectors(pieces[: len(pieces) // 2]),
        concat_vectors(pieces[len(pieces) // 2 :]),
    )
    return low.shuffle(range(2 * low.type.lanes), high)


def fold_vector(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Apply `combine` to the halves of `vector` until `lanes` are left."""
    while vector.type.lanes > lanes:
        vector = combine(*split_vector(vector, vector.type.lanes // 2))
    return vector


def transpose_vectors(rows: Sequence[Value]) -> list[Value]:
    """Transpose each of the adjacent square blocks that `rows` form."""
    size, vectors = rows[0].type.lanes, list(rows)
    for bit in (1 << shift for shift in range(len(rows).bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for first in (index for index in range(len(rows)) if not index & bit):
            a, b = vectors[first], vectors[first + bit]
            vectors[first], vectors[first + bit] = a.shuffle(low, b), a.shuffle(high, b)
    return vectors
