"""An emulated CUDA driver, on which the plugin's own code runs with no GPU.

Arrays are real CuPy arrays, on host memory. Kernels are the plugin's own source, compiled by g++
against hardware.cuh and run by threads.cpp. Launches are synchronous, so the order of streams is
only logged. It cannot show races between blocks, a GPU's rounding, or speed.
"""

import ctypes
import hashlib
import os
import subprocess
import threading
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np

import phloem as ph
from phloem._backends import registry
from phloem_cuda.codegen import compiler
from phloem_cuda.libraries.binding import Library
from phloem_cuda.runtime import device, gpu, launch, lifetimes, modules, streams
from tests.cuda.emulator.libraries import EmulatedLibraries

EMULATOR_DIRECTORY = Path(__file__).parent
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
ENTRY = """
extern "C" void entry(void **parameters) {
    kernel_main(*(Arguments *)parameters[0], *(Geometry *)parameters[1]);
}
"""


class KernelBuilder:
    """Compiles kernels with g++ into `directory`, which caches them by a hash of their source."""

    def __init__(self, directory, flags=(), source_directory=compiler.SOURCE_DIRECTORY):
        self.directory = Path(directory)
        self.command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off"]
        self.command += ["-U_FORTIFY_SOURCE", "-fno-strict-aliasing", *flags]
        self.command += [f"-I{EMULATOR_DIRECTORY}", f"-I{source_directory}"]
        headers = [
            *sorted(EMULATOR_DIRECTORY.glob("*h")),
            *sorted(Path(source_directory).iterdir()),
        ]
        self.dependencies = "".join([*flags, *(path.read_text() for path in headers)])
        # Linking the C++ library, which no kernel uses, would take a quarter of the time.
        self.libraries = () if flags else ("-nodefaultlibs", "-lm", "-lgcc")
        self.threads = self.build_library((EMULATOR_DIRECTORY / "threads.cpp").read_text(), "-O2")

    def build_library(self, source, *options):
        path = (
            self.directory / f"{hashlib.sha1((self.dependencies + source).encode()).hexdigest()}.so"
        )
        if not path.exists():
            temporary_path = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
            command = [*self.command, "-xc++", "-", "-xnone", *options, "-o", temporary_path]
            environment = {**os.environ, "LD_PRELOAD": ""}
            subprocess.run(command, input=source, text=True, check=True, env=environment)
            temporary_path.rename(path)
        return path

    def build_kernel(self, variant):
        return self.build_library(
            compiler.generate_source(variant) + ENTRY, "-Og", self.threads, *self.libraries
        )


class EmulatedDriver:
    """The functions of `cupy.cuda.driver` and `cupy.cuda.runtime` that the plugin calls."""

    architecture = 90

    def __init__(self, builder, devices=1):
        self.builder, self.devices = builder, devices
        self.log = []
        """("launch" or "copy" or "synchronize", stream) and ("wait", stream, other stream)."""
        self.variants = set()
        self.libraries = EmulatedLibraries()
        self.dry_run = False
        """Whether kernels are only recorded in `variants`, and neither built nor run."""
        self.max_allocation = 2**32
        """The largest allocation that succeeds."""
        self.pinned, self.capturing = set(), set()
        self.busy, self.destroyed = set(), set()
        """The streams whose events have not completed, and those that must not be used again."""
        self.modules = {}
        """The variant of each loaded module."""
        self.allocations = weakref.WeakValueDictionary()
        """The memory that has not been freed, by address."""
        self.local = threading.local()
        self._events, self._lock = {}, threading.Lock()
        self._launch = ctypes.PyDLL(str(builder.threads)).launch_grid
        self._launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 5
        self._launch.restype = ctypes.c_bool

    def __getattr__(self, name):
        value = getattr(cupy.cuda.runtime, name)
        assert isinstance(value, int | type), f"the emulator lacks {name}"
        return value

    def getDeviceCount(self):
        return self.devices

    def getDeviceProperties(self, index):
        major, minor = divmod(self.architecture, 10)
        return {"name": b"emulated", "major": major, "minor": minor, "totalGlobalMem": 2**36}

    def ctxGetCurrent(self):
        return getattr(self.local, "context", 0)

    def ctxSetCurrent(self, context):
        self.local.context = context

    def setDevice(self, index):
        self.ctxSetCurrent(index + 1)

    def getDevice(self):
        return max(self.ctxGetCurrent() - 1, 0)

    def get_current_stream(self, index):
        return getattr(self.local, "stream", NULL_STREAM)

    @contextmanager
    def use_stream(self, handle, external=False):
        stream = SimpleNamespace(ptr=handle, _foreign_stream_ref=object() if external else None)
        with mock.patch.object(self.local, "stream", stream, create=True):
            yield

    def streamIsCapturing(self, stream):
        assert stream not in self.destroyed
        return stream in self.capturing

    def streamSynchronize(self, stream):
        self.log.append(("synchronize", stream))

    def eventCreateWithFlags(self, flags):
        return object()

    def eventRecord(self, event, stream):
        assert stream not in self.destroyed and stream not in self.capturing
        self._events[event] = stream

    def eventQuery(self, event):
        return 600 if self._events[event] in self.busy else 0  # cudaErrorNotReady

    def eventSynchronize(self, event):
        self.log.append(("synchronize", self._events[event]))

    def streamWaitEvent(self, stream, event):
        self.log.append(("wait", stream, self._events[event]))

    def eventDestroy(self, event):
        del self._events[event]

    def allocate_memory(self, size):
        """Exactly `size` poisoned bytes, so that ASan detects an overrun. Size 0 gives null."""
        if size > self.max_allocation:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0)
        owner = np.full(size, 0xFF, np.uint8)
        address = owner.ctypes.data if size else 0
        self.allocations[address] = owner
        memory = cupy.cuda.UnownedMemory(address, size, owner, self.getDevice())
        return cupy.cuda.MemoryPointer(memory, 0)

    def pointerGetAttributes(self, address):
        return SimpleNamespace(type=int(address in self.pinned))

    def memcpyAsync(self, target, source, size, kind, stream):
        self.log.append(("copy", stream))
        ctypes.memmove(target, source, size)

    def memsetAsync(self, target, value, size, stream):
        self.log.append(("copy", stream))
        ctypes.memset(target, value, size)

    def compile_variant(self, variant, architecture):
        self.variants.add(variant)
        return compiler.CompiledKernel(Image(variant), "")

    def moduleLoadData(self, image):
        self.modules[module := object()] = image.variant
        return module

    def moduleUnload(self, module):
        del self.modules[module]

    def moduleGetFunction(self, module, name):
        variant = self.modules[module]
        entry = None if self.dry_run else ctypes.CDLL(str(self.builder.build_kernel(variant))).entry
        return ctypes.cast(entry, ctypes.c_void_p), module, self.ctxGetCurrent()

    def launchKernel(self, function, grid, _y, _z, x, y, _, shared, stream, parameters, extra):
        entry, module, context = function
        macros = dict(self.modules[module].macros)
        cluster = macros.get("CLUSTER", 1)
        assert context == self.ctxGetCurrent() != 0
        assert 0 < x * y <= macros["THREADS"] and x * y % 32 == 0 and shared <= 48 * 1024
        assert 0 < grid < 2**31 and grid % cluster == 0
        assert cluster <= (8 if self.architecture >= 90 else 1)
        assert cluster <= (y if macros.get("ACROSS_ROWS") else x)
        self.log.append(("launch", stream))
        with self._lock:
            finished = self.dry_run or self._launch(entry, parameters, grid, x, y, cluster, shared)
        assert finished, "deadlock: some threads never reach a barrier"


NULL_STREAM = SimpleNamespace(ptr=0, _foreign_stream_ref=None)


class Image:
    """Takes the place of a variant's machine code, and has a typical size."""

    def __init__(self, variant):
        self.variant = variant

    def __len__(self):
        return 16_000


@contextmanager
def emulate_gpu(driver):
    """Rediscover the plugin, and run it on `driver`."""
    replacements = [
        (gpu, {"runtime": driver, "_gpus": []}),
        *((module, {"runtime": driver}) for module in (device, lifetimes, streams)),
        *((module, {"driver": driver}) for module in (launch, modules, streams)),
        (streams, {"get_current_stream": driver.get_current_stream}),
        (modules, {"compile_variant": driver.compile_variant}),
        (Library, {"call_function": lambda *args: driver.libraries.call_function(*args)}),
    ]
    with ExitStack() as stack:
        for module, names in replacements:
            stack.enter_context(mock.patch.multiple(module, **names))
        previous = cupy.cuda.get_allocator()
        cupy.cuda.set_allocator(driver.allocate_memory)
        stack.callback(cupy.cuda.set_allocator, previous)
        stack.enter_context(rediscover_backends())
        yield driver


@contextmanager
def rediscover_backends():
    """Probe the backends again, and restore the previous results on exit."""
    try:
        with mock.patch.object(registry, "_installed", None):
            ph.set_backend()
            yield
    finally:
        ph.set_backend()
