"""The process that delivers a job's spool: `python -m rlops.tracking.sender FOLDER SESSION JOB_PID [early]`.

The store comes in MLFLOW_TRACKING_URI, which keeps its credentials off the command line. The job's
last word, its status, comes on standard input. The exit code is 0 if everything was delivered.
"""

import os
import select
import signal
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rlops.runs.folder import RunFolder
from rlops.tracking.destination import is_missing, scrub
from rlops.tracking.spool import Spool
from rlops.tracking.system import Sample, SystemMonitor
from rlops.utils import quick_imports

if TYPE_CHECKING:
    from rlops.tracking.client import Store
    from rlops.tracking.delivery import Delivery

NICENESS = 10
SEND_EVERY_S = 3.0
RETRY_AT_MOST_EVERY_S = 10.0
FIRST_SAMPLE_S = 2.0
SAMPLE_EVERY_S = 10.0
LAST_TRIES = 3
ORPHAN_GRACE_S = 10.0


class JobWatch(threading.Thread):
    """Samples the job and notices its end, whatever call to MLflow the main thread is stuck in."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.samples: deque[Sample] = deque(maxlen=50_000)
        self.over = threading.Event()
        self.status = "killed"
        self._pid = pid

    def run(self) -> None:
        monitor = SystemMonitor(self._pid)
        due = time.monotonic() + FIRST_SAMPLE_S
        # The job's forked children keep the pipe open, so its end alone would not show a death.
        while not select.select([sys.stdin], [], [], 0.5)[0] and os.getppid() == self._pid:
            if time.monotonic() >= due:
                self.samples.append(monitor.sample())
                due = time.monotonic() + SAMPLE_EVERY_S
        if select.select([sys.stdin], [], [], 0)[0]:
            self.status = sys.stdin.readline().strip() or "killed"
        self.over.set()
        while os.getppid() == self._pid:
            time.sleep(0.5)
        time.sleep(ORPHAN_GRACE_S)
        os._exit(1)


class Sender:
    def __init__(self, folder: RunFolder, uri: str, session: str, job: JobWatch) -> None:
        self._folder = folder
        self._uri = uri
        self._session = session
        self._job = job
        self._store: Store | None = None
        self._delivery: Delivery | None = None
        self._looked_for_killed = False
        self._failures = 0

    def run(self) -> bool:
        while not self._job.over.is_set():
            if self._attempt(None):
                self._mark_killed_runs()
            self._job.over.wait(min(SEND_EVERY_S + self._failures, RETRY_AT_MOST_EVERY_S))
        for pause in range(LAST_TRIES):
            time.sleep(pause)
            if self._attempt(self._job.status):
                self._mark_killed_runs()
                return True
        return False

    def await_begin(self) -> None:
        """A job that is still starting may yet be refused, and must then have left nothing in the store."""
        with suppress(Exception):  # The first delivery reports it.
            with quick_imports():
                import rlops.tracking.client  # noqa: F401
            if not is_missing(self._uri):
                self._store = _connect(self._uri)
        spool = Spool(self._folder)
        while not spool.has_begun(self._session) and not self._job.over.wait(0.1):
            continue

    def _attempt(self, end: str | None) -> bool:
        try:
            self._deliver(end)
        except Exception as error:
            if not self._failures or end:
                self._log(" ".join(f"{type(error).__name__}: {error}".split()))
            self._delivery, self._failures = None, self._failures + 1
            return False
        if self._failures:
            self._log("Delivering again.")
        self._failures = 0
        return True

    def _deliver(self, end: str | None) -> None:
        self._store = self._store or _connect(self._uri)
        from rlops.tracking.delivery import Delivery

        self._delivery = self._delivery or Delivery(self._folder, self._store)
        try:
            self._delivery.flush(self._session, end)
        finally:
            # Even when only the artifact store is failing.
            if self._delivery.has_run:
                self._send_samples(self._delivery)

    def _send_samples(self, delivery: "Delivery") -> None:
        samples = list(self._job.samples)
        delivery.send_samples(samples)
        for _ in samples:
            self._job.samples.popleft()

    def _mark_killed_runs(self) -> None:
        from rlops.tracking.killed import mark_killed_runs

        if self._store and not self._looked_for_killed:
            self._looked_for_killed = True
            with suppress(Exception):  # The next launch looks again.
                mark_killed_runs(self._store)

    def _log(self, message: str) -> None:
        with suppress(OSError):
            print(time.strftime("%F %T"), scrub(message, self._uri)[:600], flush=True)


def _connect(uri: str) -> "Store":
    """MLflow is imported this late so that the job is already watched during the seconds that takes."""
    with quick_imports():
        from rlops.tracking.client import Store

        return Store(uri)


def main(folder: RunFolder, session: str, job_pid: int, early: bool) -> int:
    # A signal for the whole job is the job's to answer; the sender then records that answer.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.nice(NICENESS)
    job = JobWatch(job_pid)
    job.start()
    with Spool(folder).sender_lock().acquire(poll_interval=0.25):
        sender = Sender(folder, os.environ["MLFLOW_TRACKING_URI"], session, job)
        if early:
            sender.await_begin()
        return 0 if sender.run() else 1


if __name__ == "__main__":
    # The job is waiting, and tearing MLflow's modules down takes a second.
    os._exit(main(RunFolder(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]), "early" in sys.argv[4:]))
