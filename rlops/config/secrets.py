"""Keep credentials out of whatever is printed, logged or stored.

The config's `secrets` section says what is secret and what is not, and which values came from environment
variables. The rest is guessed from names.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

MASK = "***"
UNSET_SECRET = f"{MASK} (its environment variable is not set)"

_CREDENTIAL = (
    r"(?:passw(?:or)?d|passphrase|pwd|credential|authorization"
    r"|(?:api|access|account|secret|private|licen[sc]e)[_-]?key(?:[_-]?id)?"
    r"|(?:access|api|auth|bearer|client|github|hf|refresh|session)[_-]?(?:token|secret))s?"
)
# Envs use these words for settings too, so the value decides.
_AMBIGUOUS = r"secret|(?<![a-z])(?:auth|pass|pw)|token"
_CREDENTIAL_KEY = re.compile(rf"(?:{_CREDENTIAL})$", re.IGNORECASE)
_SUSPECT_KEY = re.compile(rf"(?:{_CREDENTIAL}|{_AMBIGUOUS})$", re.IGNORECASE)
# Most keys name a part of an observation, so only a long run of letters and digits makes one a secret.
ANY_KEY = re.compile(r"(?<![a-z])keys?$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(
    r"(?<![a-z])(?:pad|eos|bos|unk|mask|sep|cls|start|stop|end)[_-]?token$", re.IGNORECASE
)
# Short text, a number, or a marker such as </s> or [SEP].
_PLAIN_VALUE = re.compile(r".{0,5}|[-+]?\d{1,15}(?:\.\d+)?|<.*>|\[[A-Z_]+\]", re.DOTALL)
_USER_AND_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+/)[^\s\"]+@")
_LONE_TOKEN = re.compile(r"(https?://)[^\s/:@?]+@")
_QUERY = re.compile(rf"([?&](?:key|sig|[\w-]{{0,40}}(?:signature|{_AMBIGUOUS}))=)[^\s&#\"']+", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""(?:(?:{_CREDENTIAL}|{_AMBIGUOUS})=|(?<!\S)--?[\w-]{{0,30}}?{_CREDENTIAL} (?!-))"""
    r"""("[^"]*"|'[^']*'|[^\s&;"']+)""",
    re.IGNORECASE,
)


def may_name_a_secret(name: object) -> bool:
    return bool(_SUSPECT_KEY.search(str(name)))


def _looks_secret(name: str, value: object) -> bool:
    if _CREDENTIAL_KEY.search(name):
        return True
    if ANY_KEY.search(name):
        return bool(_RANDOM_TEXT.search(str(value)))
    return may_name_a_secret(name) and not (_SPECIAL_TOKEN.search(name) or _PLAIN_VALUE.fullmatch(str(value)))


def redact_text(text: str) -> str:
    """`text` without the credentials of its URIs, and without the values of secret-looking names."""

    def masked(match: re.Match[str]) -> str:
        equals = match.start(1) - 1
        is_secret = _looks_secret(match.string[max(0, equals - 40) : equals], match[1].strip("\"'"))
        return match[0].removesuffix(match[1]) + MASK if is_secret else match[0]

    for pattern in (_USER_AND_PASSWORD, _LONE_TOKEN):
        text = pattern.sub(rf"\1{MASK}@", text)
    return _ASSIGNMENT.sub(masked, _QUERY.sub(rf"\1{MASK}", text))


def matches(key: str, patterns: Sequence[str]) -> bool:
    """Whether one of the patterns names this dotted key, or a mapping or list that holds it."""
    return any(fnmatchcase(key, each) or fnmatchcase(key, f"{each}.*") for each in patterns)


def redact(data: Any) -> Any:
    """A copy of nested dicts and lists, with every secret masked. A config in it follows its own rules."""
    return _redact(data, (), {}, "")


def _redact(data: Any, path: tuple[str, ...], rules: Mapping[str, Any], holder: str) -> Any:
    """`holder` is the nearest name above `data` that may name a secret."""
    if isinstance(data, Mapping):
        if not rules and "env" in data and isinstance(data.get("secrets"), Mapping):
            section = data["secrets"]
            patterns = {name: _patterns(section.get(name)) for name in ("mask", "keep")}
            path, rules = (), patterns | {"references": section.get("references") or {}}
        return {
            name: _redact(value, (*path, str(name)), rules, _nearest(holder, str(name)))
            for name, value in data.items()
        }
    if isinstance(data, list | tuple):
        # On a command line, an option's value follows its name.
        options = [each if isinstance(each, str) and each.startswith("-") else "" for each in ("", *data)]
        return [
            _redact(item, (*path, str(index)), rules, _nearest(holder, options[index].lstrip("-")))
            for index, item in enumerate(data)
        ]
    if data is None or data == "" or isinstance(data, bool) or (rules and path[0] == "secrets"):
        return data
    if (key := ".".join(path)) in rules.get("references", ()):
        return rules["references"][key]
    if matches(key, rules.get("mask", ())):
        return MASK
    if matches(key, rules.get("keep", ())):
        return data
    if isinstance(data, str):
        name = holder or (path[-1] if path else "")
        return MASK if _looks_secret(name, data) else redact_text(data)
    name = holder if path and path[-1].isdigit() else path[-1] if path else ""
    return MASK if type(data) is int and _looks_secret(name, data) else data


def _nearest(holder: str, name: str) -> str:
    return name if may_name_a_secret(name) and not _CREDENTIAL_KEY.search(holder) else holder


def _patterns(given: Any) -> list[str]:
    """`--cfg` shows a config that has not been checked yet."""
    return list(map(str, given)) if isinstance(given, list | tuple) else [str(given)] if given else []
