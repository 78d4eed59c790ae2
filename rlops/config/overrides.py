"""A command line or a dict as overrides, and overrides applied to config data."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rlops.config.hydra_keys import is_hydra_key, rlops_key
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.config.targets import absolute
from rlops.config.tree import MAX_BYTES, MAX_DEPTH, KeyPath, Tree, dotted, merged, too_deep, too_large
from rlops.config.validation import child_hint, fields, hint_at
from rlops.config.values import format_value, parse_value
from rlops.errors import ConfigError, did_you_mean

SWEEP_FLAGS = ("-m", "--multirun")
SWEEP_FUNCTION = re.compile(r"(?:(?:tag|int|float)\(.*\b)?(?:range|choice|glob|interval|sort|shuffle)\(.*\)")
_SHORT_FLAGS = {"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name"}
# A sweep passes its own start to its jobs, so that they agree on ${now:...}.
NOW_FLAG = "--now"
_OVERRIDE = re.compile(r"(\+\+|\+|~)?([^\s=.+~-][^=]*?)\s*(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Override:
    """One `key=value` argument, with its value still as it was typed."""

    prefix: str
    """`+` or `++` may add a key; `~` removes one."""
    key: str
    text: str

    @property
    def path(self) -> KeyPath:
        return tuple(self.key.split("."))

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

    @property
    def dir_flags(self) -> list[str]:
        """The options that name the same config files again."""
        name = [f"--config-name={self.config_name}"] if self.config_name else []
        return [*(f"--config-dir={folder}" for folder in self.config_dirs), *name]

    def text_of(self, key: str) -> str | None:
        """The last value given for `key`, as it was typed."""
        return next((each.text for each in reversed(self.overrides) if each.key == key), None)


def parse_command_line(args: Sequence[str]) -> CommandLine:
    if sum(map(len, args)) > MAX_BYTES:
        raise too_large("The command line")
    sweep = any(arg in SWEEP_FLAGS for arg in args)
    overrides, folders, name, started = [], [], None, datetime.now()
    remaining = iter(args)
    for arg in remaining:
        flag, equals, value = arg.partition("=")
        flag = _SHORT_FLAGS.get(flag, flag)
        if flag in _SHORT_FLAGS.values() and not equals:
            value = next(remaining, "")
        if flag == "--config-name":
            name = value.removesuffix(".yaml")
        elif flag in ("--config-dir", "--config-path"):
            folders.append(_config_dir(flag, value))
            if flag == "--config-path" and name is None and (folders[-1] / "config.yaml").is_file():
                name = "config"
        elif flag == NOW_FLAG and re.fullmatch(r"\d{10}\.\d+", value):
            started = datetime.fromtimestamp(float(value))
        elif arg not in SWEEP_FLAGS:
            override = _parse_override(arg)
            key = (
                rlops_key(override.key, override.text, sweep) if is_hydra_key(override.key) else override.key
            )
            overrides += [replace(override, key=key)] if key else []
    return CommandLine(tuple(overrides), tuple(folders), _config_name(name, folders), sweep, started)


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
    override = Override(match[1] or "", match[2], match[3] or "")
    if len(override.path) > MAX_DEPTH:
        raise too_deep(shown)
    return override


def overrides_from_dict(nested: Mapping[str, Any]) -> list[str]:
    """The overrides that give exactly these values. Outside open mappings, keys may be dotted."""
    return list(map(str, _overrides_in(nested, ())))


def _overrides_in(section: Mapping[Any, Any], parent: KeyPath) -> Iterator[Override]:
    for name, value in section.items():
        if not isinstance(name, str) or "=" in name or name.startswith(("~", "-")):
            raise ConfigError(f"{dotted((*parent, name))} is not a key. Write keys as algo or algo.lr.")
        path = (*parent, *name.lstrip("+").split("."))
        if len(path) > MAX_DEPTH:
            raise too_deep(dotted(path))
        adds = not all(_is_section(path[:depth]) for depth in range(len(path)))
        if isinstance(value, Mapping) and (_has_plain_names(value) or (_is_section(path) and not adds)):
            yield from _overrides_in(value, path)
        else:
            yield Override("+" if adds else "", dotted(path), format_value(dotted(path), value))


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
    elif SWEEP_FUNCTION.fullmatch(override.text):
        raise ConfigError(f"{override} is a sweep. Add -m to run it, or put it in quotes if it is text.")
    else:
        parent[name] = merged(parent.get(name), parse_value(override.key, override.text, hint))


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
