"""Config as plain nested dicts and lists, and the limits on its size."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from rlops.config.secrets import redact
from rlops.errors import ConfigError

Tree = dict[str, Any]
KeyPath = tuple[Any, ...]

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 20


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def as_text(value: Any) -> str:
    return (
        str(value) if isinstance(value, str | bytes) else json.dumps(value, ensure_ascii=False, default=str)
    )


def setting(key: str, value: Any) -> str:
    """`key=value` for a message: short, and with no secret."""
    text = as_text(redact({key: value})[key])
    return f"{key}={text if len(text) <= 200 else text[:200] + '...'}"


def escape_interpolations(text: str) -> str:
    """`text` as OmegaConf must be given it, if its `${` are to stay text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def escaped(data: Any) -> Any:
    """Returns `data` with `escape_interpolations` applied to all of its text."""
    return map_leaves(lambda _, leaf: escape_interpolations(leaf) if type(leaf) is str else leaf, data)


def lookup(tree: Any, key: str) -> Any:
    """The value at a dotted key; None when there is none."""
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def leaves(data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that is not a dict or a list, with the keys and indices that lead to it."""
    if isinstance(data, dict | list | tuple):
        for name, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from leaves(value, (*path, name))
    else:
        yield path, data


def map_leaves(change: Callable[[KeyPath, Any], Any], data: Any, path: KeyPath = ()) -> Any:
    if isinstance(data, dict):
        return {name: map_leaves(change, value, (*path, name)) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_leaves(change, value, (*path, index)) for index, value in enumerate(data)]
    return change(path, data)


def merged(base: Any, changes: Any) -> Any:
    """Dicts merge key by key; anything else, and an empty dict, replaces what was there."""
    if not (isinstance(base, dict) and isinstance(changes, dict) and changes):
        return changes
    return base | {name: merged(base.get(name), value) for name, value in changes.items()}


def difference(tree: Tree, base: Tree) -> Tree:
    """What must be merged into `base` to get the values of `tree`."""
    changes = {}
    for name, value in tree.items():
        if name not in base or value != base[name]:
            nested = isinstance(value, dict) and isinstance(base.get(name), dict)
            changes[name] = difference(value, base[name]) if nested else value
    return changes


def require_modest(data: Any, source: str) -> None:
    """Refuse data beyond the limits. This also ends on YAML aliases that loop or multiply."""
    pending, characters = [(data, 0)], 0
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise too_deep(source)
        if isinstance(value, str) and (characters := characters + len(value)) > MAX_BYTES:
            break
        if isinstance(value, dict | list):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    raise too_large(source)


def too_deep(source: str) -> ConfigError:
    return ConfigError(
        f"{source} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it."
    )


def too_large(source: str) -> ConfigError:
    return ConfigError(
        f"{source} is too large: the limit is {MAX_BYTES:,} bytes and {MAX_VALUES:,} values. "
        "Keep data in a file of its own, and pass its path to the env."
    )
