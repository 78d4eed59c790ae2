"""The value of an override: from text to data with Hydra's parser, and back.

Hydra's grammar refuses much unquoted text (`é`, `~/x`, `a=b`, `f(x)`), and reads `1e5` as a number even where
a key holds text. So Hydra parses the value with a placeholder for each word, and the key's type then says
what the word means.
"""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser import types as grammar
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlops.config.tree import MAX_DEPTH, MAX_VALUES, escape_interpolations, setting, too_deep, too_large
from rlops.config.validation import child_hint, item_hint, kinds
from rlops.config.yaml_files import scalar
from rlops.errors import ConfigError

HYDRA_LOCK = threading.RLock()
"""Hydra keeps its state, and its parser's caches, in globals."""

_PARSER = OverridesParser.create()
_QUOTED = r"""(?:'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")"""
# Quotes count only around a whole item, so an apostrophe is just text.
_QUOTED_ITEM = rf"(?<![^\[{{(,:])\s*+{_QUOTED}\s*+(?![^\]}}),:])"
# Text in paired brackets or parentheses, with up to five levels of them.
_BRACKETS = _PARENTHESES = "(?!)"
for _ in range(5):
    _BRACKETS = rf"[\[{{](?:{_QUOTED_ITEM}|{_BRACKETS}|[^\[\]{{}}])*+[\]}}]"
    _PARENTHESES = rf"\((?:{_QUOTED_ITEM}|{_PARENTHESES}|[^()])*+\)"
# Brackets hold a list or a mapping only if no other text touches them, as it does in x[0] and [a-z]+.
_OPENER = re.compile(rf"\s*+(?!{_BRACKETS}\s*+[^\]}},])([\[{{])")
_WORD = re.compile(
    rf"(?:{_QUOTED_ITEM}|\\,|{_BRACKETS}|{_PARENTHESES}|\([^)\]}}]*+\Z|[^\[\]{{}},])*+", re.DOTALL
)
_NAME = re.compile(rf"({_QUOTED_ITEM}|[^:,{{}}]*+):", re.DOTALL)
_CLOSING = re.compile(r"\s*+,?\s*+([\]}])\s*+")
_ESCAPE = re.compile(r"\\(?=[,= ])")
_CLOSERS = {"[": "]", "{": "}"}


def hydra_parse(text: str) -> grammar.Override:
    """Hydra's own reading of a value. Raises a HydraException where its grammar has none."""
    with HYDRA_LOCK:
        return _PARSER.parse_override(f"key={text}")


def _with_placeholders(text: str) -> tuple[str, list[str]]:
    """`[é,{a: 1}]` as `[w0,{w1:w2}]`, and the words that were replaced."""
    skeleton: list[str] = []
    words: list[str] = []
    opened: list[str] = []
    at = 0
    while at <= len(text):
        if opened[-1:] == ["{"] and (name := _NAME.match(text, at)):
            skeleton.append(f"w{len(words)}:")
            words.append(name[1])
            at = name.end()
        if opener := _OPENER.match(text, at):
            opened.append(opener[1])
            skeleton.append(opener[1])
            at = opener.end()
            if not _CLOSING.match(text, at):
                continue
        elif word := _WORD.match(text, at):
            skeleton.append(f"w{len(words)}")
            words.append(word[0])
            at = word.end()
        while opened and (closing := _CLOSING.match(text, at)):
            opened.pop()
            skeleton.append(closing[1])
            at = closing.end()
        skeleton.append(text[at : at + 1])
        at += 1
    return "".join(skeleton), words


class _ParsedValue:
    """A value's text, and the lists and dicts that Hydra finds in it, with placeholders as their leaves."""

    def __init__(self, key: str, text: str) -> None:
        self._key = key
        skeleton, self._words = _with_placeholders(text)
        if len(self._words) > 2 * MAX_VALUES:
            raise too_large(key)
        nodes: list[Any]
        try:
            parsed = hydra_parse(skeleton)
            nodes = list(parsed.sweep_iterator()) if parsed.is_sweep_override() else [parsed.value()]
        except HydraException:
            nodes = [None]
        except RecursionError:
            raise too_deep(key) from None
        self.nodes = nodes
        """One for each part between the outermost commas. None stands for brackets that do not pair up."""
        self.texts = [self._text_of(node) for node in nodes] if len(nodes) > 1 else [text]

    def _text_of(self, node: Any) -> str:
        skeleton = re.sub("[' ]", "", str(node))
        return re.sub(r"w(\d+)", lambda placeholder: self._words[int(placeholder[1])], skeleton).strip()

    def typed(self, node: Any, text: str, hint: Any, depth: int = 0) -> Any:
        """What `node`, which was written as `text`, means for a key of the type `hint`."""
        if depth > MAX_DEPTH:
            raise too_deep(self._key)
        bare = text.strip()
        if re.fullmatch(_QUOTED, bare, re.DOTALL):
            return hydra_parse(bare).value()
        if kinds(hint) == {str}:
            return None if bare in ("null", "") else _ESCAPE.sub("", text)
        if isinstance(node, list):
            items, hint = [(item, self._text_of(item)) for item in node], item_hint(hint, list)
            return [self.typed(item, written, hint, depth + 1) for item, written in items if written]
        if isinstance(node, dict):
            return self._mapping(node, text, hint, depth)
        self._require_no_open_bracket(bare)
        if kinds(hint) == {list} and bare not in ("null", ""):
            return [self.typed(node, text, item_hint(hint, list), depth + 1)]
        value = bare if bare in ("~", "") and hint is Any else scalar(bare)
        return _ESCAPE.sub("", text) if isinstance(value, str) else value

    def _mapping(self, node: dict[str, Any], text: str, hint: Any, depth: int) -> dict[Any, Any]:
        entries = {}
        for key_node, item in node.items():
            label = self._text_of(key_node)
            name = self.typed(key_node, label, int if label.isdigit() else str, depth)
            if name is None or name in entries:
                raise self._not_a_mapping(text)
            entries[name] = self.typed(item, self._text_of(item), child_hint(hint, name), depth + 1)
        return entries

    def _require_no_open_bracket(self, text: str) -> None:
        closer = _CLOSERS.get(text[:1])
        if closer and closer not in text:
            raise ConfigError(
                f"{setting(self._key, text)} has no closing {closer}. "
                "If it holds spaces, put the whole argument in quotes."
            )
        if self.nodes == [None] and text[-1:] == closer == "}":
            raise self._not_a_mapping(text)
        if self.nodes == [None] and text[-1:] == closer:
            raise ConfigError(
                f"{setting(self._key, text)}: write a list as [a, b], a mapping as {{a: 1, b: 2}}, "
                "and text that holds a bracket in quotes."
            )

    def _not_a_mapping(self, text: str) -> ConfigError:
        shown = setting(self._key, text)
        return ConfigError(f"{shown}: write a mapping as {{a: 1, b: 2}}, with each key once.")


def split_commas(key: str, text: str) -> list[str]:
    """The parts of `text` between the commas that are outside quotes and brackets."""
    return _ParsedValue(key, text).texts


def parse_value(key: str, text: str, hint: Any) -> Any:
    """What `text` means for a key of the type `hint`."""
    parsed = _ParsedValue(key, text)
    if len(parsed.nodes) > 1:
        raise ConfigError(
            f"{setting(key, text)}: the comma is ambiguous. For a list write {key}=[a,b]; for text, "
            f"\"{key}='a,b'\" with both kinds of quotes; for a number, 1000 or 0.5; for a sweep, add -m."
        )
    if not text.strip() and not kinds(hint) & {str, Any}:
        raise ConfigError(f"{key}= has no value. Give one, or write {key}=null where that is allowed.")
    return parsed.typed(parsed.nodes[0], text, hint)


def quoted(text: str) -> str:
    return grammar.QuotedString(text, grammar.Quote.single).with_quotes()


def format_text(text: str) -> str:
    """`text` as it is typed in an override: in quotes only where it would otherwise be read differently."""
    return text if re.fullmatch(r"[\w./-]+", text) and scalar(text) is text else quoted(text)


def format_value(key: str, value: Any, depth: int = 0) -> str:
    """The text that gives exactly this Python value, with no `${...}` in it filled in."""
    if depth > MAX_DEPTH:
        raise too_deep(key)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case int() | float() if not isinstance(scalar(str(value + 0)), str):
            return str(int(value) if isinstance(value, int) else float(value))
        case str() | os.PathLike():
            return format_text(escape_interpolations(os.fsdecode(value)))
        case list() | tuple():
            items = (format_value(f"{key}.{index}", item, depth + 1) for index, item in enumerate(value))
            return f"[{','.join(items)}]"
        case Mapping():
            entries = (
                f"{_format_name(key, name)}:{format_value(f'{key}.{name}', item, depth + 1)}"
                for name, item in value.items()
            )
            return f"{{{','.join(entries)}}}"
    raise ConfigError(
        f"{key} cannot hold this {type(value).__name__}. "
        "Use text, paths, numbers of up to 30 digits, True, False, None, lists and dicts."
    )


def _format_name(key: str, name: Any) -> str:
    if isinstance(name, str):
        return name if name.isidentifier() and name != "null" else quoted(name)
    if str(name).isdigit():
        return str(name)
    raise ConfigError(f"{key} has the key {name!r}. Use text, or a whole number from 0.")
