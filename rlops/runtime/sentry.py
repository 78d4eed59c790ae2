"""Kills a job whose own env hangs while holding the GIL. It runs as a small process of its own.

No thread of the job can run then, so this one listens for their silence. Each line on standard input is
how many seconds the next may take, or 0 for no limit.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_TICK_S = 0.5
_SHOW_STACK = signal.SIGVTALRM
_PAUSED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Sentry:
    def __init__(self) -> None:
        faulthandler.register(_SHOW_STACK, file=2, all_threads=False)
        command = [sys.executable, "-P", __file__, str(os.getpid())]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, process_group=0
        )
        assert self._process.stdin
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def expect_word_within(self, seconds: float) -> None:
        # It may be gone, or another thread may have closed it.
        with suppress(OSError, ValueError):
            self._pipe.write(f"{seconds}\n".encode())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def main(job: psutil.Process) -> None:
    limit_s = silent_s = 0.0
    while os.getppid() == job.pid:
        if select.select([0], [], [], _TICK_S)[0]:
            # More than a pipe holds, so no line is cut.
            if not (heard := os.read(0, 2**20).split()):
                return
            limit_s, silent_s = float(heard[-1]), 0
        elif job.status() not in _PAUSED:
            # In ticks, so that a machine that was suspended has not hung.
            silent_s += _TICK_S
        if 0 < limit_s < silent_s:
            _end(job, limit_s)
            return


def _end(job: psutil.Process, limit_s: float) -> None:
    with suppress(OSError):
        print(
            f"rlops: The env has hung for {limit_s:g} seconds in native code that holds the GIL, so the job "
            "is killed. Resume it with parallel=workers, where such an env is replaced, or raise "
            "watchdog.stall_s if it is only slow.",
            file=sys.stderr,
            flush=True,
        )
    job.send_signal(_SHOW_STACK)
    time.sleep(_TICK_S)
    job.kill()


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        main(psutil.Process(int(sys.argv[1])))
