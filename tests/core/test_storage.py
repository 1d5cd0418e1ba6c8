"""The Tensor's invariant under random use, and proof that the machine detects violations."""

import pytest

import phloem as ph
from phloem._device.host import Host
from phloem._tensor.storage import Storage

from .tensor_machine import drive

RARE_EVENTS = {
    "shortcuts", "escaped", "exported", "lease detached", "UnwrittenError", "LocationError",
    "failed allocation", "failed transfer", "failed write",
}  # fmt: skip


@pytest.mark.slow
def test_never_stale_never_lost_never_a_needless_copy(toy):
    assert set(+drive(toy.memory, examples=250)) == RARE_EVENTS


@pytest.mark.full
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_at_length(toy, seed):
    drive(toy.memory, examples=1000, seed=seed)


def commit_keeps_other_copies(commit):
    def commit_write(storage, location, layout):
        before = storage.get_locations()
        commit(storage, location, layout)
        storage._set_locations(tuple(dict.fromkeys((*before, location))))

    return commit_write


def commit_forgets_the_lease(commit):
    def commit_write(storage, location, layout):
        storage._lease_location = None
        commit(storage, location, layout)

    return commit_write


INJECTED_FAULTS = {
    "a write keeps other copies": (Storage, "commit_write", commit_keeps_other_copies),
    "a write is not copied back": (Storage, "commit_write", commit_forgets_the_lease),
    "a partial write loses the rest": (Storage, "has_values_outside", lambda _: lambda *_: False),
    "an overwrite copies in": (Storage, "has_values_outside", lambda _: lambda *_: True),
    "a failed write goes unnoticed": (
        Storage,
        "abort_write",
        lambda f: lambda r, at, p: p or f(r, at, p),
    ),
    "a failed write invalidates all": (
        Storage,
        "abort_write",
        lambda f: lambda r, at, _: f(r, at, None),
    ),
    "a failed block keeps no old copy": (
        Storage,
        "abort_leased_write",
        lambda _: Storage.abort_write,
    ),
    "a shortcut keeps other copies": (Storage, "is_exclusive_at", lambda _: lambda *_: True),
    "a view escapes unnoticed": (Host, "revoke", lambda _: lambda *_: True),
}


@pytest.mark.parametrize("fault", INJECTED_FAULTS)
def test_the_machine_catches(toy, monkeypatch, fault):
    owner, name, make_faulty = INJECTED_FAULTS[fault]
    monkeypatch.setattr(owner, name, make_faulty(getattr(owner, name)))
    with pytest.raises((AssertionError, ph.PhloemError)):
        drive(toy.memory, examples=1000, shrink=False)
