"""docs/plugins.md and examples/backend, followed as a plugin's author would."""

import re
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TEMPLATE = ROOT / "examples/backend"
GUIDE = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")

WHO_RUNS = """
import sys, phloem as ph
if sys.argv[1:]:
    run = ph.use(*sys.argv[1:])(ph.sigmoid)
else:
    run = ph.sigmoid
with ph.trace() as log:
    assert run([0.0]) == 0.5
print(log.calls[0].backend, end="")
"""


def list_code_blocks(language, before=""):
    return re.findall(rf"^{before}```{language}\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)


def rename_package(name, directory, *changes):
    """Another author's package, which keeps only the template's first backend."""
    package = directory / name / "src" / f"phloem_{name}"
    package.mkdir(parents=True)
    code = (TEMPLATE / "src/phloem_example/__init__.py").read_text().replace("example", name)
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    (package / "__init__.py").write_text(code)
    (directory / name / "pyproject.toml").write_text(
        list_code_blocks("toml")[0].replace("example", name)
    )
    return directory / name


def who_runs(environment, *names, **variables):
    return environment.run("python", "-c", WHO_RUNS, *names, **variables)


@pytest.fixture
def environment(new_environment, sources, run, tmp_path):
    """Core, no backend of ours, and the template's wheel."""
    template = shutil.copytree(TEMPLATE, tmp_path / "template")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", template)
    shutil.rmtree(template / "src")
    environment = new_environment()
    environment.install("./core[check]", *tmp_path.glob("phloem_example-*.whl"), cwd=sources)
    return environment


def test_the_guide_shows_the_template():
    shown = dict(list_code_blocks("python", before=r"`(src/\S+)`:\n\n"))
    files = TEMPLATE.glob("src/*/*.py")
    assert shown == {file.relative_to(TEMPLATE).as_posix(): file.read_text() for file in files}
    assert "".join(list_code_blocks("toml")) == (TEMPLATE / "pyproject.toml").read_text()
    assert shown["src/phloem_example/__init__.py"].count("\n") < 30
    assert not re.search(r"phloem\S*\._|import _", "".join(list_code_blocks("python")))


def test_the_template_does_what_the_guide_says(environment, sources, tmp_path):
    assert "  example 0.1.0: host\n" in environment.run("phloem", "info")
    assert who_runs(environment) == "example"
    for backend in ("example", "toy"):
        assert " 0 failed, 0 declined" in environment.run("phloem", "check", backend)

    environment.install("./plugins/native", "pytest", cwd=sources)
    (tmp_path / "guide.txt").write_text("\n".join(list_code_blocks("pycon")))
    assert "Test passed" in environment.run("python", "-m", "doctest", "-v", "guide.txt")
    assert "skipped" not in environment.run("pytest", cwd=tmp_path / "template")


def test_third_parties_coexist_and_a_broken_one_harms_neither(environment, tmp_path):
    environment.install(
        rename_package("rival", tmp_path, ("priority=20", "priority=30")),
        rename_package("broken", tmp_path, ("import numpy", "import a_missing_driver")),
        rename_package("naive", tmp_path, ("priority=20", "priority=1"), ("-np.abs(x)", "-x"),
                ("np.where(x < 0, small, 1)", "1")),
    )  # fmt: skip
    assert who_runs(environment) == "rival"
    for chosen, other in (("example", "rival"), ("rival", "example")):
        assert who_runs(environment, PHLOEM_BACKEND=chosen) == chosen
        assert who_runs(environment, chosen, PHLOEM_BACKEND=other) == chosen
        environment.run("phloem", "check", chosen, "--small")
    info = environment.run("phloem", "info")
    assert re.search("plugin broken .* was left out: .*a_missing_driver", info)
    assert "FAILED sigmoid" in environment.run("phloem", "check", "naive", "--small", status=1)
