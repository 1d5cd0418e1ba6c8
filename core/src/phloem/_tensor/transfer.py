"""Copies between locations. Every one passes through here, and so destination the trace."""

import math
from itertools import pairwise

from phloem._backends.selection import SCOPE
from phloem._backends.trace_log import Transfer
from phloem._base.dtypes import DType, to_native_order
from phloem._device.host import HOST
from phloem._device.location import Array, LazyLocation, Location


def get_transfer_hops(source: Location, target: Location) -> list[tuple[Location, Location]]:
    """The copies that take data from `source` to `target`. Between devices they use the host."""
    return [
        (a, b) for a, b in pairwise((source, HOST, target)) if a is not b and source is not target
    ]


def transfer_array(source: Location, array: Array, target: Location, destination: Array) -> None:
    """Copy one hop, between C-contiguous arrays."""
    if source is HOST:
        target.upload(array, destination)
    else:
        source.download(array, destination)
    _log_transfer(source, array, target)


def embed_array(array: Array, target: LazyLocation) -> Array:
    """A host array as a lazy one."""
    lazy = target.embed(array)
    _log_transfer(HOST, array, target)
    return lazy


def _log_transfer(source: Location, array: Array, target: Location) -> None:
    nbytes = math.prod(array.shape) * array.dtype.itemsize
    for log in SCOPE.get().logs:
        log.transfers.append(Transfer(source.name, target.name, nbytes))


def copy_array(location: Location, array: Array, dtype: DType) -> Array:
    """A C-contiguous copy in the same location."""
    copy = location.empty(array.shape, dtype)
    location.assign(array, copy)
    return copy


def move_array(source: Location, array: Array, target: Location) -> Array:
    """`array` itself if the locations are the same, and otherwise a C-contiguous copy."""
    if source is target:
        return array
    for start, end in get_transfer_hops(source, target):
        if not (start.is_regular(array) and array.flags.c_contiguous):
            array = copy_array(start, array, to_native_order(array.dtype))
        destination = end.empty(array.shape, array.dtype)
        transfer_array(start, array, end, destination)
        array = destination
    return array
