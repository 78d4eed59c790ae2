"""Ends whatever a job has started, however the job ends. It runs as a small process of its own.

Ray's own processes die with the launcher, but not a simulator that an env started, nor a worker that is
stuck. Each line on standard input names a folder to remove as well.
"""

import json
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MARK = "RLOPS_JOB_MARK"
_LOOK_EVERY_S = 1.0
_GRACE_S = 2.0
# The first has yet to record the job's end, the second frees shared memory. Both then leave by themselves.
_SPARED = ("rlops.tracking.sender", "multiprocessing.resource_tracker")


@contextmanager
def reaping() -> Iterator[Callable[[Path], None]]:
    """Yields a function that adds a folder to what goes with the job."""
    mark = secrets.token_hex(8)
    command = [sys.executable, "-P", __file__, str(os.getpid()), mark]
    elders = [each.pid for each in psutil.Process().children()]
    reaper = subprocess.Popen(
        [*command, *map(str, elders)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        process_group=0,
    )
    os.environ[_MARK] = mark

    def tell(folder: Path | None) -> None:
        assert reaper.stdin
        with suppress(BrokenPipeError):
            reaper.stdin.write(json.dumps(folder and str(folder)).encode() + b"\n")

    try:
        yield tell
    finally:
        os.environ.pop(_MARK, None)
        tell(None)
        with suppress(subprocess.TimeoutExpired):
            reaper.communicate(timeout=5 * _GRACE_S)


def main(job: int, mark: str, elders: set[int]) -> None:
    """`elders` are children that the job's process had before the job."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    family: set[psutil.Process] = set()
    told = b""
    # The job's forked children keep the pipe open, so its end alone would not show a death.
    while os.getppid() == job and not told.endswith(b"null\n"):
        family = {each for each in family if each.is_running()} | _descendants(job, elders)
        if select.select([0], [], [], _LOOK_EVERY_S)[0]:
            told += os.read(0, 65536) or b"null\n"
    _end(family | _descendants(job, elders) | _marked(mark))
    for folder in filter(None, map(json.loads, told.splitlines())):
        shutil.rmtree(folder, ignore_errors=True)


def _descendants(job: int, elders: set[int]) -> set[psutil.Process]:
    """A fork that runs no new program does not show the mark, so the tree is followed too."""
    try:
        everyone = psutil.Process(job).children(recursive=True) if os.getppid() == job else []
        older = [each for each in everyone if each.pid in elders]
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
