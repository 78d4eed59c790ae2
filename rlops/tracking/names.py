"""Keys and values as MLflow accepts them: one that it rejects would lose its whole batch."""

import hashlib
import re
from collections.abc import Mapping

from rlops.config.secrets import redact, redact_text

KEY_LENGTH = 250
VALUE_LENGTH = 6000

STATUS_TAG = "rlops.status"
SESSION_TAG = "rlops.session"
OWNER_TAG = "rlops.owner"
HOST_TAG = "rlops.host"
FOLDER_TAG = "rlops.folder"
RESUMED_TAG = "rlops.resumed_from_step"
REPLACES_TAG = "rlops.replaces"
CHANGED_PREFIX = "rlops.changed."


def clean_key(key: str) -> str:
    """`key` if MLflow takes it; else its nearest legal form, plus a digest that keeps two keys apart."""
    parts = re.sub(r"[^/\w.\- :]", "_", key).split("/")
    legal = "/".join(re.sub(r"^\.\.|^\.$", "_", part) for part in parts if part)
    if legal == key and 0 < len(key) <= KEY_LENGTH:
        return key
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"{legal[: KEY_LENGTH - 7]}-{digest}"


def clean_text(text: str, length: int = VALUE_LENGTH) -> str:
    storable = redact_text(text).replace("\0", " ").encode(errors="replace").decode()
    return storable if len(storable) <= length else storable[: length - 3] + "..."


def clean_pairs(pairs: Mapping[str, str]) -> dict[str, str]:
    return {clean_key(key): clean_text(str(value)) for key, value in redact(dict(pairs)).items()}
