"""Turn plain data into a typed section, or refuse it by key."""

import dataclasses
import functools
import math
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union

import pydantic
from pydantic_core import ErrorDetails

from rlops.config.arrays import ARRAY_KEYS, Array
from rlops.config.secrets import matches
from rlops.config.tree import KeyPath, Tree, dotted, setting
from rlops.errors import ConfigError, did_you_mean

T = TypeVar("T")

# Here null means "never" or "no bound", so people also write off.
_TURNED_OFF_BY_NULL = re.compile(
    r"stop\..*|.*\.every_(s|steps)|watchdog\.stall_s|algo\.(grad_clip|vf_clip_param)"
)
# Where a key that is not ours may have been meant to go.
_OPEN_MAPPINGS = {
    ("algo",): "RLlib's other settings are passed as +algo.rllib.NAME=VALUE.",
    ("env",): "Your env's own arguments are passed as +env.kwargs.NAME=VALUE.",
}


def allowed_types(hint: Any) -> list[Any]:
    """The types that `hint` allows, without their constraints."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return allowed_types(arguments[0])
    if origin in (Union, types.UnionType):
        return [option for argument in arguments for option in allowed_types(argument)]
    return [hint]


def kinds(hint: Any) -> set[Any]:
    """As `allowed_types`, but list for list[int], str for a word or a path, and without None."""
    found = {typing.get_origin(option) or option for option in allowed_types(hint)} - {types.NoneType}
    return {str if kind in (Literal, Path) else kind for kind in found}


@functools.cache
def _fields(option: Any) -> dict[str, Any]:
    return typing.get_type_hints(option, include_extras=True) if dataclasses.is_dataclass(option) else {}


def fields(hint: Any, data: Any = None) -> dict[str, Any]:
    """The keys of a section. Of several sections, the one that `data` names, else all of them."""
    sections = [_fields(variant) for option in allowed_types(hint) for variant in _variants(option, data)]
    name = data.get("name") if isinstance(data, dict) else None
    named = [keys for keys in sections if name in typing.get_args(keys.get("name"))]
    return {key: child for keys in named or sections for key, child in keys.items()}


def _variants(option: Any, data: Any) -> list[Any]:
    """A section that users may subclass, as `algo`, chooses its own class from its data."""
    return option.variants(data) if "variants" in getattr(option, "__dict__", ()) else [option]


def item_hint(hint: Any, container: type) -> Any:
    """What a list or a dict holds."""
    for option in allowed_types(hint):
        if typing.get_origin(option) is container:
            return typing.get_args(option)[-1]
    return Any


def child_hint(hint: Any, name: str) -> Any:
    return fields(hint).get(name) or item_hint(hint, dict)


def all_keys(hint: Any) -> Iterator[str]:
    for name, child in fields(hint).items():
        yield name
        yield from (f"{name}.{key}" for key in all_keys(child))


def unknown_key(root: Any, path: KeyPath, siblings: dict[str, Any]) -> ConfigError:
    """The error for a key whose last part is not among `siblings`."""
    key, known = dotted(path), list(all_keys(root))
    elsewhere = [other for other in known if other.endswith(f".{path[-1]}") and other != key]
    advice = did_you_mean(str(path[-1]), siblings, listed=3)
    if elsewhere:
        advice = f"Did you mean {' or '.join(elsewhere)}?"
    elif path[:-1]:
        advice = advice.replace("Did you mean ", f"Did you mean {dotted(path[:-1])}.")
    return ConfigError(f"Unknown key {key}. {advice} {_OPEN_MAPPINGS.get(path[:-1], '')}".rstrip())


def hint_at(root: Any, path: KeyPath) -> Any:
    """What the key at `path` holds. A key that the schema cannot have is refused."""
    hint = root
    for depth, name in enumerate(path, 1):
        known = fields(hint)
        if known and name not in known:
            raise unknown_key(root, path[:depth], known)
        if not known and not kinds(hint) & {dict, Any}:
            parent = dotted(path[: depth - 1])
            raise ConfigError(
                f"Unknown key {dotted(path)}: {parent} is one value. Set it whole, as {parent}=..."
            )
        hint = child_hint(hint, name)
    return hint


def validate(section: type[T], data: Any, path: KeyPath = ()) -> T:
    """`path` is where the section sits, for messages."""
    data = _conform(section, section, data, path)
    try:
        return pydantic.TypeAdapter(section).validate_python(data)
    except pydantic.ValidationError as error:
        raise ConfigError(_explain(error.errors(), data, path)) from None


def _conform(root: type, hint: Any, value: Any, path: KeyPath) -> Any:
    """Refuse unknown keys, and rewrite the spellings that have only one meaning."""
    known, allowed = fields(hint, value), kinds(hint)
    if value is None and (known or allowed == {dict}) and type(None) not in allowed_types(hint):
        return {}
    if isinstance(value, dict):
        for name in value if known else ():
            if name not in known:
                raise _misplaced(root, hint, value, (*path, name))
        rest = item_hint(hint, dict)
        return {
            name: _conform(root, known.get(name, rest), item, (*path, name)) for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            _conform(root, item_hint(hint, list), item, (*path, index)) for index, item in enumerate(value)
        ]
    _require_storable(value, allowed, dotted(path))
    if allowed == {list} and value is not None:
        return [value]
    if means_off(value) and _TURNED_OFF_BY_NULL.fullmatch(dotted(path)):
        return None
    return value


def means_off(value: Any) -> bool:
    return value is False or value in ("none", "None")


def _require_storable(value: Any, allowed: set[Any], key: str) -> None:
    if isinstance(value, float) and math.isnan(value):
        raise ConfigError(f"{key}=nan: give a real number.")
    if isinstance(value, bool) and allowed == {str}:
        raise ConfigError(f"{key} holds text, and YAML reads yes, no, on and off as true or false. Quote it.")
    if isinstance(value, Array) and not matches(key, [f"{each}.*" for each in ARRAY_KEYS]):
        raise ConfigError(f"{key} is an array, which only {', '.join(ARRAY_KEYS)} can hold. Give a list.")
    if not isinstance(value, str | int | float | Array | None):
        raise ConfigError(
            f"{key} is a {type(value).__name__}. Use text, numbers, true, false, lists and mappings."
        )


def _misplaced(root: type, hint: Any, section: Tree, path: KeyPath) -> ConfigError:
    if path[-1] in fields(hint) and section.get("name"):
        choice = f"{dotted(path[:-1])}={section['name']}"
        return ConfigError(f"{dotted(path)} is not a setting of {choice}. Remove it, or make another choice.")
    return unknown_key(root, path, fields(hint, section))


def _explain(errors: list[ErrorDetails], data: Any, prefix: KeyPath) -> str:
    by_key: dict[KeyPath, list[ErrorDetails]] = {}
    for error in errors:
        by_key.setdefault(_path_of(error, data), []).append(error)
    # Each branch of a union complains. The one that got furthest is the one that was meant.
    deepest = [path for path in list(by_key)[:20] if not any(_inside(other, path) for other in by_key)]
    return "\n".join(_sentence(dotted((*prefix, *path)), by_key[path]) for path in deepest)


def _inside(path: KeyPath, parent: KeyPath) -> bool:
    return len(path) > len(parent) and path[: len(parent)] == parent


def _path_of(error: ErrorDetails, data: Any) -> KeyPath:
    """The error's location without the names that pydantic gives to a union's branches."""
    path = []
    for part in error["loc"]:
        if part in (data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()):
            path.append(part)
            data = data[part]
    return (*path, error["loc"][-1]) if error["type"] == "missing" else tuple(path)


def _sentence(key: str, errors: list[ErrorDetails]) -> str:
    first = errors[0]
    if first["type"] == "missing":
        return f"{key} is missing. Give it a value."
    if first["type"] == "union_tag_not_found":
        return f"{key}.name is missing. Start the file's defaults list with a built-in choice of {key}."
    shown = setting(key, first["input"])
    if len(errors) == 1 and first["type"] == "literal_error":
        choices = re.findall("'(.*?)'", first["ctx"]["expected"])
        return f"{shown} is not a choice. {did_you_mean(str(first['input']), choices)}"
    # A value of the right type that is out of range needs no word about the other types.
    specific = [error for error in errors if not error["type"].endswith("_type")] or errors
    return f"{shown}: {', or '.join(dict.fromkeys(map(_demand, specific)))}."


def _demand(error: ErrorDetails) -> str:
    if error["type"] == "dataclass_type":
        return "should be a group of keys"
    text = re.sub(r"^(Value error, )?(Input )?|, unable to .*", "", error["msg"])
    return text.replace("valid integer", "whole number").replace("valid boolean", "true or false value")
