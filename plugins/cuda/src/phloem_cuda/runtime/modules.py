"""Compiled kernels on a GPU: loading, caching and unloading their modules."""

import weakref
from collections import deque
from typing import TypeAlias

from cupy.cuda import driver

from phloem.formula import Formula
from phloem.plugin import BoundedCache, MemoryBudget
from phloem_cuda.codegen.compiler import ENTRY_POINT, compile_variant
from phloem_cuda.codegen.plan import Variant
from phloem_cuda.runtime.streams import DeviceQueue, is_capturing

MODULE_BUDGET = MemoryBudget(128 * 2**20)
"""For the machine code and source of all cached modules."""


class Module:
    """A loaded kernel. It stays loaded while this object is referenced."""

    def __init__(self, function: int) -> None:
        self.function = function


_ModuleCache: TypeAlias = BoundedCache[Variant, Module]


class ModuleLoader:
    """The modules of one GPU."""

    def __init__(self, queue: DeviceQueue, architecture: int) -> None:
        self._queue, self._architecture = queue, architecture
        self._modules: _ModuleCache = BoundedCache(MODULE_BUDGET)
        self._unreferenced: deque[int] = deque()
        """A finalizer can run at any point, so it only adds its module's handle to these."""

    def load_module(self, variant: Variant, formula: Formula | None) -> Module:
        """The module of `variant`. It is cached on `formula`, if any, and so is freed with it."""
        cache = self._modules
        if formula is not None:
            cache = formula.cache.setdefault(self, BoundedCache(MODULE_BUDGET))
        if (module := cache.get(variant)) is not None:
            return module
        image = compile_variant(variant, self._architecture).image
        self.unload_unreferenced()
        with self._queue.activate_context():
            handle = driver.moduleLoadData(image)
            module = Module(driver.moduleGetFunction(handle, ENTRY_POINT))
        weakref.finalize(module, self._unreferenced.append, handle).atexit = False
        return cache.put(variant, module, len(image) + len(variant.formula))

    def unload_unreferenced(self) -> None:
        """Unload the modules that nothing references, once their launches have finished."""
        if not self._unreferenced:
            return
        with self._queue.acquire_stream() as stream:
            if is_capturing(stream):
                return
            count = len(self._unreferenced)
            self._queue.synchronize_stream(stream)
            for _ in range(count):
                driver.moduleUnload(self._unreferenced.popleft())
