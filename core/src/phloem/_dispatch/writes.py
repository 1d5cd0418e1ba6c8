"""Runs a launch, and keeps the Tensors that it writes to consistent whatever interrupts it."""

import operator
from collections.abc import Sequence
from functools import partial

from phloem._backends.interface import Launch
from phloem._base.errors import AllocationError
from phloem._base.signals import defer_signals
from phloem._device.casting import find_block_cast
from phloem._device.host import HOST, Host
from phloem._device.location import Array, Location
from phloem._dispatch.operands import ArrayOperand
from phloem._tensor.transfer import copy_array

_STARTED, _FINISHED = 1, 2


def write_targets(targets: Sequence[ArrayOperand], location: Location, launch: Launch) -> None:
    """Run `launch`, which fills what each target's `open_array` returned, and record the writes.

    After an exception each target has its old or its new value. Only a launch that fails after it
    started, is not atomic and has no backup can invalidate one, and no signal makes it fail.
    """
    if not targets:
        launch.run()
    elif launch.atomic:
        for target in targets:
            target.begin_atomic_write(location)
        _run_launch(targets, location, launch, {})
    else:
        backups = {}
        for target in targets:
            if (array := target.find_only_copy(location)) is not None:
                if not launch.needs_backup:
                    defer_signals(partial(_run_launch, targets, location, launch, {}))
                    return
                backups[target] = copy_array(location, array, array.dtype), array
        _run_launch(targets, location, launch, backups)


def _run_launch(
    targets: Sequence[ArrayOperand],
    location: Location,
    launch: Launch,
    backups: dict[ArrayOperand, tuple[Array, Array]],
) -> None:
    progress: list[object] = []
    try:
        # One C call runs both steps and appends for each, so no exception falls between a step
        # and the record of it, as it could between two statements.
        progress.extend(map(operator.call, (object, launch.run)))
        if len(progress) < _FINISHED:
            raise RuntimeError("the kernel raised StopIteration")
        for target in targets:
            target.commit_write(location)
    except BaseException as error:
        has_written = len(progress) == _STARTED and not isinstance(error, AllocationError)
        for target in targets:
            if len(progress) == _FINISHED:
                target.commit_write(location)
            elif target in backups:
                location.assign(*backups[target])
            elif has_written and not launch.atomic:
                target.abort_write(location)
        raise


def assign_target(target: ArrayOperand, location: Location, source: Array, out: Array) -> None:
    """Copy `source` into `out`, which `target.open_array` returned, and record the write."""
    assign = location.assign
    is_atomic = getattr(assign, "__func__", None) is Host.assign
    if is_atomic and find_block_cast(source.dtype, out.dtype):
        source = copy_array(HOST, source, out.dtype)  # which leaves one `numpy.copyto`
    write_targets([target], location, Launch(partial(assign, source, out), is_atomic))
