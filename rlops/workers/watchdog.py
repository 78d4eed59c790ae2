"""When a worker counts as hung, how often it may be replaced, and how to break into the driver's own."""

import ctypes
import logging
import math
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TypeVar

import psutil

from rlops.config.schema import Config, WatchdogConfig
from rlops.errors import Failure
from rlops.plan.model import Plan

T = TypeVar("T")
Due = Callable[[], type[BaseException] | None]
"""Gives the error that a watched call must raise now, if any."""

log = logging.getLogger(__name__)

RAYLET_DIED = (
    "Ray's raylet on this machine has died, most often for lack of memory. Free some, then resume the run."
)
_BUDGET_WINDOW_S = 600
_RAISING_S = 30
_SHORTEST_BUILD_S = 60
_TICK_S = 0.25
_TICKS_BETWEEN_INTERRUPTS = 8
_UNINTERRUPTIBLE_S = 10


class Stopped(BaseException):
    """The job was asked to stop. Not an Exception, so that nothing on the way up takes it for a fault."""


class Hung(BaseException):
    """An env call took too long. Not an Exception, so that an env which catches those cannot swallow it."""


class Host:
    """What the process that hosts a job does for it. This one uses no signal, and never ends the process."""

    stop_requested = False
    raylet: psutil.Process | None = None
    """Of this node, while the job is connected to Ray."""

    def check(self) -> None:
        """Called wherever the job's state is whole."""
        if self.stop_requested:
            raise Stopped
        if self.raylet and self.ray_is_lost():
            raise Failure(RAYLET_DIED)

    def ray_is_lost(self) -> bool:
        try:
            return self.raylet is not None and self.raylet.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def began(self, folder: Path) -> None:
        """The run in `folder` has begun, and is owed a result."""

    @contextmanager
    def interruptible(self, due: Due) -> Iterator[Callable[[], None]]:
        """Yields a function with which another thread raises `due()` in this one, once it runs Python."""
        thread = ctypes.c_ulong(threading.get_ident())

        def interrupt() -> None:
            if error := due():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))

        yield interrupt

    def expect_heartbeat(self, seconds: float | None) -> None:
        """If this is not called again within `seconds`, native code has hung while holding the GIL."""

    def abandon(self, reason: str) -> None:
        """Called from another thread, when the job's own cannot be got back."""
        log.warning(f"{reason}\nWith parallel=workers, an env that does so is replaced.")

    def starting_ray(self) -> AbstractContextManager[None]:
        """Around `ray.init`, which takes SIGTERM for itself."""
        return nullcontext()

    def training(self, logs: Path) -> AbstractContextManager[None]:
        """Around training, once torch and RLlib are imported. Ray's log belongs in the folder `logs`."""
        return nullcontext()

    def deadline(self, seconds: float) -> AbstractContextManager[None]:
        """Around the job's shutdown, which may hang."""
        return nullcontext()


@dataclass(frozen=True)
class Timeouts:
    """How long an env may be silent before it counts as hung. None: for ever."""

    stall_s: float | None
    step_s: float | None
    """The longest silence while sampling."""
    build_s: float | None

    @classmethod
    def of(cls, config: Config, plan: Plan) -> "Timeouts":
        # An env process is heard from only once it has stepped all of its slots.
        in_turn = math.ceil(plan.envs_per_worker / plan.env_processes) if plan.env_processes else 1
        return cls.of_one_process(config, in_turn)

    @classmethod
    def of_one_process(cls, config: Config, in_turn: int = 1) -> "Timeouts":
        if (stall_s := config.watchdog.stall_s) is None:
            return cls(None, None, None)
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
        self._unsaid: list[str] | None = []
        """Until an env has worked once, its errors wait here. If it never does, the failure says it once."""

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
        message = f"{self._worker} is restarting ({len(self._times)} of {self._limit}): {detail}"
        if raised and self._unsaid is not None and (is_repeat or not self._unsaid):
            self._unsaid.append(message)
        else:
            self._say_unsaid()
            log.warning(message)

    def recovered(self) -> None:
        self._raising_since = None
        self._say_unsaid()

    def _say_unsaid(self) -> None:
        for message in self._unsaid or ():
            log.warning(message)
        self._unsaid = None


class HangWatch:
    """Breaks into a call that hangs, or that is still running when the job must stop.

    Time is counted in ticks, so a job that was suspended has not hung. An env that is only slow is never
    interrupted, since a signal would break the system calls of native code.
    """

    def __init__(
        self, heartbeat: Callable[[], int], host: Host, timeouts: Timeouts, stop_after_s: float = 0
    ) -> None:
        """`heartbeat` changes while the watched call gets on. A stop waits for `stop_after_s` of silence."""
        self.subject = "The env"
        self._stop_after_s = stop_after_s
        self._host_expects = False
        self._heartbeat = heartbeat
        self._host = host
        self._timeouts = timeouts
        self._thread = threading.get_ident()
        self._interrupt: Callable[[], None] | None = None
        """Set while a call is watched."""
        self._limit_s: float | None = None
        self._stoppable = True
        self._quiet_ticks = 0
        self._where = ""
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def run(self, call: Callable[[], T], limit_s: float | None, stoppable: bool = True) -> T:
        self._quiet_ticks, self._limit_s, self._stoppable = 0, limit_s, stoppable
        with self._host.interruptible(self._due) as self._interrupt:
            self._tell_host()
            try:
                return call()
            except Hung:
                raise Hung(self._timeouts.hang(self._where)) from None
            finally:
                self._interrupt = None
                self._tell_host()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(_TICK_S)

    def _tell_host(self) -> None:
        # The pydevd debugger pauses every thread.
        limit_s = self._limit_s if self._interrupt and "pydevd" not in sys.modules else None
        # An idle watch must not cancel what another one has asked for.
        if limit_s or self._host_expects:
            self._host.expect_heartbeat(limit_s and limit_s + _UNINTERRUPTIBLE_S)
            self._host_expects = bool(limit_s)

    def _overdue_s(self) -> float:
        return self._quiet_ticks * _TICK_S - (self._limit_s or math.inf)

    def _due(self) -> type[BaseException] | None:
        may_stop = self._stoppable and self._quiet_ticks * _TICK_S >= self._stop_after_s
        if self._interrupt and may_stop and self._host.stop_requested:
            return Stopped
        return Hung if self._interrupt and self._overdue_s() > 0 else None

    def _watch(self) -> None:
        beats, calm_ticks, abandoned = -1, 0, False
        while not self._closed.wait(_TICK_S):
            interrupt, before, beats = self._interrupt, beats, self._heartbeat()
            self._tell_host()
            calm_ticks += 1
            if interrupt is None or beats != before or _is_debugged(self._thread):
                self._quiet_ticks, abandoned = 0, False
                continue
            self._quiet_ticks += 1
            self._where = stack_text(sys._current_frames().get(self._thread))
            if self._overdue_s() > _UNINTERRUPTIBLE_S and not abandoned:
                abandoned = True
                # Reporting the failure may take long.
                self._host.expect_heartbeat(None)
                self._host.abandon(
                    f"{self.subject} cannot be interrupted: {self._timeouts.hang(self._where)}"
                )
            # The pause lets the env's own clean-up run.
            if calm_ticks >= _TICKS_BETWEEN_INTERRUPTS and self._due():
                calm_ticks = 0
                interrupt()


@contextmanager
def keeping_handler(number: int) -> Iterator[None]:
    """Puts back the handler of a signal, which starting Ray replaces."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        # None is a handler that native code has set, which Python cannot set again.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)


def find_raylet() -> psutil.Process | None:
    """The one that this process is connected to. Ray may end the process, with no error, once it dies."""
    import ray

    node = ray.get_runtime_context().get_node_id()
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"] == "raylet" and f"--node_id={node}" in process.cmdline():
                return process
    return None


def _is_debugged(thread: int) -> bool:
    """Under a debugger, a pause is not a hang."""
    frame = sys._current_frames().get(thread)
    return frame is not None and any(each.f_trace for each, _ in traceback.walk_stack(frame))


def stack_text(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame, limit=4)).rstrip() if frame else ""
