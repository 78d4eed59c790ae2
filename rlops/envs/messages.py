"""What the envs in this process have to tell the driver: notes for the user, and numbers that they logged."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from rlops.envs.mlflow_redirect import redirected

log = logging.getLogger(__name__)

after_closing: list[Callable[[], None]] = []
"""Called once an env has been closed."""


@dataclass
class Messages:
    """Notes, which the driver shows once each, and the latest value of each logged metric."""

    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)


_pending = Messages()


def note(text: str) -> None:
    if text not in _pending.notes:
        _pending.notes.append(text)


def log_metric(name: str, value: float) -> None:
    _pending.metrics[name] = value


@contextmanager
def capture_env_metrics(closing: bool = False) -> Iterator[None]:
    """Around calls of the env, leads `mlflow.log_metric` to `log_metric`. `closing`: they are the last."""
    with redirected():
        try:
            yield
        finally:
            for function in after_closing if closing else ():
                function()


def take() -> Messages | None:
    """All since the last call."""
    global _pending
    if not (_pending.notes or _pending.metrics):
        return None
    taken, _pending = _pending, Messages()
    return taken


def forward(messages: Messages) -> None:
    """Adds those of an env process to this process's own."""
    for text in messages.notes:
        note(text)
    _pending.metrics |= messages.metrics


class MessageReader:
    """The driver's end."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def read(self, by_worker: Iterable[Messages | None]) -> dict[str, float]:
        """Shows each note once. Returns each logged metric's mean over the workers."""
        logged: dict[str, list[float]] = {}
        for messages in filter(None, by_worker):
            for text in messages.notes:
                if text not in self._shown:
                    self._shown.add(text)
                    log.warning(text)
            for name, value in messages.metrics.items():
                logged.setdefault(name, []).append(value)
        return {name: fmean(values) for name, values in logged.items()}
