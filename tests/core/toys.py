"""A toy device with two locations, and toy backends for any memory."""

import math
from types import SimpleNamespace

import numpy as np

import phloem as ph
from phloem.plugin import HOST, Aliasing, Backend, Host, Location, Memory, hookimpl

POISON = 77
FORMULAS = {"add": np.add, "neg": np.negative, "relu": lambda x: np.maximum(x, 0)}


class ToyArray:
    """A device's array, which NumPy cannot read. A view keeps its parent alive, as CuPy's does."""

    def __init__(self, data, location, parent=None):
        self.data, self.location, self.parent = data, location, parent
        self.shape, self.dtype, self.strides = data.shape, data.dtype, data.strides
        self.flags = SimpleNamespace(c_contiguous=data.flags.c_contiguous)

    def transpose(self, axes):
        return ToyArray(self.data.transpose(axes), self.location, self)

    def __array__(self, *_, **__):
        raise TypeError("a device's array cannot be read from the host")

    def __dlpack__(self, **_):
        return self

    @property
    def __cuda_array_interface__(self):
        return self.data.__array_interface__


class ToyLocation(Location):
    def __init__(self, index):
        self.name, self.description = f"toy:{index}", f"Toy {index}"
        self.dlpack_device = (12, index)

    def empty(self, shape, dtype):
        return ToyArray(np.full(shape, POISON, dtype), self)

    def upload(self, source, target):
        assert type(source) is np.ndarray
        self._copy_dense(source, self._get_data(target))

    def download(self, source, target):
        assert type(target) is np.ndarray
        self._copy_dense(self._get_data(source), target)

    def assign(self, source, target):
        Host.assign(HOST, self._get_data(source), self._get_data(target))

    def view(self, buffer, layout):
        return ToyArray(HOST.view(self._get_data(buffer), layout), self, buffer)

    def address(self, array):
        return self._get_data(array).ctypes.data

    def from_dlpack(self, source):
        return source.__dlpack__(dl_device=self.dlpack_device)

    def _get_data(self, array):
        assert array.location is self
        return array.data

    def _copy_dense(self, source, target):
        assert source.flags.c_contiguous and target.flags.c_contiguous
        assert (source.shape, source.dtype) == (target.shape, target.dtype)
        target[...] = source


class ToyMemory(Memory):
    name = "toy"

    def __init__(self):
        self.devices = [ToyLocation(0), ToyLocation(1)]
        self.index = 0

    def locations(self):
        return self.devices

    def locate(self, value):
        return value.location if isinstance(value, ToyArray) else None

    def current(self):
        return self.devices[self.index]


def read_values(location, array):
    """The values of an array at any location. Calls go to the class, past any spy."""
    if location is HOST:
        return np.array(array)
    location_type, values = type(location), np.empty(array.shape, array.dtype)
    dense = location_type.empty(location, array.shape, array.dtype)
    location_type.assign(location, array, dense)
    location_type.download(location, dense, values)
    return values


def write_values(location, array, values):
    """The reverse of `read_values`."""
    location_type, values = type(location), np.full(array.shape, values, array.dtype)
    dense = location_type.empty(location, array.shape, array.dtype)
    location_type.upload(location, values, dense)
    location_type.assign(location, dense, array)


class ToyBackend(Backend):
    """Runs `FORMULAS` on floats, in any memory, and checks what core promises to kernels."""

    def __init__(self, name, *, shortcuts=False, **options):
        super().__init__(name, **options)
        self.may_fail = None
        """If set, shortcuts are atomic: they miss whenever this function returns True."""
        self.shortcuts = shortcuts
        self.prepare_count = self.hit_count = 0
        self.on_kernel = lambda location, out: None

    def supports(self, op, dtype):
        return op.name in FORMULAS and dtype.kind == "f"

    def prepare(self, call):
        self.prepare_count += 1
        location = call.location

        def kernel(*arguments):
            *operands, out = arguments
            assert math.prod(out.shape)
            for array in (value for value in arguments if not isinstance(value, float)):
                assert array.dtype == call.dtype
                assert self.strided or array.flags.c_contiguous
                assert location.aliasing(array, out) is not Aliasing.PARTIAL
            values = [x if isinstance(x, float) else read_values(location, x) for x in operands]
            self.on_kernel(location, out)
            write_values(location, out, FORMULAS[call.op.name](*values))

        return kernel

    def shortcut(self, op, location):
        return ToyShortcut(self, location) if self.shortcuts else None


class ToyShortcut:
    def __init__(self, backend, location):
        self.backend, self.location, self.entries = backend, location, {}
        self.atomic = backend.may_fail is not None

    def learn(self, kernel, inputs, out, result):
        if result.flags.c_contiguous or out is not None:
            self.entries[self._make_key(*inputs, out)] = kernel, result.shape, result.dtype

    def run(self, *arguments):
        *inputs, out = arguments
        if self._make_key(*arguments) not in self.entries or (
            self.atomic and self.backend.may_fail()
        ):
            return None
        kernel, shape, dtype = self.entries[self._make_key(*arguments)]
        if out is None:
            out = self.location.empty(shape, dtype)
        elif not self.location.is_writable(out) or any(
            self.location.aliasing(value, out) is Aliasing.PARTIAL
            for value in inputs
            if not isinstance(value, float)
        ):
            return None
        self.backend.hit_count += 1
        kernel(*inputs, out)
        return out

    def _make_key(self, *arguments):
        return tuple(
            (type(value), getattr(value, "location", None), value.shape, value.strides, value.dtype)
            if hasattr(value, "strides") and not isinstance(value, np.generic)
            else type(value)
            for value in arguments
        )


class Plugin:
    PHLOEM_API_VERSION = 1

    def __init__(self, *backends, memories=(), ops=()):
        self.backends, self.memories, self.ops = backends, memories, ops

    @hookimpl
    def phloem_backends(self):
        return self.backends

    @hookimpl
    def phloem_memories(self):
        return self.memories

    @hookimpl
    def phloem_ops(self):
        return self.ops


def make_tensor_on(location, values=(1.0, -2.0)):
    """A float32 Tensor with no copy anywhere else."""
    return ph.tensor(values, "float32", location)


def list_transfers(log):
    """The transfers of a trace or an explanation, without their sizes."""
    return [(value.source, value.target) for value in log.transfers]


def get_chosen_backend(function=ph.relu, x=(1.0,)):
    """The backend that would run a call here."""
    return ph.explain(function, x).backend


def read_on_device(tensor):
    """The values that a kernel of the backend `toy` sees."""
    with ph.use("toy"):
        return ph.add(tensor, 0.0).numpy().tolist()
