"""The value in `key=value`.

The syntax is Hydra's, but text needs no quotes for spaces, accents, `=`, `~` or a URL's query, and
a key that holds text gets exactly what was typed: `run.name=007` is not the number 7.
"""

import re
from typing import Any

from rlops.config.hints import child_hint, item_hint, kinds
from rlops.config.tree import MAX_DEPTH, setting, too_deep
from rlops.config.yaml_files import scalar
from rlops.errors import Refusal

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
        raise Refusal(
            f"{setting(key, text)}: the comma is ambiguous. For a list write {key}=[a,b]; for text, "
            f"\"{key}='a,b'\" with both kinds of quotes; for a number, 1000 or 0.5; for a sweep, add -m."
        )
    if not text.strip() and not kinds(hint) & {str, Any}:
        raise Refusal(f"{key}= has no value. Give one, or write {key}=null where that is allowed.")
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
        raise Refusal(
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
            raise Refusal(f"{setting(key, text)}: write a mapping as {{a: 1, b: 2}}, with each key once.")
        entries[name] = _parse(key, value.strip(), child_hint(hint, name), depth + 1)
    return entries
