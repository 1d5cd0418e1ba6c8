"""The manual, the examples and the example plugin of the released commit run unchanged."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.test_docs import ROOT, run_page

RELEASE = "b5e0d56"
PAGES = [
    "README.md", "docs/accuracy.md", "docs/backends.md", "docs/dask.md",
    "docs/gradients.md", "docs/opencl.md", "docs/ops.md", "docs/plugins.md",
    "docs/tensors.md",
]  # fmt: skip
pytestmark = pytest.mark.interop  # some pages import PyTorch


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    archive = directory / "release.zip"
    command = ["git", "archive", "--output", archive, RELEASE, "README.md", "docs", "examples"]
    subprocess.run(command, cwd=ROOT, check=True)
    with zipfile.ZipFile(archive) as files:
        files.extractall(directory)
    return directory


def run_python(*arguments, directory, search_path=()):
    paths = [*map(str, search_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_pages_are_all_that_run_without_a_gpu(release):
    pages = [release / "README.md", *release.glob("docs/*.md")]
    with_code = {page for page in pages if "```python" in page.read_text(encoding="utf-8")}
    assert with_code == {release / name for name in (*PAGES, "docs/cuda.md")}


@pytest.mark.parametrize("name", PAGES)
def test_a_released_page_runs(release, name, tmp_path):
    process = run_page(release / name, tmp_path)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["digits.py"], r"accuracy: 9[5-9]"),
        (["convnet.py"], r"accuracy: 9[89]"),
        pytest.param(["gpt2.py", "One, two, three,"], r"three, four", marks=pytest.mark.full),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_released_example_runs(release, arguments, expected):
    assert re.search(expected, run_python(*arguments, directory=release / "examples"))


@pytest.mark.full
def test_the_released_resnet_runs(release, tmp_path):
    import sklearn.datasets

    photo = Path(sklearn.datasets.__file__).parent / "images/flower.jpg"
    assert re.search(
        "daisy|bee", run_python(release / "examples/resnet.py", photo, directory=tmp_path)
    )


def test_the_released_plugin_conforms_and_follows_its_guide(release, tmp_path):
    template = release / "examples/backend"
    project = tomllib.loads((template / "pyproject.toml").read_text())["project"]
    metadata = tmp_path / "phloem_example-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: phloem-example\nVersion: 0.1.0"
    )
    entry_points = [
        f"{name} = {module}" for name, module in project["entry-points"]["phloem"].items()
    ]
    (metadata / "entry_points.txt").write_text("\n".join(["[phloem]", *entry_points]))
    guide = (release / "docs/plugins.md").read_text(encoding="utf-8")
    sessions = re.findall(r"^```pycon\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    (tmp_path / "guide.txt").write_text("\n".join(sessions))

    options = {"directory": tmp_path, "search_path": [tmp_path, template / "src"]}
    assert "Test passed" in run_python("-m", "doctest", "-v", "guide.txt", **options)
    assert "skipped" not in run_python("-m", "pytest", "-q", template / "tests", **options)
