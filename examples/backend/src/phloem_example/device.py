"""The location `toy:0`, and the backend `toy` that works there. NumPy stands in for a driver."""

import numpy as np

import phloem as ph
from phloem.plugin import HOST, Array, Backend, DType, Layout, Location, Memory, Shape, hookimpl

PHLOEM_API_VERSION = 1


class ToyArray:
    """An array on the device. Core uses all of this but `data`."""

    def __init__(self, data: Array) -> None:
        self.data = data
        self.shape, self.dtype, self.strides = data.shape, data.dtype, data.strides
        self.flags = data.flags

    def transpose(self, axes: tuple[int, ...]) -> "ToyArray":
        return ToyArray(self.data.transpose(axes))


class Device(Location):
    name = "toy:0"
    description = "a pretend device"

    def empty(self, shape: Shape, dtype: DType) -> ToyArray:
        return ToyArray(HOST.empty(shape, dtype))

    def upload(self, source: Array, target: ToyArray) -> None:
        target.data[...] = source

    def download(self, source: ToyArray, target: Array) -> None:
        target[...] = source.data

    def assign(self, source: ToyArray, target: ToyArray) -> None:
        HOST.assign(source.data, target.data)

    def view(self, buffer: ToyArray, layout: Layout) -> ToyArray:
        return ToyArray(HOST.view(buffer.data, layout))

    def address(self, array: ToyArray) -> int:
        return HOST.address(array.data)


class Devices(Memory):
    name = "toy"
    device = Device()

    def locations(self) -> list[Location]:
        return [self.device]

    def locate(self, value: object) -> Location | None:
        return self.device if isinstance(value, ToyArray) else None


backend = Backend("toy", memory="toy", version="0.1.0", strided=True)


@backend.kernel(ph.neg, ["float32", "float64"])
def neg(x: ToyArray, out: ToyArray) -> None:
    np.negative(x.data, out=out.data)


@hookimpl
def phloem_memories() -> list[Memory]:
    return [Devices()]


@hookimpl
def phloem_backends() -> list[Backend]:
    return [backend]
