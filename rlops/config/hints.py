"""Questions about the schema's type hints: which keys exist, and what each one holds."""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union

from rlops.config.tree import KeyPath, dotted
from rlops.errors import Refusal, did_you_mean


def options(hint: Any) -> list[Any]:
    """The types that `hint` allows, without their constraints."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return options(arguments[0])
    if origin in (Union, types.UnionType):
        return [option for argument in arguments for option in options(argument)]
    return [hint]


def kinds(hint: Any) -> set[Any]:
    """As `options`, but list for list[int], str for a word or a path, and without None."""
    found = {typing.get_origin(option) or option for option in options(hint)} - {types.NoneType}
    return {str if kind in (Literal, Path) else kind for kind in found}


@functools.cache
def _fields(option: Any) -> dict[str, Any]:
    return typing.get_type_hints(option, include_extras=True) if dataclasses.is_dataclass(option) else {}


def fields(hint: Any, data: Any = None) -> dict[str, Any]:
    """The keys of a section. Of several sections, the one that `data` names, else all of them."""
    sections = [_fields(option) for option in options(hint)]
    name = data.get("name") if isinstance(data, dict) else None
    named = [keys for keys in sections if name in typing.get_args(keys.get("name"))]
    return {key: child for keys in named or sections for key, child in keys.items()}


def item_hint(hint: Any, container: type) -> Any:
    """What a list or a dict holds."""
    for option in options(hint):
        if typing.get_origin(option) is container:
            return typing.get_args(option)[-1]
    return Any


def child_hint(hint: Any, name: str) -> Any:
    return fields(hint).get(name) or item_hint(hint, dict)


def all_keys(hint: Any) -> Iterator[str]:
    for name, child in fields(hint).items():
        yield name
        yield from (f"{name}.{key}" for key in all_keys(child))


def unknown_key(root: Any, path: KeyPath, siblings: dict[str, Any]) -> Refusal:
    """The refusal for a key whose last part is not among `siblings`."""
    key, known = dotted(path), list(all_keys(root))
    elsewhere = [other for other in known if other.endswith(f".{path[-1]}") and other != key]
    if elsewhere:
        return Refusal(f"Unknown key {key}. Did you mean {' or '.join(elsewhere)}?")
    advice = did_you_mean(str(path[-1]), siblings)
    if advice.startswith("Did you mean ") and path[:-1]:
        advice = advice.replace("mean ", f"mean {dotted(path[:-1])}.", 1)
    if path[:-1] == ("algo",):
        advice += " RLlib's other settings are passed as +algo.rllib.NAME=VALUE."
    return Refusal(f"Unknown key {key}. {advice}")


def hint_at(root: Any, path: KeyPath) -> Any:
    """What the key at `path` holds. A key that the schema cannot have is refused."""
    hint = root
    for depth, name in enumerate(path, 1):
        known = fields(hint)
        if known and name not in known:
            raise unknown_key(root, path[:depth], known)
        if not known and not kinds(hint) & {dict, Any}:
            parent = dotted(path[: depth - 1])
            raise Refusal(f"Unknown key {dotted(path)}: {parent} is one value. Set it whole, as {parent}=...")
        hint = child_hint(hint, name)
    return hint
