"""Which parts `pip install .` brings on each platform."""

import tomllib
from pathlib import Path

import pytest
from packaging import tags
from packaging.requirements import Requirement

from hatch_build import PartsHook

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("system", "machine", "tag", "has_simd"),
    [
        ("linux", "x86_64", "manylinux_2_28_x86_64", True),
        ("linux", "aarch64", "manylinux_2_28_aarch64", True),
        ("darwin", "arm64", "macosx_14_0_arm64", True),
        ("win32", "AMD64", "win_amd64", True),
        ("darwin", "x86_64", "macosx_14_0_x86_64", False),
        ("linux", "x86_64", "musllinux_1_2_x86_64", False),
        ("linux", "riscv64", "manylinux_2_39_riscv64", False),
        ("win32", "ARM64", "win_arm64", False),
    ],
)
def test_simd_comes_only_where_llvmlite_has_a_wheel(monkeypatch, system, machine, tag, has_simd):
    monkeypatch.setattr(tags, "platform_tags", lambda: [tag])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    config = project["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]
    build_data = {"dependencies": []}
    PartsHook(str(ROOT), config, None, None, "", "wheel").initialize("standard", build_data)
    environment = {"sys_platform": system, "platform_machine": machine, "extra": ""}
    installed = {
        requirement.name
        for requirement in map(Requirement, build_data["dependencies"])
        if requirement.marker is None or requirement.marker.evaluate(environment)
    }
    assert installed == {"phloem-core", "phloem-native", *["phloem-simd"] * has_simd}
