"""When a worker counts as hung, how often it may be replaced, and how to break into the driver's own."""

import math
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from rlops.config.schema import Config, WatchdogConfig
from rlops.errors import Failure
from rlops.plan.model import Plan
from rlops.runtime.sentry import Sentry
from rlops.runtime.worker import stack_text

T = TypeVar("T")

_BUDGET_WINDOW_S = 600
_RAISING_S = 30
_SHORTEST_BUILD_S = 60
_TICK_S = 0.25
_TICKS_BETWEEN_SIGNALS = 8
_DEAF_S = 10


@dataclass(frozen=True)
class Patience:
    stall_s: float | None
    step_s: float | None
    """The longest silence while sampling."""
    build_s: float | None

    @classmethod
    def of(cls, config: Config, plan: Plan) -> "Patience":
        if (stall_s := config.watchdog.stall_s) is None:
            return cls(None, None, None)
        # An env process is heard from only once it has stepped all of its slots.
        in_turn = math.ceil(plan.envs_per_worker / plan.env_processes) if plan.env_processes else 1
        return cls(stall_s, stall_s * in_turn, max(stall_s, _SHORTEST_BUILD_S))

    def hang(self, where: str) -> str:
        limit = f" for more than watchdog.stall_s={self.stall_s:g} seconds" if self.stall_s else ""
        return f"it hung{limit}" + (f", at:\n{where}" if where else ".")


class RestartBudget:
    """One worker's recent faults."""

    def __init__(self, config: WatchdogConfig, worker: str) -> None:
        self._limit = config.max_restarts
        self._worker = worker
        self._times: deque[float] = deque()
        self._raising_since: float | None = None
        self._last = ""

    def spend(self, fault: str, raised: bool = False) -> None:
        now = time.monotonic()
        self._times.append(now)
        while self._times[0] < now - _BUDGET_WINDOW_S:
            self._times.popleft()
        if len(self._times) > self._limit:
            raise Failure(
                f"{self._worker} has used up watchdog.max_restarts={self._limit}. The last time, {fault}"
            )
        # An env that is slow to build or to fail would take minutes to use the budget up, or never would.
        if raised and self._raising_since is None:
            self._raising_since = now
        elif raised and now - (self._raising_since or now) > _RAISING_S:
            raise Failure(f"{self._worker} has only failed for {_RAISING_S} seconds. The last time, {fault}")
        lines = fault.splitlines()
        # The same traceback need not be read twice.
        is_repeat, self._last = len(lines) > 1 and fault == self._last, fault
        detail = f"{lines[0]} {lines[-1].strip()}" if is_repeat else fault
        print(
            f"rlops: {self._worker} is restarting ({len(self._times)} of {self._limit}): {detail}",
            file=sys.stderr,
        )

    def recovered(self) -> None:
        self._raising_since = None


class Hung(BaseException):
    """Not an Exception, so that an env which catches those cannot swallow it."""


class MainThreadWatch:
    """Breaks into a call that hangs, or that is still running when the job must stop.

    Time is counted in ticks, so a job that was suspended has not hung. No signal is sent to an env that is
    only slow, since it would interrupt the system calls of native code.
    """

    def __init__(self, heartbeat: Callable[[], int], on_deaf: Callable[[str], None]) -> None:
        """`on_deaf` gets the main thread's stack, if that stays hung whatever it is sent."""
        self._heartbeat = heartbeat
        self._on_deaf = on_deaf
        self._on_heartbeat: Callable[[], None] | None = None
        """Set while a call is watched."""
        self._limit_s: float | None = None
        self._quiet_ticks = 0
        self._closed = threading.Event()
        self._sentry = Sentry()
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def run(
        self, call: Callable[[], T], limit_s: float | None, heartbeat: Callable[[], None] = lambda: None
    ) -> T:
        signal.signal(signal.SIGUSR2, self._break_in)
        self._quiet_ticks, self._limit_s, self._on_heartbeat = 0, limit_s, heartbeat
        self._tell_sentry()
        try:
            return call()
        finally:
            self._on_heartbeat = None
            self._tell_sentry()

    def close(self) -> None:
        self._closed.set()
        self._sentry.close()

    def _tell_sentry(self) -> None:
        # This debugger pauses every thread.
        limit_s = self._limit_s if self._on_heartbeat and "pydevd" not in sys.modules else None
        self._sentry.expect_word_within(limit_s + _DEAF_S if limit_s else 0)

    def _overdue_s(self) -> float:
        return self._quiet_ticks * _TICK_S - (self._limit_s or math.inf)

    def _keep_watch(self) -> None:
        main, beats, calm_ticks = threading.main_thread().ident or 0, -1, 0
        while not self._closed.wait(_TICK_S):
            heartbeat, before, beats = self._on_heartbeat, beats, self._heartbeat()
            self._tell_sentry()
            calm_ticks += 1
            if heartbeat is None or beats != before:
                self._quiet_ticks = 0
                continue
            self._quiet_ticks += 1
            if self._overdue_s() > _DEAF_S:
                # Reporting the failure may take long.
                self._sentry.close()
                self._on_deaf(stack_text(sys._current_frames().get(main)))
            # The pause lets the env's own clean-up run.
            if calm_ticks >= _TICKS_BETWEEN_SIGNALS and (self._overdue_s() > 0 or _raises(heartbeat)):
                calm_ticks = 0
                signal.pthread_kill(main, signal.SIGUSR2)

    def _break_in(self, _: int, frame: FrameType | None) -> None:
        if sys.gettrace():
            # Under a debugger, a pause is not a hang.
            self._quiet_ticks = 0
        elif self._on_heartbeat:
            self._on_heartbeat()
            if self._overdue_s() > 0:
                raise Hung(stack_text(frame))


def _raises(heartbeat: Callable[[], None]) -> bool:
    try:
        heartbeat()
    except BaseException:
        return True
    return False
