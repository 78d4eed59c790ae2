"""A job's sampling workers as the algorithm sees them, and the one that lives in the driver.

RLlib's EnvRunnerGroup is not used: it starts Ray even for one local worker, takes a hung worker for a
healthy one, and returns a short batch when one fails.
"""

import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from types import FrameType

from rlops.actors.strategies import Services
from rlops.config.schema import Config, WatchdogConfig
from rlops.envs.contract import AgentSpec
from rlops.errors import Failure
from rlops.plan.model import Plan
from rlops.rllib.lineup import Lineup
from rlops.rllib.runner import Fragment, Order, Runner, WorkerFault, stack_text

_BUDGET_WINDOW_S = 600


class Runners(ABC):
    restarts = 0

    @abstractmethod
    def describe(self) -> tuple[list[AgentSpec], bool]:
        """Builds the envs. Returns their agents, and whether they are multi-agent envs."""

    @abstractmethod
    def equip(self, lineup: Lineup) -> None: ...

    @abstractmethod
    def request(self, order: Order) -> None:
        """Ask for one iteration's steps."""

    @abstractmethod
    def collect(self) -> list[Fragment]:
        """All of the steps that were asked for, whichever workers fail on the way."""

    @abstractmethod
    def close(self) -> None: ...


class RestartBudget:
    """One worker's recent faults."""

    def __init__(self, config: WatchdogConfig, worker: str) -> None:
        self._limit = config.max_restarts
        self._worker = worker
        self._times: deque[float] = deque()

    def spend(self, fault: str) -> None:
        now = time.monotonic()
        self._times.append(now)
        while self._times[0] < now - _BUDGET_WINDOW_S:
            self._times.popleft()
        if len(self._times) > self._limit:
            raise Failure(
                f"{self._worker} has used up watchdog.max_restarts={self._limit}. The last time, {fault}"
            )
        lines = fault.splitlines()
        detail = fault if len(self._times) == 1 or len(lines) == 1 else f"{lines[0]} {lines[-1].strip()}"
        print(
            f"rlops: {self._worker} is restarting ({len(self._times)} of {self._limit}): {detail}",
            file=sys.stderr,
        )


def hang(stall_s: float | None, where: str) -> str:
    return f"it hung for more than watchdog.stall_s={stall_s:g} seconds" + (
        f", at:\n{where}" if where else "."
    )


class _Hung(BaseException):
    """Not an Exception, so that an env which catches those cannot swallow it."""


class LocalRunner(Runners):
    """A timer signal breaks into an env call that hangs, or that is still running when the job must stop."""

    def __init__(
        self, config: Config, plan: Plan, launch: int, services: Services, pulse: Callable[[], None]
    ) -> None:
        self._runner = Runner(config, plan, 0, (launch, 0), services)
        self._runner.on_beat = self._pulse = pulse
        self._steps = plan.fragment_lengths[0]
        self._stall_s = config.watchdog.stall_s
        self._budget = RestartBudget(config.watchdog, "The worker")
        self._sampling = False
        self._progress = (-1, 0.0)
        self._closed = threading.Event()
        signal.signal(signal.SIGUSR2, self._on_tick)
        threading.Thread(target=self._tick, daemon=True).start()

    def describe(self) -> tuple[list[AgentSpec], bool]:
        return self._runner.describe()

    def equip(self, lineup: Lineup) -> None:
        self._runner.equip(lineup)

    def request(self, order: Order) -> None:
        self._order = order

    def collect(self) -> list[Fragment]:
        while True:
            try:
                return [self._sample()]
            except WorkerFault as fault:
                self._budget.spend(str(fault))
            except _Hung as hung:
                self._budget.spend(hang(self._stall_s, str(hung)))
                self._runner.discard_env()
            self.restarts += 1

    def close(self) -> None:
        self._closed.set()
        self._runner.close()

    def _sample(self) -> Fragment:
        self._progress, self._sampling = (self._runner.beats, time.monotonic()), True
        try:
            return self._runner.sample(self._order, self._steps)
        finally:
            self._sampling = False

    def _tick(self) -> None:
        beats = -1
        while not self._closed.wait(0.5):
            if self._sampling and beats == self._runner.beats:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
            beats = self._runner.beats

    def _on_tick(self, _: int, frame: FrameType | None) -> None:
        # Under a debugger, a pause is not a hang.
        if not self._sampling or sys.gettrace():
            return
        self._pulse()
        beats, since = self._progress
        if beats != self._runner.beats:
            self._progress = (self._runner.beats, time.monotonic())
        elif self._stall_s and time.monotonic() - since > self._stall_s:
            raise _Hung(stack_text(frame))
