"""Every Python block of the documentation runs. The blocks of a page share one namespace."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NEEDS_A_DEVICE = {ROOT / "docs/cuda.md", ROOT / "docs/opencl.md"}  # tests/opencl runs the latter
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page not in NEEDS_A_DEVICE and BLOCK.search(page.read_text(encoding="utf-8"))
]


def extract_program(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n"))
        program += textwrap.dedent(block[2])
    return program


def run_page(page, directory):
    """In a process of its own, since a page may register a plugin or set the backend."""
    script = directory / f"{page.stem}_page.py"
    script.write_text(extract_program(page), encoding="utf-8")
    command = [sys.executable, "-W", "error", script]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def as_case(page):
    needs_torch = re.search(r"^(import|from) torch\b", extract_program(page), re.MULTILINE)
    return pytest.param(page, id=page.name, marks=[pytest.mark.interop] if needs_torch else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES])
def test_page_runs(page, tmp_path):
    process = run_page(page, tmp_path)
    assert process.returncode == 0, process.stderr


def test_the_readme_has_an_example():
    assert ROOT / "README.md" in PAGES


def test_a_broken_block_fails_at_its_line(tmp_path):
    page = tmp_path / "broken.md"
    page.write_text("```python\nx = 0\n```\n```sh\nls\n```\n- Then:\n  ```python\n  1 / x\n  ```\n")
    process = run_page(page, tmp_path)
    assert process.returncode == 1
    assert "line 9" in process.stderr
    assert "ZeroDivisionError" in process.stderr
