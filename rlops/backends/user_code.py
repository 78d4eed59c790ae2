"""Which local files a job needs, and what its targets are called once those are on the cluster.

The working folder keeps its layout, so relative paths mean on every node what they meant here.
"""

import importlib.util
import os
import site
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from rlops.config.overrides import absolute
from rlops.config.targets import split_target
from rlops.config.yaml_files import CONF_DIR
from rlops.errors import ConfigError
from rlops.runs.folder import RUNS_ROOT

_PACKAGE = Path(__file__).resolve().parents[1]
MAX_FILES = 20_000


class Code:
    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self.files: dict[str, Path] = {}
        """By their path in the job's working folder."""
        self.sources: list[Path] = []
        self._exclude = exclude
        self._places: dict[Path, PurePosixPath] = {}
        self._cwd = Path.cwd().resolve()
        for pattern in include:
            self._include(pattern)

    def with_rlops(self) -> dict[str, Path]:
        """rlops goes too, so that the job runs the launcher's version whatever the nodes have."""
        own = {f"rlops/{file.relative_to(_PACKAGE).as_posix()}": file for file in _PACKAGE.rglob("*.py")}
        conf = {
            f"rlops/conf/{file.relative_to(CONF_DIR).as_posix()}": file for file in CONF_DIR.rglob("*.yaml")
        }
        return self.files | own | conf

    def add_target(self, target: str, key: str) -> str:
        """Take the code that `target` needs, and return the target as the nodes know it."""
        source, name = split_target(target, key)
        if not source.endswith(".py"):
            self.add_module(source)
            return target
        file = absolute(source)
        if not file.is_file():
            raise ConfigError(f"{key}={target}: there is no file {file}. Set {key} to where the file is.")
        root = self._cwd if file.is_relative_to(self._cwd) else _top_folder(file)
        place = self._add_folder(root) / file.relative_to(root).as_posix()
        self.files[str(place)] = file
        return f"./{place}:{name}"

    def add_module(self, module: str) -> None:
        """An installed module is left to the image or cluster.pip."""
        top = module.partition(".")[0]
        if top == "rlops":
            return
        if (self._cwd / f"{top}.py").is_file() or (self._cwd / top / "__init__.py").is_file():
            self._add_folder(self._cwd)
            return
        for path in _locations(top) or [self._cwd / top]:
            if path.exists() and not _is_installed(path):
                self._add_top_level(path.resolve())

    def add_run(self, folder: Path, files: Sequence[Path]) -> str:
        """Take `files` of a run folder, and return the folder's path on the nodes."""
        place = self._places.setdefault(folder, PurePosixPath(f"_uploads/{len(self._places)}"))
        self.files |= {str(place / file.relative_to(folder).as_posix()): file for file in files}
        self.sources.append(folder)
        return f"./{place}"

    def _add_top_level(self, path: Path) -> None:
        if path.parent == self._cwd:
            self._add_folder(self._cwd)
        elif path.is_dir():
            self._add_folder(path, PurePosixPath(path.name))
        else:
            self.files[path.name] = path
            self.sources.append(path)

    def _add_folder(self, folder: Path, place: PurePosixPath | None = None) -> PurePosixPath:
        if folder not in self._places:
            elsewhere = PurePosixPath(f"_uploads/{len(self._places)}/{folder.name}")
            self._places[folder] = place or (PurePosixPath() if folder == self._cwd else elsewhere)
            self.sources.append(folder)
            for name in _project_files(folder, self._exclude):
                self.files[str(self._places[folder] / name)] = folder / name
        return self._places[folder]

    def _include(self, pattern: str) -> None:
        relative = os.path.relpath(os.path.expanduser(pattern), self._cwd)
        matches = (
            [] if relative.startswith("..") else list(self._cwd.glob(relative if relative != "." else "*"))
        )
        if not matches:
            raise ConfigError(f"cluster.include has {pattern}, which matches nothing under {self._cwd}.")
        for match in matches:
            files = [match / name for name in _walk(match, self._exclude)] if match.is_dir() else [match]
            self.files |= {file.relative_to(self._cwd).as_posix(): file for file in files}
        self.sources.append(Path(pattern))


def _top_folder(file: Path) -> Path:
    """The file's folder, or the outermost package that holds it."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder


def _locations(top: str) -> list[Path]:
    """The folders of a top-level package, or the file of a module, without importing it."""
    if not (spec := importlib.util.find_spec(top)):
        return []
    files = [spec.origin] if spec.has_location and spec.origin else []
    return [Path(each) for each in spec.submodule_search_locations or files]


def _is_installed(path: Path) -> bool:
    homes = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(path.resolve().is_relative_to(Path(home).resolve()) for home in homes)


def _project_files(folder: Path, exclude: Sequence[str]) -> list[str]:
    """Without hidden files, virtual environments, runs, and what git ignores."""
    ignored = _git_ignored(folder)
    return list(_walk(folder, exclude, frozenset({*ignored, RUNS_ROOT.name})))


def _git_ignored(folder: Path) -> list[str]:
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listed = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [os.fsdecode(name).rstrip("/") for name in listed.split(b"\0") if name]


def _walk(folder: Path, exclude: Sequence[str], skip: frozenset[str] = frozenset()) -> Iterator[str]:
    def wanted(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        excluded = any(fnmatch(text, each.rstrip("/")) for each in exclude for text in (name, path.name))
        return not (excluded or name in skip or path.name.startswith(".") or path.name == "__pycache__")

    count = 0
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = [name for name in folders if wanted(here / name) and _holds_code(here / name)]
        for path in filter(wanted, (here / name for name in files)):
            if (count := count + 1) > MAX_FILES:
                raise ConfigError(
                    f"{folder} has more than {MAX_FILES:,} files to upload. "
                    "Launch from your project's own folder, or leave some out with cluster.exclude."
                )
            if path.is_file():
                yield path.relative_to(folder).as_posix()


def _holds_code(folder: Path) -> bool:
    loops = folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())
    environment = os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")
    run = os.path.exists(folder / "plan.txt") and os.path.exists(folder / "config.yaml")
    return not (loops or environment or run)
