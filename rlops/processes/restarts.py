"""The one restart budget: how often something that fails may be started again."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from rlops.errors import Failure
from rlops.processes.faults import Crash, Fault, Hang, NodeLost

T = TypeVar("T")

log = logging.getLogger(__name__)

_WINDOW_S = 600
_RAISING_S = 30


class RestartBudget:
    """Allows `limit` restarts in any ten minutes, or in a row, and logs each under `name`."""

    def __init__(self, limit: int, name: str) -> None:
        self.restarts = 0
        self._limit, self._name = limit, name
        self._times: list[float] = []
        self._in_a_row = 0
        self._raising_since: float | None = None
        self._last = ""
        self._unsaid: list[str] | None = []
        """Errors wait here until the work has succeeded once. If it never does, the failure says it once."""

    def retry(self, attempt: Callable[[], T], clean_up: Callable[[Fault], None]) -> T:
        """Repeats `attempt` until it returns, with `clean_up` after each fault."""
        while True:
            try:
                result = attempt()
            except Fault as fault:
                self.spend(fault)
                clean_up(fault)
            else:
                self.recovered()
                return result

    def spend(self, fault: Fault) -> None:
        """Counts a restart, or raises a `Failure` if none is left. A lost node costs nothing."""
        self.restarts += 1
        if isinstance(fault, NodeLost):
            log.warning(f"{self._name.lower()} lost its node; any others take its steps until it is back.")
            return
        now, text, has_raised = time.monotonic(), str(fault), not isinstance(fault, Crash | Hang)
        self._times = [each for each in self._times if each >= now - _WINDOW_S] + [now]
        self._in_a_row += 1
        if (count := max(len(self._times), self._in_a_row)) > self._limit:
            raise Failure(
                f"{self._name} has used up watchdog.max_restarts={self._limit}. The last time, {text}"
            )
        # Work that is slow to start or to raise would take minutes to use the budget up.
        if has_raised and self._raising_since is None:
            self._raising_since = now
        elif has_raised and now - (self._raising_since or now) > _RAISING_S:
            raise Failure(f"{self._name} has only failed for {_RAISING_S} seconds. The last time, {text}")
        lines = text.splitlines()
        # The same traceback need not be read twice.
        is_repeat, self._last = len(lines) > 1 and text == self._last, text
        detail = f"{lines[0]} {lines[-1].strip()}" if is_repeat else text
        message = f"{self._name} is restarting ({count} of {self._limit}): {detail}"
        if has_raised and self._unsaid is not None and (is_repeat or not self._unsaid):
            self._unsaid.append(message)
        else:
            self._say_unsaid()
            log.warning(message)

    def recovered(self) -> None:
        """Notes that the work has succeeded."""
        self._in_a_row, self._raising_since = 0, None
        self._say_unsaid()

    def _say_unsaid(self) -> None:
        for message in self._unsaid or ():
            log.warning(message)
        self._unsaid = None
