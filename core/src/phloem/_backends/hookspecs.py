"""The pluggy hooks. Each runs once, at discovery, and should import nothing heavy."""

from collections.abc import Iterable
from typing import Any

import pluggy

from phloem._backends.interface import Backend
from phloem._device.location import Memory

API_VERSION = 1
"""A plugin states the version that it was written for, as its `PHLOEM_API_VERSION`."""

hookimpl = pluggy.HookimplMarker("phloem")
_hookspec = pluggy.HookspecMarker("phloem")


@_hookspec
def phloem_backends() -> Iterable[Backend]:
    """The backends that this plugin adds."""
    return ()


@_hookspec
def phloem_memories() -> Iterable[Memory]:
    """The kinds of location that this plugin adds."""
    return ()


@_hookspec
def phloem_ops() -> Iterable[Any]:
    """The ops that this plugin adds, as `declare` returned them. Their gradients come along."""
    return ()
