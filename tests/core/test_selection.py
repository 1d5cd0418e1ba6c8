"""Which backends a call may use: the variable, `set_backend` and `use`."""

import asyncio
import threading

import numpy as np
import pytest

import phloem as ph
from phloem._backends.selection import SCOPE
from phloem.plugin import registered

from .injection import interrupt_every_step, is_core_file
from .toys import Plugin, ToyBackend, get_chosen_backend

pytestmark = pytest.mark.usefixtures("toy")
X = np.ones(3, np.float32)


class UnavailableBackend(ToyBackend):
    def probe(self):
        raise ph.BackendError("no driver: install one")


def test_auto_takes_the_highest_priority_that_can():
    with registered(Plugin(ToyBackend("low", priority=900), ToyBackend("high", priority=901))):
        assert get_chosen_backend() == "high"
        assert get_chosen_backend(ph.tanh) not in ("low", "high")


def test_a_list_is_tried_in_order():
    with ph.use("quick", "native"):
        assert (get_chosen_backend(), get_chosen_backend(ph.tanh)) == ("quick", "native")
    with ph.use("native", "quick"):
        assert get_chosen_backend() == "native"


@pytest.mark.parametrize("names", [(" Quick ", "NATIVE"), ("quick, native",), ("quick,,", "auto")])
def test_case_spaces_and_commas_are_ignored(names):
    with ph.use(*names):
        assert get_chosen_backend() == "quick"
        assert ph.tanh([0.0]) == 0


def test_use_beats_set_backend_which_beats_the_variable(monkeypatch):
    monkeypatch.setenv("PHLOEM_BACKEND", " Quick , native")
    assert get_chosen_backend() == "quick"
    ph.set_backend("native")
    assert get_chosen_backend() == "native"
    with ph.use("toy"):
        with ph.use("quick"):
            assert get_chosen_backend() == "quick"
        assert get_chosen_backend() == "toy"
    assert get_chosen_backend() == "native"
    ph.set_backend(None)
    assert get_chosen_backend() == "quick"


@pytest.mark.parametrize("value", ["", " ", "auto", ","])
def test_an_empty_variable_means_auto(monkeypatch, value):
    monkeypatch.setenv("PHLOEM_BACKEND", value)
    with registered(Plugin(ToyBackend("best", priority=999))):
        assert get_chosen_backend() == "best"


def test_all_ops_agree_on_the_variable_until_it_is_read_again(monkeypatch):
    monkeypatch.setenv("PHLOEM_BACKEND", "quick")
    ph.relu(X)
    monkeypatch.setenv("PHLOEM_BACKEND", "native")
    assert get_chosen_backend(ph.neg) == "quick"
    ph.set_backend()
    assert get_chosen_backend(ph.neg) == "native"


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("PHLOEM_BACKEND", "natvie")
    with pytest.raises(ph.ParameterError, match=r"PHLOEM_BACKEND=natvie: .*choose from .*native"):
        ph.relu(X)


def test_set_backend_reaches_calls_that_are_already_cached(python):
    program = """
        import phloem as ph, phloem_native, threading
        runs, kernel = [], phloem_native.Native.prepare
        phloem_native.Native.prepare = lambda *arguments: runs.append(1) or kernel(*arguments)
        ph.relu([1.0]), ph.relu([1.0])
        ph.set_backend("native", "auto")
        thread = threading.Thread(target=ph.relu, args=([1.0],))
        thread.start(), thread.join(), ph.relu([1.0])
        print(len(runs))
    """
    assert python(program, PHLOEM_BACKEND="native") == "2\n"


@pytest.mark.parametrize("choose", [ph.use, ph.set_backend])
def test_bad_names_raise_at_once_and_change_nothing(choose):
    ph.set_backend("native")
    with pytest.raises(ph.ParameterError, match=r"'natvie': choose from auto, .*native"):
        choose("native", "natvie")
    for name in (["native"], 3, ph.relu, X):
        with pytest.raises(ph.DTypeError, match="named by strings"):
            choose(name)
    assert get_chosen_backend() == "native"


def test_an_unavailable_backend_raises_when_named_and_is_skipped_by_auto():
    with registered(Plugin(UnavailableBackend("broken", priority=999))):
        with pytest.raises(ph.BackendError, match="'broken' is unavailable: no driver: install"):
            ph.use("broken", "native")
        assert ph.explain(ph.relu, X).losers["broken"] == "unavailable: no driver: install one"


def test_a_named_backend_that_cannot_run_a_call_raises():
    with ph.use("quick"), pytest.raises(ph.BackendError) as caught:
        ph.tanh(X)
    assert str(caught.value).startswith("tanh: ")
    assert "quick: has no tanh for float32" in str(caught.value)
    assert "ph.use('quick', 'auto')" in str(caught.value)


def test_a_block_ends_with_an_exception():
    before = get_chosen_backend()
    with pytest.raises(KeyError), ph.use("quick"):
        raise KeyError
    assert get_chosen_backend() == before != "quick"


def test_a_generator_ends_its_own_block_and_no_other():
    def hold_block():
        with ph.use("toy"):
            yield

    before, generator = get_chosen_backend(), hold_block()
    next(generator)
    with ph.use("quick"):
        generator.close()
        assert get_chosen_backend() == "quick"
    assert get_chosen_backend() == before


def test_decorators():
    @ph.use("quick")
    def list_backends(depth):
        """A docstring."""
        return [*(list_backends(depth - 1) if depth else []), get_chosen_backend()]

    @ph.use("quick")
    async def choose_async():
        await asyncio.sleep(0)
        return get_chosen_backend()

    assert list_backends(1) == ["quick", "quick"]
    assert list_backends.__doc__ == "A docstring."
    assert asyncio.run(choose_async()) == "quick" != get_chosen_backend()
    with pytest.raises(ph.DTypeError, match="generator"):
        ph.use("quick")(lambda: (yield))


def test_threads_keep_their_own_blocks():
    barrier, seen = threading.Barrier(2, timeout=60), {}

    def use_backend(name):
        with registered(Plugin(ToyBackend(name))), ph.use(name):
            barrier.wait()
            seen[name] = get_chosen_backend()
            barrier.wait()

    threads = [threading.Thread(target=use_backend, args=(name,)) for name in "ab"]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert seen == {"a": "a", "b": "b"}


def test_tasks_keep_their_own_blocks():
    async def use_backend(name):
        with ph.use(name):
            await asyncio.sleep(0)
            first = get_chosen_backend()
            await asyncio.sleep(0)
            return first, get_chosen_backend()

    async def run_tasks():
        return await asyncio.gather(use_backend("quick"), use_backend("native"))

    assert asyncio.run(run_tasks()) == [("quick", "quick"), ("native", "native")]


def run_empty_block(make_manager):
    with make_manager():
        pass


@pytest.mark.parametrize(
    "make_manager",
    [
        lambda: ph.use("quick"),
        ph.trace,
        lambda: registered(Plugin(ToyBackend("best", priority=99))),
    ],
    ids=["use", "trace", "registered"],
)
def test_an_exception_at_each_step_of_a_block_leaves_the_outer_settings(make_manager):
    def check_settings(_):
        assert SCOPE.get() is outer_scope

    def prepare_trial():
        return lambda: run_empty_block(make_manager), check_settings

    def is_traced(filename):
        return is_core_file(filename) and not filename.endswith("registry.py")

    outer_scope = SCOPE.get()
    assert interrupt_every_step(prepare_trial, is_traced=is_traced) > 50


def test_an_interrupted_inner_entry_leaves_the_outer_entry_of_the_same_block():
    def check_settings(_):
        assert SCOPE.get() is outer_scope

    with (block := ph.use("quick")):
        outer_scope = SCOPE.get()
        assert hasattr(block, "__exit__")
        trial = (lambda: run_empty_block(lambda: block)), check_settings
        assert interrupt_every_step(lambda: trial) > 50


def test_a_task_that_outlives_a_trace_stops_logging(toy):
    async def call_ops():
        for _ in range(3):
            ph.neg(X)
            ph.tensor(X, location="toy:0")

    async def start_task_in_trace():
        with ph.use("quick"), ph.trace() as log:
            ph.relu(X)
            task = asyncio.create_task(call_ops())
        await task
        return log

    log = asyncio.run(start_task_in_trace())
    assert ([call.op for call in log.calls], log.transfers) == (["relu"], [])
    assert toy.quick.hit_count  # shortcuts are back in use


def test_trace_and_registered_decorate_functions():
    @ph.trace()
    @registered(Plugin(ToyBackend("best", priority=999)))
    def get_inner_backend():
        return get_chosen_backend()

    assert get_inner_backend() == get_inner_backend() == "best" != get_chosen_backend()
