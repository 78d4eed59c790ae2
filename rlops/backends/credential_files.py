"""Recognises files that hold credentials, which a job's upload leaves out."""

import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

_NAMES = (
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.ppk"),
    *(
        "*.keystore",
        "*.keytab",
        "*.tfstate",
        "*.tfvars",
        "*.env",
        "*.token",
        "*netrc",
        "*htpasswd",
        "*kubeconfig*",
    ),
)
# A data file or a folder is known by one word of its name, as in gcp-credentials.json.
_WORDS = re.compile(
    r"(?<![a-z])(credentials?|creds|secrets|client.secret|passwords?|api.?keys?|service.?account)(?![a-z])|^(secret|token)(\.|$)"
)
_DATA_SUFFIXES = ("", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt", ".csv", ".sh")
_CONTENT = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY|client-key-data:|aws_secret_access_key\s*=")
_READ_BYTES = 64 * 1024


def is_credential_file(file: Path, folders: tuple[str, ...] = ()) -> bool:
    """`folders` lead to it from the uploaded one. Python source is never one: the job may import it."""
    name, suffix = file.name.lower(), file.suffix.lower()
    if suffix == ".py":
        return False
    if any(fnmatch(name, each) for each in _NAMES):
        return True
    if suffix in _DATA_SUFFIXES and any(_WORDS.search(each.lower()) for each in (*folders, name)):
        return True
    with suppress(OSError), file.open("rb") as content:
        head = content.read(_READ_BYTES)
        return b"\0" not in head and bool(_CONTENT.search(head))
    return False
