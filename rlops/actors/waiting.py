"""Waits for Ray in short spells, between which Python's signal handlers can run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

_SPELL_S = 0.2


def wait_for(calls: Any, pulse: Callable[[], None] = lambda: None) -> Any:
    """As `ray.get`."""
    while True:
        with suppress(GetTimeoutError):
            return ray.get(calls, timeout=_SPELL_S)
        pulse()
