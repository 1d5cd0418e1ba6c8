"""Neural-network operations for Python arrays, on whichever backend you installed."""

# `name as name` is what tells a type checker that a name is public, as `__all__` is computed.
# ruff: noqa: I001
from typing import TYPE_CHECKING

from phloem._autograd.api import value_and_grad as value_and_grad
from phloem._dispatch.creation import (
    empty as empty,
    empty_cache as empty_cache,
    full as full,
    ones as ones,
    tensor as tensor,
    zeros as zeros,
)
from phloem._base.errors import (
    AllocationError as AllocationError,
    BackendError as BackendError,
    DTypeError as DTypeError,
    ExportError as ExportError,
    FusionError as FusionError,
    GradientError as GradientError,
    IndexingError as IndexingError,
    LocationError as LocationError,
    ParameterError as ParameterError,
    PhloemError as PhloemError,
    ShapeError as ShapeError,
    TransferWarning as TransferWarning,
    UnwrittenError as UnwrittenError,
)
from phloem._fuse import fuse as fuse
from phloem._tools.explain import backends as backends, explain as explain
from phloem._backends.selection import set_backend as set_backend, use as use
from phloem._tensor.tensor import Tensor as Tensor
from phloem._backends.profiler import trace as trace
from phloem.ops import *  # noqa: F403 (each family lists its own)

__version__ = "0.1.0"
if not TYPE_CHECKING:
    __all__ = [name for name, value in dict(globals()).items() if callable(value)]
