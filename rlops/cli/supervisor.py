"""A small process beside a command's job. It ends whatever the job has started, however the job ends.

Ray's own processes die with the launcher, but not a simulator that an env started, nor a worker that is
stuck. It also breaks into a job that hangs while holding the GIL, where no thread of the job's can run, and
records the end of a job whose process has died.
"""

import json
import math
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from rlops.runs.folder import RunFolder
from rlops.tracking.killed import DIED, record_killed
from rlops.utils import watch_parent

_MARK = "RLOPS_JOB_MARK"
_LOOK_EVERY_S = 1.0
_GRACE_S = 2.0
# The first has yet to record the job's end, the second frees shared memory. Both then leave by themselves.
_SPARED = ("rlops.tracking.sender", "multiprocessing.resource_tracker")
# How faulthandler begins each dump of the job's stacks.
_DUMP = "Timeout ("
# Asks a job that hangs while holding the GIL to save and end. Nothing else sends it.
RESCUE_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGPROF)
_ANSWER_S, _RESCUE_S = 5, 120


class Supervisor:
    """The job's end of the pipe to its supervisor. It carries lines of JSON, and faulthandler's dumps."""

    def __init__(self, pipe: int) -> None:
        self.pipe = pipe

    def send(self, kind: str, value: Any = None) -> None:
        with suppress(OSError):
            os.write(self.pipe, f"\n{json.dumps([kind, value])}\n".encode())

    def remove_later(self, folder: Path) -> None:
        self.send("remove", str(folder))


@contextmanager
def supervised() -> Iterator[Supervisor]:
    mark = secrets.token_hex(8)
    earlier = [str(each.pid) for each in psutil.Process().children()]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid()), mark, *earlier],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        # rlops may have been uploaded, and not installed.
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path[1:]])},
        process_group=0,
    )
    assert process.stdin
    # A supervisor that has been suspended must not hold the job up.
    os.set_blocking(process.stdin.fileno(), False)
    supervisor = Supervisor(process.stdin.fileno())
    os.environ[_MARK] = mark
    try:
        yield supervisor
    finally:
        os.environ.pop(_MARK, None)
        supervisor.send("end")
        with suppress(subprocess.TimeoutExpired):
            process.wait(5 * _GRACE_S)


def main(job: int, mark: str, earlier: set[int]) -> None:
    """`earlier` are the children that the job's process had before the job."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    started: set[psutil.Process] = set()
    folders, dumps, limit_s, looked_at = [], "", 0.0, 0.0
    run, reason, kill_at = None, DIED, math.inf
    for line in _lines(job):
        if time.monotonic() - looked_at > _LOOK_EVERY_S:
            started = {each for each in started if each.is_running()} | _descendants(job, earlier)
            looked_at = time.monotonic()
        kind, value = json.loads(line) if line.startswith('["') else ("dump", line and f"{line}\n")
        if kind == "end":
            run = None
            break
        if kind == "remove":
            folders.append(value)
        elif kind == "run":
            run = RunFolder(Path(value))
        elif kind == "rescuing":
            kill_at = time.monotonic() + _RESCUE_S
        elif kind == "heartbeat":
            dumps, limit_s = "", float(value)
        # One dump alone may come from a job that was suspended, and has just woken.
        elif (dumps := dumps + value).count(_DUMP) > 1 and reason == DIED:
            stacks = dumps.split(_DUMP)[1].partition("\n")[2]
            reason, kill_at = f"{gil_hang(limit_s)}\n{stacks}", time.monotonic() + _ANSWER_S
            _signal(job, RESCUE_SIGNAL)
        if time.monotonic() > kill_at and not (run and run.result.exists()):
            started |= _descendants(job, earlier)
            with suppress(OSError):
                print(
                    f"rlops: {reason}\nThe job does not answer, so it is killed.", file=sys.stderr, flush=True
                )
            kill_at = math.inf
            _signal(job, signal.SIGKILL)
    _end(started | _descendants(job, earlier) | _marked(mark))
    if run:
        record_killed(run, reason)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _lines(job: int) -> Iterator[str]:
    """The job's lines until it dies, and an empty one now and then."""
    rest = b""
    for readable in watch_parent(job, _LOOK_EVERY_S, [0]):
        data = os.read(0, 65536) if readable else b""
        if readable and not data:
            return
        *lines, rest = (rest + data).split(b"\n")
        yield from [each.decode(errors="replace") for each in lines] or [""]
    os.set_blocking(0, False)
    with suppress(BlockingIOError):
        yield from (rest + os.read(0, 65536)).decode(errors="replace").splitlines()


def gil_hang(limit_s: float) -> str:
    return (
        f"The job has hung for {limit_s:g} seconds in native code that holds the GIL. If that is the env's, "
        "resume with parallel=workers, where such an env is replaced. "
        "Raise watchdog.stall_s if it is only slow."
    )


def _signal(job: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(job, number)


def _descendants(job: int, earlier: set[int]) -> set[psutil.Process]:
    """A fork that runs no new program does not show the mark, so the tree is followed too."""
    try:
        everyone = psutil.Process(job).children(recursive=True) if os.getppid() == job else []
        older = [each for each in everyone if each.pid in earlier]
        return set(everyone).difference(older, *(each.children(recursive=True) for each in older))
    except psutil.Error:
        return set()


def _marked(mark: str) -> set[psutil.Process]:
    return {
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == mark
    }


def _end(processes: set[psutil.Process]) -> None:
    doomed = []
    for process in processes:
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if process.pid != os.getpid() and not any(name in command for name in _SPARED):
                process.terminate()
                doomed.append(process)
    for _ in range(round(_GRACE_S / 0.05)):
        doomed = [each for each in doomed if _is_alive(each)]
        psutil.wait_procs(doomed, 0.05)
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], set(map(int, sys.argv[3:])))
