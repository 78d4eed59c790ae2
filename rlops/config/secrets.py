"""Keep credentials out of whatever is printed, logged or stored."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"

_SECRET_NAME = (
    r"(?:passw(?:or)?d|passphrase|pwd|secret|credentials?|authorization|(?<![a-z])auth"
    r"|(?:api|access|account|secret|private|licen[sc]e)[_-]?key(?:[_-]?id)?"
    # A language model's special tokens are settings, not secrets.
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!mask_)token)"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+/)[^\s\"]+@")
_LONE_TOKEN = re.compile(r"(https?://)[^\s/:@?]+@")
_QUERY = re.compile(r"([?&](?:key|sig|[\w-]{0,40}signature)=)[^\s&#\"']+", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"""({_SECRET_NAME}=)(?:"[^"]*"|'[^']*'|[^\s&;"']+)""", re.IGNORECASE)


def redact_text(text: str) -> str:
    """`text` without the credentials of its URIs, and without the values of secret-looking names."""
    for pattern in (_USER_AND_PASSWORD, _LONE_TOKEN):
        text = pattern.sub(rf"\1{MASK}@", text)
    for pattern in (_QUERY, _ASSIGNMENT):
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def redact(data: Any) -> Any:
    """A copy of nested dicts and lists, with every secret masked."""
    return _redact(data, secret=False)


def _redact(data: Any, secret: bool) -> Any:
    if isinstance(data, Mapping):
        return {key: _redact_entry(key, value, secret) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_redact(item, secret) for item in data]
    if isinstance(data, str):
        return MASK if secret and data else redact_text(data)
    return data


def _redact_entry(key: object, value: Any, inside_secret: bool) -> Any:
    secret = bool(_SECRET_KEY.search(str(key)))
    return MASK if secret and type(value) is int else _redact(value, secret or inside_secret)
