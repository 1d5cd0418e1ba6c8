"""Drives Tensors at random across the host and any devices: never stale, lost or needlessly copied.

It touches devices only through `Location`, so `drive(memory)` suits any registered memory.
"""

import itertools
import pickle
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import phloem as ph
from phloem.plugin import HOST, registered

from .tensor_model import SHAPE, InjectedError, Model, Spy
from .toys import Plugin, ToyBackend, read_values, write_values

VIEWS = [  # by shape; each suits both a Tensor and an array
    [lambda a: a, lambda a: a, lambda a: a[::-1], lambda a: a.reshape(6).reshape(SHAPE)],
    [lambda a: a[0], lambda a: a[1], lambda a: a[0, ::-1], lambda a: a.reshape(6)[2:5]],
    [lambda a: a[:, :2], lambda a: a[:, 1:], lambda a: a[:, 1:].T, lambda a: a[:, ::2]],
]
SLOTS, LOCATION_INDICES, SHAPES, CHOICES = (st.integers(0, max_value) for max_value in (1, 2, 2, 3))
VIEW_INDICES = st.tuples(SLOTS, CHOICES)
FAILURES = st.sampled_from(
    [None] * 10
    + [("allocation", 0), ("allocation", 1), ("write", 0), ("write", 0), ("write", 1)]
    + [("transfer", 0), ("transfer", 1), ("transfer", 2)]
)


class TensorMachine(RuleBasedStateMachine):
    def __init__(self, memory, counts):
        super().__init__()
        self.counts, self.spy, self.stack = counts, Spy(), ExitStack()
        self.locations = [HOST, *memory.locations()]
        self.locations_by_name = {location.name: location for location in self.locations}
        self.backends = [
            ToyBackend(f"machine-{name}", memory=name, priority=1000, shortcuts=True)
            for name in ("host", memory.name)
        ]
        self.counter, self.models = itertools.count(100, 10), [None, None]
        self.stack.enter_context(registered(Plugin(*self.backends)))
        for location in self.locations:
            self.stack.enter_context(self.spy.watch_location(location))

    def teardown(self):
        self.counts["shortcuts"] += sum(backend.hit_count for backend in self.backends)
        self.stack.close()

    def get_location(self, number):
        return self.locations[number % len(self.locations)]

    def get_view(self, shape, view_index):
        return self.models[view_index[0]], VIEWS[shape][view_index[1]]

    def make_values(self, shape):
        return (next(self.counter) + np.arange(np.prod(shape), dtype="f4")).reshape(shape)

    def run_step(self, failure, run_action):
        """The result of `run_action`. `spy.failed_event` then tells if the failure occurred."""
        self.spy.start_step(failure)
        try:
            return run_action()
        except InjectedError:
            self.counts[f"failed {failure[0]}"] += 1
        finally:
            self.spy.planned_failure = None

    def expect_error(self, error, run_action):
        self.spy.start_step(None)
        with suppress(error):
            run_action()
            raise AssertionError(f"there was no {error.__name__}")
        self.expect_transfers([])
        self.counts[error.__name__] += 1

    def expect_transfers(self, transfers):
        """Only the targets matter, as any device that is up to date may serve the host."""
        made, needed = ([end for _, end in item] for item in (self.spy.list_transfers(), transfers))
        assert Counter(made) == Counter(needed), "not the fewest copies"

    def check_fetch(self, model, location):
        """Check a step that only had to bring `location` up to date. False if it failed."""
        if not self.spy.failed_event:
            self.expect_transfers(model.predict_fetch(location))
        elif self.spy.failed_event.kind != "transfer":
            model.adopt_state(self.locations_by_name)
        return not self.spy.failed_event

    def check_write(self, sources, target, view, values):
        """Check a step that read the models in `sources`, and wrote `values` to `target`."""
        location, failed_event = self.spy.get_write_location(), self.spy.failed_event
        if not failed_event:
            copies = [hop for model in sources for hop in model.predict_fetch(location)]
            if target:
                copies += target.predict_open(location, view) + target.apply_write(
                    location, view, values
                )
            self.expect_transfers(copies)
            return
        before = [event.kind for event in self.spy.events[:-1]]
        if target and target.exports and self.is_lease_detached(target, failed_event, before):
            self.counts["lease detached"] += 1
            target.exports.clear()
            target.apply_write(location, view, values)
        for model in self.models:
            if model is target and failed_event.kind == "write":
                model.adopt_state(self.locations_by_name, location, view)
            else:
                model.adopt_state(self.locations_by_name)

    def is_lease_detached(self, target, failed_event, before):
        """Whether it was the copy back to the exports that failed."""
        claimed = {name for item in target.elements.values() for name in item.locations}
        moved = bool(claimed) and target.lease_location.name not in claimed
        return failed_event.kind != "write" and "write" in before and moved

    @initialize(
        strided=st.booleans(),
        location_indices=st.tuples(LOCATION_INDICES, LOCATION_INDICES),
        is_leased=st.booleans(),
    )
    def create_tensors(self, strided, location_indices, is_leased):
        for backend in self.backends:
            backend.strided, backend.may_fail = (
                strided,
                lambda: self.spy.planned_failure is not None,
            )
            backend.on_kernel = lambda location, out: self.spy.record_event("write", location, out)
        for slot, location_index in enumerate(location_indices):
            self.create_tensor(slot, location_index, written=True)
        if is_leased:
            self.export_view(0, (0, 0), False, location_indices[0], None)

    @rule(slot=SLOTS, location_index=LOCATION_INDICES, written=st.booleans())
    def create_tensor(self, slot, location_index, written):
        location, values = self.get_location(location_index), self.make_values(SHAPE)
        self.spy.start_step(None)
        if written:
            model = Model(ph.tensor(values, location=location.name), values, [location])
        else:
            model = Model(ph.empty(SHAPE, location=location.name), 0, [])
        self.expect_transfers([(HOST, location)] if written and location is not HOST else [])
        self.models[slot] = model

    @rule(shape=SHAPES, view_index=VIEW_INDICES, location_index=LOCATION_INDICES, failure=FAILURES)
    def read_view(self, shape, view_index, location_index, failure):
        (model, view), location = (
            self.get_view(shape, view_index),
            self.get_location(location_index),
        )
        if not view(model.defined).all():
            self.expect_error(ph.UnwrittenError, lambda: view(model.tensor).read(location.name))
            return
        array = self.run_step(failure, lambda: view(model.tensor).read(location.name))
        if self.check_fetch(model, location):
            assert np.array_equal(read_values(location, array), view(model.values))

    @rule(shape=SHAPES, view_index=VIEW_INDICES, failure=FAILURES)
    def round_trip_through_pickle(self, shape, view_index, failure):
        model, view = self.get_view(shape, view_index)
        if view(model.defined).all():
            stored = self.run_step(failure, lambda: pickle.dumps(view(model.tensor)))
            if self.check_fetch(model, HOST):
                assert np.array_equal(pickle.loads(stored).numpy(), view(model.values))

    @rule(
        shape=SHAPES,
        inputs=st.lists(VIEW_INDICES, min_size=1, max_size=2),
        out=st.none() | VIEW_INDICES | VIEW_INDICES,
        backend=st.sampled_from([None, 0, 1]),
        failures=st.lists(FAILURES, min_size=1, max_size=3),
        traced=st.sampled_from([False, False, True]),
        read_index=st.none() | LOCATION_INDICES,
    )
    def call_add(self, shape, inputs, out, backend, failures, traced, read_index):
        """The same call up to three times, so that a shortcut can learn it."""
        sources = [self.get_view(shape, view_index) for view_index in inputs]
        target = self.get_view(shape, out) if out else (None, None)
        with ph.use("auto" if backend is None else self.backends[backend].name):
            for failure in failures:
                self.add_once(sources, *target, failure, traced)
                self.check_models()
                if out and read_index is not None:
                    self.read_view(shape, out, read_index, None)
                    self.check_models()

    @rule(
        shape=SHAPES,
        view_index=VIEW_INDICES,
        backend=SLOTS,
        read_index=LOCATION_INDICES,
        failure=FAILURES,
    )
    def update_repeatedly(self, shape, view_index, backend, read_index, failure):
        """Updates in place with reads from elsewhere in between, as a training loop makes."""
        self.call_add(
            shape, [view_index], view_index, backend, [None, None, failure], False, read_index
        )

    @precondition(lambda self: any(model.exports for model in self.models))
    @rule(slot=SLOTS, backend=SLOTS, hop=st.integers(0, 1))
    def fail_transfer_under_lease(self, slot, backend, hop):
        """The other rules seldom fail the very copy that updates a lease."""
        self.call_add(0, [(1 - slot, 0)], (slot, 0), backend, [("transfer", hop)], False, None)

    def add_once(self, sources, target, view, failure, traced):
        a, b = [*(item(model.tensor) for model, item in sources), 1.0][:2]
        values = np.add(*[*(item(model.values) for model, item in sources), 1.0][:2])
        out = view(target.tensor) if target else None
        device_only = [model.current for model, _ in sources if HOST not in model.current]
        if not all(item(model.defined).all() for model, item in sources):
            self.expect_error(ph.UnwrittenError, lambda: ph.add(a, b, out=out))
            return
        if device_only and not set.intersection(*device_only):
            self.expect_error(ph.LocationError, lambda: ph.add(a, b, out=out))
            return
        with ph.trace() if traced else nullcontext() as log:
            predicted = ph.explain(ph.add, a, b, out=out)
            result = self.run_step(failure, lambda: ph.add(a, b, out=out))
        self.check_write([model for model, _ in sources], target, view, values)
        if not self.spy.failed_event:
            location = self.spy.get_write_location()
            assert predicted.location == location.name
            hops = [(start.name, end.name) for start, end in self.spy.list_transfers()]
            assert [item[:2] for item in predicted.transfers] == hops
            assert not traced or tuple(log.transfers) == predicted.transfers
            if not target:
                assert result.locations == (location.name,)
                assert np.array_equal(read_values(location, result.read(location.name)), values)

    @rule(shape=SHAPES, view_index=VIEW_INDICES, source=VIEW_INDICES, failure=FAILURES)
    def assign_view(self, shape, view_index, source, failure):
        (target, view), (model, picked) = (
            self.get_view(shape, view_index),
            self.get_view(shape, source),
        )

        def run_action():
            view(target.tensor)[...] = picked(model.tensor)

        if not picked(model.defined).all():
            self.expect_error(ph.UnwrittenError, run_action)
            return
        self.run_step(failure, run_action)
        location = self.spy.get_write_location()
        if location or self.spy.failed_event:
            assert not (location and target.defined.any()) or location in target.current
            self.check_write([model], target, view, picked(model.values).copy())
        else:  # an assignment to itself
            assert np.array_equal(view(target.values), picked(model.values))
            self.expect_transfers([])

    @rule(
        shape=SHAPES,
        view_index=VIEW_INDICES,
        location_index=LOCATION_INDICES,
        keep=st.booleans(),
        array_use=st.sampled_from(["deleted", "bound", "escaped", "viewed"]),
        raises=st.booleans(),
        failure=FAILURES,
    )
    def write_in_block(self, shape, view_index, location_index, keep, array_use, raises, failure):
        (model, view), location = (
            self.get_view(shape, view_index),
            self.get_location(location_index),
        )
        values, kept, entered = self.make_values(view(model.values).shape), [], []
        opener = ph.Tensor.write if keep else ph.Tensor.overwrite

        def run_action():
            with suppress(KeyError), opener(view(model.tensor), location.name) as array:
                entered.append(read_values(location, array))
                write_values(location, array, values)
                if array_use in ("escaped", "viewed"):
                    kept.append(
                        array
                        if array_use == "escaped"
                        else array.transpose(tuple(range(values.ndim)))
                    )
                if array_use != "bound":
                    del array
                if raises:
                    raise KeyError

        if model.lease_location not in (None, location):
            self.expect_error(ph.LocationError, run_action)
            return
        if keep and not view(model.defined).all():
            self.expect_error(ph.UnwrittenError, run_action)
            return
        self.run_step(failure, run_action)
        if self.spy.failed_event:
            model.adopt_state(self.locations_by_name)
            return
        self.expect_transfers(
            model.predict_fetch(location) if keep else model.predict_open(location, view)
        )
        assert not keep or np.array_equal(entered[0], view(model.values))
        model.exports += [(location, array, view) for array in kept]
        self.counts["escaped"] += len(kept)
        if keep or not raises:
            model.apply_write(location, view, values)
            return
        if model.exports or (array_use == "bound" and location is not HOST):
            model.current = {location}  # the array could still write when the block ended
        model.adopt_state(self.locations_by_name, location, view)

    @rule(
        shape=SHAPES,
        view_index=VIEW_INDICES,
        copy=st.booleans(),
        location_index=LOCATION_INDICES,
        failure=FAILURES,
    )
    def export_view(self, shape, view_index, copy, location_index, failure):
        (model, view), location = (
            self.get_view(shape, view_index),
            self.get_location(location_index),
        )
        if not view(model.defined).all() or not location.dlpack_device:
            return
        export = Export(view(model.tensor), location, copy or None)
        array = self.run_step(failure, lambda: location.from_dlpack(export))
        if not self.check_fetch(model, location):
            return
        assert np.array_equal(read_values(location, array), view(model.values))
        backwards = min(view(model.values).strides) < 0
        if copy or backwards or model.lease_location not in (None, location):
            write_values(location, array, -1)  # which the Tensor must not see
        else:
            model.exports.append((location, array, view))
            self.counts["exported"] += 1

    @precondition(lambda self: any(model.exports for model in self.models))
    @rule(number=st.integers(0, 3), release=st.booleans())
    def write_through_export(self, number, release):
        exports = [(model, i) for model in self.models for i in range(len(model.exports))]
        model, index = exports[number % len(exports)]
        location, array, view = model.exports.pop(index) if release else model.exports[index]
        view(model.values)[...] = values = self.make_values(array.shape)
        write_values(location, array, values)

    @rule(slot=SLOTS, location_index=LOCATION_INDICES, failure=FAILURES)
    def drop_buffer(self, slot, location_index, failure):
        model, location = self.models[slot], self.get_location(location_index)
        last = model.current == {location} and model.defined.any()
        if model.lease_location is location or (last and location is HOST):
            self.expect_error(ph.LocationError, lambda: model.tensor.drop(location.name))
            return
        self.run_step(failure, lambda: model.tensor.drop(location.name))
        if not self.spy.failed_event:
            self.expect_transfers(model.predict_fetch(HOST) if last else [])
            model.current.discard(location)

    @invariant()
    def check_models(self):
        self.spy.start_step(None)
        for model in self.models:
            model.end_step()
            model.check_tensor(self.locations_by_name)
        self.expect_transfers([])


class Export:
    """Offers a Tensor through DLPack at one location, whatever the consumer asks for."""

    def __init__(self, tensor, location, copy):
        self.tensor, self.device, self.copy = tensor, location.dlpack_device, copy

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**{**options, "dl_device": self.device, "copy": self.copy})

    def __dlpack_device__(self):
        return self.device


def drive(memory, examples, seed=0, shrink=True):
    """Run the machine on a registered `memory`. Returns how often each rare event happened."""
    counts = Counter()
    phases = [hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if shrink else [])]
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=40,
        phases=phases,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(
        hypothesis.seed(seed)(lambda: TensorMachine(memory, counts)), settings=settings
    )
    return counts
