"""Callbacks' calls on the envs, kept so that a new env can be brought to the same state.

The driver has one log, which its checkpoints, its own worker and replacements of remote ones all read.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

EnvCall = tuple[str, tuple[Any, ...], dict[str, Any]]
"""A method of the user's env, and its arguments."""

_MOST_CALLS, _MOST_BYTES = 100, 2**20


def pickled(call: EnvCall) -> bytes | None:
    with suppress(Exception):
        return cloudpickle.dumps(call)
    return None


@dataclass
class LoggedCall:
    """A call, and how many times in a row its method was given it."""

    order: int
    call: EnvCall
    data: bytes | None
    """The call as it was then, if it pickles."""
    times: int = 1


class EnvCallLog:
    """The last 100 calls of each method, or fewer if their arguments are large.

    Repeats of a command, which is a call that returns nothing, take one place: each may be a step upwards.
    """

    def __init__(self) -> None:
        self._by_method: dict[str, deque[LoggedCall]] = {}
        self._count = 0

    def add(self, call: EnvCall, data: bytes | None, results: list[Any]) -> None:
        """Keeps a call that has been made. `data` is `pickled(call)`."""
        self._count, times = self._count + 1, 1
        calls = self._by_method.setdefault(call[0], deque(maxlen=_MOST_CALLS))
        if calls and data and calls[-1].data == data and is_command(results):
            times += calls.pop().times
        calls.append(LoggedCall(self._count, call, data, times))
        while len(calls) > 1 and sum(len(each.data or b"") for each in calls) > _MOST_BYTES:
            calls.popleft()

    def entries(self) -> list[LoggedCall]:
        return sorted(
            (each for calls in self._by_method.values() for each in calls), key=lambda each: each.order
        )

    def in_order(self) -> Iterator[EnvCall]:
        return (each.call for each in self.entries() for _ in range(each.times))


def is_command(results: list[Any]) -> bool:
    return all(each is None for each in results)
