"""Reads the value of an override, with Hydra's parser.

Hydra refuses much unquoted text (`é`, `~/x`, `a=b`), and takes `1.10` for a number even where a key holds
text. So it parses the value with a placeholder for each word, and the key's type says what a word means.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

from hydra.core.override_parser import types as grammar
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlops.config.tree import MAX_VALUES, require_modest, setting, too_deep, too_large
from rlops.config.validation import child_hint, item_hint, kinds
from rlops.config.yaml_files import scalar
from rlops.errors import ConfigError

HYDRA_LOCK = threading.RLock()
"""Hydra keeps its state, and its parser's caches, in globals."""

_PARSER = OverridesParser.create()
_QUOTED = r"""(?:'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")"""
_REFERENCE = r"\$\{(?:[^{}]|\{[^{}]*+\})*+\}"
_CALL = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
# Text with no space: \, and ${a,${b}} and f(a,g(b)) and x[0] and whatever is not punctuation to Hydra.
_TEXT = rf"(?:\\[, ]|{_REFERENCE}|{_CALL}|(?<=\w)\[[^\[\]]*+\]|[^\s\[\]{{}},:])++"
_WORD = re.compile(rf"{_QUOTED}(?=\s*+(?:[\]}},:]|\Z))|{_TEXT}(?:\s++{_TEXT})*+", re.DOTALL)
_ESCAPE = re.compile(r"\\(?=[,= ])")


def hydra_parse(text: str) -> grammar.Override:
    """Returns Hydra's own reading of a value, or raises a HydraException."""
    with HYDRA_LOCK:
        return _PARSER.parse_override(f"key={text}")


def _structure(key: str, text: str) -> tuple[grammar.Override | None, Callable[[str], str]]:
    """Parses `[é,{a: 1}]` as `[w0,{w1: w2}]`, and returns that with a function that puts the words back.

    The parse is None for text that is neither a list, a mapping nor several values.
    """
    words: list[str] = []

    def hide(word: re.Match[str]) -> str:
        words.append(word[0])
        return f"w{len(words) - 1}"

    def restore(hidden: str) -> str:
        return re.sub(r"w(\d+)", lambda each: words[int(each[1])], hidden.replace("\\", ""))

    skeleton = re.sub(r"\s+", " ", _WORD.sub(hide, text)).strip()
    if len(words) > 2 * MAX_VALUES:
        raise too_large(key)
    try:
        return hydra_parse(re.sub(r", ?(?=[\]}])", "", skeleton)), restore
    except RecursionError:
        raise too_deep(key) from None
    except HydraException:
        if "," in skeleton or re.fullmatch(r"\[(.*\]|[^\]]*)|\{(.*\}|[^}]*)", skeleton):
            raise ConfigError(
                f"{setting(key, text)}: write a list as [a,b], a mapping as {{a: 1}}, a sweep as a,b,c, and "
                f"text that holds a bracket or a comma as \"{key}='TEXT'\". Spaces need quotes too."
            ) from None
        return None, restore


def split_commas(key: str, text: str) -> list[str]:
    """Returns the parts of `text` between the commas that are outside quotes and brackets."""
    parsed, restore = _structure(key, text) if "," in text else (None, str)
    return (
        list(map(restore, parsed.sweep_string_iterator()))
        if parsed and parsed.is_sweep_override()
        else [text]
    )


def parse_value(key: str, text: str, hint: Any) -> Any:
    """Returns what `text` means for a key of the type `hint`."""
    is_word = kinds(hint) == {str} or not text.lstrip().startswith(("[", "{"))
    parsed, restore = (None, str) if is_word and "," not in text else _structure(key, text)
    if parsed and parsed.is_sweep_override():
        raise ConfigError(
            f"{setting(key, text)}: the comma is ambiguous. For a list write {key}=[a,b]; for text, "
            f"\"{key}='a,b'\" with both kinds of quotes; for a number, 1000 or 0.5; for a sweep, add -m."
        )
    if not text.strip() and not kinds(hint) & {str, Any}:
        raise ConfigError(f"{key}= has no value. Give one, or write {key}=null where that is allowed.")
    if is_word or not parsed:
        return _word(text, hint)

    def typed(node: Any, hint: Any) -> Any:
        if isinstance(node, list):
            return [typed(item, item_hint(hint, list)) for item in node]
        if not isinstance(node, dict):
            return _word(restore(node), hint)
        names = [_word(name, int if name.isdigit() else str) for name in map(restore, node)]
        if None in names or len(set(names)) < len(names):
            raise ConfigError(f"{setting(key, text)}: write a mapping as {{a: 1, b: 2}}, with each key once.")
        pairs = zip(names, node.values(), strict=True)
        return {name: typed(item, child_hint(hint, name)) for name, item in pairs}

    require_modest(node := parsed.value(), key)
    return typed(node, hint)


def _word(text: str, hint: Any) -> Any:
    """Returns text in quotes as Hydra reads it, and other text as a YAML file would have it."""
    bare = text.strip()
    if re.fullmatch(_QUOTED, bare, re.DOTALL):
        return hydra_parse(bare).value()
    if kinds(hint) == {str}:
        return None if bare in ("null", "") else _ESCAPE.sub("", text)
    if kinds(hint) == {list} and bare not in ("null", ""):
        return [_word(text, item_hint(hint, list))]
    value = bare if bare in ("~", "") and hint is Any else scalar(bare)
    return _ESCAPE.sub("", text) if isinstance(value, str) else value


def quoted(text: str) -> str:
    return grammar.QuotedString(text, grammar.Quote.single).with_quotes()
