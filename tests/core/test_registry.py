"""Finding plugins through entry points, and keeping their faults from the rest."""

import re
import signal
from contextlib import suppress
from functools import partial

import pytest

import phloem as ph
from phloem._backends import registry
from phloem._tools.cli import main
from phloem.plugin import SETUP_LOCK, registered

from .injection import interrupt_every_step
from .toys import Plugin, ToyBackend, ToyMemory

SOURCE = """
from phloem.plugin import Backend, hookimpl
import phloem as ph
PHLOEM_API_VERSION = {version}

@hookimpl
def {hook}():
    backend = Backend({name!r}, priority=999, version="7.1")
    backend.kernel(ph.relu, ["float64"])(lambda x, out: out.fill(42))
    return [backend]
"""


def make_source(name, version=1, hook="phloem_backends"):
    return SOURCE.format(name=name, version=version, hook=hook)


FAULTS = {
    "broken": ("import a_missing_driver", "ModuleNotFoundError: .*a_missing_driver"),
    "quits": ("raise SystemExit(3)", "SystemExit: 3"),
    "garbled": ("def", "SyntaxError"),
    "future": (make_source("future", 2), "PHLOEM_API_VERSION is 2, but this phloem has 1: install"),
    "unversioned": ("", "PHLOEM_API_VERSION is None"),
    "a_duplicate": (make_source("native"), "repeats the backend name 'native'"),
    "misspelt": (make_source("misspelt", hook="phloem_backend"), "unknown hook 'phloem_backend'"),
    "eager": ("import phloem; phloem.relu([1.0])", "may not call ops while it is being loaded"),
}


def install_plugin(directory, name, text, entry_points=None):
    (directory / f"{name}.py").write_text(text)
    metadata = directory / f"{name}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(entry_points or f"[phloem]\n{name} = {name}\n")


@pytest.fixture
def plugins(tmp_path):
    install_plugin(tmp_path, "good", make_source("good"))
    install_plugin(tmp_path, "corrupt", "", "[phloem]\nthis is no entry point\n")
    for name, (text, _) in FAULTS.items():
        install_plugin(tmp_path, name, text)


def test_info_reports_each_fault_and_the_rest(plugins, python, tmp_path):
    report = python("phloem", "info", PYTHONPATH=str(tmp_path))  # so the directory is seen twice
    for name, (_, reason) in FAULTS.items():
        assert len(re.findall(rf"plugin {name} \({name}\) was left out: .*{reason}", report)) == 1
    assert "plugin good" not in report
    assert "  good 7.1: host\n" in report
    assert re.search(r"^op +good .*native", report, re.MULTILINE)
    assert re.search(r"^relu +f64 .*f16 bf16 f32 f64$", report, re.MULTILINE)
    assert re.search(r"^tanh +- ", report, re.MULTILINE)


def test_faulty_plugins_break_nothing_else(plugins, python):
    program = """
        import phloem as ph
        print(ph.relu([1.0]), ph.neg([1.0]), ph.use("native")(ph.relu)([1.0]))
        ph.use("future")
    """
    output = python(program, status=1)
    assert output.startswith("[42.] [-1.] [1.]\n")
    assert re.search("(?s)no backend called 'future'.*plugin future .*VERSION is 2", output)


def test_importing_is_light_and_discovers_nothing(plugins, python):
    program = """
        import sys, phloem as ph
        print(*{"good", "phloem_native", "phloem.conformance", "ml_dtypes"} & sys.modules.keys())
        ph.use("native")(ph.relu)([1.0])
        print(*{"good", "torch", "cupy", "llvmlite", "mpmath", "scipy"} & sys.modules.keys())
    """
    assert python(program) == "\ngood\n"


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (Plugin(ToyBackend("fine"), ToyBackend("fine")), "repeats the backend name 'fine'"),
        (Plugin(ToyBackend("fine"), ToyBackend("auto")), "'auto' cannot name"),
        (Plugin(ToyBackend("fine"), ToyBackend("A b")), "'A b' cannot name"),
        (Plugin(ToyBackend("fine"), "native"), "not a Backend"),
        (Plugin(ToyBackend("fine", priority="high")), "not a number"),
        (Plugin(ToyBackend("fine"), memories=[ToyMemory()] * 2), "repeats the memory name"),
        (Plugin(ToyBackend("fine"), ops=[ph.relu]), "repeats the op name"),
    ],
)
def test_a_faulty_plugin_adds_nothing(plugin, reason):
    with pytest.raises(ph.BackendError, match=reason), registered(plugin):
        pass
    assert "fine" not in ph.backends()


def test_info_says_why_a_backend_is_unavailable(capsys, monkeypatch):
    monkeypatch.setenv("PHLOEM_BACKEND", "lost")
    with registered(Plugin(ToyBackend("lost", memory="nowhere", version="2"))):
        assert main(["info"]) == 0
        assert not ph.backends()["lost"].available
    report = capsys.readouterr().out
    assert "lost 2: unavailable: no plugin provides its memory, 'nowhere'" in report
    assert "Selection: PHLOEM_BACKEND=lost: backend 'lost' is unavailable" in report


def test_check_refuses_an_unknown_backend(capsys):
    assert main(["check", "natvie"]) == 2
    assert "no backend called 'natvie'" in capsys.readouterr().err


def test_without_the_optional_packages(python):
    program = """
        import sys
        sys.modules.update(ml_dtypes=None, mpmath=None, torch=None)
        import phloem as ph, phloem._tools.cli as cli
        print(ph.use("native")(ph.relu)((1.0,)), cli.main(["info"]), cli.main(["check", "native"]))
        ph.zeros(1, "bfloat16")
    """
    output = python(program, status=1)
    assert "[1.] 0 2\n" in output
    assert "check needs mpmath: pip install" in output
    assert output.endswith("DTypeError: bfloat16 needs ml_dtypes: pip install ml_dtypes\n")


class FlakyBackend(ToyBackend):
    """Its probe calls each of `failures` in turn, and then succeeds."""

    def __init__(self, *failures):
        super().__init__("flaky", priority=999)
        self.failures, self.probe_count = list(failures), 0

    def probe(self):
        self.probe_count += 1
        if self.failures:
            self.failures.pop(0)()


def raise_signal():
    signal.raise_signal(signal.SIGTERM)


def swallow_signal():
    with suppress(BaseException):
        raise_signal()


def convert_signal():
    try:
        raise_signal()
    except BaseException:
        raise ph.BackendError("the driver is missing") from None


def raise_error(error_type):
    raise error_type("injected")


def get_running_backend():
    with ph.trace() as log:
        ph.relu([1.0])
    return log.calls[0].backend


@pytest.mark.parametrize("error_type", [TimeoutError, SystemExit, ph.BackendError])
@pytest.mark.parametrize("failure", [raise_signal, swallow_signal, convert_signal])
def test_a_signal_handlers_exception_in_a_probe_propagates(failure, error_type):
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: raise_error(error_type))
    try:
        with registered(Plugin(FlakyBackend(failure))):
            with pytest.raises(error_type, match="injected"):
                get_running_backend()
            assert get_running_backend() == "flaky"
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_a_probe_that_fails_unexpectedly_is_repeated_by_the_next_call():
    with registered(Plugin(FlakyBackend(partial(raise_error, OSError)))):
        assert get_running_backend() != "flaky"
        assert get_running_backend() == "flaky"


@pytest.mark.parametrize(("error_type", "probe_count"), [(OSError, 4), (ph.BackendError, 1)])
def test_a_probe_that_keeps_failing_is_repeated_only_for_its_name(error_type, probe_count):
    backend = FlakyBackend(*[partial(raise_error, error_type)] * probe_count)
    with registered(Plugin(backend)):
        assert "flaky" not in [get_running_backend() for _ in range(8)]
        assert backend.probe_count == probe_count
        with ph.use("flaky"):
            assert get_running_backend() == "flaky"


@pytest.mark.parametrize("error_type", ["TimeoutError", "SystemExit"])
def test_a_signal_handlers_exception_while_a_plugin_loads_propagates(python, tmp_path, error_type):
    prelude = "import signal\nsignal.raise_signal(signal.SIGTERM)\n"
    install_plugin(tmp_path, "good", prelude + make_source("good"))
    program = f"""
        import signal, phloem as ph

        def raise_once(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            raise {error_type}

        signal.signal(signal.SIGTERM, raise_once)
        try:
            ph.relu([1.0])
        except {error_type}:
            print(ph.relu([1.0]), signal.getsignal(signal.SIGTERM).name)
    """
    assert python(program) == "[42.] SIG_IGN\n"


def test_an_exception_at_each_step_of_discovery(monkeypatch):
    def prepare_trial():
        plugin = Plugin(ToyBackend("best"))
        monkeypatch.setattr(registry, "_installed", None)
        monkeypatch.setattr(registry, "_find_entry_points", lambda: [("best", lambda: plugin)])

        def find_backend():
            return registry.get_installed_registry().get_backend("best")

        def check_backend(_):
            assert find_backend() is plugin.backends[0]
            assert signal.getsignal(signal.SIGINT) is handler
            assert not SETUP_LOCK._is_owned()

        return find_backend, check_backend

    def is_traced(filename):
        return filename.endswith(("registry.py", "signals.py"))

    handler = signal.getsignal(signal.SIGINT)
    assert interrupt_every_step(prepare_trial, is_traced=is_traced, by_opcode=False) > 100
