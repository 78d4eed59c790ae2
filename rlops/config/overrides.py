"""Overrides, from a command line or from a dict, and how one changes a config's data."""

import copy
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rlops.config.arrays import Array
from rlops.config.hydra_keys import is_hydra_key, rlops_key
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.config.targets import absolute
from rlops.config.tree import (
    MAX_BYTES,
    MAX_DEPTH,
    KeyPath,
    Tree,
    as_text,
    dotted,
    merged,
    too_deep,
    too_large,
)
from rlops.config.validation import child_hint, fields, hint_at, kinds
from rlops.config.values import parse_value
from rlops.errors import ConfigError, did_you_mean

SWEEP_FLAGS = ("-m", "--multirun")
SWEEP_FUNCTION = re.compile(r"(?:(?:tag|int|float)\(.*\b)?(?:range|choice|glob|interval|sort|shuffle)\(.*\)")
_SHORT_FLAGS = {"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name"}
_OVERRIDE = re.compile(r"(\+\+|\+|~)?([^\s=.+~-][^=]*?)\s*(?:=(.*))?", re.DOTALL)


class Typed(str):
    """A value as the user typed it, which is read once its key's type is known."""


@dataclass(frozen=True)
class Override:
    """One change to a config: a `key=value` argument, or an entry of a dict."""

    prefix: str
    """`+` or `++` may add a key; `~` removes one."""
    key: str
    value: Any
    """Typed text, or data, which is taken as it is."""

    @property
    def path(self) -> KeyPath:
        return tuple(self.key.split("."))

    @property
    def is_typed(self) -> bool:
        return isinstance(self.value, Typed)

    @property
    def text(self) -> str:
        return as_text(self.value)

    def read(self, hint: Any) -> Any:
        """Returns the value for a key of the type `hint`."""
        if self.is_typed:
            return parse_value(self.key, self.text, hint)
        is_text = kinds(hint) == {str} and isinstance(self.value, int | float)
        return self.text if is_text else copy.deepcopy(self.value)

    def __str__(self) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={self.text}"


@dataclass(frozen=True)
class CommandLine:
    """A command's overrides, and its options that say where config files are."""

    overrides: tuple[Override, ...]
    config_dirs: tuple[Path, ...]
    config_name: str | None
    """The user's own primary config: a file in one of `config_dirs`, without its .yaml."""
    sweep: bool
    started: datetime
    """What `${now:...}` reads, in all jobs of a sweep."""

    @property
    def dir_flags(self) -> list[str]:
        """The options that name the same config files again."""
        name = [f"--config-name={self.config_name}"] if self.config_name else []
        return [*(f"--config-dir={folder}" for folder in self.config_dirs), *name]

    def text_of(self, key: str) -> str | None:
        """Returns the last value given for a key that holds text. None if there is none, or it is null."""
        return next((each.read(str) for each in reversed(self.overrides) if each.key == key), None)


Argument = str | Override
Arguments = Sequence[Argument] | CommandLine


def parse_command_line(args: Arguments) -> CommandLine:
    """Sorts arguments into options and overrides. What is parsed already stays as it is."""
    if isinstance(args, CommandLine):
        return args
    if sum(len(arg) for arg in args if isinstance(arg, str)) > MAX_BYTES:
        raise too_large("The command line")
    sweep = any(arg in SWEEP_FLAGS for arg in args)
    overrides, folders, name = [], [], None
    remaining = iter(args)
    for arg in remaining:
        flag, equals, value = arg.partition("=") if isinstance(arg, str) else ("", "", "")
        flag = _SHORT_FLAGS.get(flag, flag)
        if flag in _SHORT_FLAGS.values() and not equals:
            value = str(next(remaining, ""))
        if flag == "--config-name":
            name = value.removesuffix(".yaml")
        elif flag in ("--config-dir", "--config-path"):
            folders.append(_config_dir(flag, value))
            if flag == "--config-path" and name is None and (folders[-1] / "config.yaml").is_file():
                name = "config"
        elif arg not in SWEEP_FLAGS:
            each = _parse_override(arg) if isinstance(arg, str) else arg
            key = rlops_key(each.key, each.text, sweep) if is_hydra_key(each.key) else each.key
            overrides += [replace(each, key=key)] if key else []
    return CommandLine(tuple(overrides), tuple(folders), _config_name(name, folders), sweep, datetime.now())


def _config_dir(flag: str, text: str) -> Path:
    if not text or not absolute(text).is_dir():
        raise ConfigError(f"{flag} {text}: no such folder. Name the one that holds experiment/ or env/.")
    return absolute(text)


def _config_name(name: str | None, folders: Sequence[Path]) -> str | None:
    """None for the built-in primary config."""
    if name is None or any(os.path.isfile(folder / f"{name}.yaml") for folder in folders):
        return name
    if name == "config":
        return None
    known = [file.stem for folder in folders for file in folder.glob("*.yaml")]
    remedy = did_you_mean(name, known) if known else "Name the folder that holds it with --config-dir."
    raise ConfigError(f"--config-name {name}: there is no {name}.yaml in your config folders. {remedy}")


def _parse_override(arg: str) -> Override:
    shown = redact_text(arg)[:200].encode(errors="replace").decode()
    if re.search("[\0\ud800-\udfff]", arg):
        raise ConfigError(f"{shown} is not valid UTF-8 text. Check the terminal's encoding.")
    if arg.startswith("-"):
        raise ConfigError(
            f"Unknown option {shown}. Settings are written key=value, with no dashes; see --help."
        )
    match = _OVERRIDE.fullmatch(arg.lstrip())
    if not match or (match[3] is None and match[1] != "~") or "" in match[2].split("."):
        raise ConfigError(
            f"{shown!r} is not key=value. Leave no space around the =, and quote a value that holds spaces."
        )
    override = Override(match[1] or "", match[2], Typed(match[3] or ""))
    if len(override.path) > MAX_DEPTH:
        raise too_deep(shown)
    return override


def overrides_from_dict(section: Mapping[Any, Any], parent: KeyPath = ()) -> Iterator[Override]:
    """Yields the overrides that give exactly these values. Outside open mappings, keys may be dotted."""
    for name, value in section.items():
        if not isinstance(name, str) or "=" in name or name.startswith(("~", "-")):
            raise ConfigError(f"{dotted((*parent, name))} is not a key. Write keys as algo or algo.lr.")
        path = (*parent, *name.lstrip("+").split("."))
        if len(path) > MAX_DEPTH:
            raise too_deep(dotted(path))
        adds = not all(_is_section(path[:depth]) for depth in range(len(path)))
        if isinstance(value, Mapping) and (_has_plain_names(value) or (_is_section(path) and not adds)):
            yield from overrides_from_dict(value, path)
        else:
            yield Override("+" if adds else "", dotted(path), _as_data(value, path))


def _as_data(value: Any, path: KeyPath) -> Any:
    """Returns a Python value in the types that a config holds, or refuses it."""
    if len(path) > MAX_DEPTH:
        raise too_deep(dotted(path))
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    match value:
        case None | bool():
            return value
        case int() if abs(value) < 10**29:
            return int(value)
        case float():
            return float(value)
        case str() | os.PathLike():
            return str.__str__(os.fsdecode(value))
        case list() | tuple():
            return [_as_data(item, (*path, index)) for index, item in enumerate(value)]
        case Mapping():
            return {_as_name(name, path): _as_data(item, (*path, name)) for name, item in value.items()}
        case _ if hasattr(value, "dtype"):
            return Array.of(value, dotted(path))
    raise ConfigError(
        f"{dotted(path)} cannot hold this {type(value).__name__}, which a run could not save. Use "
        "text, paths, numbers of up to 29 digits, True, False, None, lists, dicts and NumPy arrays."
    )


def _as_name(name: Any, path: KeyPath) -> str | int:
    if not (isinstance(name, str) or str(name).isdigit()):
        raise ConfigError(f"{dotted(path)} has the key {name!r}. Use text, or a whole number from 0.")
    return _as_data(name, path)


def _is_section(path: KeyPath) -> bool:
    """Whether the schema fixes the keys under `path`; those of an open mapping are the user's."""
    return bool(fields(functools.reduce(child_hint, path, Config)))


def _has_plain_names(mapping: Mapping[Any, Any]) -> bool:
    return bool(mapping) and all(isinstance(name, str) and name.isidentifier() for name in mapping)


def apply_override(tree: Tree, override: Override, schema: type) -> None:
    hint = hint_at(schema, override.path)
    parent, name = _parent_of(tree, override, schema)
    if override.prefix == "~":
        parent.pop(name, None)
    elif override.is_typed and SWEEP_FUNCTION.fullmatch(override.text):
        raise ConfigError(f"{override} is a sweep. Add -m to run it, or put it in quotes if it is text.")
    else:
        parent[name] = merged(parent.get(name), override.read(hint))


def _parent_of(tree: Tree, override: Override, schema: type) -> tuple[Tree, Any]:
    """The dict that holds the override's key, and the key's name in it."""
    node: Any = tree
    hint: Any = schema
    for depth, part in enumerate(override.path, 1):
        names = {str(name): name for name in node}
        if part not in names and not fields(hint) and "+" not in override.prefix:
            near = f" {did_you_mean(part, names)}" if names else ""
            remedy = "" if override.prefix else f" To add it, write +{override.key}=..."
            raise ConfigError(f"{dotted(override.path[:depth])} is not set.{near}{remedy}")
        name = names.get(part, part)
        if depth < len(override.path):
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node, hint = node[name], child_hint(hint, part)
    return node, name
