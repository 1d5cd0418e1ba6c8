"""What `tensor_machine` checks a Tensor against, and how it makes locations fail."""

from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import numpy as np

from phloem.plugin import HOST

from .toys import POISON, read_values, write_values

SHAPE = (2, 3)


class InjectedError(Exception):
    """A failure that the machine asked for."""


class Event(NamedTuple):
    kind: str
    location: object
    source: object = None


class Spy:
    """Logs what locations do, poisons their new buffers, and makes one event fail halfway."""

    def __init__(self):
        self.events, self.planned_failure, self.failed_event = [], None, None

    def start_step(self, planned_failure):
        """Begin a step. `planned_failure` may name a kind of event, and which one fails."""
        self.events, self.planned_failure, self.failed_event = [], planned_failure, None

    def record_event(self, kind, location, corrupted=None, source=None):
        earlier_count = sum(event.kind == kind for event in self.events)
        self.events.append(Event(kind, location, source))
        if self.planned_failure == (kind, earlier_count):
            self.failed_event = self.events[-1]
            if corrupted is not None:
                write_values(location, corrupted, POISON)
            raise InjectedError

    def list_transfers(self):
        return [(item.source, item.location) for item in self.events if item.kind == "transfer"]

    def get_write_location(self):
        """Where the step's first kernel or assignment ran."""
        return next((item.location for item in self.events if item.kind == "write"), None)

    @contextmanager
    def watch_location(self, location):
        kind = type(location)

        def empty(shape, dtype):
            self.record_event("allocation", location)
            array = kind.empty(location, shape, dtype)
            write_values(location, array, POISON)
            return array

        def upload(source, target):
            self.record_event("transfer", location, target, HOST)
            kind.upload(location, source, target)

        def download(source, target):
            self.record_event("transfer", HOST, target, location)
            kind.download(location, source, target)

        def assign(source, target):
            self.record_event("write", location, target)
            kind.assign(location, source, target)

        methods = {"empty": empty, "upload": upload, "download": download, "assign": assign}
        with mock.patch.multiple(location, **methods):
            yield


class Model:
    """A Tensor, beside plain arrays that say what it must hold and where."""

    def __init__(self, tensor, values, current):
        self.tensor, self.current = tensor, set(current)
        self.values = np.full(SHAPE, values, np.float32)
        self.defined = np.full(SHAPE, bool(current))
        self.elements = {index: tensor[index] for index in np.ndindex(SHAPE)}
        self.exports = []
        """The location, array and view of each exported array that can write."""

    @property
    def lease_location(self):
        return self.exports[0][0] if self.exports else None

    def predict_fetch(self, location):
        """The fewest copies that bring `location` up to date."""
        if location in self.current:
            return []
        source = HOST if HOST in self.current else next(iter(self.current))
        self.current |= {HOST, location}
        return [(a, b) for a, b in pairwise([source, HOST, location]) if a is not b]

    def predict_open(self, location, view):
        """The fewest copies that keep the rest while `view` is overwritten at `location`."""
        rest = np.ones(SHAPE, bool) if self.exports else self.defined.copy()
        view(rest)[...] = False
        return self.predict_fetch(location) if rest.any() else []

    def apply_write(self, location, view, values):
        """Write, and return the copies that keep the exports up to date."""
        view(self.values)[...], view(self.defined)[...] = values, True
        self.current = {location}
        return self.predict_fetch(self.lease_location) if self.exports else []

    def end_step(self):
        """End a step. While an array can write, no other copy is to be trusted."""
        if self.exports:
            self.current = {self.lease_location}

    def adopt_state(self, locations_by_name, corrupted_at=None, view=None):
        """Adopt the Tensor's state after a failure, and check that it lost no more than it may."""
        intact = self.current - {corrupted_at}
        if view and not (intact and self.defined.any()):
            at_risk = np.zeros(SHAPE, bool)
            view(at_risk)[...] = True
            for index, element in self.elements.items():
                self.defined[index] &= not at_risk[index] or bool(element.locations)
        claimed = {
            locations_by_name[name] for item in self.elements.values() for name in item.locations
        }
        assert claimed >= intact or not self.defined.any(), "a failure cost a good copy"
        self.current = claimed

    def check_tensor(self, locations_by_name):
        readable = {index: item.locations for index, item in self.elements.items()}
        for index, names in readable.items():
            assert names or not self.defined[index], f"element {index} was lost"
            assert self.defined[index] or not names, f"element {index} counts as written"
            assert not names or {locations_by_name[name] for name in names} == self.current
        defined = [index for index, names in readable.items() if names]
        pieces = [()] if self.defined.all() else defined
        for location in self.current:
            for index in pieces:
                actual = read_values(location, self.tensor[index].read(location.name))
                assert np.array_equal(actual, self.values[index]), f"stale on {location}"
        for location, array, view in self.exports:
            known = view(self.defined)
            actual = read_values(location, array)[known]
            assert np.array_equal(actual, view(self.values)[known]), "an export is stale"
