"""Turns SIGTERM and Ctrl-C into a request that the loop honours where its state is whole."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

_GRACE_S = 120
# A supervisor may signal both the process and its group.
_ECHO_S = 1


class Stopped(BaseException):
    """Not an Exception, so that nothing on the way up takes it for a fault."""


class StopRequest:
    def __init__(self, abandon: Callable[[str], None] | None = None) -> None:
        self.exit_code: int | None = None
        self.abandon = abandon or self._exit_now
        """Ends the process from another thread, with a reason, when the main one cannot be got back."""
        self._asked_at = 0.0

    def listen(self) -> None:
        """Again after `ray.init`, which takes SIGTERM for itself."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.on_signal)
        # A closed terminal stops the job too, unless nohup has said otherwise.
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self.on_signal)

    def check(self) -> None:
        if self.exit_code:
            raise Stopped

    def on_signal(self, number: int, _: FrameType | None = None) -> None:
        if self.exit_code is None:
            self.exit_code, self._asked_at = 128 + number, time.monotonic()
            after(_GRACE_S, self.abandon, f"The job did not stop within {_GRACE_S} seconds of the signal.")
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > _ECHO_S:
            self._exit_now("Ended at once.")

    def _exit_now(self, reason: str) -> None:
        with suppress(OSError):
            os.write(2, f"rlops: {reason} Earlier checkpoints are whole.\n".encode())
        os._exit(self.exit_code or 1)


def after(seconds: float, function: Callable[[str], None], reason: str) -> threading.Timer:
    timer = threading.Timer(seconds, function, [reason])
    timer.daemon = True
    timer.start()
    return timer


def bound_exit(code: int, seconds: float) -> None:
    """A thread that an env left running would otherwise keep Python from exiting."""

    def wait() -> None:
        threading.main_thread().join()
        time.sleep(seconds)
        os._exit(code)

    threading.Thread(target=wait, daemon=True).start()
