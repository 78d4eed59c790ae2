"""Refuses `${...}` references that multiply, before OmegaConf spends minutes following them."""

import re
from typing import Any

from rlops.config.tree import MAX_BYTES, MAX_VALUES, KeyPath, Tree, dotted
from rlops.errors import ConfigError

MAX_REFERENCES = 10_000

# The key of a reference, or of a resolver that reads one, as far as it is spelled out.
_REFERENCE = re.compile(
    r"""\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*["']?)?(\.*)([^\s${}:,"']*)(\$?)"""
)
_Size = tuple[int, int, int]
"""References followed, values, and characters."""


def require_modest_expansion(config: Tree) -> None:
    """OmegaConf follows a reference again for each use, so this counts them that way, but only once each."""
    sizes: dict[KeyPath, _Size] = {}

    def size_of(path: KeyPath, value: Any) -> _Size:
        if path not in sizes:
            # What a loop finds here. OmegaConf reports those.
            sizes[path] = (0, 0, 0)
            sizes[path] = _within_limits(path, _expanded(path, value))
        return sizes[path]

    def _expanded(path: KeyPath, value: Any) -> _Size:
        if isinstance(value, dict | list):
            parts = [size_of((*path, name), item) for name, item in _entries(value).items()]
            return _total([(0, 1, 0), *parts])
        text = value if isinstance(value, str) else ""
        parts = []
        for match in _REFERENCE.finditer(text):
            candidates = [size_of(*each) for each in _referents(config, path, *match.groups())]
            references, values, characters = map(max, zip((0, 1, 0), *candidates, strict=True))
            parts.append((references + 1, values - 1, characters))
        return _total([(0, 1, len(text)), *parts])

    try:
        size_of((), config)
    except RecursionError:
        raise ConfigError(
            "The config has too long a chain of ${...} references. Refer to the value itself."
        ) from None


def _entries(node: Any) -> dict[Any, Any]:
    return node if isinstance(node, dict) else dict(enumerate(node)) if isinstance(node, list) else {}


def _total(sizes: list[_Size]) -> _Size:
    references, values, characters = map(sum, zip(*sizes, strict=True))
    return references, values, characters


def _referents(config: Tree, at: KeyPath, dots: str, key: str, nested: str) -> list[tuple[KeyPath, Any]]:
    """What a reference at `at` may read. There are several if another reference gives a part of its key."""
    names = re.split(r"[.\[]", key.replace("]", "").removeprefix("["))
    names = names[:-1] if nested else names
    path: KeyPath = ()
    node: Any = config
    for name in map(str, (*(at[: -len(dots)] if dots else ()), *names)):
        if not isinstance(node, dict | list):
            return [(path, node)]
        entries = _entries(node)
        found = name if name in entries or not name.isdecimal() else int(name)
        if found not in entries:
            return []
        path, node = (*path, found), entries[found]
    if nested and isinstance(node, dict | list):
        return [((*path, name), item) for name, item in _entries(node).items()]
    return [(path, node)]


def _within_limits(path: KeyPath, size: _Size) -> _Size:
    references, values, characters = size
    if references > MAX_REFERENCES or (references and (values > MAX_VALUES or characters > MAX_BYTES)):
        raise ConfigError(
            f"{dotted(path) or 'The config'} is too large once its ${{...}} are filled in: the limit is "
            f"{MAX_REFERENCES:,} references, {MAX_VALUES:,} values and {MAX_BYTES:,} bytes. "
            "Keep data in a file of its own, and pass its path to the env."
        )
    return size
