"""A command line as overrides, and overrides applied to config data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlops.config.secrets import redact_text
from rlops.config.tree import (
    MAX_BYTES,
    MAX_DEPTH,
    KeyPath,
    Tree,
    dotted,
    merged,
    setting,
    too_deep,
    too_large,
)
from rlops.config.validation import child_hint, fields, hint_at, item_hint, kinds
from rlops.config.yaml_files import scalar
from rlops.errors import ConfigError, did_you_mean

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# Quotes count only around a whole item, so an apostrophe is just text.
_TOKEN = re.compile(rf"(?:^|(?<=[\[{{(,:]))\s*(?:{_QUOTED})(?=\s*(?:[\]}}),:]|$))|\\,|.", re.DOTALL)
_ESCAPE = re.compile(r"\\(?=[,= ])")
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


def split_commas(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    parts: list[list[str]] = [[]]
    expected: list[str] = []
    for token in _TOKEN.findall(text):
        if token in _CLOSERS:
            expected.append(_CLOSERS[token])
        elif expected and token == expected[-1]:
            expected.pop()
        if token == "," and not expected:
            parts.append([])
        else:
            parts[-1].append(token)
    return ["".join(part) for part in parts]


def parse_value(key: str, text: str, hint: Any) -> Any:
    if len(split_commas(text)) > 1:
        raise ConfigError(
            f"{setting(key, text)}: the comma is ambiguous. For a list write {key}=[a,b]; for text, "
            f"\"{key}='a,b'\" with both kinds of quotes; for a number, 1000 or 0.5; for a sweep, add -m."
        )
    if not text.strip() and not kinds(hint) & {str, Any}:
        raise ConfigError(f"{key}= has no value. Give one, or write {key}=null where that is allowed.")
    return _parse(key, text, hint, depth=0)


def _parse(key: str, text: str, hint: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise too_deep(key)
    bare = text.strip()
    if re.fullmatch(_QUOTED, bare, re.DOTALL):
        return _unquoted(bare)
    if kinds(hint) == {str}:
        return None if bare in ("null", "") else _ESCAPE.sub("", text)
    if bare[:1] + bare[-1:] == "[]":
        return [_parse(key, item, item_hint(hint, list), depth + 1) for item in _items(bare)]
    if bare[:1] + bare[-1:] == "{}":
        return _parse_dict(key, bare, hint, depth)
    if bare[:1] in ("[", "{") and _CLOSERS[bare[0]] not in bare:
        raise ConfigError(
            f"{setting(key, text)} has no closing {_CLOSERS[bare[0]]}. "
            "If it holds spaces, put the whole argument in quotes."
        )
    if kinds(hint) == {list} and bare not in ("null", ""):
        return [_parse(key, text, item_hint(hint, list), depth + 1)]
    value = bare if bare in ("~", "") and hint is Any else scalar(bare)
    return _ESCAPE.sub("", text) if isinstance(value, str) else value


def _unquoted(text: str) -> str:
    """As in Hydra, backslashes are special only before a quote."""
    quote = text[0]
    return re.sub(rf"(\\+){quote}", lambda run: "\\" * (len(run[1]) // 2) + quote, text[1:])[:-1]


def _items(bracketed: str) -> list[str]:
    return [item.strip() for item in split_commas(bracketed[1:-1]) if item.strip()]


def _parse_dict(key: str, text: str, hint: Any, depth: int) -> dict[Any, Any]:
    entries = {}
    for item in _items(text):
        label, colon, value = item.partition(":")
        name = _parse(key, label.strip(), int if label.strip().isdigit() else str, depth)
        if not colon or name is None or name in entries:
            raise ConfigError(f"{setting(key, text)}: write a mapping as {{a: 1, b: 2}}, with each key once.")
        entries[name] = _parse(key, value.strip(), child_hint(hint, name), depth + 1)
    return entries


SWEEP_FLAGS = ("-m", "--multirun")
SWEEP_FUNCTION = re.compile(r"(?:range|choice|glob|interval|sort|shuffle)\(.*\)")
_DIR_FLAGS = ("--config-dir", "-cd")
_OVERRIDE = re.compile(r"(\+\+|\+|~)?([^\s=.+~-][^=]*?)\s*(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Override:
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
    overrides: tuple[Override, ...]
    config_dirs: tuple[Path, ...]
    sweep: bool

    @property
    def dir_flags(self) -> list[str]:
        return [f"{_DIR_FLAGS[0]}={folder}" for folder in self.config_dirs]


def parse_command_line(args: Sequence[str]) -> CommandLine:
    if sum(map(len, args)) > MAX_BYTES:
        raise too_large("The command line")
    overrides, folders = [], []
    remaining = iter(args)
    for arg in remaining:
        flag, equals, value = arg.partition("=")
        if flag in _DIR_FLAGS:
            folders.append(_config_dir(value if equals else next(remaining, "")))
        elif arg not in SWEEP_FLAGS:
            overrides.append(_parse_override(arg))
    return CommandLine(tuple(overrides), tuple(folders), sweep=any(arg in SWEEP_FLAGS for arg in args))


def absolute(path: str) -> Path:
    try:
        return Path(path).expanduser().resolve()
    except (RuntimeError, OSError, ValueError) as error:
        raise ConfigError(f"{path} is not a usable path: {error}") from None


def _config_dir(text: str) -> Path:
    if not text or not absolute(text).is_dir():
        raise ConfigError(
            f"--config-dir {text}: no such folder. Name the one that holds experiment/ or env/."
        )
    return absolute(text)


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
