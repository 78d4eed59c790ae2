"""What a run was made with."""

import getpass
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from itertools import islice
from pathlib import Path

from rlops.utils import write_atomically

_PACKAGES = ("rlops", "ray", "torch", "gymnasium", "mlflow")
_HEADER = re.compile(r"^(Name|Version): *(\S+)", re.MULTILINE)


def provenance_tags() -> dict[str, str]:
    """The working folder's git state, the user, and the versions that matter most."""
    tags = {"version.python": platform.python_version(), **_git_tags()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{package}"] = metadata.version(package)
    with suppress(KeyError, OSError):  # A container's user may have no name.
        tags["mlflow.user"] = getpass.getuser()
    return tags


def write_package_versions(path: Path) -> None:
    """Every installed package as `name==version`. Where one came from is left out: a URL can hold a token."""
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        # Parsing all of each file, README included, would hold a job's start up by a quarter of a second.
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        about = {match[1]: match[2] for match in islice(_HEADER.finditer(text), 2)}
        if about.keys() == {"Name", "Version"}:
            versions.setdefault(about["Name"], about["Version"])
    write_atomically(path, "".join(f"{name}=={versions[name]}\n" for name in sorted(versions, key=str.lower)))


def _git_tags() -> dict[str, str]:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        output = subprocess.run(command, capture_output=True, timeout=3, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = output.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    if headers["branch.oid"] == "(initial)":
        return {}
    return {
        "mlflow.source.git.commit": headers["branch.oid"],
        "mlflow.source.git.branch": headers["branch.head"],
        "git.dirty": str(len(lines) > len(headers)).lower(),
    }
