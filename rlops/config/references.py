"""Which of a config's values came from environment variables, and how a saved config names them.

A reference is such a value with `${oc.env:NAME}` in place of each variable's text.
"""

import os
import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from rlops.config.algos import AlgoConfig
from rlops.config.secrets import UNSET_SECRET, matches
from rlops.config.targets import code_targets
from rlops.config.tree import KeyPath, Tree, dotted, escape_interpolations, leaves, lookup, map_leaves
from rlops.errors import ConfigError

# The keys whose values are the user's own, and mean nothing to rlops.
OPEN_KEYS = (
    *("env.kwargs", "env.model.kwargs", "env.wrappers", "policy.kwargs", "policies.*.network.kwargs"),
    *("tasks.pool", "algo.rllib", "cluster.env_vars", "cluster.pip"),
)
# An odd number of backslashes makes it text.
_INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{")
VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")
_DECODED = re.compile(rf"\$\{{oc\.decode:{VARIABLE.pattern}\}}")
_TYPED_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")
# A shorter text could stand in another value by chance.
_SHORTEST_COPY = 6


def find_references(typed: Tree, resolved: Tree, also_open: Collection[str] = ()) -> dict[str, str]:
    """Returns references by dotted key. `typed` is the config before its `${...}` were filled in."""
    texts = {
        path: text for path, text in leaves(typed) if isinstance(text, str) and _INTERPOLATION.search(text)
    }
    named = {path: _set_variables(text) for path, text in texts.items()}
    everywhere = {
        name: text for own in named.values() for name, text in own.items() if len(text) >= _SHORTEST_COPY
    }
    references, code = {}, code_targets(resolved) if texts else {}
    for path, value in leaves(resolved) if any(named.values()) else ():
        source = next((path[:depth] for depth in range(1, len(path) + 1) if path[:depth] in texts), None)
        key = dotted(path)
        if (
            source is None
            or key in code
            or not matches(key, [*OPEN_KEYS, *also_open])
            or _is_kept(key, resolved)
        ):
            continue
        if isinstance(value, str) and VARIABLE.search(
            reference := _reference(value, everywhere | named[source])
        ):
            references[key] = reference
        elif named[source] and value not in (None, "") and not isinstance(value, bool):
            is_whole = source == path and _DECODED.fullmatch(texts[source].replace(" ", ""))
            references[key] = is_whole[0] if is_whole else UNSET_SECRET
    return references


def without_references(tree: Tree) -> Tree:
    """They are found anew whenever a config is built, so no file or command line holds the list."""
    if not isinstance(section := tree.get("secrets"), dict):
        return tree
    return tree | {"secrets": {name: value for name, value in section.items() if name != "references"}}


def own_text_keys(algo: AlgoConfig) -> list[str]:
    """The keys that a user's algorithm has added for text."""
    own = [
        each for each in fields(algo) if algo.target and each.type in (str, str | None, "str", "str | None")
    ]
    return [key for each in own if _is_own_algo_key(key := f"algo.{each.name}")]


def checked_references(saved: Tree, source: str) -> Tree:
    """Returns a saved config that reads a variable only where its value will be stored as a reference again.

    Whoever wrote the file must not get a variable into a tag, a name or a parameter of the reader's runs.
    """
    code = code_targets(saved)

    def checked(path: KeyPath, value: Any) -> Any:
        if not (isinstance(value, str) and _INTERPOLATION.search(value)):
            return value
        key = dotted(path)
        if _INTERPOLATION.search(VARIABLE.sub("x", value)) and not _DECODED.fullmatch(value):
            raise ConfigError(
                f"{source} has a ${{...}} in {key} that rlops does not write, and that could read your "
                "environment variables. Put the value itself there."
            )
        is_open = matches(key, OPEN_KEYS) or (lookup(saved, "algo.target") and _is_own_algo_key(key))
        is_address = key == "tracking.uri" and VARIABLE.fullmatch(value)
        may_read = is_address or (is_open and key not in code and not _is_kept(key, saved))
        return (
            value
            if may_read and all(name in os.environ for name in VARIABLE.findall(value))
            else UNSET_SECRET
        )

    return map_leaves(checked, saved)


def _is_own_algo_key(key: str) -> bool:
    section, _, name = key.partition(".")
    return section == "algo" and name.partition(".")[0] not in {each.name for each in fields(AlgoConfig)}


def _is_kept(key: str, tree: Tree) -> bool:
    keep, mask = (lookup(tree, f"secrets.{name}") for name in ("keep", "mask"))
    keeps, masks = (isinstance(each, list) and matches(key, list(map(str, each))) for each in (keep, mask))
    return keeps and not masks


def _set_variables(text: str) -> dict[str, str]:
    return {name: os.environ[name] for name in _TYPED_VARIABLE.findall(text) if os.environ.get(name)}


def _reference(value: str, variables: dict[str, str]) -> str:
    names = {text: name for name, text in variables.items()}
    if not names:
        return ""
    parts = re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", value)
    # Backslashes before a `${` are doubled, so the text is escaped together with that opening.
    opened = (
        f"{escape_interpolations(text + '${')[:-3]}${{oc.env:{names[found]}}}"
        for text, found in zip(parts[::2], parts[1::2], strict=False)
    )
    return "".join(opened) + escape_interpolations(parts[-1])
