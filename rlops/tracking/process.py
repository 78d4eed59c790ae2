"""The job's handle on its sender process."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rlops.runs.folder import RunFolder
from rlops.tracking.destination import QUIET_ENVIRONMENT
from rlops.tracking.spool import Spool

RESTART_EVERY_S = 5.0
STALL_S = 20.0
LONGEST_WAIT_S = 600.0
# Well above what a sender that is only waiting uses in STALL_S.
_WORKING_CPU_S = 0.1
_LAST_SENDERS = 2


class SenderProcess:
    def __init__(self, folder: RunFolder, uri: str, session: str) -> None:
        self._folder = folder
        self._uri = uri
        self._session = session
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = float("-inf")

    def start_early(self) -> None:
        self._start_unless_running("early")

    def keep_alive(self) -> None:
        if time.monotonic() - self._started_at >= RESTART_EVERY_S:
            self._start_unless_running()

    def finish(self, status: str) -> bool:
        """Wait while the sender works, then make sure that it is gone. True if it delivered everything."""
        for _ in range(_LAST_SENDERS):
            self._start_unless_running()
            if self._process is None:
                return False
            self.hurry()
            try:
                code = _tell_and_wait(self._process, status)
            finally:
                self.kill()
            # One that was killed has not shown that the store is out of reach.
            if code is None or code >= 0:
                break
        return code == 0

    def hurry(self) -> None:
        """For when the job only waits for the sender. Not every user may undo its low priority."""
        if self._process and self._process.poll() is None:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, os.getpriority(os.PRIO_PROCESS, 0))

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _start_unless_running(self, *flags: str) -> None:
        if self._process and self._process.poll() is None:
            return
        self._started_at = time.monotonic()
        arguments = [str(self._folder.path), self._session, str(os.getpid()), *flags]
        # With no memory or disk for a sender, training goes on and the spool keeps the points.
        with suppress(OSError), Spool(self._folder).log.open("ab") as log:
            self._process = subprocess.Popen(
                # -P: a user's mlflow.py in the working folder must not stand in for MLflow.
                [sys.executable, "-P", "-m", "rlops.tracking.sender", *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment(),
                process_group=0,
            )

    def _environment(self) -> dict[str, str]:
        search_path = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
        return {
            **os.environ,
            **QUIET_ENVIRONMENT,
            "MLFLOW_TRACKING_URI": self._uri,
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        }


def _tell_and_wait(process: subprocess.Popen[bytes], status: str) -> int | None:
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(f"{status}\n".encode())
    began = worked_at = time.monotonic()
    cpu_s = 0.0
    while time.monotonic() < min(worked_at + STALL_S, began + LONGEST_WAIT_S):
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.5)
        with suppress(psutil.Error):
            if (used := sum(psutil.Process(process.pid).cpu_times()[:2])) >= cpu_s + _WORKING_CPU_S:
                cpu_s, worked_at = used, time.monotonic()
    return None
