"""The structures of DLPack 1.x that generated code uses, on a 64-bit machine."""

from phloem_simd.codegen.ir import I32, I64, Value

CPU = 1
MANAGED_TENSOR_TO_OBJECT, TENSOR_FROM_OBJECT = 4, 5
"""The indices of two functions among the words of a `DLPackExchangeAPI`."""
TENSOR_WORDS = 6
MANAGED_WORDS = 4 + TENSOR_WORDS


class DLTensor:
    """The fields of a `DLTensor`. Its strides count elements."""

    def __init__(self, address: Value) -> None:
        self.words, self._halves = address.as_pointer(I64), address.as_pointer(I32)

    @property
    def data(self) -> Value:
        return self.words[0]

    @property
    def device_type(self) -> Value:
        return self._halves[2]

    @property
    def ndim(self) -> Value:
        return self._halves[4].convert_to(I64)

    @property
    def data_type(self) -> Value:
        """The type code, the bits and the lanes, as an i32."""
        return self._halves[5]

    @property
    def shape(self) -> Value:
        return self.words[3].as_pointer(I64)

    @property
    def strides(self) -> Value:
        return self.words[4].as_pointer(I64)

    @property
    def byte_offset(self) -> Value:
        return self.words[5]


def initialize_managed(
    address: Value, deleter: int, data: Value, data_type: Value, rank: Value
) -> DLTensor:
    """Write a `DLManagedTensorVersioned` on the CPU, and return its tensor.

    The caller stores the shape and the strides, which take the `2 * rank` words that follow.
    """
    words, halves = address.as_pointer(I64), address.as_pointer(I32)
    halves[0], halves[1] = 1, 0  # the version
    words[1], words[2], words[3] = 0, deleter, 0  # the context, the deleter and the flags
    tensor = DLTensor(words.offset_by(MANAGED_WORDS - TENSOR_WORDS))
    shape, halves = words.offset_by(MANAGED_WORDS), tensor.words.as_pointer(I32)
    halves[2], halves[3], halves[4], halves[5] = CPU, 0, rank.convert_to(I32), data_type
    tensor.words[0], tensor.words[5] = data, 0
    tensor.words[3], tensor.words[4] = shape.convert_to(I64), shape.offset_by(rank).convert_to(I64)
    return tensor
