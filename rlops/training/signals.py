"""Turns SIGTERM and Ctrl-C into a request that the loop honours where its state is whole."""

import os
import signal
import threading
import time
from types import FrameType

_GRACE_S = 120
# A supervisor may signal both the process and its group.
_ECHO_S = 1


class Stopped(BaseException):
    """Not an Exception, so that nothing on the way up takes it for a fault."""


class StopRequest:
    def __init__(self) -> None:
        self.exit_code: int | None = None
        self._asked_at = 0.0
        self._deadline = threading.Timer(_GRACE_S, self._exit_now)
        self._deadline.daemon = True

    def listen(self) -> None:
        """Again after `ray.init`, which takes SIGTERM for itself."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def check(self) -> None:
        if self.exit_code:
            raise Stopped

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self.exit_code is None:
            self.exit_code, self._asked_at = 128 + number, time.monotonic()
            self._deadline.start()
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > _ECHO_S:
            self._exit_now()

    def _exit_now(self) -> None:
        os.write(2, b"rlops: ended at once. Earlier checkpoints are whole.\n")
        os._exit(self.exit_code or 1)
