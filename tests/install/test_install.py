"""The main job runs after each way of installing that docs/install.md gives."""

import shutil
import sys
from importlib import metadata
from urllib.parse import quote

from packaging.requirements import Requirement

MINIMAL = {"phloem-core", "phloem-native", "numpy", "pluggy"}
EVERYTHING = MINIMAL | {"phloem", "phloem-simd", "llvmlite", "mpmath", "ml-dtypes"}
EXTRAS = {
    "cuda12": ("cuda", {"cuda12"}),
    "cuda13": ("cuda", {"cuda13"}),
    "dask": ("dask", set()),
    "opencl": ("opencl", set()),
}


def commit_sources(run, sources):
    git = ("git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--message", "Snapshot")
    return run(*git, "rev-parse", "HEAD").strip()


def test_from_a_checkout(new_environment, sources):
    environment = new_environment()
    environment.install(".", cwd=sources)
    shutil.rmtree(sources)
    assert environment.run_main_job() == (["simd"], EVERYTHING)
    assert "simd" in environment.run("phloem", "info")
    for package in ("phloem", "phloem_native", "phloem_simd"):
        assert list(environment.directory.glob(f"lib/*/site-packages/{package}/py.typed"))


def test_core_and_native_bring_only_numpy_and_pluggy(new_environment, sources):
    environment = new_environment()
    environment.install("./core", "./plugins/native", cwd=sources)
    shutil.rmtree(sources)
    assert environment.run_main_job() == (["native"], MINIMAL)
    assert "native" in environment.run("python", "-m", "phloem", "info")


def test_each_extra_adds_its_plugin_from_the_checkout(sources, run, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sources)
    [wheel] = metadata.distributions(path=list(map(str, tmp_path.glob("phloem-*.whl"))))
    parts = [part for part in map(Requirement, wheel.requires) if "extra" in str(part.marker)]
    assert set(wheel.metadata.get_all("Provides-Extra")) == set(EXTRAS)
    for extra, (plugin, its_extras) in EXTRAS.items():
        [added] = [part for part in parts if part.marker.evaluate({"extra": extra})]
        assert (added.name, added.extras) == (f"phloem-{plugin}", its_extras)
        assert added.url == (sources / "plugins" / plugin).as_uri()


def test_from_wheels(new_environment, sources, run, tmp_path):
    run("make", "wheels", f"PYTHON={sys.executable}", cwd=sources)
    plugins = {f"phloem-{path.parent.name}" for path in sources.glob("plugins/*/pyproject.toml")}
    dist = (sources / "dist").rename(tmp_path / "dist")
    shutil.rmtree(sources)
    environment = new_environment()
    environment.install(*dist.glob("*.whl"))
    backends, distributions = environment.run_main_job()
    assert backends == ["simd"]
    assert distributions >= EVERYTHING | plugins | {"dask", "pyopencl"}


def test_from_a_git_url(new_environment, sources, run):
    commit_sources(run, sources)
    environment = new_environment()
    environment.install(f"git+{sources.as_uri()}")
    assert environment.run_main_job() == (["simd"], EVERYTHING)


def test_from_a_pinned_commit_twice(new_environment, sources, run):
    # pip looks in its cache only if it is told the name, and then older pip insists on a host.
    requirement = (
        f"phloem @ git+file://localhost{quote(str(sources))}@{commit_sources(run, sources)}"
    )
    (sources / "core/src/phloem/__init__.py").write_text("raise ImportError('a later commit')")
    commit_sources(run, sources)
    for cached in (False, True):
        environment = new_environment()
        output = environment.install(requirement)
        assert ("Using cached phloem-" in output) == cached
        assert environment.run_main_job() == (["simd"], EVERYTHING)
