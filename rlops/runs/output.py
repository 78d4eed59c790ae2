"""What a command prints never ends it, and never shows a secret of its config."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, quote_plus, unquote

from rlops.config.schema import Config
from rlops.config.secrets import MASK, redact, redact_text
from rlops.config.tree import leaves

# A shorter one would mask ordinary words.
_SHORTEST_SECRET = 6
# This thread prints a page for each dead worker, whatever `ray.init` is told.
_RAY_NOTICES = "ray_listen_error_messages"
# This one passes on what workers print, among what Ray's own processes and its loggers do.
_RAY_OUTPUT = "ray_print_logs"
_RAYS_OWN = re.compile(
    r"\((raylet|autoscaler|pid=gcs_server)"
    r"|\(.*?pid=.*?\) (DeprecationWarning: `|You are running \w+ on the new API"
    r"|[\d :,-]+\t(INFO|WARNING) \S+\.py:)"
)
_HIDDEN = re.compile(r"\*\*\*|\$\{oc\.env:\w+\}")
_STREAMS = ("stdout", "stderr")


class SecretMasker:
    """Masks the secrets of configs in text: an env's traceback may quote one with no name beside it."""

    def __init__(self, *configs: Config) -> None:
        tree = dict(enumerate(map(asdict, configs)))
        masks = {}
        for (_, real), (_, shown) in zip(leaves(tree), leaves(redact(tree)), strict=True):
            if real != shown:
                # The whole value too, since its secret part may be too short to mask alone.
                masks[str(real)] = shown if MASK in shown else MASK
                masks |= {each: MASK for part in _hidden_parts(str(real), shown) for each in _spellings(part)}
        # A path at most says where a secret is, and rlops's own messages name paths too.
        self._masks = [
            (real, masks[real])
            for real in sorted(masks, key=len, reverse=True)
            if len(real) >= _SHORTEST_SECRET and not (os.path.isabs(real) and os.path.exists(real))
        ]

    def mask_known(self, text: str) -> str:
        for real, shown in self._masks:
            text = text.replace(real, shown)
        return text

    def __call__(self, text: str) -> str:
        return redact_text(self.mask_known(text))


def _hidden_parts(real: str, shown: str) -> Sequence[str]:
    """Returns each part of a value that is stored as a mask or a variable's name."""
    plain = _HIDDEN.split(shown)
    match = re.fullmatch("(.+)".join(map(re.escape, plain)), real, re.DOTALL)
    return match.groups() if match else [real]


def _spellings(secret: str) -> set[str]:
    """As it is, and as a repr, JSON or a URL writes it."""
    quoted = (repr(secret)[1:-1], repr(f'{secret}"')[1:-2], json.dumps(secret)[1:-1])
    data = secret.encode(errors="replace")
    return {
        secret,
        *quoted,
        repr(data)[2:-1],
        quote(data, safe=""),
        quote(data),
        quote_plus(data),
        unquote(secret),
    }


def mask_logs(logs: Path, masker: SecretMasker) -> None:
    """Ray's lines may quote a secret."""
    for path in logs.glob("*.log"):
        with suppress(OSError):
            if (masked := masker(text := path.read_text(errors="replace"))) != text:
                path.write_text(masked)


class _GuardedStream:
    """A stream that masks secrets and never raises: a disk may fill up, and a terminal may go away."""

    def __init__(self, stream: TextIO, masker: SecretMasker) -> None:
        self._stream = stream
        self._masker = masker
        self._is_in_rays_line = False

    def write(self, text: str) -> int:
        shown = self._masker.mask_known(text)
        if self._is_from_ray(text):
            if shown.strip():
                logging.getLogger("ray").error(shown.rstrip())
        else:
            with suppress(OSError):
                self._stream.write(shown)
        return len(text)

    def _is_from_ray(self, text: str) -> bool:
        thread = threading.current_thread().name
        if thread == _RAY_OUTPUT:
            # `print` writes a line's end by itself.
            self._is_in_rays_line = bool(_RAYS_OWN.match(text)) or (self._is_in_rays_line and text == "\n")
            return self._is_in_rays_line
        # Standard error is left alone, since Ray's logger writes there until it is given a file.
        return thread == _RAY_NOTICES and self is sys.stdout

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def masked_log(masker: SecretMasker) -> Iterator[None]:
    """Under the Python API, rlops's log goes to the caller's handlers and not to a guarded stream."""

    def mask(record: logging.LogRecord) -> bool:
        record.msg, record.args = masker.mask_known(record.getMessage()), None
        return True

    names = [name for name in logging.root.manager.loggerDict if name.startswith("rlops.")]
    with ExitStack() as undo:
        for logger in map(logging.getLogger, names):
            logger.addFilter(mask)
            undo.callback(logger.removeFilter, mask)
        yield


def guard_output(masker: SecretMasker) -> None:
    """For the rest of this process's life."""
    for name in _STREAMS:
        setattr(sys, name, _GuardedStream(getattr(sys, name), masker))


@contextmanager
def safe_output(masker: SecretMasker) -> Iterator[None]:
    streams = {name: getattr(sys, name) for name in _STREAMS}
    guard_output(masker)
    try:
        yield
    finally:
        for name, stream in streams.items():
            # A broken stream stays wrapped, since Python's last flush would change the exit code.
            with suppress(OSError):
                stream.flush()
                setattr(sys, name, stream)
