"""The keys that name code or files: their absolute paths, and how the code is imported."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any

from rlops.config.overrides import absolute
from rlops.config.tree import KeyPath, Tree, dotted, leaves, map_leaves, setting
from rlops.errors import ConfigError, did_you_mean, user_traceback


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def split_target(target: str, key: str) -> tuple[str, str]:
    """The module or file, and the name in it."""
    source, _, name = target.strip().rpartition(":")
    if not _is_dotted_name(name) or not (source.endswith(".py") or _is_dotted_name(source)):
        raise ConfigError(f"{key}={target}: write it as pkg.module:Name or path/file.py:Name.")
    return source, name


def require_file(target: str, key: str) -> Path:
    path = absolute(split_target(target, key)[0])
    if not os.path.isfile(path):
        raise ConfigError(f"{key}={target}: there is no file {path}. Set {key} to where the file is.")
    return path


def load_target(target: str, key: str) -> Any:
    """`key` is the setting that named the target, for messages."""
    source, name = split_target(target, key)
    path = require_file(target, key) if source.endswith(".py") else None
    _make_importable(Path.cwd())
    try:
        found: Any = _import_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"{key}={target}: there is no module {error.name}. Install it, run from the folder "
                f"that holds it, or give its file as path/file.py:{name}."
            ) from None
        raise ConfigError(f"{key}={target}: importing it failed.\n{_own_frames(error)}") from None
    for part in name.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise ConfigError(f"{key}={target}: {source} has no {name}. {did_you_mean(part, public)}")
        found = getattr(found, part)
    return found


def _own_frames(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith((__name__, "importlib")):
        frames = frames.tb_next
    return user_traceback(error.with_traceback(frames))


def _make_importable(folder: Path) -> None:
    # Last, so that a user's random.py or gym.py hides nothing that is installed.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    """Under the name that an import statement would use if there is one, so that it runs only once."""
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    _make_importable(path.parent)
    _make_importable(root)
    parts = path.relative_to(root).with_suffix("").parts
    if all(part.isidentifier() for part in parts) and _comes_from(parts[0], root):
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    return _import_under_unique_name(path)


def _comes_from(name: str, folder: Path) -> bool:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    return bool(origin) and Path(str(origin)).resolve() in (
        folder / f"{name}.py",
        folder / name / "__init__.py",
    )


def _import_under_unique_name(path: Path) -> ModuleType:
    name = f"user_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


_TARGETS = ("env.target", "env.model.target", "policy.target", "policies.*.network.target")
_RUNS = ("resume", "policies.*.load")
RUN_ID = re.compile(r"[0-9a-f]{32}")


def _is(path: KeyPath, patterns: tuple[str, ...]) -> bool:
    return any(len(path) == key.count(".") + 1 and fnmatchcase(dotted(path), key) for key in patterns)


def with_absolute_paths(tree: Tree, saved: Tree | None = None) -> Tree:
    """Values that are as in `saved` are left alone: they may be paths on another machine."""
    before = dict(leaves(saved or {}))
    return map_leaves(lambda path, value: value if before.get(path) == value else _located(path, value), tree)


def require_target_files(tree: Tree) -> None:
    for path, value in leaves(tree):
        if _is(path, _TARGETS):
            _located(path, value)


def _located(path: KeyPath, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    key = dotted(path)
    if _is(path, _TARGETS):
        source, name = split_target(value, key)
        return f"{require_file(value, key) if source.endswith('.py') else source}:{name}"
    if _is(path, _RUNS) and not RUN_ID.fullmatch(value):
        if not os.path.exists(absolute(value)):
            raise ConfigError(f"{setting(key, value)} is neither a run folder nor an MLflow run id.")
        return str(absolute(value))
    return str(absolute(value)) if key == "run.dir" else value
