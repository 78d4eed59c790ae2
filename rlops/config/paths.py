"""Make the config's paths absolute, so that they mean the same in every process."""

import os
import re
from fnmatch import fnmatchcase
from typing import Any

from rlops.config.overrides import absolute
from rlops.config.targets import require_file, split_target
from rlops.config.tree import KeyPath, Tree, dotted, leaves, map_leaves, setting
from rlops.errors import Refusal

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
            raise Refusal(f"{setting(key, value)} is neither a run folder nor an MLflow run id.")
        return str(absolute(value))
    return str(absolute(value)) if key == "run.dir" else value
