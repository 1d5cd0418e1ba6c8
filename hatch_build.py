"""Makes the `phloem` wheel depend on its parts, taken from wherever `phloem` itself came from."""

import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags

PIP_SCRATCH = ("pip-req-build-", "pip-install-", "pip-wheel-", "pip-download-")


class PartsHook(BuildHookInterface):
    """Adds one requirement for each of the `parts` in pyproject.toml."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for part in self.config["parts"]:
            if part.get("needs-glibc") and self.is_for_musl(part["directory"]):
                continue
            marker = f"extra == '{part['extra']}'" if "extra" in part else part.get("marker")
            build_data["dependencies"].append(
                f"{part['requirement']} {self.get_source(part['directory'])}"
                + (f" ; {marker}" if marker else "")
            )

    def is_for_musl(self, directory: str) -> bool:
        """Whether this wheel is for this machine alone, which has musl. No marker says so."""
        is_local = (Path(self.root) / directory).is_dir()
        return is_local and any(tag.startswith("musllinux") for tag in tags.platform_tags())

    def get_source(self, directory: str) -> str:
        """What follows the name in the requirement for the distribution in `directory`."""
        root = Path(self.root)
        if not (root / directory).is_dir():  # an sdist: its wheel travels, so it can hold no path
            return f"=={self.metadata.version}"
        if is_pip_clone(root):  # pip deletes the clone, but may cache this wheel
            return f"@ {get_commit_url(root)}#subdirectory={directory}"
        return f"@ {(root / directory).as_uri()}"


def is_pip_clone(root: Path) -> bool:
    """Whether `root` is the temporary clone that pip makes of a `git+` URL."""
    in_scratch = root.name.startswith(PIP_SCRATCH) or root.parent.name.startswith(PIP_SCRATCH)
    return in_scratch and (root / ".git").exists()


def get_commit_url(root: Path) -> str:
    """The URL that `root` was cloned from, at its commit, in a form fit for a requirement."""
    origin = urlsplit(run_git(root, "config", "remote.origin.url"))
    host = origin.netloc or "localhost"  # older pip refuses a requirement with no host
    path = quote(origin.path, safe="/%")
    return f"git+{origin.scheme}://{host}{path}@{run_git(root, 'rev-parse', 'HEAD')}"


def run_git(root: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()
