"""Fresh environments, and a copy of the sources to install into them."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
THIRD_PARTY = "numpy pluggy llvmlite mpmath ml_dtypes pyopencl dask[array]"
TOOLS = "pip build hatchling pytest"
PLUGINS = [f"phloem_{path.parent.name}" for path in ROOT.glob("plugins/*/pyproject.toml")]
OUR_NAMES = ("phloem", "phloem_core", *PLUGINS)
SOURCES = "pyproject.toml hatch_build.py README.md LICENSE Makefile constraints.txt .gitignore"


def write_impostor(directory, name, version):
    """An empty wheel under one of our names, such as a stranger could publish."""
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    """All that pip can see: our dependencies, and impostors that break the job if it takes one."""
    directory = tmp_path_factory.mktemp("index")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", directory]
    expected = [*THIRD_PARTY.split(), *TOOLS.split()]
    subprocess.run([*download, "-c", ROOT / "constraints.txt", *expected], check=True)
    for name in OUR_NAMES:
        for version in ("0.1.0", "99"):
            write_impostor(directory, name, version)
    return directory


@pytest.fixture
def run(index, tmp_path):
    """Runs a command outside the checkout, with an empty pip cache, and returns its output."""
    excluded_prefixes = ("PIP_", "PYTHON", "PHLOEM_", "GIT_", "MAKE", "VENV")
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    }
    variables |= {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": index.as_uri(),
        "PIP_CACHE_DIR": str(tmp_path / "cache"),
        "GIT_CONFIG_GLOBAL": os.devnull,
    }

    def run(*command, cwd=tmp_path, status=0, **more):
        process = subprocess.run(
            command, cwd=cwd, env=variables | more, capture_output=True, text=True
        )
        assert process.returncode == status, process.stdout + process.stderr
        return process.stdout

    return run


@pytest.fixture
def sources(tmp_path):
    directory = tmp_path / "our sources"  # the space must survive every URL
    for part in ("core", "plugins"):
        shutil.copytree(ROOT / part, directory / part, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES.split():
        shutil.copy(ROOT / name, directory)
    return directory


class Environment:
    """A virtual environment with the pip that Python ships."""

    def __init__(self, directory, run):
        venv.create(directory, with_pip=True, symlinks=True)
        self.directory, self._run = directory, run

    def run(self, program, *arguments, **where):
        return self._run(self.directory / "bin" / program, *arguments, **where)

    def install(self, *requirements, **where):
        return self.run("pip", "install", "--no-compile", *requirements, **where)

    def run_main_job(self):
        """The backends that ran the job, and the distributions that are installed."""
        actual = json.loads(self.run("python", "-I", Path(__file__).with_name("main_job.py")))
        assert Path(actual["module"]).is_relative_to(self.directory)
        return actual["backends"], set(actual["distributions"]) - {"pip", "setuptools"}


@pytest.fixture
def new_environment(run, tmp_path):
    directory = tmp_path / "environment"

    def new_environment():
        shutil.rmtree(directory, ignore_errors=True)
        return Environment(directory, run)

    yield new_environment
    shutil.rmtree(directory, ignore_errors=True)  # each is a few hundred megabytes
